// y = a @ w, for a batch of matrices.
//   a  [batch][ROWS][DEPTH], with strides A_ROW and A_DEPTH
//   w  [batch][PANELS][DEPTH][WIDTH], with strides W_PANEL, W_DEPTH and 1
//   y  [batch][ROWS][COLUMNS], with strides Y_ROW and 1
{% from "indexing.cl" import offset %}
{% from "cpu/tile.cl" import each_tile, multiply_add, prefetch, finish %}
{% call each_tile(ROWS_FIRST) %}
__global const float *left = a + {{ offset("batch", a.shape[:-2], a.strides) }} + first_row * A_ROW;
__global const float *right = w + {{ offset("batch", w.shape[:-2], w.strides) }} + (long)panel * W_PANEL;
__global const float *ahead = right + W_PANEL + tile % TILES_IN_A_ROW * DEPTH * AHEAD;

ROLLED for (long k = 0; k < DEPTH; k++) {
{% if packed and not ROWS_FIRST %}
    {{ prefetch("ahead") | indent }}
{% endif %}
    {{ multiply_add("left[m * A_ROW + k * A_DEPTH]", "right + k * W_DEPTH") | indent }}
}

{% call finish(epilogue, COLUMNS % LANES) %}
const long row = batch * ROWS + first_row + m, column = own_column;
__global float *out = y + {{ offset("batch", y.shape[:-2], y.strides) }} + (long)(first_row + m) * Y_ROW;
{% endcall %}
{% endcall %}
