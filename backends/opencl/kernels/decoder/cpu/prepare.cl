// Makes rows ready for a product: picks them, normalizes them and codes them as 16-bit integers,
// each if asked to. `norm` holds the weights, the biases and epsilon.
const int end = MIN((item + 1) * ROWS_EACH, *count);
for (int row = item * ROWS_EACH; row < end; row++) {
    __global const float *line = x + at({{ "step[header(step)->wanted + row]" if picks else "row" }}, 0, COLUMNS);
#define VALUES(column) load(line + at(0, column, COLUMNS))
{% if has_norm %}
    vec mean = 0.0f, squares = 0.0f;
{% if is_centred %}
    for (int column = 0; column < COLUMNS; column += LANES) mean += VALUES(column);
    mean = plus_of_lanes(mean) / (float)TRUE_WIDTH;
{% endif %}
    for (int column = 0; column < TRUE_WIDTH; column += LANES) {
        vec centred = VALUES(column) - mean;
        if (TRUE_WIDTH % LANES) centred = first_lanes(centred, TRUE_WIDTH - column, 0.0f);
        squares += centred * centred;
    }
    const float factor = 1.0f / sqrt(plus_of_lanes(squares).s0 / TRUE_WIDTH + norm[2 * COLUMNS]);
{% endif %}
    for (int group = 0; group < COLUMNS / GROUP; group++) {
        vec values[GROUP / LANES];
        UNROLL for (int i = 0; i < GROUP / LANES; i++) {
            const int column = group * GROUP + i * LANES;
            values[i] = VALUES(column);
{% if has_norm %}
            values[i] = (values[i] - mean) * factor * load(norm + column){{ " + load(norm + COLUMNS + column)" if has_bias }};
{% endif %}
        }
{% if codes %}
        typedef short codes __attribute__((ext_vector_type(LANES)));
        vec largest = 1e-30f;
        UNROLL for (int i = 0; i < GROUP / LANES; i++) largest = MAX(largest, absolute(values[i]));
        largest = maximum_of_lanes(largest);
        const float steps = 32767.0f / largest.s0;
        __global float *coded = y + (row / TILE_ROWS * (COLUMNS / GROUP) + group) * CODED_GROUP;
        coded[CODED_SCALES + row % TILE_ROWS] = largest.s0 * (1.0f / 32767);
        UNROLL for (int i = 0; i < GROUP / LANES; i++)
            ((__global codes *)coded)[row % TILE_ROWS * (GROUP / LANES) + i] = CONVERT(as_ivec(values[i] * steps + ROUNDER), codes);
{% else %}
        UNROLL for (int i = 0; i < GROUP / LANES; i++) store(y + at(row, group * GROUP + i * LANES, COLUMNS), values[i]);
{% endif %}
    }
#undef VALUES
}
