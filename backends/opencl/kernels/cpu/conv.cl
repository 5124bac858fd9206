// Direct convolution. Each group is a matrix product whose rows are the output's pixels.
//   x      [BATCH][IN_H][IN_W] pixels of [group][CHANNELS], X_ROW apart
//   w      [group][PANELS][KERNEL_H][KERNEL_W][CHANNELS][WIDTH]
//   zeros  [CHANNELS], read in place of a pixel that lies in the padding
//   y      [BATCH][OUT_H][OUT_W] pixels of [group][COLUMNS], Y_ROW apart
{% from "cpu/scatter.cl" import output_row with context %}
{% from "cpu/tile.cl" import each_tile, multiply_add, prefetch, finish %}
{% call each_tile(ROWS_FIRST) %}
const int group = batch;
__global const float *right = w + (long)(group * PANELS + panel) * DEPTH * WIDTH;
__global const float *ahead = right + DEPTH * WIDTH + tile % TILES_IN_A_ROW * DEPTH * AHEAD;

int top[TILE_ROWS], left[TILE_ROWS], corner[TILE_ROWS];
UNROLL for (int m = 0; m < TILE_ROWS; m++) {
    const uint pixel = first_row + m;
    top[m] = pixel / OUT_W % OUT_H * STRIDE_H - PAD_H;
    left[m] = pixel % OUT_W * STRIDE_W - PAD_W;
    corner[m] = ((pixel / (OUT_H * OUT_W) * IN_H + top[m]) * IN_W + left[m]) * X_ROW + group * CHANNELS;
}

ROLLED for (int dy = 0; dy < KERNEL_H * DILATION_H; dy += DILATION_H)
ROLLED for (int dx = 0; dx < KERNEL_W * DILATION_W; dx += DILATION_W) {
    __global const float *taps[TILE_ROWS];
    UNROLL for (int m = 0; m < TILE_ROWS; m++) {
        taps[m] = x + corner[m] + (dy * IN_W + dx) * X_ROW;
{% if padded %}
        if ((uint)(top[m] + dy) >= IN_H | (uint)(left[m] + dx) >= IN_W) taps[m] = zeros;
{% endif %}
    }
    ROLLED for (long k = 0; k < CHANNELS; k++, right += WIDTH) {
        {{ prefetch("ahead") | indent(8) }}
        {{ multiply_add("taps[m][k]", "right") | indent(8) }}
    }
}

{% call finish(epilogue, COLUMNS % LANES) %}
const long row = {{ output_row("(first_row + m)") }};
const long column = group * COLUMNS + own_column;
__global float *out = y + row * Y_ROW + group * COLUMNS;
{% endcall %}
{% endcall %}
