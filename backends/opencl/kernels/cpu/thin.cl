// Convolution over a padded image of few channels. A tile lies within one line of the output.
//   x  [BATCH][PADDED_H][PADDED_W][CHANNELS]
//   w  [PANELS][KERNEL_H][KERNEL_W][CHANNELS][WIDTH]
//   y  [BATCH][OUT_H][OUT_W] pixels of COLUMNS, Y_ROW apart
{% from "cpu/tile.cl" import each_tile, multiply_add, finish %}
enum { RUN = KERNEL_W * CHANNELS, ACROSS = CEIL_DIV(OUT_W, TILE_ROWS) };

{% call each_tile(ROWS_FIRST) %}
const int line = tile / ACROSS, first_x = MIN(tile % ACROSS * TILE_ROWS, OUT_W - TILE_ROWS);
const int top = line / OUT_H * PADDED_H + line % OUT_H * STRIDE_H;
__global const float *left = x + (top * PADDED_W + first_x * STRIDE_W) * CHANNELS;
__global const float *right = w + panel * (KERNEL_H * RUN * WIDTH);

ROLLED for (int ky = 0; ky < KERNEL_H; ky++, left += DILATION_H * PADDED_W * CHANNELS)
    ROLLED for (long k = 0; k < RUN; k++, right += WIDTH) {
        {{ multiply_add("left[m * STRIDE_W * CHANNELS + k]", "right") | indent(8) }}
    }

{% call finish(epilogue, COLUMNS % LANES) %}
const long row = line * OUT_W + first_x + m, column = own_column;
__global float *out = y + row * Y_ROW;
{% endcall %}
{% endcall %}
