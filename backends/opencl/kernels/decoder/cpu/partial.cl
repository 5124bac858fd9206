
// A query's attention to some positions, before it is divided by the total of its shares.
typedef struct { vec mixed[HEAD_WIDTH / LANES], totals, highest; } Partial;

HELPER void clear(Partial *p) {
    UNROLL for (int v = 0; v < HEAD_WIDTH / LANES; v++) p->mixed[v] = 0.0f;
    p->totals = 0.0f;
    p->highest = -FLT_MAX;
}

// Not inlined, so that it rounds alike for all callers.
WIDE __attribute__((noinline)) void extend(Partial *p, const Partial *next) {
    const vec top = MAX(p->highest, next->highest);
    const vec kept = vexp2_negative(p->highest - top), added = vexp2_negative(next->highest - top);
    UNROLL for (int v = 0; v < HEAD_WIDTH / LANES; v++) p->mixed[v] = p->mixed[v] * kept + next->mixed[v] * added;
    p->totals = p->totals * kept + next->totals * added;
    p->highest = top;
}

HELPER void store_head(__global float *y, int row, int head, const Partial *p) {
    enum { USED = HEADS * TRUE_HEAD_WIDTH, COLUMNS = CEIL_DIV(USED, GROUP) * GROUP };
    const vec share = 1.0f / plus_of_lanes(p->totals);
    UNROLL for (int d = 0; d < TRUE_HEAD_WIDTH; d += LANES) {
        const int column = head * TRUE_HEAD_WIDTH + d;
        const lanes result = {p->mixed[d / LANES] * share};
        if (TRUE_HEAD_WIDTH % LANES == 0) store(y + at(row, column, COLUMNS), result.all);
        else for (int j = 0; j < MIN(LANES, TRUE_HEAD_WIDTH - d); j++) y[at(row, column + j, COLUMNS)] = result.lane[j];
    }
    if (head == 0) for (int column = USED; column < COLUMNS; column++) y[at(row, column, COLUMNS)] = 0.0f;
}
