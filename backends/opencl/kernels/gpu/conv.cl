// Convolution as an implicit matrix product: a row is an output pixel, and the batch is the groups.
//   x  [BATCH][channel][IN_H][IN_W], with strides X_IMAGE, X_CHANNEL, X_LINE and X_PIXEL
//   w  [group][KERNEL_H][KERNEL_W][INPUTS][COLUMNS]
//   y  [BATCH][OUT_H][OUT_W] pixels of [group][COLUMNS], Y_ROW apart
// With bytes, a channel is a word of four, and the padding is the word FILLER.
{% from "indexing.cl" import offset, run_at %}
{% from "quantized/finish.cl" import real with context %}
{% set left_along_depth, right_along_depth, rows_first = X_CHANNEL == 1, false, true %}
{% set left %}
const uint tap = k / INPUTS;
const int channel = batch * INPUTS + k % INPUTS, image = m / (OUT_H * OUT_W);
const int y_at = m / OUT_W % OUT_H * STRIDE_H + tap / KERNEL_W * DILATION_H - PAD_H;
const int x_at = m % OUT_W * STRIDE_W + tap % KERNEL_W * DILATION_W - PAD_W;
{% if stored == "int" %}
value = FILLER;
{% endif %}
if ((uint)y_at < IN_H && (uint)x_at < IN_W)
    value = {{ run_at("x", "image * X_IMAGE + channel * X_CHANNEL + y_at * X_LINE + x_at * X_PIXEL", stored, LEFT_RUN) }};
{% endset %}
{% set right %}
value = {{ run_at("w", "(batch * DEPTH + k) * COLUMNS + n", stored, RIGHT_RUN) }};
{% endset %}
{% set finish %}
{% if scatter %}
const int row = {{ scatter.first }} + {{ offset("m", (BATCH, OUT_H, OUT_W), scatter.strides) }};
{% else %}
const int row = m;
{% endif %}
const int column = batch * COLUMNS + n;
{% if stored == "int" %}
{{ real("sum") }}
{% else %}
vec v = sum;
{{ epilogue.statements | join("\n") }}
{% endif %}
{{ result.write("store", "y + row * Y_ROW + column") }}
{% endset %}
{% include "gpu/product.cl" %}
