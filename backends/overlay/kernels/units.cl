// The units that work on each channel alone. Each loop handles one word a cycle.

UNIT(download) {
    FOR_EACH_INSTRUCTION(DOWNLOAD)
        Word word;
        TAKE(DOWNLOAD, word);
        FENCE();
        for (Walk walk = over_source(&in, DOWNLOAD); !walk.ended; advance(&walk)) {
            Span span = source_span(&in, DOWNLOAD, &walk);
            LOAD(word, card, span, 0);
            GIVE(DOWNLOAD, word);
        }
    END
}

UNIT(upload) {
    FOR_EACH_INSTRUCTION(UPLOAD)
        Word word;
        for (Walk walk = over_target(&in, UPLOAD); !walk.ended; advance(&walk)) {
            Span span = target_span(&in, UPLOAD, &walk);
            TAKE(UPLOAD, word);
            STORE(card, span, word);
        }
        FENCE();
        GIVE(UPLOAD, word);
    END
}

// Padding is 0 for a maximum and the zero point for a mean, so it changes neither.
UNIT(pool) {
    FOR_EACH_INSTRUCTION(POOL)
        int held[LANES], count = 0;
        bool opens_window = true;
        for (Walk walk = over_source(&in, POOL); !walk.ended;) {
            Word word;
            TAKE(POOL, word);
            PARALLEL for (int i = 0; i < LANES; i++) {
                int value = word.lane[i] - in.source_term.zero;
                int larger = value > held[i] ? value : held[i];
                held[i] = opens_window ? value : in.reduction == MAX ? larger : held[i] + value;
            }
            Span span = source_span(&in, POOL, &walk);
            bool is_inside = span.first <= 0 && span.end > 0;
            count += in.reduction == MEAN || (in.reduction == MEAN_INSIDE && is_inside);
            opens_window = advance(&walk);
            if (opens_window) {
                long multiplier = in.source_term.multiplier / (count ? count : 1);
                PARALLEL for (int i = 0; i < LANES; i++)
                    word.lane[i] = requantize(held[i] * multiplier, in.shift, in.clamp);
                GIVE(POOL, word);
                count = 0;
            }
        }
    END
}

UNIT(elementwise) {
    FOR_EACH_INSTRUCTION(ELEMENTWISE)
        long total[LANES];
        for (Walk walk = over_source(&in, ELEMENTWISE); !walk.ended;) {
            Word word;
            TAKE(ELEMENTWISE, word);
            bool is_second = walk.at[PART];
            Term term = is_second ? in.other_term : in.source_term;
            PARALLEL for (int i = 0; i < LANES; i++) {
                long value = (long)(word.lane[i] - term.zero) * term.multiplier;
                total[i] = is_second ? total[i] + value : value;
            }
            if (advance(&walk)) {
                PARALLEL for (int i = 0; i < LANES; i++)
                    word.lane[i] = requantize(total[i], in.shift, in.clamp);
                GIVE(ELEMENTWISE, word);
            }
        }
    END
}
