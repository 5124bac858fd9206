// Quantizes each row with a step of its own, which follows from its largest value. An item takes EACH rows.
//   x  [ROWS][WIDTH], X_ROW apart     smoothing  [WIDTH]     y  [ROWS][WIDTH]     steps  [ROWS]
ROLLED for (long row = item * EACH; row < MIN(ROWS, (item + 1) * EACH); row++) {
    __global const float *line = x + row * X_ROW;
    // As integers, sizes are in the same order, with a NaN above them all.
    ivec sizes = 0;
    UNROLL_BY_8 for (int i = 0; i < WIDTH; i += LANES) {
        vec v = absolute(load(line + i) * load(smoothing + i));
        if (WIDTH % LANES) v = first_lanes(v, WIDTH - i, 0.0f);
        sizes = MAX(sizes, as_ivec(v));
    }
    const lanes step = {maximum(maximum_of_lanes(as_vec(sizes)) * {{ share }}, (vec){{ least }})};
    const vec inverse = 1.0f / step.all;
    steps[row] = step.lane[0];
    UNROLL_BY_8 for (int i = 0; i < WIDTH; i += LANES)
        store_within_bytes(y + row * WIDTH, i, WIDTH, quantize(load(line + i) * load(smoothing + i) * inverse, 128));
}
