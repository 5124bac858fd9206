// Depthwise convolution. An item computes EACH lines of the output, PIXELS at a time.
//   x  [BATCH][IN_H][IN_W] pixels of CHANNELS, X_ROW apart
//   w  [KERNEL_H][KERNEL_W][CHANNELS]
//   y  [BATCH][OUT_H][OUT_W] pixels of CHANNELS, Y_ROW apart
{% from "cpu/scatter.cl" import output_row with context %}
{% macro add_taps(tap) -%}
{{ "UNROLL" if KERNEL_W <= 7 else "ROLLED" }} for (int kx = 0; kx < KERNEL_W; kx++) {
    const vec weight = load(w + (ky * KERNEL_W + kx) * CHANNELS + column);
    UNROLL for (int m = 0; m < PIXELS; m++) {
        const long at = m * STRIDE_W + kx * DILATION_W;
        sums[m] += weight * ({{ tap }});
    }
}
{%- endmacro %}
enum { SPAN = (PIXELS - 1) * STRIDE_W + (KERNEL_W - 1) * DILATION_W + 1 };

ROLLED for (int line = item * EACH; line < MIN(BATCH * OUT_H, (item + 1) * EACH); line++)
ROLLED for (int next = 0; next < OUT_W; next += PIXELS)
ROLLED for (long column = 0; column < CHANNELS; column += LANES) {
    const int first = MIN(next, OUT_W - PIXELS);  // the last pixels overlap those before
    const int top = line % OUT_H * STRIDE_H - PAD_H, left = first * STRIDE_W - PAD_W;
    vec sums[PIXELS];
    UNROLL for (int m = 0; m < PIXELS; m++) sums[m] = 0.0f;

    ROLLED for (int ky = 0; ky < KERNEL_H; ky++) {
        const int source = top + ky * DILATION_H;
        if ((uint)source >= IN_H) continue;
        __global const float *taps = x + ((line / OUT_H * IN_H + source) * IN_W + left) * X_ROW + column;
        if (left >= 0 && left + SPAN <= IN_W) {
            {{ add_taps("load(taps + at * X_ROW)") | indent(12) }}
        } else {
            {{ add_taps("(ulong)(left + at) < IN_W ? load(taps + at * X_ROW) : (vec)0.0f") | indent(12) }}
        }
    }

    UNROLL for (int m = 0; m < PIXELS; m++) {
        const long row = {{ output_row("(line * OUT_W + first + m)") }};
        vec v = sums[m];
{% for statement in epilogue.statements %}
        {{ statement }}
{% endfor %}
        store_within(y + row * Y_ROW, column, CHANNELS, v);
    }
}
