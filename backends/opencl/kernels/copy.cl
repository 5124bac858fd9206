// Copies x to y. They have one shape and any strides.
// The last axis is cut into runs of RUN elements, and an item copies EACH runs.
{% from "indexing.cl" import offset %}
enum { LENGTH = {{ y.shape[-1] }}, RUNS_IN_LINE = CEIL_DIV(LENGTH, RUN) };

for (int run = item * EACH; run < MIN(RUNS, (item + 1) * EACH); run++) {
    const int line = run / RUNS_IN_LINE, start = run % RUNS_IN_LINE * RUN;
    const long from = {{ offset("line", x.shape[:-1], x.strides) }};
    const long to = {{ offset("line", y.shape[:-1], y.strides) }};
    for (long i = start; i < MIN(LENGTH, start + RUN); i++)
        y[to + i * {{ y.strides[-1] }}] = x[from + i * {{ x.strides[-1] }}];
}
