// The logarithm of each line's softmax. The peak's own term is 1, and is kept out of the sum, where
// it would round away the others that make a near-certain result differ from zero.
{% from "lines.cl" import each_line, fold, read, write with context %}
{% call each_line() %}
{{ fold("peak", "maximum") }}
{% call fold("peaks", "plus") %}
v = v == peak ? (vec)1.0f : (vec)0.0f;
{% endcall %}
{% call fold("others", "plus") %}
v = v - peak == 0.0f ? (vec)0.0f : vexp(v - peak);
{% endcall %}
const vec shift = vlog1p(others + (peaks - 1.0f));
ROLLED for (int i = member; i < LENGTH; i += STEP) {{ write(read("x") ~ " - peak - shift") }};
{% endcall %}
