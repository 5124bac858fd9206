{#
  Wraps a template's body in a kernel that finds its operands in the arena and the weights.

  On a CPU the body is a function of its own. That keeps the driver's work-group transformations
  away from its loops, which halves the compile time and lets it use wider instructions. Where
  persistent.cl calls those functions, they need no kernels of their own.
#}
{% macro address(operand) -%}
({{ operand.pointer }})({{ "weights" if operand.constant else "arena" }} + {{ operand.name }}_at)
{%- endmacro %}
{% macro signature() %}
__kernel void {{ name }}(__global char *arena, __global const char *weights
    {%- for operand in operands %}, ulong {{ operand.name }}_at{% endfor %})
{%- endmacro %}
{% macro definition() %}
{% if constants %}
    enum {
{% for constant, value in constants.items() %}
        {{ constant }} = {{ value }},
{% endfor %}
    };
{% endif %}
    {{ body | indent }}
{%- endmacro %}
{% if target.family == "cpu" %}
WIDE __attribute__((noinline)) void {{ name }}_item(const int item
    {%- for operand in operands %}, {{ operand.pointer }}restrict {{ operand.name }}{% endfor %}) {
{{ definition() }}
}
{% if not target.host_threads %}

{{ signature() }} {
    {{ name }}_item(get_global_id(0){% for operand in operands %}, {{ address(operand) }}{% endfor %});
}
{% endif %}
{% else %}
__attribute__((reqd_work_group_size({{ (group + (1, 1))[:3] | join(", ") }})))
{{ signature() }} {
    const int item = get_global_id(0);
{% if "ITEMS" in constants %}
    if (item >= {{ constants.ITEMS }}) return;  // the grid is rounded up to whole groups
{% endif %}
{% for operand in operands %}
    {{ operand.pointer }}restrict {{ operand.name }} = {{ address(operand) }};
{% endfor %}
{{ definition() }}
}
{% endif %}
