// A work-group is one panel for a tile of rows. Neighbouring items read neighbouring weights, and
// each slice of the group takes every SLICES-th run of k, so that one row still occupies many items.
// The slices' sums are added in order.
enum { RUN = 8 };
__local float activations[TILE_ROWS][SLICES * RUN], partial[SLICES][2][SIDE];
const int own = get_local_id(0), lane = own % SIDE, slice = own / SIDE;
const int panel = get_group_id(0) % PANELS, first = get_group_id(0) / PANELS * TILE_ROWS;
const int rows = MIN(TILE_ROWS, *count - first);
__global const uchar *packed = w + panel * panel_bytes(DEPTH);

float sums[TILE_ROWS][2];
UNROLL for (int r = 0; r < TILE_ROWS; r++) sums[r][0] = sums[r][1] = 0.0f;
for (int start = 0; start < DEPTH; start += SLICES * RUN) {
    for (int i = own; i < TILE_ROWS * SLICES * RUN; i += SLICES * SIDE) {
        const int r = i / (SLICES * RUN), k = i % (SLICES * RUN);
        activations[r][k] = r < rows ? x[at(first + r, start + k, DEPTH)] : 0.0f;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLL for (int i = 0; i < RUN; i++) {
        const int k = slice * RUN + i;
        const float left = weight_of(packed, start + k, 0, lane), right = weight_of(packed, start + k, 1, lane);
        UNROLL for (int r = 0; r < TILE_ROWS; r++) {
            sums[r][0] += activations[r][k] * left;
            sums[r][1] += activations[r][k] * right;
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}

for (int r = 0; r < rows; r++) {
    partial[slice][0][lane] = sums[r][0];
    partial[slice][1][lane] = sums[r][1];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (slice == 0) {
        const int row = first + r;
        float left = 0.0f, right = 0.0f;
        for (int i = 0; i < SLICES; i++) left += partial[i][0][lane], right += partial[i][1][lane];
        {% filter indent(8) %}{% include "decoder/finish.cl" %}{% endfilter %}

    }
    barrier(CLK_LOCAL_MEM_FENCE);
}
