// Winograd's output transform, and the epilogue. An item finishes EACH patches of the image y.
//   x      [SIDE][SIDE] planes, X_PLANE apart, of [PATCHES] rows, X_ROW apart
//   image  the layer's input, with pixels IMAGE_ROW apart
{% from "cpu/winograd.cl" import geometry, mend_patch, transform_output with context %}
{{ geometry() }}

ROLLED for (int patch = item * EACH; patch < MIN(PATCHES, (item + 1) * EACH); patch++) {
    vec sizes[PATCH * PATCH] = {0};
    {{ transform_output("load(x + point * X_PLANE + patch * X_ROW + column)", 0, "COLUMNS") | indent }}
    {{ mend_patch("sizes", "image", "IMAGE_ROW") | indent }}
}
