// The maximum, the mean or the p-norm of each window. An item computes EACH output pixels,
// or on a GPU one of a pixel's PARTS, so that neighbouring items load neighbouring channels.
//   x  [BATCH][IN_H][IN_W] pixels of CHANNELS, X_ROW apart
//   y  [BATCH][OUT_H][OUT_W] pixels of CHANNELS, Y_ROW apart
const int first = item / PARTS * EACH, part = item % PARTS;
for (int pixel = first; pixel < MIN(BATCH * OUT_H * OUT_W, first + EACH); pixel++) {
    const int top = pixel / OUT_W % OUT_H * STRIDE_H - PAD_H, left = pixel % OUT_W * STRIDE_W - PAD_W;
    __global const float *image = x + pixel / (OUT_H * OUT_W) * (IN_H * IN_W * X_ROW);

    // The taps that fall inside the image.
    const int first_y = CEIL_DIV(MAX(0, -top), DILATION_H), first_x = CEIL_DIV(MAX(0, -left), DILATION_W);
    const int end_y = MIN(KERNEL_H, CEIL_DIV(IN_H - top, DILATION_H));
    const int end_x = MIN(KERNEL_W, CEIL_DIV(IN_W - left, DILATION_W));
{% if count_padding %}
    const int count = KERNEL_H * KERNEL_W;
{% elif op == "AveragePool" %}
    const int count = (end_y - first_y) * (end_x - first_x);
{% endif %}

    for (int channel = part * LANES; channel < CHANNELS; channel += PARTS * LANES) {
        vec v = {{ "-INFINITY" if op == "MaxPool" else "0.0f" }};
        for (int ky = first_y; ky < end_y; ky++)
            for (int kx = first_x; kx < end_x; kx++) {
                const int at = (top + ky * DILATION_H) * IN_W + left + kx * DILATION_W;
                const vec tap = load(image + at * X_ROW + channel);
{% if op == "MaxPool" %}
                v = MAX(tap, v);
{% elif op == "AveragePool" %}
                v += tap;
{% else %}
                v += vpow(absolute(tap), (vec){{ power }});
{% endif %}
            }
{% if op == "AveragePool" %}
        v /= (float)count;
{% elif op == "LpPool" %}
        v = vpow(v, (vec)(1.0f / {{ power }}));
{% endif %}
        store_within(y + pixel * Y_ROW, channel, CHANNELS, v);
    }
}
