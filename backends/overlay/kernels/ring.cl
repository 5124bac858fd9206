// What joins several engines in a ring. Link e leads from engine e to engine e + 1.
//
// For a convolution marked RING_SUM, each engine's array has only some of the input channels, so
// its sums are partial. Each engine has an `all_reduce` kernel between its array and its memory.

#if !CHANNELS
#error "A ring needs Intel's channels."
#endif

enum { RING_SUM = MEAN_INSIDE + 1 };

// One pixel's results, for one block of output channels.
typedef struct { int lane[MAIN_COLUMNS]; } Sums;
typedef struct { uchar lane[MAIN_COLUMNS]; } Bytes;
typedef struct {
    int biases[MAIN_COLUMNS], gains[MAIN_COLUMNS];
    uchar shifts[MAIN_COLUMNS];
} Scaling;
typedef struct { Sums sums; Scaling scaling; } Partial;

channel Partial partials[ENGINES] __attribute__((depth(CHANNEL_DEPTH)));  // from each array
channel Sums sum_links[ENGINES] __attribute__((depth(CHANNEL_DEPTH)));
channel Bytes byte_links[ENGINES] __attribute__((depth(CHANNEL_DEPTH)));

INLINE int engine_before(int engine, int hops) { return (engine + ENGINES - hops) % ENGINES; }

INLINE Bytes finish(const Sums *sums, const Scaling *by, Clamp clamp) {
    Bytes bytes;
    PARALLEL for (int c = 0; c < MAIN_COLUMNS; c++) {
        long value = ((long)sums->lane[c] + by->biases[c]) * by->gains[c];
        bytes.lane[c] = requantize(value, by->shifts[c], clamp);
    }
    return bytes;
}

INLINE Word as_word(Bytes bytes) {
    Word word = {{0}};
    PARALLEL for (int c = 0; c < MAIN_COLUMNS; c++) word.lane[c] = bytes.lane[c];
    return word;
}
