// y = softmax(q @ k * scale + masks) @ v. A group takes a BLOCK of one head's queries, and goes
// through the keys SIDE at a time. The scores stay in local memory, and the sums are rescaled as
// the peak rises. The depth and the width also come in slabs of SIDE.
//   q, k  [head][row][DEPTH]     v, y  [head][row][WIDTH]     masks  [head][query][key]
//   bias  [head][query][key], by position in the sequence     All have any strides.
// Packed, the rows hold many sequences, and a group takes the blocks that begin among BLOCK rows.
{% from "indexing.cl" import offset %}
{% macro each(name, count) %}UNROLL for (int {{ name }} = 0; {{ name }} < {{ count }}; {{ name }}++){% endmacro %}
{% macro at(name, row, column) -%}
{% set view = views[name] -%}
{{ name }}[{{ offset("head", view.shape[:-2], view.strides) }} + ({{ row }}) * {{ view.strides[-2] }} + ({{ column }}) * {{ view.strides[-1] }}]
{%- endmacro %}
{# Copies a slab of `count` rows from `first` on to a tile of `lines`, with zeros around it. #}
{% macro stage(tile, lines, name, first, count, columns) -%}
UNROLL_BY_8 for (int turn = 0; turn < CEIL_DIV({{ lines }} * SIDE, MEMBERS); turn++) {
    const uint i = turn * MEMBERS + member;
    const int line = i / SIDE, column = slab * SIDE + i % SIDE;
    if (line < {{ lines }})
        {{ tile }}[line * LINE + i % SIDE] = line < {{ count }} && column < {{ columns }} ? {{ at(name, first ~ " + line", "column") }} : 0.0f;
}
{%- endmacro %}
{% macro quad(tile, line, index) %}((__local float4 *)({{ tile }} + ({{ line }}) * LINE))[{{ index }}]{% endmacro %}
{% set each_query = each("m", "QUERIES_EACH") %}
enum { MEMBERS = DOWN * ACROSS, BLOCK = DOWN * QUERIES_EACH, SIDE = 4 * ACROSS, LINE = SIDE + 4 };
// `lefts` holds queries and then shares, and `rights` keys and then values.
__local float *lefts = (__local float *)shared, *rights = lefts + BLOCK * LINE, *peaks = rights + SIDE * LINE;
const uint member = get_local_id(0);
const int down = member / ACROSS, across = member % ACROSS;

{% if packed %}
const int head = group_id % HEADS, end = MIN(counts[0], (int)(group_id / HEADS + 1) * BLOCK);
int row = group_id / HEADS * BLOCK;
if (row < end) row = MIN(row + (BLOCK - positions[row] % BLOCK) % BLOCK, lasts[owners[row]] + 1);
ROLLED while (row < end) {
    const int position = positions[row], first = row - position, length = lasts[owners[row]] + 1 - first;
    const int count = MIN(BLOCK, length - position);
{% else %}
const int head = group_id / CEIL_DIV(QUERIES, BLOCK), row = group_id % CEIL_DIV(QUERIES, BLOCK) * BLOCK;
{
    const int first = 0, length = KEYS, count = MIN(BLOCK, QUERIES - row);
{% endif %}
    float peak[QUERIES_EACH], total[QUERIES_EACH];
    float4 results[QUERIES_EACH][CEIL_DIV(WIDTH, SIDE)];
    {{ each_query }} {
        peak[m] = -FLT_MAX, total[m] = 0.0f;
        {{ each("slab", "CEIL_DIV(WIDTH, SIDE)") }} results[m][slab] = 0.0f;
    }

    ROLLED for (int start = 0; start < length; start += SIDE) {
        // An item's queries lie DOWN apart, and its four keys ACROSS apart.
        float scores[QUERIES_EACH][4];
        {{ each_query }} {{ each("j", 4) }} scores[m][j] = 0.0f;
        ROLLED for (int slab = 0; slab < CEIL_DIV(DEPTH, SIDE); slab++) {
            {{ stage("lefts", "BLOCK", "q", "row", "count", "DEPTH") | indent(12) }}
            {{ stage("rights", "SIDE", "k", "first + start", "length - start", "DEPTH") | indent(12) }}
            barrier(CLK_LOCAL_MEM_FENCE);
            _Pragma("unroll 4") for (int d = 0; d < MIN(ACROSS, CEIL_DIV(DEPTH, 4)); d++)
                {{ each("j", 4) }} {{ each_query }} {
                    const float4 a = {{ quad("lefts", "down + m * DOWN", "d") }}, b = {{ quad("rights", "across + j * ACROSS", "d") }};
                    scores[m][j] = scores[m][j] + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
                }
            barrier(CLK_LOCAL_MEM_FENCE);
        }

        {{ each_query }} {
            const int query = MIN(down + m * DOWN, count - 1);
            float highest = -FLT_MAX;
            {{ each("j", 4) }} {
                const int key = start + across + j * ACROSS;
                float score = -INFINITY;
                if (key < length) {
                    score = scores[m][j] * {{ scale }};
{% if "bias" in views %}
                    score += {{ at("bias", "position + query", "key") }};
{% endif %}
{% for mask in views if mask.startswith("mask") %}
                    score += {{ at(mask, "row + query", "first + key") }};
{% endfor %}
                }
                scores[m][j] = score, highest = MAX(score, highest);
            }
            peaks[(down + m * DOWN) * ACROSS + across] = highest;
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        {{ each_query }} {
            const float before = peak[m];
            {{ each("i", "ACROSS") }} peak[m] = MAX(peaks[(down + m * DOWN) * ACROSS + i], peak[m]);
            const float fading = vexp2_negative((before - peak[m]) * M_LOG2E_F);
            total[m] *= fading;
            {{ each("slab", "CEIL_DIV(WIDTH, SIDE)") }} results[m][slab] *= fading;
            {{ each("j", 4) }}
                lefts[(down + m * DOWN) * LINE + across + j * ACROSS] = vexp2_negative((scores[m][j] - peak[m]) * M_LOG2E_F);
        }

        // An item now takes four neighbouring columns of each slab.
        {{ each("slab", "CEIL_DIV(WIDTH, SIDE)") }} {
            {{ stage("rights", "SIDE", "v", "first + start", "length - start", "WIDTH") | indent(12) }}
            barrier(CLK_LOCAL_MEM_FENCE);
            _Pragma("unroll 4") for (int j = 0; j < ACROSS; j++)
                {{ each_query }} {
                    const float4 shares = {{ quad("lefts", "down + m * DOWN", "j") }};
{% for i in range(4) %}
                    results[m][slab] += shares.s{{ i }} * {{ quad("rights", "4 * j + %d" % i, "across") }};
{% endfor %}
                    if (slab == 0) total[m] += (shares.x + shares.y) + (shares.z + shares.w);
                }
            barrier(CLK_LOCAL_MEM_FENCE);
        }
    }

    {{ each_query }} {{ each("slab", "CEIL_DIV(WIDTH, SIDE)") }} {
        const int query = down + m * DOWN, column = slab * SIDE + 4 * across;
        const float4 result = {{ "!(total[m] > 0.0f) ? (float4)0.0f : " if guarded }}results[m][slab] * (1.0f / total[m]);
{% for i in range(4) %}
        if (query < count && column + {{ i }} < WIDTH) {{ at("y", "row + query", "column + %d" % i) }} = result.s{{ i }};
{% endfor %}
    }
{% if packed %}
    row += count;
{% endif %}
}
