// The maximum, the mean or the p-norm of each window. An item computes EACH output pixels,
// or on a GPU one of a pixel's PARTS, so that neighbouring items load neighbouring channels.
//   x  [BATCH][IN_H][IN_W] pixels of CHANNELS, X_ROW apart
//   y  [BATCH][OUT_H][OUT_W] pixels of CHANNELS, Y_ROW apart
{% from "window.cl" import each_window, each_tap with context %}
{% call each_window() %}
for (int channel = part * LANES; channel < CHANNELS; channel += PARTS * LANES) {
    vec v = {{ lowest if op == "MaxPool" else "0.0f" }};
    {% call each_tap() %}
    const vec tap = {{ source.read("load", "image + at * X_ROW + channel") }};
{% if op == "MaxPool" %}
    v = {{ "MAX(tap, v)" if skips_nan else "MAX(v, tap)" }};
{% elif op == "AveragePool" %}
    v += tap;
{% else %}
    v += vpow(absolute(tap), (vec){{ power }});
{% endif %}
    {% endcall %}
{% if op == "AveragePool" %}
    v /= (float)count;
{% elif op == "LpPool" %}
    v = vpow(v, (vec)(1.0f / {{ power }}));
{% endif %}
    {{ result.write("store_within", "y + pixel * Y_ROW, channel, CHANNELS") }}
}
{% endcall %}
