// One engine's part in the ring all-reduce. This text is included once for each engine.
//
// Results go round in batches of RING_WORDS, and word i of a batch is in segment i % ENGINES.
// In each step, every engine sends one segment and receives another, so all links work at once.
//
// A step sends and receives in one loop, and blocks on neither. So the engine that is furthest
// behind can always go on: each neighbour is in the same step, or has already done its part of it.
// That holds however few words a channel takes.

TASK all_reduce(global const Instruction *restrict stream, int count) {
    Sums sums[RING_WORDS];
    Scaling scalings[RING_WORDS];
    Bytes bytes[RING_WORDS];

    for (int next = 0; next < count; next++) {
        if (stream[next].unit != CONVOLVE) continue;
        const Instruction in = stream[next];
        int left = in.target.height * in.target.width * pieces(in.target.channels, MAIN_COLUMNS);

        if (in.reduction != RING_SUM) {  // this engine has all the channels, so its sums are whole
            for (; left > 0; left--) {
                const Partial whole = read_channel_intel(partials[ENGINE]);
                GIVE(CONVOLVE, as_word(finish(&whole.sums, &whole.scaling, in.clamp)));
            }
        }
        for (; left > 0; left -= RING_WORDS) {
            const int words = left < RING_WORDS ? left : RING_WORDS;
            for (int i = 0; i < words; i++) {
                const Partial partial = read_channel_intel(partials[ENGINE]);
                sums[i] = partial.sums;
                scalings[i] = partial.scaling;
            }

            // Reduce-scatter: add to the sums that arrive, and send them on in the next step.
            for (int step = 0; step < ENGINES - 1; step++) {
                int sent = engine_before(ENGINE, step + 1), got = engine_before(ENGINE, step + 2);
                while (sent < words || got < words) {
                    if (sent < words && write_channel_nb_intel(sum_links[ENGINE], sums[sent]))
                        sent += ENGINES;
                    if (got >= words) continue;
                    bool arrived;
                    const Sums theirs = read_channel_nb_intel(sum_links[PREVIOUS], &arrived);
                    if (!arrived) continue;
                    PARALLEL for (int c = 0; c < MAIN_COLUMNS; c++)
                        sums[got].lane[c] += theirs.lane[c];
                    got += ENGINES;
                }
            }

            // Engine e now has the whole sums of segment e. Only those are rounded.
            for (int i = ENGINE; i < words; i += ENGINES)
                bytes[i] = finish(&sums[i], &scalings[i], in.clamp);

            // All-gather: keep the bytes that arrive, and send them on in the next step.
            for (int step = 0; step < ENGINES - 1; step++) {
                int sent = engine_before(ENGINE, step), got = engine_before(ENGINE, step + 1);
                while (sent < words || got < words) {
                    if (sent < words && write_channel_nb_intel(byte_links[ENGINE], bytes[sent]))
                        sent += ENGINES;
                    if (got >= words) continue;
                    bool arrived;
                    const Bytes theirs = read_channel_nb_intel(byte_links[PREVIOUS], &arrived);
                    if (!arrived) continue;
                    bytes[got] = theirs;
                    got += ENGINES;
                }
            }

            for (int i = 0; i < words; i++) GIVE(CONVOLVE, as_word(bytes[i]));
        }
    }
}
