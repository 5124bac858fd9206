{#
  A batch of matrix products, [ROWS][DEPTH] times [DEPTH][COLUMNS], with a block of the result for
  each work-group. The group copies STEP of the depth of both sides into local memory, from where
  each value serves a whole line of items, and fetches the next step into registers meanwhile.
  SLICES sets of items share each step, so that a small block still keeps a whole group at work.

  A template that includes this one first sets:

    stored  the elements of both sides: float, ushort for halves, or int for words of four bytes
    left    sets `value` to LEFT_RUN elements from (m, k) of `batch` on, unless they are zeros
    right   the same for RIGHT_RUN elements from (k, n) on
    finish  stores `sum`, which is the result (m, n)

  A run has 1 element or 4, which lie along the depth on the left and along the columns on the
  right. `left_along_depth` and `right_along_depth` tell which way each side lies in memory, so that
  neighbouring items load neighbouring runs. `rows_first` orders the groups by row before batch.
#}
{% set type = "int" if stored == "int" else "float" %}
{% macro each(name, count) %}UNROLL for (int {{ name }} = 0; {{ name }} < {{ count }}; {{ name }}++){% endmacro %}
{# Runs the caller for each of this item's runs of a tile: the `turn`-th is at (`line`, `place`). #}
{% macro each_run(lines, places, run, along_lines) %}
{{ each("turn", "CEIL_DIV(%s * %s / %d, MEMBERS)" % (lines, places, run)) }} {
    enum { RUNS = {{ places }} / {{ run }} };
    const uint i = turn * MEMBERS + member;
    if ({{ lines }} * RUNS % MEMBERS && i >= {{ lines }} * RUNS) continue;
{% if along_lines %}
    const uint line = i / RUNS, place = i % RUNS * {{ run }};
{% else %}
    const uint line = i % {{ lines }}, place = i / {{ lines }} * {{ run }};
{% endif %}
    {{ caller() | trim | indent }}
}
{%- endmacro %}
{% macro run_of(element, run) %}{{ element }}{{ 4 if run == 4 }}{% endmacro %}
{% macro fetch(first_k) %}
{% call each_run("BLOCK_ROWS", "STEP", LEFT_RUN, left_along_depth) %}
const uint m = first_m + line, k = {{ first_k }} + place;
{{ run_of(stored, LEFT_RUN) }} value = 0;
if (k < DEPTH && m < ROWS) {
    {{ left | trim | indent }}
}
next_left[turn] = value;
{% endcall %}

{% call each_run("STEP", "BLOCK_COLUMNS", RIGHT_RUN, not right_along_depth) %}
const uint k = {{ first_k }} + line, n = first_n + place;
{{ run_of(stored, RIGHT_RUN) }} value = 0;
if (k < DEPTH && n < COLUMNS) {
    {{ right | trim | indent }}
}
next_right[turn] = value;
{% endcall %}
{% endmacro %}
{% macro put(side, run) -%}
{% set widen = "" if stored != "ushort" else "widen_4_halves" if run == 4 else "widen_halves" -%}
*(__local {{ run_of(type, run) }} *)({{ side }}s + line * {{ side | upper }}_LINE + place) = {{ widen }}(next_{{ side }}[turn]);
{%- endmacro %}
enum {
    MEMBERS = SLICES * DOWN * ACROSS,
    BLOCK_ROWS = DOWN * ROWS_EACH,
    BLOCK_COLUMNS = ACROSS * QUADS_EACH * 4,
    BLOCKS_DOWN = CEIL_DIV(ROWS, BLOCK_ROWS),
    BLOCKS_ACROSS = CEIL_DIV(COLUMNS, BLOCK_COLUMNS),
    // The spare words start each line in another of the local memory's banks.
    LEFT_LINE = STEP + 4,
    RIGHT_LINE = BLOCK_COLUMNS + 4,
};
__local {{ type }} *lefts = (__local {{ type }} *)shared, *rights = lefts + BLOCK_ROWS * LEFT_LINE;

const uint member = get_local_id(0), strip = group_id / BLOCKS_ACROSS;
{% if rows_first %}
const uint batch = strip % PRODUCTS, first_m = strip / PRODUCTS * BLOCK_ROWS;
{% else %}
const uint batch = strip / BLOCKS_DOWN, first_m = strip % BLOCKS_DOWN * BLOCK_ROWS;
{% endif %}
const uint first_n = group_id % BLOCKS_ACROSS * BLOCK_COLUMNS;
// An item's rows lie DOWN apart, and its quads of four columns ACROSS apart.
const uint slice = member / (DOWN * ACROSS), down = member / ACROSS % DOWN, across = member % ACROSS;

{{ type }}4 sums[ROWS_EACH][QUADS_EACH];
{{ each("i", "ROWS_EACH") }} {{ each("j", "QUADS_EACH") }} sums[i][j] = 0;
{{ run_of(stored, LEFT_RUN) }} next_left[CEIL_DIV(BLOCK_ROWS * STEP / LEFT_RUN, MEMBERS)];
{{ run_of(stored, RIGHT_RUN) }} next_right[CEIL_DIV(STEP * BLOCK_COLUMNS / RIGHT_RUN, MEMBERS)];
{{ fetch("0") }}
ROLLED for (uint first_k = 0; first_k < DEPTH; first_k += STEP) {
    {% filter indent(first=true) %}
{% call each_run("BLOCK_ROWS", "STEP", LEFT_RUN, left_along_depth) %}{{ put("left", LEFT_RUN) }}{% endcall %}

{% call each_run("STEP", "BLOCK_COLUMNS", RIGHT_RUN, not right_along_depth) %}{{ put("right", RIGHT_RUN) }}{% endcall %}

barrier(CLK_LOCAL_MEM_FENCE);  // both tiles are complete
{{ fetch("first_k + STEP") }}
    {% endfilter %}
    {{ each("turn", "STEP / SLICES / 4") }} {
        const uint deep = (turn * SLICES + slice) * 4;
        {{ type }}4 b[4][QUADS_EACH];
        {{ each("d", 4) }} {{ each("j", "QUADS_EACH") }}
            b[d][j] = ((__local {{ type }}4 *)(rights + (deep + d) * RIGHT_LINE))[across + j * ACROSS];
        {{ each("i", "ROWS_EACH") }} {
            const {{ type }}4 a = *(__local {{ type }}4 *)(lefts + (down + i * DOWN) * LEFT_LINE + deep);
            {{ each("j", "QUADS_EACH") }} {
{% for d in range(4) %}
{% if type == "int" %}
{% for c in range(4) %}
                sums[i][j].s{{ c }} = dot_bytes(sums[i][j].s{{ c }}, a.s{{ d }}, b[{{ d }}][j].s{{ c }});
{% endfor %}
{% else %}
                sums[i][j] += a.s{{ d }} * b[{{ d }}][j];
{% endif %}
{% endfor %}
            }
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);  // nobody reads them any more
}

// The sums pass through local memory, as [slice][row][column], ROWS_AT_ONCE of each item's rows at a
// time. That adds the slices up, and lets neighbouring items store neighbouring results.
enum { PASS_ROWS = DOWN * ROWS_AT_ONCE, RESULTS = PASS_ROWS * BLOCK_COLUMNS };
__local {{ type }} *results = (__local {{ type }} *)shared;
{{ each("pass", "ROWS_EACH / ROWS_AT_ONCE") }} {
    {{ each("i", "ROWS_AT_ONCE") }} {{ each("j", "QUADS_EACH") }}
        ((__local {{ type }}4 *)(results + slice * RESULTS + (down + i * DOWN) * BLOCK_COLUMNS))[across + j * ACROSS] = sums[pass * ROWS_AT_ONCE + i][j];
    barrier(CLK_LOCAL_MEM_FENCE);
    _Pragma("unroll 4") for (uint turn = 0; turn < CEIL_DIV(RESULTS, MEMBERS); turn++) {
        const uint i = turn * MEMBERS + member;
        const int m = first_m + pass * PASS_ROWS + i / BLOCK_COLUMNS, n = first_n + i % BLOCK_COLUMNS;
        if (i >= RESULTS || m >= ROWS || n >= COLUMNS) continue;
        {{ type }} sum = 0;
        {{ each("s", "SLICES") }} sum += results[s * RESULTS + i];
        {{ finish | trim | indent(8) }}
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}
