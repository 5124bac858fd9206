// y = softmax(q @ k * scale + mask) @ v, for a batch of heads. An item computes ROWS queries of one.
//   q     [batch][QUERIES][DEPTH], any strides     k  [batch][DEPTH][KEYS], contiguous rows
//   mask  [batch][QUERIES][KEYS], any strides      v  [batch][KEYS][WIDTH], contiguous rows
//   y     [batch][QUERIES][WIDTH], contiguous rows
{% from "indexing.cl" import offset %}
{% macro row(name, index) -%}
{{ name }} + {{ offset("batch", views[name].shape[:-2], views[name].strides) }} + (long)({{ index }}) * {{ views[name].strides[-2] }}
{%- endmacro %}
{# ROWS rows of left @ right, in register tiles. The caller takes `sum`, which is vector `n` of row `m`. #}
{% macro product(left, right, depth, vectors) %}
{% set tile = 1 if vectors % 2 else 2 %}
ROLLED for (int start = 0; start < {{ vectors }}; start += {{ tile }}) {
    vec sums[ROWS][{{ tile }}] = {0};
    ROLLED for (int i = 0; i < {{ depth }}; i++)
        UNROLL for (int m = 0; m < ROWS; m++)
            UNROLL for (int j = 0; j < {{ tile }}; j++)
                sums[m][j] += {{ left }} * load({{ row(right, "i") }} + (start + j) * LANES);
    UNROLL for (int m = 0; m < ROWS; m++)
        UNROLL for (int n = start, j = 0; j < {{ tile }}; n++, j++) {
            const vec sum = sums[m][j];
            {{ caller() | trim | indent(12) }}
        }
}
{% endmacro %}
enum { BLOCKS = CEIL_DIV(QUERIES, ROWS), KEY_VECTORS = CEIL_DIV(KEYS, LANES) };

// The last block steps back to be whole, and stores only the rows that are its own.
const int batch = item / BLOCKS, own = item % BLOCKS * ROWS, first = MIN(own, QUERIES - ROWS);
union { vec vectors[KEY_VECTORS]; float keys[KEY_VECTORS * LANES]; } scores[ROWS];
vec shares[ROWS];

{% call product("(%s)[i * %d]" % (row("q", "first + m"), views.q.strides[-1]), "k", "DEPTH", -(-KEYS // LANES)) %}
scores[m].vectors[n] = sum * {{ scale }};
{% endcall %}

ROLLED for (int m = 0; m < ROWS; m++) {
    vec peak = -INFINITY, total = 0.0f;
    ROLLED for (int n = 0; n < KEY_VECTORS; n++) {
        vec score = scores[m].vectors[n];
{% for mask in masks %}
{% set stride = views[mask].strides[-1] %}
        score += load_strided({{ row(mask, "first + m") }} + n * LANES * {{ stride }}, {{ stride }}, KEYS - n * LANES);
{% endfor %}
        scores[m].vectors[n] = score = first_lanes(score, KEYS - n * LANES, -INFINITY);
        peak = MAX(score, peak);
    }
    peak = maximum_of_lanes(peak);
    ROLLED for (int n = 0; n < KEY_VECTORS; n++)
        total += scores[m].vectors[n] = vexp2_negative((scores[m].vectors[n] - peak) * M_LOG2E_F);
    shares[m] = 1.0f / plus_of_lanes(total);
}

{% call product("scores[m].keys[i]", "v", "KEYS", -(-WIDTH // LANES)) %}
const vec result = {{ "shares[m] != shares[m] ? (vec)0.0f : " if guarded }}sum * shares[m];
if (first + m >= own) store_within({{ row("y", "first + m") }}, n * LANES, WIDTH, result);
{% endcall %}
