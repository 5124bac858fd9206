{#
  A walk over lines of LENGTH elements. For each operand, `inner` holds the strides within a line
  and `outer` those between lines, whose last axis is WIDTH long.

  Where a line is contiguous, vectors lie `along` it. Otherwise each lane has a line of its own, and
  a group of TOGETHER lines is done at once. An item takes EACH groups.
#}
{% from "indexing.cl" import offset %}

{% macro each_line() %}
enum { GROUPS_IN_PLANE = CEIL_DIV(WIDTH, TOGETHER), STEP = {{ "LANES" if along else 1 }}, BLOCK = 256 * STEP };

for (int group = item * EACH; group < MIN(GROUPS, (item + 1) * EACH); group++) {
    const int plane = group / GROUPS_IN_PLANE, first = group % GROUPS_IN_PLANE * TOGETHER;
{% for name, view in outer.items() %}
    const long {{ name }}_line = {{ offset("plane", view.shape[:-1], view.strides) }} + first * {{ view.strides[-1] }};
{% endfor %}
    {{ caller() | trim | indent }}
}
{% endmacro %}

{# The address, the stride and the count of the lanes at element `i`. #}
{% macro lanes_of(name) -%}
{% if along -%}
{{ name }} + {{ name }}_line + i * {{ inner[name].strides[0] }}, {{ inner[name].strides[0] }}, LENGTH - i
{%- else -%}
{{ name }} + {{ name }}_line + {{ offset("i", inner[name].shape, inner[name].strides) }}, {{ outer[name].strides[-1] }}, WIDTH - first
{%- endif %}
{%- endmacro %}

{% macro read(name) %}load_strided({{ lanes_of(name) }}){% endmacro %}
{% macro write(value) %}store_strided({{ lanes_of("y") }}, {{ value }}){% endmacro %}

{#
  Defines `total` as the combination of x's line, after the caller's statements have updated each `v`.
  Summing in blocks keeps the rounding error of a long line small.
#}
{% macro fold(total, combine) %}
{% set neutral = {"plus": "0.0f", "times": "1.0f", "maximum": "-INFINITY", "minimum": "INFINITY"}[combine] %}
vec {{ total }} = {{ neutral }};
for (int block = 0; block < LENGTH; block += BLOCK) {
    vec part = {{ neutral }};
    ROLLED for (int i = block; i < MIN(LENGTH, block + BLOCK); i += STEP) {
        vec v = {{ read("x") }};
{% if caller is defined %}
        {{ caller() | trim | indent(8) }}
{% endif %}
{% if along and LENGTH % LANES %}
        v = first_lanes(v, LENGTH - i, {{ neutral }});
{% endif %}
        part = {{ combine }}(part, v);
    }
    {{ total }} = {{ combine }}({{ total }}, part);
}
{% if along %}
{{ total }} = {{ combine }}_of_lanes({{ total }});
{% endif %}
{% endmacro %}
