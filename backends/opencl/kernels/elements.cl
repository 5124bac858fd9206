{#
  A walk over operands of one shape and any strides, which `views` holds by name.
  The last axis has LENGTH elements. It is cut into runs of RUN, and an item takes EACH runs.
#}
{% from "indexing.cl" import offset %}

{% macro each_element(step=1) %}
enum { RUNS_IN_LINE = CEIL_DIV(LENGTH, RUN) };

for (int run = item * EACH; run < MIN(RUNS, (item + 1) * EACH); run++) {
    const int line = run / RUNS_IN_LINE, start = run % RUNS_IN_LINE * RUN;
{% for name, view in views.items() %}
    const long {{ name }}_line = {{ offset("line", view.shape[:-1], view.strides) }};
{% endfor %}
    for (long i = start; i < MIN(LENGTH, start + RUN); i += {{ step }}) {
        {{ caller() | trim | indent(8) }}
    }
}
{% endmacro %}

{# The offset of the current element in an operand. #}
{% macro at(name) %}{{ name }}_line + i * {{ views[name].strides[-1] }}{% endmacro %}
