// The softmax of each line. Taking away the peak keeps the powers finite.
{% from "lines.cl" import each_line, fold, read, write with context %}
{% call each_line() %}
{{ fold("peak", "maximum") }}
{% call fold("total", "plus") %}
v = vexp(v - peak);
{{ write("v") }};
{% endcall %}
const vec scale = 1.0f / total;
ROLLED for (int i = member; i < LENGTH; i += STEP) {{ write(read("y") ~ " * scale") }};
{% endcall %}
