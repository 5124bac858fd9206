{# Adds a chain of `length` words, from `word` on, to the `sums` of a tile. Row m begins at `start`. #}
{% macro add_chain(length, rows, start) -%}
UNROLL for (int m = 0; m < {{ rows }}; m++)
    UNROLL for (int n = 0; n < TILE_VECTORS; n++) {
{% set operands = "(ivec)*(__global const unaligned_int *)(%s + offsets[word + i]), load_ints(right + i * WIDTH + n * LANES)" % start %}
{% if length > 1 %}
        shorts parts = 0;
        UNROLL for (int i = 0; i < {{ length }}; i++) parts += narrow_products({{ operands }});
        sums[m][n] = widen(sums[m][n], parts);
{% else %}
        const int i = 0;
        sums[m][n] = dot_{{ "halves" if halves else "bytes" }}(sums[m][n], {{ operands }});
{% endif %}
    }
{%- endmacro %}
