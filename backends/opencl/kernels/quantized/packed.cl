// A product of bytes or halves, for as many rows as `counts` says. The weights lie as in direct.cl.
//   x  [row][depth], X_ROW apart     y  [row][COLUMNS], Y_ROW apart
{% from "cpu/packed_tile.cl" import each_packed_tile, each_result, lead with context %}
{% from "quantized/chain.cl" import add_chain with context %}
{% from "quantized/finish.cl" import real with context %}
{% call(height) each_packed_tile("ivec") %}
__global const int *stretch = bounds + panel * {{ chains | length }};
long word = stretch[0];
__global const int *right = w + word * WIDTH;
__global const int *ahead = right + {{ lead("(stretch[%d] - word)" % chains | length) }};
__global const {{ "ushort" if halves else "uchar" }} *left = x + (long)first_row * X_ROW;
{% for length in chains %}
ROLLED for (const long end = stretch[{{ loop.index }}]; word < end; word += {{ length }}, right += {{ length }} * WIDTH, ahead += {{ length }} * step) {
    UNROLL for (int i = 0; i < {{ length }} * WIDTH; i += 16) __builtin_prefetch((const void *)(size_t)(ahead + i), 0, 2);
    {{ add_chain(length, height, "left + m * X_ROW") | indent }}
}
{% endfor %}
{% endcall %}

{% call each_result("ivec") %}
{{ real("result") }}
{{ result.write("store_within", "y + row * Y_ROW, column, COLUMNS") }}
{% endcall %}
