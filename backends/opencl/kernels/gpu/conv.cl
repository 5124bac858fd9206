// Convolution as an implicit matrix product: a row is an output pixel, and the batch is the groups.
//   x  [BATCH][channel][IN_H][IN_W], with strides X_IMAGE, X_CHANNEL, X_LINE and X_PIXEL
//   w  [group][KERNEL_H][KERNEL_W][INPUTS][COLUMNS]
//   y  [BATCH][OUT_H][OUT_W] pixels of [group][COLUMNS], Y_ROW apart
{% from "indexing.cl" import offset %}
{% set left_along_depth, right_along_depth = X_CHANNEL == 1, false %}
{% set left %}
const int tap = k / INPUTS, channel = batch * INPUTS + k % INPUTS;
const int line = m / OUT_W % OUT_H * STRIDE_H - PAD_H + tap / KERNEL_W * DILATION_H;
const int pixel = m % OUT_W * STRIDE_W - PAD_W + tap % KERNEL_W * DILATION_W;
if ((uint)line < IN_H && (uint)pixel < IN_W)
    value = x[m / (OUT_H * OUT_W) * X_IMAGE + channel * X_CHANNEL + line * X_LINE + pixel * X_PIXEL];
{% endset %}
{% set right %}
value = w[(batch * DEPTH + k) * COLUMNS + n];
{% endset %}
{% set place %}
{% if scatter %}
const int row = {{ scatter.first }} + {{ offset("m", (BATCH, OUT_H, OUT_W), scatter.strides) }};
{% else %}
const int row = m;
{% endif %}
const int column = batch * COLUMNS + n;
__global float *out = y + row * Y_ROW + column;
{% endset %}
{% include "gpu/product.cl" %}
