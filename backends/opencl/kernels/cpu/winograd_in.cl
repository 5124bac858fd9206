// Winograd's input transform. An item transforms EACH patches of the image x.
//   y  [SIDE][SIDE] planes, Y_PLANE apart, of [PATCHES] rows, Y_ROW apart
{% from "cpu/winograd.cl" import geometry, transform_input with context %}
{{ geometry() }}

ROLLED for (int patch = item * EACH; patch < MIN(PATCHES, (item + 1) * EACH); patch++) {
    {{ transform_input("store(y + point * Y_PLANE + patch * Y_ROW + channel, v);") | indent }}
}
