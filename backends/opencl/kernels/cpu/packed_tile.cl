{#
  A walk over tiles whose rows are counted at run time. An item takes one `panel`, and one of the
  equal blocks of at most BLOCK_ROWS. The caller multiplies `height` rows from `first_row` into
  `sums`, and they go to `results`. Lower tiles take what is left at the end. One may still read
  a row or two past those in use, for which the arena has room: see ROOM_ROWS.
#}
{% macro each_packed_tile(type) %}
enum { WIDTH = TILE_VECTORS * LANES };
const int rows = counts[COUNT] * ROWS_EACH, blocks = CEIL_DIV(rows, BLOCK_ROWS), all_tiles = CEIL_DIV(rows, TILE_ROWS);
const int panel = item % PANELS, block = item / PANELS;
const int first_tile = all_tiles * block / blocks, tiles = all_tiles * (block + 1) / blocks - first_tile;
const int start = first_tile * TILE_ROWS, end = MIN(rows, start + tiles * TILE_ROWS);
const long step = CEIL_DIV(WIDTH, tiles);  // how far a tile prefetches at each step along the depth

{{ type }} results[BLOCK_ROWS][TILE_VECTORS];
ROLLED for (int tile = 0, first_row = start; first_row < end; tile++) {
{% for height in heights %}
    {{ "} else " if not loop.first }}{{ "if (end - first_row > %d) " % loop.nextitem if not loop.last }}{
        {{ type }} sums[{{ height }}][TILE_VECTORS] = {0};
        {{ caller(height) | trim | indent(8) }}
        UNROLL for (int m = 0; m < {{ height }}; m++)
            UNROLL for (int n = 0; n < TILE_VECTORS; n++) results[first_row - start + m][n] = sums[m][n];
        first_row += {{ height }};
{% endfor %}
    }
}
{% endmacro %}

{# Where a tile starts to prefetch. Several share the next panel. One alone only keeps ahead of itself. #}
{% macro lead(depth) %}(tiles > 1 ? {{ depth }} * (WIDTH + tile * step) : 256){% endmacro %}

{# Runs the caller for each vector `result` of the block, at (`row`, `column`). #}
{% macro each_result(type) %}
ROLLED for (long row = start; row < end; row++)
    UNROLL for (int n = 0; n < TILE_VECTORS; n++) {
        const int column = panel * WIDTH + n * LANES;
        if (COLUMNS % WIDTH && column >= COLUMNS) continue;
        const {{ type }} result = results[row - start][n];
        {{ caller() | trim | indent(8) }}
    }
{% endmacro %}
