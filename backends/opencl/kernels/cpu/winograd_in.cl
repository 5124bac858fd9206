// Winograd's input transform, B' d B. An item transforms EACH patches.
//   x  [BATCH][IN_H][IN_W] pixels of CHANNELS, X_ROW apart
//   y  [SIDE][SIDE] planes, Y_PLANE apart, of [PATCHES] rows, Y_ROW apart
{% macro transform(d) %}
{% if SIDE == 6 %}
const vec d0 = {{ d % 0 }}, d1 = {{ d % 1 }}, d2 = {{ d % 2 }}, d3 = {{ d % 3 }}, d4 = {{ d % 4 }}, d5 = {{ d % 5 }};
const vec even1 = d4 - 4.0f * d2, odd1 = d3 - 4.0f * d1, even2 = d4 - d2, odd2 = d3 - d1;
const vec t[SIDE] = {
    4.0f * (d0 - d2) + even2, even1 + odd1, even1 - odd1,
    even2 + 2.0f * odd2, even2 - 2.0f * odd2, d5 - d3 - 4.0f * odd2,
};
{%- else %}
const vec d0 = {{ d % 0 }}, d1 = {{ d % 1 }}, d2 = {{ d % 2 }}, d3 = {{ d % 3 }};
const vec t[SIDE] = {d0 - d2, d1 + d2, d2 - d1, d3 - d1};
{%- endif %}
{% endmacro %}
enum { DOWN = CEIL_DIV(OUT_H, PATCH), ACROSS = CEIL_DIV(OUT_W, PATCH) };

ROLLED for (int patch = item * EACH; patch < MIN(PATCHES, (item + 1) * EACH); patch++) {
    const int top = patch / ACROSS % DOWN * PATCH - PAD_H, left = patch % ACROSS * PATCH - PAD_W;
    __global const float *corner = x + ((patch / (DOWN * ACROSS) * IN_H + top) * IN_W + left) * X_ROW;

    ROLLED for (long channel = 0; channel < CHANNELS; channel += LANES) {
        vec halfway[SIDE][SIDE];
        ROLLED for (int i = 0; i < SIDE; i++) {
            vec line[SIDE];
            UNROLL for (int j = 0; j < SIDE; j++) {
                const bool inside = (uint)(top + i) < IN_H && (uint)(left + j) < IN_W;
                line[j] = inside ? load(corner + (i * IN_W + j) * X_ROW + channel) : (vec)0.0f;
            }
            {{ transform("line[%d]") | indent(12) }}
            UNROLL for (int j = 0; j < SIDE; j++) halfway[i][j] = t[j];
        }
        UNROLL for (int j = 0; j < SIDE; j++) {
            {{ transform("halfway[%d][j]") | indent(12) }}
            UNROLL for (int i = 0; i < SIDE; i++)
                store(y + (long)(i * SIDE + j) * Y_PLANE + patch * Y_ROW + channel, t[i]);
        }
    }
}
