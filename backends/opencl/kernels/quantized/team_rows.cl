// As rows.cl, on a GPU: a group takes one row, and its items share the columns.
const int member = get_local_id(0);
__global const float *line = x + (long)group_id * X_ROW;
__local int *sizes = (__local int *)shared;

// As integers, sizes are in the same order, with a NaN above them all.
int size = 0;
UNROLL_BY_8 for (int i = member; i < WIDTH; i += GROUP_ITEMS) size = max(size, as_int(absolute(line[i] * smoothing[i])));
sizes[member] = size;
barrier(CLK_LOCAL_MEM_FENCE);
UNROLL for (int i = 0; i < GROUP_ITEMS; i++) size = max(size, sizes[i]);

const float step = maximum(as_float(size) * {{ share }}, {{ least }}), inverse = 1.0f / step;
if (member == 0) steps[group_id] = step;
UNROLL_BY_8 for (int i = member; i < WIDTH; i += GROUP_ITEMS)
    store_bytes(y + (long)group_id * WIDTH + i, quantize(line[i] * smoothing[i] * inverse, 128));
