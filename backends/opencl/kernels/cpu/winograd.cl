{#
  Winograd's transforms of one patch. The images are channels-last:
    x  [BATCH][IN_H][IN_W] pixels of CHANNELS, X_ROW apart
    y  [BATCH][OUT_H][OUT_W] pixels of COLUMNS, Y_ROW apart
  In between, a patch is SIDE x SIDE points. Import these macros with context.
#}

{% macro geometry() -%}
enum { DOWN = CEIL_DIV(OUT_H, PATCH), ACROSS = CEIL_DIV(OUT_W, PATCH) };
{%- endmacro %}

{# t = B' d, along one axis. #}
{% macro spread(d) -%}
const vec d0 = {{ d % 0 }}, d1 = {{ d % 1 }}, d2 = {{ d % 2 }}, d3 = {{ d % 3 }};
{% if SIDE == 6 %}
const vec d4 = {{ d % 4 }}, d5 = {{ d % 5 }};
const vec even1 = d4 - 4.0f * d2, odd1 = d3 - 4.0f * d1, even2 = d4 - d2, odd2 = d3 - d1;
const vec t[SIDE] = {
    4.0f * (d0 - d2) + even2, even1 + odd1, even1 - odd1,
    even2 + 2.0f * odd2, even2 - 2.0f * odd2, d5 - d3 - 4.0f * odd2,
};
{%- else %}
const vec t[SIDE] = {d0 - d2, d1 + d2, d2 - d1, d3 - d1};
{%- endif %}
{% endmacro %}

{# t = A' m, along one axis. #}
{% macro gather(m) -%}
const vec sum1 = {{ m % 1 }} + {{ m % 2 }}, difference1 = {{ m % 1 }} - {{ m % 2 }};
{% if SIDE == 4 %}
const vec t[PATCH] = { {{ m % 0 }} + sum1, difference1 + {{ m % 3 }} };
{%- else %}
const vec sum2 = {{ m % 3 }} + {{ m % 4 }}, difference2 = {{ m % 3 }} - {{ m % 4 }};
const vec t[PATCH] = {
    {{ m % 0 }} + sum1 + sum2,
{% if PATCH == 4 %}
    difference1 + 2.0f * difference2, sum1 + 4.0f * sum2, difference1 + 8.0f * difference2 + {{ m % 5 }},
{% elif PATCH == 3 %}
    difference1 + 2.0f * difference2, sum1 + 4.0f * sum2 + {{ m % 5 }},
{% else %}
    difference1 + 2.0f * difference2 + {{ m % 5 }},
{% endif %}
};
{%- endif %}
{% endmacro %}

{# Transforms `patch` of x. The statement `keep` stores `v`, the vector at `point` and `channel`. #}
{% macro transform_input(keep) -%}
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
        {{ spread("line[%d]") | indent(8) }}
        UNROLL for (int j = 0; j < SIDE; j++) halfway[i][j] = t[j];
    }
    UNROLL for (int j = 0; j < SIDE; j++) {
        {{ spread("halfway[%d][j]") | indent(8) }}
        UNROLL for (int i = 0; i < SIDE; i++) {
            const long point = i * SIDE + j;
            const vec v = t[i];
            {{ keep }}
        }
    }
}
{%- endmacro %}

{# Finishes columns `first` to `end` of `patch` of y, from the `product` at `point` and `column`. #}
{% macro transform_output(product, first, end) -%}
const int top = patch / ACROSS % DOWN * PATCH, left = patch % ACROSS * PATCH;
const long corner = (patch / (DOWN * ACROSS) * OUT_H + top) * OUT_W + left;

ROLLED for (long column = {{ first }}; column < {{ end }}; column += LANES) {
    vec halfway[PATCH][SIDE];
    UNROLL for (int j = 0; j < SIDE; j++) {
        vec line[SIDE];
        UNROLL for (long i = 0, point = j; i < SIDE; i++, point += SIDE) line[i] = {{ product }};
        {{ gather("line[%d]") | indent(8) }}
        UNROLL for (int i = 0; i < PATCH; i++) halfway[i][j] = t[i];
    }
    ROLLED for (int i = 0; i < MIN(PATCH, OUT_H - top); i++) {
        {{ gather("halfway[i][%d]") | indent(8) }}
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
{%- endmacro %}
