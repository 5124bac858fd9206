// Winograd's output transform, A' m A, and the epilogue. An item finishes EACH patches.
//   x  [SIDE][SIDE] planes, X_PLANE apart, of [PATCHES] rows, X_ROW apart
//   y  [BATCH][OUT_H][OUT_W] pixels of COLUMNS, Y_ROW apart
{% macro transform(m) %}
const vec sum1 = {{ m % 1 }} + {{ m % 2 }}, difference1 = {{ m % 1 }} - {{ m % 2 }};
{% if SIDE == 6 %}
const vec sum2 = {{ m % 3 }} + {{ m % 4 }}, difference2 = {{ m % 3 }} - {{ m % 4 }};
{% endif %}
{% if PATCH == 4 %}
const vec t[PATCH] = {
    {{ m % 0 }} + sum1 + sum2, difference1 + 2.0f * difference2,
    sum1 + 4.0f * sum2, difference1 + 8.0f * difference2 + {{ m % 5 }},
};
{%- elif SIDE == 6 %}
const vec t[PATCH] = { {{ m % 0 }} + sum1 + sum2, difference1 + 2.0f * difference2 + {{ m % 5 }} };
{%- else %}
const vec t[PATCH] = { {{ m % 0 }} + sum1, difference1 + {{ m % 3 }} };
{%- endif %}
{% endmacro %}
enum { DOWN = CEIL_DIV(OUT_H, PATCH), ACROSS = CEIL_DIV(OUT_W, PATCH) };

ROLLED for (int patch = item * EACH; patch < MIN(PATCHES, (item + 1) * EACH); patch++) {
    const int top = patch / ACROSS % DOWN * PATCH, left = patch % ACROSS * PATCH;
    const long corner = (patch / (DOWN * ACROSS) * OUT_H + top) * OUT_W + left;

    ROLLED for (long column = 0; column < COLUMNS; column += LANES) {
        vec halfway[PATCH][SIDE];
        UNROLL for (int j = 0; j < SIDE; j++) {
            vec line[SIDE];
            UNROLL for (int i = 0; i < SIDE; i++)
                line[i] = load(x + (long)(i * SIDE + j) * X_PLANE + patch * X_ROW + column);
            {{ transform("line[%d]") | indent(12) }}
            UNROLL for (int i = 0; i < PATCH; i++) halfway[i][j] = t[i];
        }
        ROLLED for (int i = 0; i < MIN(PATCH, OUT_H - top); i++) {
            {{ transform("halfway[i][%d]") | indent(12) }}
            UNROLL for (int j = 0; j < PATCH; j++) {
                if (OUT_W % PATCH && left + j >= OUT_W) continue;
                const long row = corner + i * OUT_W + j;
                vec v = t[j];
{% for statement in epilogue.statements %}
                {{ statement }}
{% endfor %}
                store_within(y + row * Y_ROW, column, COLUMNS, v);
            }
        }
    }
}
