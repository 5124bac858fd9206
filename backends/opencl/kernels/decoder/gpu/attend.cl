// A work-group is one head of one token, with a softmax that runs along spans of TEAM positions.
// Each item scores one position of the span, and then mixes its own few columns of the values.
enum { EACH = CEIL_DIV(TRUE_HEAD_WIDTH, TEAM) };
__local float query[HEAD_WIDTH], scores[TEAM], shares[TEAM];
const int own = get_local_id(0), row = get_group_id(0) / HEADS, head = get_group_id(0) % HEADS;
const Token token = tokens(step)[row];
__global const int *blocks = step + token.blocks;
const int shared = head / (HEADS / KV_HEADS);
for (int d = own; d < HEAD_WIDTH; d += TEAM) query[d] = q[(row * HEADS + head) * HEAD_WIDTH + d] * *scale;
barrier(CLK_LOCAL_MEM_FENCE);

float highest = -FLT_MAX, total = 0.0f, mixed[EACH];
UNROLL for (int i = 0; i < EACH; i++) mixed[i] = 0.0f;
for (int start = 0; start <= token.position; start += TEAM) {
    const int seen = MIN(TEAM, token.position + 1 - start);
    float score = -INFINITY;
    if (own < seen) {
        const int position = start + own;
        __global const cached *key = cache + keys_at(blocks[position / BLOCK_TOKENS], shared) + position % BLOCK_TOKENS;
        score = 0.0f;
        for (int d = 0; d < HEAD_WIDTH; d++) score += query[d] * load_cached(key + d * BLOCK_TOKENS);
    }
    scores[own] = score;
    barrier(CLK_LOCAL_MEM_FENCE);
    float top = highest;
    for (int i = 0; i < seen; i++) top = MAX(top, scores[i]);
    shares[own] = vexp2_negative(score - top);
    barrier(CLK_LOCAL_MEM_FENCE);

    const float kept = vexp2_negative(highest - top);
    highest = top;
    total *= kept;
    UNROLL for (int i = 0; i < EACH; i++) mixed[i] *= kept;
    for (int position = start; position < start + seen; position++) {
        __global const cached *value = cache + keys_at(blocks[position / BLOCK_TOKENS], shared) + HEAD_SIZE + position % BLOCK_TOKENS * HEAD_WIDTH;
        total += shares[position - start];
        UNROLL for (int i = 0; i < EACH; i++)
            mixed[i] += shares[position - start] * load_cached(value + MIN(own + i * TEAM, HEAD_WIDTH - 1));
    }
}

UNROLL for (int i = 0; i < EACH; i++)
    if (own + i * TEAM < TRUE_HEAD_WIDTH) y[at(row, head * TRUE_HEAD_WIDTH + own + i * TEAM, COLUMNS)] = mixed[i] / total;
if (head == 0) for (int j = HEADS * TRUE_HEAD_WIDTH + own; j < COLUMNS; j += TEAM) y[at(row, j, COLUMNS)] = 0.0f;
