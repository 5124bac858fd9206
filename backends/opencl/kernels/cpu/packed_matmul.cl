// y = a @ w, for as many rows as `counts` says.
//   a  [row][DEPTH], with strides A_ROW and A_DEPTH
//   w  [PANELS][DEPTH][WIDTH]
//   y  [row][COLUMNS], with strides Y_ROW and 1
{% from "cpu/packed_tile.cl" import each_packed_tile, each_result, lead with context %}
{% call(height) each_packed_tile("vec") %}
__global const float *left = a + (long)first_row * A_ROW, *right = w + (long)panel * DEPTH * WIDTH;
__global const float *ahead = right + {{ lead("DEPTH") }};
enum { STRIDE = DEPTH % 4 ? 1 : 4 };  // steps along the depth in each turn of the loop
ROLLED for (long deep = 0; deep < DEPTH; deep += STRIDE, ahead += STRIDE * step) {
    UNROLL for (int i = 0; i < STRIDE * WIDTH; i += 16) __builtin_prefetch((const void *)(size_t)(ahead + i), 0, 2);
    UNROLL for (int k = 0; k < STRIDE; k++)
        UNROLL for (int m = 0; m < {{ height }}; m++)
            UNROLL for (int n = 0; n < TILE_VECTORS; n++)
                sums[m][n] += left[m * A_ROW + (deep + k) * A_DEPTH] * load(right + (deep + k) * WIDTH + n * LANES);
}
{% endcall %}

{% call each_result("vec") %}
vec v = result;
{{ epilogue.statements | join("\n") }}
store_within(y + row * Y_ROW, column, COLUMNS, v);
{% endcall %}
