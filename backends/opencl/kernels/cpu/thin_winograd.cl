// thin.cl for a tall kernel at a stride of two, with Winograd's F(3, 4) down the image.
// The even and the odd lines each meet four taps at a stride of one, so three lines of the output
// take 2 x 6 lines of products instead of 3 x KERNEL_H. An item computes three lines.
//   x  [BATCH][PADDED_H][PADDED_W][CHANNELS]
//   w  [panel][SIDE][even, odd][KERNEL_W][CHANNELS][WIDTH], transformed
//   y  [BATCH][OUT_H][OUT_W] pixels of COLUMNS, Y_ROW apart
{% from "cpu/winograd.cl" import spread, gather with context %}
{% from "cpu/outliers.cl" import finish_and_measure, mend with context %}
{% from "cpu/tile.cl" import multiply_add %}
enum {
    WIDTH = TILE_VECTORS * LANES,
    RUN = KERNEL_W * CHANNELS,
    LINE = PADDED_W * CHANNELS,
    DOWN = CEIL_DIV(OUT_H, PATCH),
};
const int top = item % DOWN * PATCH;
__global const float *source = x + (long)(item / DOWN * PADDED_H + 2 * top) * LINE;

vec lines[SIDE][2][CEIL_DIV(LINE, LANES)];
ROLLED for (int odd = 0; odd < 2; odd++)
    ROLLED for (int i = 0; i < LINE; i += LANES) {
        {{ spread("load(source + (2 * %d + odd) * LINE + i)") | indent(8) }}
        UNROLL for (int point = 0; point < SIDE; point++) lines[point][odd][i / LANES] = t[point];
    }

ROLLED for (int next = 0; next < OUT_W; next += TILE_ROWS) {
    const int first = MIN(next, OUT_W - TILE_ROWS);
    vec sizes[TILE_ROWS][PATCH] = {0};

    ROLLED for (int start = 0; start < COLUMNS; start += WIDTH) {
        __global const float *right = w + start * (SIDE * 2 * RUN);
        vec products[SIDE][TILE_ROWS][TILE_VECTORS];

        ROLLED for (int point = 0; point < SIDE; point++) {
            vec sums[TILE_ROWS][TILE_VECTORS];
            UNROLL for (int m = 0; m < TILE_ROWS; m++)
                UNROLL for (int n = 0; n < TILE_VECTORS; n++) sums[m][n] = 0.0f;
            ROLLED for (int odd = 0; odd < 2; odd++) {
                const float *left = (const float *)lines[point][odd] + first * STRIDE_W * CHANNELS;
                ROLLED for (long k = 0; k < RUN; k++, right += WIDTH) {
                    {{ multiply_add("left[m * STRIDE_W * CHANNELS + k]", "right") | indent(16) }}
                }
            }
            UNROLL for (int m = 0; m < TILE_ROWS; m++)
                UNROLL for (int n = 0; n < TILE_VECTORS; n++) products[point][m][n] = sums[m][n];
        }

        ROLLED for (int m = 0; m < TILE_ROWS; m++)
            UNROLL for (int n = 0; n < TILE_VECTORS; n++) {
                const long column = start + n * LANES;
                if (COLUMNS % WIDTH && column >= COLUMNS) continue;
                {{ gather("products[%d][m][n]") | indent(12) }}
                UNROLL for (int i = 0; i < PATCH; i++) {
                    const long row = (item / DOWN * OUT_H + top + i) * OUT_W + first + m;
                    vec v = t[i];
                    if (OUT_H % PATCH && top + i >= OUT_H) {
                        sizes[m][i] += absolute(v);  // an outlier in a line that no window covers shows only here
                        continue;
                    }
                    {{ finish_and_measure("sizes[m][i]") | indent(20) }}
                    store_within(y + row * Y_ROW, column, COLUMNS, v);
                }
            }
    }

    ROLLED for (int m = 0; m < TILE_ROWS; m++) {
        {% call mend("sizes[m]", "PATCH", "source", "(2 * SIDE)", "PADDED_W", "CHANNELS") %}
        const bool exists = OUT_H % PATCH == 0 || top + p < OUT_H;
        const int line = 2 * p, pixel = (first + m) * STRIDE_W;
        const long row = (item / DOWN * OUT_H + top + p) * OUT_W + first + m;
        {% endcall %}

    }
}
