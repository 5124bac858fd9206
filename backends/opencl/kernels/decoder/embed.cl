// A token's column of the embedding, which is packed as a product's weights are, since it may be one.
const int row = item / PIECES, first = item % PIECES * (WIDTH / PIECES);
if (row >= header(step)->tokens) return;
const Token token = tokens(step)[row];
{% if shard %}
// A word that another rank has counts as zeros.
const bool is_own = token.id >= {{ shard.words.start }} && token.id < {{ shard.words.stop }};
const int id = is_own ? token.id - {{ shard.words.start }} : 0;
{% else %}
const bool is_own = true;
const int id = token.id;
{% endif %}
__global const uchar *panel = w + id / (2 * SIDE) * panel_bytes(WIDTH);
for (int k = first; k < first + WIDTH / PIECES; k++) {
    float value = is_own ? weight_of(panel, k, id / SIDE % 2, id % SIDE) : 0;
{% if has_positions %}
    value += positions[(long)token.position * WIDTH + k];
{% endif %}
    y[at(row, k, WIDTH)] = value;
}
