// Attention within each of several packed sequences. An item takes one head, and the blocks of
// queries that begin among BLOCK rows. Each lane is a query, so the softmax never crosses lanes and
// the keys are read as they lie. They come CHUNK at a time, and the sums are rescaled as the peak rises.
//   q, k  [token][head][DEPTH]     v, y  [token][head][WIDTH]     mask  [token][head], for the keys
//   bias  [head][key][query], by position in the sequence
{% macro at(name, row) %}{{ name }} + (long)({{ row }}) * {{ views[name].strides[0] }} + head * {{ views[name].strides[1] }}{% endmacro %}
{% macro each(name, count) %}UNROLL for (int {{ name }} = 0; {{ name }} < {{ count }}; {{ name }}++){% endmacro %}
{% set each_vector = each("n", "VECTORS") %}
enum { BLOCK = VECTORS * LANES, CHUNK = 16 * KEYS };
typedef union { vec vectors[VECTORS]; float queries[BLOCK]; } Line;

const int head = item % HEADS;
ROLLED for (int row = item / HEADS * BLOCK; row < MIN(counts[0], (item / HEADS + 1) * BLOCK); row++) {
    const int position = positions[row];
    if (position % BLOCK) continue;
    const int first = row - position, length = lasts[owners[row]] + 1 - first, count = MIN(BLOCK, length - position);

    Line queries[DEPTH], results[WIDTH];
    ROLLED for (int m = 0; m < BLOCK; m++) {
        __global const float *query = {{ at("q", "row + MIN(m, count - 1)") }};
        UNROLL_BY_8 for (int i = 0; i < DEPTH; i++) queries[i].queries[m] = query[i];
    }
    vec peak[VECTORS], total[VECTORS];
    {{ each_vector }} peak[n] = -FLT_MAX, total[n] = 0.0f;

    ROLLED for (int start = 0; start < length; start += CHUNK) {
        const int keys = MIN(CHUNK, length - start);
        vec scores[CHUNK][VECTORS], fading[VECTORS];
        {{ each_vector }} fading[n] = peak[n];

        // A last tile that is not full repeats the last key, and those scores are not used.
        ROLLED for (int tile = 0; tile < keys; tile += KEYS) {
            vec sums[KEYS][VECTORS] = {0};
            __global const float *rows[KEYS];
            {{ each("j", "KEYS") }} rows[j] = {{ at("k", "first + MIN(start + tile + j, length - 1)") }};
            // A head's keys and values lie too far apart for the processor to see them coming.
            {{ each("j", "KEYS") }} {
                UNROLL for (int i = 0; i < DEPTH; i += 16) prefetch_line(rows[j] + 2 * KEYS * {{ views.k.strides[0] }} + i);
                UNROLL for (int i = 0; i < WIDTH; i += 16) prefetch_line({{ at("v", "first + start + tile + j") }} + i);
            }
            UNROLL_BY_8 for (int i = 0; i < DEPTH; i++)
                {{ each("j", "KEYS") }}
                    {{ each_vector }} sums[j][n] += rows[j][i] * queries[i].vectors[n];
            {{ each("j", "KEYS") }}
                {{ each_vector }} {
                    const int key = MIN(start + tile + j, length - 1);
                    vec score = sums[j][n] * {{ scale }};
{% if "bias" in views %}
                    score += load(bias + head * {{ views.bias.strides[0] }} + key * {{ views.bias.strides[1] }} + position + n * LANES);
{% endif %}
{% if "mask" in views %}
                    score += *({{ at("mask", "first + key") }});
{% endif %}
                    scores[tile + j][n] = score;
                    peak[n] = MAX(score, peak[n]);
                }
        }

        {{ each_vector }} total[n] *= fading[n] = vexp2_negative((fading[n] - peak[n]) * M_LOG2E_F);
        ROLLED for (int j = 0; j < keys; j++)
            {{ each_vector }} total[n] += scores[j][n] = vexp2_negative((scores[j][n] - peak[n]) * M_LOG2E_F);

        ROLLED for (int tile = 0; tile < WIDTH; tile += COLUMNS) {
            vec sums[COLUMNS][VECTORS];
            {{ each("i", "COLUMNS") }}
                {{ each_vector }} sums[i][n] = start ? results[tile + i].vectors[n] * fading[n] : (vec)0.0f;
            __global const float *value = {{ at("v", "first + start") }} + tile;
            _Pragma("unroll 4") for (int j = 0; j < keys; j++, value += {{ views.v.strides[0] }})
                {{ each("i", "COLUMNS") }}
                    {{ each_vector }} sums[i][n] += value[i] * scores[j][n];
            {{ each("i", "COLUMNS") }}
                {{ each_vector }} results[tile + i].vectors[n] = sums[i][n];
        }
    }

    ROLLED for (int i = 0; i < WIDTH; i++)
        {{ each_vector }} {
            results[i].vectors[n] *= 1.0f / total[n];
{% if guarded %}
            results[i].vectors[n] = total[n] > 0.0f ? results[i].vectors[n] : (vec)0.0f;
{% endif %}
        }
    ROLLED for (int m = 0; m < count; m++) {
        __global float *out = {{ at("y", "row + m") }};
        UNROLL_BY_8 for (int i = 0; i < WIDTH; i++) out[i] = results[i].queries[m];
    }
}
