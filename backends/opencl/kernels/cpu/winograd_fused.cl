// All three stages of Winograd for one tile of patches, which so never leave this core's cache.
//   x, y  the images
//   w     [PANELS][SIDE][SIDE][CHANNELS][WIDTH], transformed
{% from "cpu/winograd.cl" import geometry, mend_patch, transform_input, transform_output with context %}
{% from "cpu/tile.cl" import multiply_add, prefetch %}
{{ geometry() }}
enum { WIDTH = TILE_VECTORS * LANES, AHEAD = WIDTH, VECTORS = CEIL_DIV(CHANNELS, LANES) };
const int first = item * TILE_ROWS, count = MIN(TILE_ROWS, PATCHES - first);

// Rows of an odd number of vectors keep the points of a patch in different cache sets.
lanes spread[SIDE * SIDE][TILE_ROWS * VECTORS | 1];
vec products[SIDE * SIDE][TILE_ROWS * TILE_VECTORS | 1];
vec sizes[TILE_ROWS][PATCH * PATCH] = {0};

ROLLED for (int m = 0; m < TILE_ROWS; m++) {
    const int patch = first + MIN(m, count - 1);
    {{ transform_input("spread[point][m * VECTORS + channel / LANES].all = v;") | indent }}
}

__global const float *ahead = w + 8 * WIDTH;
ROLLED for (int start = 0; start < COLUMNS; start += WIDTH) {
    ROLLED for (int point = 0; point < SIDE * SIDE; point++) {
        vec sums[TILE_ROWS][TILE_VECTORS];
        UNROLL for (int m = 0; m < TILE_ROWS; m++)
            UNROLL for (int n = 0; n < TILE_VECTORS; n++) sums[m][n] = 0.0f;
        const float *rows = (const float *)spread[point];
        ROLLED for (long k = 0; k < CHANNELS; k++, w += WIDTH) {
            {{ prefetch("ahead") | indent(12) }}
            {{ multiply_add("rows[m * VECTORS * LANES + k]", "w") | indent(12) }}
        }
        UNROLL for (int m = 0; m < TILE_ROWS; m++)
            UNROLL for (int n = 0; n < TILE_VECTORS; n++) products[point][m * TILE_VECTORS + n] = sums[m][n];
    }
    ROLLED for (int m = 0; m < count; m++) {
        const int patch = first + m;
        {{ transform_output("products[point][m * TILE_VECTORS + (column - start) / LANES]", "start", "MIN(COLUMNS, start + WIDTH)", sizes="sizes[m]") | indent(8) }}
    }
}

ROLLED for (int m = 0; m < count; m++) {
    const int patch = first + m;
    {{ mend_patch("sizes[m]", "x", "X_ROW") | indent }}
}
