{#
  A walk over lines of LENGTH elements. For each operand, `inner` holds the strides within a line
  and `outer` those between lines, whose last axis is WIDTH long.

  Where a line is contiguous, vectors lie `along` it. Otherwise each lane has a line of its own, and
  a group of TOGETHER lines is done at once. An item takes EACH groups.

  On a GPU, a TEAM of items may share a line instead, with each `member` taking every STEP-th element.
#}
{% from "indexing.cl" import offset %}

{% macro each_line() %}
enum { GROUPS_IN_PLANE = CEIL_DIV(WIDTH, TOGETHER), STEP = TEAM * {{ "LANES" if along else 1 }}, BLOCK = 256 * STEP };

{% if TEAM > 1 %}
__local float parts[TEAM];
const int group = get_group_id(0), member = get_local_id(0);
{
{% else %}
const int member = 0;
for (int group = item * EACH; group < MIN(GROUPS, (item + 1) * EACH); group++) {
{% endif %}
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
    {{ "UNROLL_BY_8" if target.family == "gpu" else "ROLLED" }} for (int i = block + member; i < MIN(LENGTH, block + BLOCK); i += STEP) {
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
{% if TEAM > 1 %}
parts[member] = {{ total }};
barrier(CLK_LOCAL_MEM_FENCE);
{% set leaders = [TEAM, 16] | min %}
if (member < {{ leaders }}) {  // first a few items combine a share each, and then all combine those
    UNROLL for (int i = {{ leaders }}; i < TEAM; i += {{ leaders }}) {{ total }} = {{ combine }}({{ total }}, parts[member + i]);
    parts[member] = {{ total }};
}
barrier(CLK_LOCAL_MEM_FENCE);
{{ total }} = {{ neutral }};
UNROLL for (int i = 0; i < {{ leaders }}; i++) {{ total }} = {{ combine }}({{ total }}, parts[i]);
barrier(CLK_LOCAL_MEM_FENCE);  // the next fold writes there again
{% elif along %}
{{ total }} = {{ combine }}_of_lanes({{ total }});
{% endif %}
{% endmacro %}
