// Convolution with few outputs in each group, such as depthwise. An item computes one channel of
// PIXELS neighbours in a line, and the next item the next channel.
//   x  [BATCH][channel][IN_H][IN_W], with strides X_IMAGE, X_CHANNEL, X_LINE and X_PIXEL
//   w  [KERNEL_H][KERNEL_W][INPUTS][CHANNELS], with OUTPUTS of those channels in each group
//   y  [BATCH][OUT_H][OUT_W] pixels of CHANNELS, Y_ROW apart
{% from "indexing.cl" import offset %}
enum { RUNS_IN_LINE = CEIL_DIV(OUT_W, PIXELS) };
const int column = item % CHANNELS, run = item / CHANNELS;
const int out_line = run / RUNS_IN_LINE, first = run % RUNS_IN_LINE * PIXELS;
__global const float *group = x + out_line / OUT_H * X_IMAGE + column / OUTPUTS * INPUTS * X_CHANNEL;

float sums[PIXELS];
UNROLL for (int i = 0; i < PIXELS; i++) sums[i] = 0.0f;

for (int ky = 0; ky < KERNEL_H; ky++) {
    const int line = out_line % OUT_H * STRIDE_H - PAD_H + ky * DILATION_H;
    if ((uint)line >= IN_H) continue;
    for (int kx = 0; kx < KERNEL_W; kx++)
        for (int channel = 0; channel < INPUTS; channel++) {
            const float weight = w[((ky * KERNEL_W + kx) * INPUTS + channel) * CHANNELS + column];
            UNROLL for (int i = 0; i < PIXELS; i++) {
                const int pixel = (first + i) * STRIDE_W - PAD_W + kx * DILATION_W;
                if ((uint)pixel < IN_W)
                    sums[i] += weight * group[channel * X_CHANNEL + line * X_LINE + pixel * X_PIXEL];
            }
        }
}

UNROLL for (int i = 0; i < PIXELS; i++) {
    if (first + i >= OUT_W) continue;
    const int m = out_line * OUT_W + first + i;
{% if scatter %}
    const int row = {{ scatter.first }} + {{ offset("m", (BATCH, OUT_H, OUT_W), scatter.strides) }};
{% else %}
    const int row = m;
{% endif %}
    vec v = sums[i];
{% for statement in epilogue.statements %}
    {{ statement }}
{% endfor %}
    y[row * Y_ROW + column] = v;
}
