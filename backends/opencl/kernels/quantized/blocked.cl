// A layer of bytes on a GPU. The batch is the groups, and the depth counts words.
//   x        the image, with `strides` between the windows of `pixels`, and CHANNELS between groups
//   offsets  [DEPTH], from a window's corner
//   w        [DEPTH][group][COLUMNS], a word of weights in each
//   y        [ROWS] pixels of [group][COLUMNS], Y_ROW apart
{% from "indexing.cl" import offset, run_at %}
{% from "quantized/finish.cl" import real with context %}
{% set left_along_depth, right_along_depth, stored, rows_first = true, false, "int", true %}
{% set left %}
value = as_int(vload4(0, x + batch * CHANNELS + {{ offset("m", pixels, strides) }} + offsets[k]));
{% endset %}
{% set right %}
value = {{ run_at("w", "(k * PRODUCTS + batch) * COLUMNS + n", stored, RIGHT_RUN) }};
{% endset %}
{% set finish %}
const int row = m, column = batch * COLUMNS + n;
{{ real("sum") }}
{{ result.write("store", "y + row * Y_ROW + column") }}
{% endset %}
{% include "gpu/product.cl" %}
