// y = a @ w, for a batch of matrices.
//   a  [batch][ROWS][DEPTH], with strides A_ROW and A_DEPTH
//   w  [batch][DEPTH][COLUMNS], with strides W_DEPTH and W_COLUMN
//   y  [batch][ROWS][COLUMNS], with strides Y_ROW and 1
{% from "indexing.cl" import offset, run_at %}
{% set left_along_depth, right_along_depth = A_DEPTH == 1, W_COLUMN != 1 %}
{% set stored, rows_first = "float", false %}
{% set left %}
value = {{ run_at("a", offset("batch", a.shape[:-2], a.strides) ~ " + m * A_ROW + k * A_DEPTH", stored, LEFT_RUN) }};
{% endset %}
{% set right %}
value = {{ run_at("w", offset("batch", w.shape[:-2], w.strides) ~ " + k * W_DEPTH + n * W_COLUMN", stored, RIGHT_RUN) }};
{% endset %}
{% set finish %}
const int row = batch * ROWS + m, column = n;
vec v = sum;
{{ epilogue.statements | join("\n") }}
y[(int)({{ offset("batch", y.shape[:-2], y.strides) }} + m * Y_ROW + n)] = v;
{% endset %}
{% include "gpu/product.cl" %}
