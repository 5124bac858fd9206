
// A tile of rows times a panel of weights, with the sums in registers. Every product calls it.
// Each sum runs over k in order however many rows there are, so no row depends on its company.
// Into the second-level cache, which can wait for more lines at once than the first.
#define fetch(p) __builtin_prefetch((const void *)(size_t)(p), 0, 2)
// One row reads so fast that the processor's own prefetcher does better alone.
HELPER void fetch_ahead(__global const uchar *weights, int rows) { if (rows > 1) fetch(weights + 3072); }
// With `rows` as its bound, the loop would be unrolled before that is known, and only in part.
#define EACH_ROW UNROLL for (int r = 0; r < TILE_ROWS; r++) if (r < rows)

{% if weight_type == "int8" %}
// The activations are 16-bit integers, with a scale for each row and group: see prepare.cl.
typedef char weight_pairs __attribute__((ext_vector_type(2 * LANES)));
HELPER ivec widened(__global const uchar *p) { return AS(ivec, CONVERT(*(__global const weight_pairs *)p, shorts)); }

HELPER void multiply_tile(const int rows, __global const float *x, __global const uchar *w, int depth, vec (*sums)[2]) {
    EACH_ROW sums[r][0] = sums[r][1] = 0.0f;
    ROLLED for (int group = 0; group < depth / GROUP; group++, x += CODED_GROUP, w += GROUP_BYTES) {
        ivec dots[TILE_ROWS][2];
        EACH_ROW dots[r][0] = dots[r][1] = 0;
        _Pragma("unroll 2") for (int pair = 0; pair < GROUP / 2; pair++) {
            __global const uchar *pairs = w + pair * 4 * SIDE;
            fetch_ahead(pairs, rows);
            const ivec left = widened(pairs), right = widened(pairs + 2 * SIDE);
            EACH_ROW {
                const ivec a = ((__global const int *)x)[r * GROUP / 2 + pair];
                dots[r][0] = dot_shorts(dots[r][0], a, left);
                dots[r][1] = dot_shorts(dots[r][1], a, right);
            }
        }
        fetch_ahead(w + GROUP * 2 * SIDE, rows);
        const ivec scales = load_ints((__global const int *)(w + GROUP * 2 * SIDE));
        EACH_ROW {
            const float scale = x[CODED_SCALES + r];
            sums[r][0] += CONVERT(dots[r][0], vec) * (low_bf16(scales) * scale);
            sums[r][1] += CONVERT(dots[r][1], vec) * (high_bf16(scales) * scale);
        }
    }
}
{% else %}
HELPER void multiply_tile(const int rows, __global const float *x, __global const uchar *w, int depth, vec (*sums)[2]) {
    vec totals[TILE_ROWS][2];
    EACH_ROW totals[r][0] = totals[r][1] = 0.0f;
    ROLLED for (int group = 0; group < depth / GROUP; group++, x += TILE_ROWS * GROUP) {
        _Pragma("unroll 2") for (int k = 0; k < GROUP; k++, w += GROUP_BYTES / GROUP) {
            UNROLL for (int line = 0; line < GROUP_BYTES / GROUP; line += 64) fetch_ahead(w + line, rows);
{% if weight_type == "bf16" %}
            const ivec words = *(__global const ivec *)w;
            const vec left = low_bf16(words), right = high_bf16(words);
{% elif weight_type == "fp16" %}
            const vec left = load_fp16((__global const ushort *)w), right = load_fp16((__global const ushort *)w + SIDE);
{% else %}
            const vec left = load((__global const float *)w), right = load((__global const float *)w + SIDE);
{% endif %}
            EACH_ROW {
                totals[r][0] += x[r * GROUP + k] * left;
                totals[r][1] += x[r * GROUP + k] * right;
            }
        }
    }
    EACH_ROW sums[r][0] = totals[r][0], sums[r][1] = totals[r][1];
}
{% endif %}

WIDE __attribute__((noinline)) void multiply(int rows, __global const float *x, __global const uchar *w, int depth, vec (*restrict sums)[2]) {
    switch (rows) {
{% for rows in range(1, sizes.TILE_ROWS + 1) %}
    case {{ rows }}: multiply_tile({{ rows }}, x, w, depth, sums); break;
{% endfor %}
    }
}
