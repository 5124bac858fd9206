// One value of y for each line of x.
{% from "lines.cl" import each_line, fold with context %}
{% call each_line() %}
{% if needs_peak %}
{{ fold("peak", "maximum") }}
peak = absolute(peak) < INFINITY ? peak : (vec)0.0f;
{% endif %}
{% call fold("total", combine) %}
v = {{ term }};
{% endcall %}
if (member == 0) store_strided(y + y_line, {{ outer.y.strides[-1] }}, MIN(TOGETHER, WIDTH - first), {{ result }});
{% endcall %}
