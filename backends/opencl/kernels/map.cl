// y = f(a, b). All have one shape; the inputs have any strides, and y's last axis is contiguous.
// That axis is cut into runs of RUN elements, and an item computes EACH runs.
{% from "indexing.cl" import offset %}
enum { LENGTH = {{ y.shape[-1] }}, RUNS_IN_LINE = CEIL_DIV(LENGTH, RUN) };

for (int run = item * EACH; run < MIN(RUNS, (item + 1) * EACH); run++) {
    const int line = run / RUNS_IN_LINE, start = run % RUNS_IN_LINE * RUN;
    for (int i = start; i < MIN(LENGTH, start + RUN); i += LANES) {
{% for name, view in inputs.items() %}
        const vec {{ name }}_value = load_strided(
            {{ name }} + {{ offset("line", view.shape[:-1], view.strides) }} + i * {{ view.strides[-1] }},
            {{ view.strides[-1] }}, LENGTH - i);
{% endfor %}
        vec v = a_value;
        {{ statement }}
        store_within(y + {{ offset("line", y.shape[:-1], y.strides) }}, i, LENGTH, v);
    }
}
