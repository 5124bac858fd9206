// An item is one head of keys, for a tile of tokens. Its queries are all that share that head.
//
// The softmax runs along spans of positions that begin at multiples of SPAN, whichever tile a token
// is in. What a query may not see adds exactly 0, so its result does not depend on the tile.
enum { SHARING = HEADS / KV_HEADS, SPAN = 4 * MAX(LANES, 16), BLOCKS = SPAN / BLOCK_TOKENS, LINE = 64 / sizeof(cached) };
enum { QUERIES = TILE_TOKENS * SHARING + MANY, FEW = SHARING % MANY ? SHARING % MANY : MANY };
enum { VECTORS = HEAD_WIDTH / LANES, ACROSS = VECTORS % 4 ? 2 : 4 };
const Tile tile = ((__global const Tile *)(step + header(step)->tiles))[item / KV_HEADS];
const Token token = tokens(step)[tile.first];
const int head = item % KV_HEADS, queries = tile.count * SHARING, end = token.position + tile.count;

union { vec all[VECTORS]; float lane[HEAD_WIDTH]; } scaled[QUERIES];
vec mixed[QUERIES][VECTORS], totals[QUERIES];
float highest[QUERIES];
for (int i = 0; i < MIN(QUERIES, queries + MANY - 1); i++) {
    const int own = MIN(i, queries - 1);  // the last few are padding
    __global const float *query = q + ((tile.first + own / SHARING) * HEADS + head * SHARING + own % SHARING) * HEAD_WIDTH;
    UNROLL for (int v = 0; v < VECTORS; v++) scaled[i].all[v] = load(query + v * LANES) * *scale, mixed[i][v] = 0.0f;
    totals[i] = 0.0f;
    highest[i] = -FLT_MAX;
}

for (int start = 0; start < end; start += SPAN) {
    __global const cached *keys[2 * BLOCKS];  // of this span and the next
    UNROLL for (int b = 0; b < 2 * BLOCKS; b++)
        keys[b] = cache + keys_at(step[token.blocks + MIN(start / BLOCK_TOKENS + b, (end - 1) / BLOCK_TOKENS)], head);
    for (int first = 0; first < queries; first += MANY) {
{% for count in ("FEW", "MANY") %}
        {{ "if (queries - first <= FEW)" if loop.first else "else" }} {
            enum { COUNT = {{ count }} };
            {% filter indent(12) %}{% include "decoder/cpu/span.cl" %}{% endfilter %}

        }
{% endfor %}
    }
}

for (int i = 0; i < queries; i++) {
    const int row = tile.first + i / SHARING, column = (head * SHARING + i % SHARING) * TRUE_HEAD_WIDTH;
    const vec share = 1.0f / plus_of_lanes(totals[i]);
    UNROLL for (int d = 0; d < TRUE_HEAD_WIDTH; d += LANES) {
        const lanes result = {mixed[i][d / LANES] * share};
        if (TRUE_HEAD_WIDTH % LANES == 0) store(y + at(row, column + d, COLUMNS), result.all);
        else for (int j = 0; j < MIN(LANES, TRUE_HEAD_WIDTH - d); j++) y[at(row, column + d + j, COLUMNS)] = result.lane[j];
    }
    if (column == 0) for (int j = HEADS * TRUE_HEAD_WIDTH; j < COLUMNS; j++) y[at(row, j, COLUMNS)] = 0.0f;
}
