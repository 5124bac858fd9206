// Combines the rows of each packed sequence. An item takes SPAN columns of one sequence.
//   x  [token][WIDTH]     y  [sequence][WIDTH], or for running totals [token][WIDTH]
enum { SPANS = CEIL_DIV(WIDTH, SPAN) };
const int sequence = item / SPANS, column = item % SPANS * SPAN, columns = MIN(SPAN, WIDTH - column);
if (sequence >= counts[1]) return;

const long first = firsts[sequence], last = lasts[sequence];
{{ type }} totals[SPAN];
{{ "UNROLL_BY_8" if target.family == "gpu" else "ROLLED" }} for (long row = first; row <= last; row++)
    for (int i = 0; i < columns; i++) {
        const {{ type }} a = totals[i], b = x[row * WIDTH + column + i];
        totals[i] = row == first ? b : {{ combination }};
{% if of == "CumSum" %}
        y[row * WIDTH + column + i] = totals[i];
{% endif %}
    }
{% if of != "CumSum" %}
for (int i = 0; i < columns; i++)
    y[(long)sequence * WIDTH + column + i] = totals[i]{{ " / (last + 1 - first)" if of == "ReduceMean" }};
{% endif %}
