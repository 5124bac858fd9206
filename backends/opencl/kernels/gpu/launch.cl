{#
  A kernel that runs routines which do not depend on each other, each in work-groups of its own.
  Each has as many as `groups` says. Without that, all have equally many, and take turns.
#}
{% for routine in routines | unique(attribute="name") %}
#ifndef HAS_{{ routine.name }}
#define HAS_{{ routine.name }}
{{ routine.source }}#endif

{% endfor %}
__attribute__((reqd_work_group_size({{ items }}, 1, 1)))
__kernel void {{ name }}(__global char *arena, __global const char *weights
    {%- for routine in routines %}{% set number = loop.index0 %}
    {%- for operand in routine.operands %}, ulong {{ operand.name }}_{{ number }}{% endfor %}
    {%- endfor %}) {
    __local int4 shared[{{ [1, -(-(routines | map(attribute="shared_words") | max) // 4)] | max }}];
    const uint group_id = get_group_id(0);
{% for routine in routines %}
{% set number = loop.index0 %}
{% if groups %}
{% set test, own = "group_id < %d" % (groups[:loop.index] | sum), "group_id - %d" % (groups[:number] | sum) %}
{% else %}
{% set test, own = "group_id %% %d == %d" % (loop.length, number), "group_id / %d" % loop.length %}
{% endif %}
    {{ "else " if number }}{{ "if (%s) " % test if not loop.last }}{{ routine.name }}({{ own }}, shared
    {%- for operand in routine.operands -%}
    , ({{ operand.pointer }})({{ "weights" if operand.constant else "arena" }} + {{ operand.name }}_{{ number }})
    {%- endfor %});
{% endfor %}
}
