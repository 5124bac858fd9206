// A layer of bytes or halves. Each group is a matrix product whose rows are the output's pixels.
//   x        the image, with `strides` between the windows of `pixels`, and CHANNELS between groups
//   offsets  [word], from a window's corner
//   w        [word][WIDTH], a word of weights in each
//   bounds   [group][PANELS][length of chain], the first word of each stretch
//   y        [ROWS] pixels of [group][COLUMNS], Y_ROW apart
{% from "indexing.cl" import offset %}
{% from "cpu/tile.cl" import each_tile %}
{% from "quantized/chain.cl" import add_chain with context %}
{% from "quantized/finish.cl" import real with context %}
{% call each_tile(ROWS_FIRST, "ivec") %}
__global const {{ "ushort" if halves else "uchar" }} *corners[TILE_ROWS];
UNROLL for (int m = 0; m < TILE_ROWS; m++)
    corners[m] = x + batch * CHANNELS + {{ offset("(uint)(first_row + m)", pixels, strides) }};

__global const int *stretch = bounds + (batch * PANELS + panel) * {{ chains | length }};
long word = stretch[0];
__global const int *right = w + word * WIDTH;
{% if not ROWS_FIRST %}
const long words = stretch[{{ chains | length }}] - word;
__global const int *ahead = right + words * WIDTH + tile % TILES_IN_A_ROW * words * AHEAD;
{% endif %}

{% for length in chains %}
ROLLED for (const long end = stretch[{{ loop.index }}]; word < end; word += {{ length }}, right += {{ length }} * WIDTH) {
{% if not ROWS_FIRST %}
    UNROLL for (int i = 0; i < {{ length }} * AHEAD; i += 16) __builtin_prefetch((const void *)(size_t)(ahead + i), 0, 2);
    ahead += {{ length }} * AHEAD;
{% endif %}
    {{ add_chain(length, "TILE_ROWS", "corners[m]") | indent }}
}
{% endfor %}

ivec results[TILE_ROWS][TILE_VECTORS];  // a copy, since an array that is indexed at run time leaves the registers
UNROLL for (int m = 0; m < TILE_ROWS; m++)
    UNROLL for (int n = 0; n < TILE_VECTORS; n++) results[m][n] = sums[m][n];
{{ "UNROLL" if epilogue.is_inline and not COLUMNS % LANES else "ROLLED" }} for (int m = 0; m < TILE_ROWS; m++)
    UNROLL for (int n = 0; n < TILE_VECTORS; n++) {
        const int own_column = panel * WIDTH + n * LANES;
        if (COLUMNS % WIDTH && own_column >= COLUMNS) continue;
        const long row = first_row + m, column = batch * COLUMNS + own_column;
        {{ real("results[m][n]") | indent(8) }}
        {{ result.write("store_within", "y + row * Y_ROW + batch * COLUMNS, own_column, COLUMNS") }}
    }
{% endcall %}
