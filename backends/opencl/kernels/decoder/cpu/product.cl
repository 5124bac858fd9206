// An item is one panel for a band of rows. The panel stays in the cache while the band's tiles pass.
const int panel = item % PANELS, first = item / PANELS * BAND_ROWS, lane = 0;
const int end = MIN(first + BAND_ROWS, *count);
for (int tile = first; tile < end; tile += TILE_ROWS) {
    const int rows = MIN(TILE_ROWS, end - tile);
    vec sums[TILE_ROWS][2];
    multiply(rows, x + tile / TILE_ROWS * (DEPTH / GROUP * X_GROUP), w + panel * panel_bytes(DEPTH), DEPTH, sums);
    for (int row = tile; row < tile + rows; row++) {
        vec left = sums[row - tile][0], right = sums[row - tile][1];
        {% filter indent(8) %}{% include "decoder/finish.cl" %}{% endfilter %}

    }
}
