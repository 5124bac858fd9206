
// Runs the whole plan in one launch. Each of the driver's threads becomes a worker.
//
// A step's items are divided evenly. A worker takes its own from the front, so that it meets the
// rows that it wrote in the step before, and then helps the others from the back. It goes on to the
// next step as soon as that one's inputs are complete, so independent branches overlap.
//
// A worker only ever waits for items that another is already running. The plan therefore finishes
// however few of the work-groups the driver runs at once.
enum { STEPS = {{ steps | length }}, WORKERS = {{ workers }}, GROUPS = {{ groups }}, SPINS = 4096 };

{% if counts is none %}
__constant int GRIDS[STEPS] = { {{ steps | map(attribute="size") | join(", ") }} };
static int items_of(int step, __global const char *arena) { return GRIDS[step]; }
{% else %}
// A step's items follow from a count that is known only at run time: see Extent.
static int items_of(int step, __global const char *arena) {
    __global const int *counts = (__global const int *)(arena + {{ counts }});
    switch (step) {
{% for step in steps %}
{% set extent = step.extent %}
    case {{ loop.index0 }}: return {{ "CEIL_DIV(counts[%d] * %dL, %d) * %d" % (extent.kind, extent.each, extent.per, extent.times) if extent else step.size }};
{% endfor %}
    }
    return 0;
}
{% endif %}
// A step may start when this many of the first steps have finished.
__constant int AFTER[STEPS] = { {{ steps | map(attribute="after") | join(", ") }} };

typedef struct __attribute__((aligned(64))) { int count, stolen; } Counter;
typedef struct {
    ulong clock[1 + STEPS];
    Counter arrived, left, finished[STEPS], taken[STEPS][WORKERS];
} State;

#define ADD(counter, n) __atomic_fetch_add(&(counter), n, __ATOMIC_ACQ_REL)
#define READ(counter) __atomic_load_n(&(counter), __ATOMIC_ACQUIRE)

__attribute__((noinline)) void run_item(int step, int item, __global char *arena, __global const char *weights) {
    switch (step) {
{% for step in steps %}
    case {{ loop.index0 }}: {{ step.kernel }}_item(item
    {%- for type, memory, offset in step.operands %}, (__global {{ type }} *)({{ memory }} + {{ offset }}){% endfor %}); break;
{% endfor %}
    }
}

// A long wait means that another worker has lost its core. Sleeping frees this one for whoever took it.
static void await(__global State *state, int step, int items) {
    for (int spins = 0; READ(state->finished[step].count) < items; spins++) {
        if (spins < SPINS) {
            __builtin_ia32_pause();
        } else {
            const long seconds_and_nanoseconds[2] = {0, 20000};
            long call = 35;  // nanosleep
            __asm__ volatile("syscall" : "+a"(call) : "D"(seconds_and_nanoseconds), "S"(0L) : "rcx", "r11", "memory");
        }
    }
}

__attribute__((noinline)) void work(int worker, int start, int stop, __global State *state, __global char *arena, __global const char *weights) {
    for (int step = start, complete = start; step < stop; step++) {
        for (; complete < AFTER[step]; complete++) await(state, complete, items_of(complete, arena));
        const int items = items_of(step, arena);
        int done = 0;
        for (int turn = 0; turn < WORKERS; turn++) {
            const int owner = (worker + turn) % WORKERS;
            const int first = (long)items * owner / WORKERS, end = (long)items * (owner + 1) / WORKERS;
            __global Counter *taken = &state->taken[step][owner];
            for (; READ(taken->count) < end - first && ADD(taken->count, 1) < end - first; done++)
                run_item(step, turn ? end - 1 - ADD(taken->stolen, 1) : first + done, arena, weights);
        }
        if (done && ADD(state->finished[step].count, done) + done == items)
            state->clock[1 + step] = __builtin_readcyclecounter();
    }
}

__kernel void run_plan(__global char *arena, __global const char *weights, __global State *state, int start, int stop) {
    const int worker = ADD(state->arrived.count, 1);
    if (worker == 0) state->clock[0] = __builtin_readcyclecounter();
    if (worker < WORKERS) work(worker, start, stop, state, arena, weights);
    if (ADD(state->left.count, 1) < GROUPS - 1) return;

    const Counter zero = {0, 0};
    state->arrived = state->left = zero;
    for (int step = 0; step < STEPS; step++) {
        state->finished[step] = zero;
        for (int owner = 0; owner < WORKERS; owner++) state->taken[step][owner] = zero;
    }
}
