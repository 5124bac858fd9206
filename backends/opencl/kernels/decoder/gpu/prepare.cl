// A work-group picks a row and normalizes it, each if asked to.
// `norm` holds the weights, the biases and epsilon.
__local float sums[TEAM], squares[TEAM];
const int own = get_local_id(0), row = get_group_id(0);
__global const float *line = x + at({{ "step[header(step)->wanted + row]" if picks else "row" }}, 0, COLUMNS);
{% if has_norm %}
float mean = 0.0f, variance = 0.0f;
{% if is_centred %}
sums[own] = 0.0f;
for (int column = own; column < TRUE_WIDTH; column += TEAM) sums[own] += line[column];
barrier(CLK_LOCAL_MEM_FENCE);
for (int i = 0; i < TEAM; i++) mean += sums[i];
mean /= TRUE_WIDTH;
{% endif %}
squares[own] = 0.0f;
for (int column = own; column < TRUE_WIDTH; column += TEAM) squares[own] += (line[column] - mean) * (line[column] - mean);
barrier(CLK_LOCAL_MEM_FENCE);
for (int i = 0; i < TEAM; i++) variance += squares[i];
const float factor = 1.0f / sqrt(variance / TRUE_WIDTH + norm[2 * COLUMNS]);
for (int column = own; column < COLUMNS; column += TEAM)
    y[at(row, column, COLUMNS)] = (line[column] - mean) * factor * norm[column]{{ " + norm[COLUMNS + column]" if has_bias }};
{% else %}
for (int column = own; column < COLUMNS; column += TEAM) y[at(row, column, COLUMNS)] = line[column];
{% endif %}
