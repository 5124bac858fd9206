// An item is one head of keys, for a tile of tokens. Its queries are all that share that head.
//
// Positions come in segments, whose partial results are joined in order: here, or by join.cl if
// each segment has a tile of its own. Within a segment, the softmax runs along spans. Both begin at
// fixed positions, and what a query may not see adds exactly 0, so no result depends on its tile.
enum { SHARING = HEADS / KV_HEADS, SPAN = 4 * MAX(LANES, 16), BLOCKS = SPAN / BLOCK_TOKENS, LINE = 64 / sizeof(cached) };
enum { QUERIES = TILE_TOKENS * SHARING + MANY, FEW = SHARING % MANY ? SHARING % MANY : MANY };
enum { VECTORS = HEAD_WIDTH / LANES, ACROSS = VECTORS % 4 ? 2 : 4 };
const int number = item / KV_HEADS, head = item % KV_HEADS;
const Tile tile = ((__global const Tile *)(step + header(step)->tiles))[number];
const Token token = tokens(step)[tile.first];
const int queries = tile.count * SHARING, padded = queries + MANY - 1, end = token.position + tile.count;

union { vec all[VECTORS]; float lane[HEAD_WIDTH]; } scaled[QUERIES];
Partial running[QUERIES], whole[QUERIES];
for (int i = 0; i < padded; i++) {
    const int own = MIN(i, queries - 1);
    __global const float *query = q + ((tile.first + own / SHARING) * HEADS + head * SHARING + own % SHARING) * HEAD_WIDTH;
    UNROLL for (int v = 0; v < VECTORS; v++) scaled[i].all[v] = load(query + v * LANES) * *scale;
    clear(whole + i);
}

for (int segment = MAX(0, tile.segment); segment * SEGMENT < end; segment++) {
    for (int i = 0; i < padded; i++) clear(running + i);
    for (int start = segment * SEGMENT; start < MIN(end, (segment + 1) * SEGMENT); start += SPAN) {
        __global const cached *keys[2 * BLOCKS];  // of this span and the next
        UNROLL for (int b = 0; b < 2 * BLOCKS; b++)
            keys[b] = cache + keys_at(step[token.blocks + MIN(start / BLOCK_TOKENS + b, (end - 1) / BLOCK_TOKENS)], head);
        for (int first = 0; first < queries; first += MANY) {
{% for count in ("FEW", "MANY") %}
            {{ "if (queries - first <= FEW)" if loop.first else "else" }} {
                enum { COUNT = {{ count }} };
                {% filter indent(16) %}{% include "decoder/cpu/span.cl" %}{% endfilter %}

            }
{% endfor %}
        }
    }
    if (tile.segment >= 0) {
        for (int i = 0; i < SHARING; i++) ((__global Partial *)partials)[number * HEADS + head * SHARING + i] = running[i];
        return;
    }
    for (int i = 0; i < queries; i++) extend(whole + i, running + i);
}
for (int i = 0; i < queries; i++) store_head(y, tile.first + i / SHARING, head * SHARING + i % SHARING, whole + i);
