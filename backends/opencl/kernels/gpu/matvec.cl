// y = a @ w, for matrices of few rows. The operands lie as in matmul.cl.
// A group takes ACROSS columns of one row. DOWN items share each column's depth, and then add up.
{% from "indexing.cl" import offset %}
enum { STRIPS = CEIL_DIV(COLUMNS, ACROSS) };
__local float sums[DOWN][ACROSS];

const int down = get_local_id(0) / ACROSS, across = get_local_id(0) % ACROSS;
const int row = get_group_id(0) / STRIPS, column = get_group_id(0) % STRIPS * ACROSS + across;
const int batch = row / ROWS, m = row % ROWS;
__global const float *left = a + {{ offset("batch", a.shape[:-2], a.strides) }} + m * A_ROW;
__global const float *right = w + {{ offset("batch", w.shape[:-2], w.strides) }};

float sum = 0.0f;
if (column < COLUMNS)
    UNROLL_BY_8 for (int k = down; k < DEPTH; k += DOWN)
        sum += left[k * A_DEPTH] * right[k * W_DEPTH + column * W_COLUMN];
sums[down][across] = sum;
barrier(CLK_LOCAL_MEM_FENCE);

if (down == 0 && column < COLUMNS) {
    vec v = 0.0f;
    for (int i = 0; i < DOWN; i++) v += sums[i][across];
{% for statement in epilogue.statements %}
    {{ statement }}
{% endfor %}
    y[{{ offset("batch", y.shape[:-2], y.strides) }} + m * Y_ROW + column] = v;
}
