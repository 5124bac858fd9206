// COUNT queries from `first` attend to the span at `start`. The keys fetch the values, and those the next keys.
const int seen = MIN(SPAN, token.position + (MIN(first + COUNT, queries) - 1) / SHARING + 1 - start);
if (seen <= 0) continue;
union { vec all[SPAN / LANES]; float lane[SPAN]; } shares[COUNT];
UNROLL for (int part = 0; part < SPAN; part += 4 * LANES) {
    vec sums[COUNT][4];
    UNROLL for (int i = 0; i < COUNT; i++) UNROLL for (int v = 0; v < 4; v++) sums[i][v] = 0.0f;
    if (part < seen) ROLLED for (int d = 0; d < HEAD_WIDTH; d++) {
        UNROLL for (int v = 0; v < 4; v++) {
            const int place = part + v * LANES;
            __global const cached *line = keys[place / BLOCK_TOKENS] + d * BLOCK_TOKENS + place % BLOCK_TOKENS;
            if (place % BLOCK_TOKENS == 0) fetch(line + HEAD_SIZE);
            const vec key = load_cached(line);
            UNROLL for (int i = 0; i < COUNT; i++) sums[i][v] += scaled[first + i].lane[d] * key;
        }
    }
    UNROLL for (int i = 0; i < COUNT; i++) UNROLL for (int v = 0; v < 4; v++) shares[i].all[part / LANES + v] = sums[i][v];
}

float kept[COUNT];  // how much the earlier spans still count
UNROLL for (int i = 0; i < COUNT; i++) {
    const int visible = token.position + (first + i) / SHARING + 1 - start;
    Partial *own = running + first + i;
    vec top = own->highest, sum = 0.0f;
    UNROLL for (int v = 0; v < SPAN / LANES; v++) {
        shares[i].all[v] = first_lanes(shares[i].all[v], MIN(visible, seen) - v * LANES, -INFINITY);
        top = MAX(top, shares[i].all[v]);
    }
    top = maximum_of_lanes(top);
    UNROLL for (int v = 0; v < SPAN / LANES; v++) sum += shares[i].all[v] = vexp2_negative(shares[i].all[v] - top);
    kept[i] = vexp2_negative(own->highest - top).s0;
    own->highest = top;
    own->totals = own->totals * kept[i] + sum;
}

ROLLED for (int part = 0; part < VECTORS; part += ACROSS) {
    vec sums[COUNT][ACROSS];
    UNROLL for (int i = 0; i < COUNT; i++) UNROLL for (int v = 0; v < ACROSS; v++) sums[i][v] = running[first + i].mixed[part + v] * kept[i];
    ROLLED for (int b = 0; b * BLOCK_TOKENS < seen; b++) {
        ROLLED for (int slot = 0; slot < MIN(BLOCK_TOKENS, seen - b * BLOCK_TOKENS); slot++) {
            UNROLL for (int v = 0; v < ACROSS; v++) {
                const int place = slot * HEAD_WIDTH + (part + v) * LANES;
                if (v * LANES % LINE == 0) fetch(keys[BLOCKS + b] + place);
                const vec value = load_cached(keys[b] + HEAD_SIZE + place);
                UNROLL for (int i = 0; i < COUNT; i++) sums[i][v] += shares[i].lane[b * BLOCK_TOKENS + slot] * value;
            }
        }
    }
    UNROLL for (int i = 0; i < COUNT; i++) UNROLL for (int v = 0; v < ACROSS; v++) running[first + i].mixed[part + v] = sums[i][v];
}
