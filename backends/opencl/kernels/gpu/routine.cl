{#
  Wraps a template's body in a function that one work-group runs. See launch.cl.
  The body knows its group as `group_id`, and has SHARED words of local memory at `shared`.
#}
HELPER void {{ name }}(const uint group_id, __local int4 *shared
    {%- for operand in operands %}, {{ operand.pointer }}restrict {{ operand.name }}{% endfor %}) {
    enum {
        GROUP_ITEMS = {{ group[0] }},
{% for constant, value in constants.items() %}
        {{ constant }} = {{ value }},
{% endfor %}
    };
    const int item = group_id * GROUP_ITEMS + get_local_id(0);
{% if "ITEMS" in constants %}
    if (item >= ITEMS) return;  // the grid is rounded up to whole groups
{% endif %}
    {{ body | indent }}
}
