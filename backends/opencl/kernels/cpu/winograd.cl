{#
  Winograd's transforms of one patch. The images are channels-last:
    x  [BATCH][IN_H][IN_W] pixels of CHANNELS, X_ROW apart
    y  [BATCH][OUT_H][OUT_W] pixels of COLUMNS, Y_ROW apart
  In between, a patch is SIDE x SIDE points. Import these macros with context.
#}
{% from "cpu/outliers.cl" import finish_and_measure, mend with context %}

{% macro geometry() -%}
enum { DOWN = CEIL_DIV(OUT_H, PATCH), ACROSS = CEIL_DIV(OUT_W, PATCH) };
{%- endmacro %}

{# t = B' d, along one axis. #}
{% macro spread(d, type="vec") -%}
const {{ type }} d0 = {{ d % 0 }}, d1 = {{ d % 1 }}, d2 = {{ d % 2 }}, d3 = {{ d % 3 }};
{% if SIDE == 6 %}
const {{ type }} d4 = {{ d % 4 }}, d5 = {{ d % 5 }};
const {{ type }} even1 = d4 - ({{ type }})4 * d2, odd1 = d3 - ({{ type }})4 * d1, even2 = d4 - d2, odd2 = d3 - d1;
const {{ type }} t[SIDE] = {
    ({{ type }})4 * (d0 - d2) + even2, even1 + odd1, even1 - odd1,
    even2 + ({{ type }})2 * odd2, even2 - ({{ type }})2 * odd2, d5 - d3 - ({{ type }})4 * odd2,
};
{%- else %}
const {{ type }} t[SIDE] = {d0 - d2, d1 + d2, d2 - d1, d3 - d1};
{%- endif %}
{% endmacro %}

{# t = A' m, along one axis, with the last point taken `last` times. #}
{% macro gather(m, type="vec", last=1) -%}
const {{ type }} sum1 = {{ m % 1 }} + {{ m % 2 }}, difference1 = {{ m % 1 }} - {{ m % 2 }};
{% if SIDE == 4 %}
const {{ type }} t[PATCH] = { {{ m % 0 }} + sum1, difference1 + {{ m % 3 }} };
{%- else %}
const {{ type }} sum2 = {{ m % 3 }} + {{ m % 4 }}, difference2 = {{ m % 3 }} - {{ m % 4 }};
const {{ type }} t[PATCH] = {
    {{ m % 0 }} + sum1 + sum2,
{% if PATCH == 4 %}
    difference1 + ({{ type }})2 * difference2, sum1 + ({{ type }})4 * sum2, difference1 + ({{ type }})8 * difference2 + ({{ type }}){{ last }} * {{ m % 5 }},
{% elif PATCH == 3 %}
    difference1 + ({{ type }})2 * difference2, sum1 + ({{ type }})4 * sum2 + ({{ type }}){{ last }} * {{ m % 5 }},
{% else %}
    difference1 + ({{ type }})2 * difference2 + ({{ type }}){{ last }} * {{ m % 5 }},
{% endif %}
};
{%- endif %}
{% endmacro %}

{# Transforms `patch` of x. The statement `keep` stores `v`, the vector at `point` and `channel`. #}
{% macro transform_input(keep, type="vec", fetch="load(%s)", filler="0", step="LANES") -%}
const int top = patch / ACROSS % DOWN * PATCH - PAD_H, left = patch % ACROSS * PATCH - PAD_W;
const int corner = ((patch / (DOWN * ACROSS) * IN_H + top) * IN_W + left) * X_ROW;

ROLLED for (long channel = 0; channel < CHANNELS; channel += {{ step }}) {
    {{ type }} halfway[SIDE][SIDE];
    ROLLED for (int i = 0; i < SIDE; i++) {
        {{ type }} line[SIDE];
        UNROLL for (int j = 0; j < SIDE; j++) {
            const bool inside = (uint)(top + i) < IN_H && (uint)(left + j) < IN_W;
            line[j] = inside ? {{ fetch % "x + corner + (i * IN_W + j) * X_ROW + channel" }} : ({{ type }}){{ filler }};
        }
        {{ spread("line[%d]", type) | indent(8) }}
        UNROLL for (int j = 0; j < SIDE; j++) halfway[i][j] = t[j];
    }
    UNROLL for (int j = 0; j < SIDE; j++) {
        {{ spread("halfway[%d][j]", type) | indent(8) }}
        UNROLL for (int i = 0; i < SIDE; i++) {
            const long point = i * SIDE + j;
            const {{ type }} v = t[i];
            {{ keep }}
        }
    }
}
{%- endmacro %}

{# The same for an image of bytes, padded with ZERO. No sum is over 100 times a byte, so shorts hold them. #}
{% macro transform_bytes(keep) -%}
typedef uchar run __attribute__((ext_vector_type(2 * LANES), aligned(1)));
{{ transform_input(keep, "shorts", "CONVERT(*(__global const run *)(%s), shorts)", "(short)ZERO", "2 * LANES") }}
{%- endmacro %}

{#
  Finishes columns `first` to `end` of `patch` of y, from the `product` at `point` and `column`.
  It adds to the `sizes` that `mend_patch` reads. Or a caller stores `t[j]`, the result at `row`,
  in its own way.
#}
{% macro transform_output(product, first, end, type="vec", last=1, sizes="sizes") -%}
const int top = patch / ACROSS % DOWN * PATCH, left = patch % ACROSS * PATCH;
const long corner = (patch / (DOWN * ACROSS) * OUT_H + top) * OUT_W + left;

ROLLED for (long column = {{ first }}; column < {{ end }}; column += LANES) {
    {{ type }} halfway[PATCH][SIDE];
    UNROLL for (int j = 0; j < SIDE; j++) {
        {{ type }} line[SIDE];
        UNROLL for (long i = 0, point = j; i < SIDE; i++, point += SIDE) line[i] = {{ product }};
        {{ gather("line[%d]", type, last) | indent(8) }}
        UNROLL for (int i = 0; i < PATCH; i++) halfway[i][j] = t[i];
    }
    ROLLED for (int i = 0; i < MIN(PATCH, OUT_H - top); i++) {
        {{ gather("halfway[i][%d]", type, last) | indent(8) }}
        UNROLL for (int j = 0; j < PATCH; j++) {
            if (OUT_W % PATCH && left + j >= OUT_W) continue;
            const long row = corner + i * OUT_W + j;
{% if caller is defined %}
            {{ caller() | trim | indent(12) }}
{% else %}
            vec v = t[j];
            {{ finish_and_measure(sizes ~ "[i * PATCH + j]") | indent(12) }}
            store_within(y + row * Y_ROW, column, COLUMNS, v);
{% endif %}
        }
    }
}
{%- endmacro %}

{# Computes `patch` of y again from the `image`, if its `sizes` show an outlier. #}
{% macro mend_patch(sizes, image, stride) -%}
const int number = patch / (DOWN * ACROSS);
{% call mend(sizes, "PATCH * PATCH", "%s + (long)number * IN_H * IN_W * %s" % (image, stride), "IN_H", "IN_W", stride) %}
const int out_line = patch / ACROSS % DOWN * PATCH + p / PATCH, out_pixel = patch % ACROSS * PATCH + p % PATCH;
const bool exists = (OUT_H % PATCH == 0 || out_line < OUT_H) && (OUT_W % PATCH == 0 || out_pixel < OUT_W);
const int line = out_line - PAD_H, pixel = out_pixel - PAD_W;
const long row = (number * OUT_H + out_line) * OUT_W + out_pixel;
{% endcall %}
{%- endmacro %}
