// A token's column of the embedding, which is packed as a product's weights are, since it may be one.
const int row = item / PIECES, first = item % PIECES * (WIDTH / PIECES);
if (row >= header(step)->tokens) return;
const Token token = tokens(step)[row];
__global const uchar *panel = w + token.id / (2 * SIDE) * panel_bytes(WIDTH);
for (int k = first; k < first + WIDTH / PIECES; k++) {
    float value = weight_of(panel, k, token.id / SIDE % 2, token.id % SIDE);
{% if has_positions %}
    value += positions[(long)token.position * WIDTH + k];
{% endif %}
    y[at(row, k, WIDTH)] = value;
}
