{% from "indexing.cl" import offset %}
{# The row of y for an output pixel. One phase of a transposed convolution fills only some rows. #}
{% macro output_row(pixel) -%}
{% if scatter %}{{ scatter.first }} + {{ offset(pixel, (BATCH, OUT_H, OUT_W), scatter.strides) }}{% else %}{{ pixel }}{% endif %}
{%- endmacro %}
