{# The offset of the element whose row-major position among the axes `shape` is `index`. #}
{% macro offset(index, shape, strides) -%}
{% set inner = namespace(size=1) -%}
(0
{%- for axis in range(shape | length) | reverse -%}
{% if shape[axis] > 1 and strides[axis] %} + {{ index }} / {{ inner.size }} % {{ shape[axis] }} * {{ strides[axis] }}{% endif -%}
{% set inner.size = inner.size * shape[axis] -%}
{% endfor -%}
)
{%- endmacro %}

{# One element at `index`, or an aligned vector of four. The index may have been worked out unsigned. #}
{% macro run_at(pointer, index, element, run) -%}
*(__global const {{ element }}{{ 4 if run == 4 }} *)({{ pointer }} + (int)({{ index }}))
{%- endmacro %}
