// Scales each line to a mean square of one, then applies the epilogue.
// The mean is taken away before squaring: the shortcut E[x^2] - E[x]^2 cancels when it is large.
{% from "lines.cl" import each_line, fold, read, write with context %}
{% call each_line() %}
{% if centered %}
{{ fold("total", "plus") }}
// A second look takes out the sum's rounding, which is all the spread that a flat line would have.
const vec estimate = total / (float)LENGTH;
{% call fold("missed", "plus") %}
v -= estimate;
{% endcall %}
const vec mean = estimate + missed / (float)LENGTH;
{% else %}
const vec mean = 0.0f;
{% endif %}
{% call fold("squares", "plus") %}
v = (v - mean) * (v - mean);
{% endcall %}
const lanes variance = {squares / (float)LENGTH + {{ epsilon }}};
const vec scale = 1.0f / {{ "sqrt(variance.lane[0])" if along else "vsqrt(variance.all)" }};
ROLLED for (int i = member; i < LENGTH; i += STEP) {
{% for name in operands %}
    const vec {{ name }}_value = {{ read(name) }};
{% endfor %}
    vec v = ({{ read("x") }} - mean) * scale;
    {{ statements | join("\n") | indent }}
    {{ write("v") }};
}
{% endcall %}
