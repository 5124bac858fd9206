// Enough of OpenCL C and of Intel's channels for a C compiler to build the overlay's kernels.
// Kernels are coroutines that take turns in a seeded order, so a deadlock is found without a clock.

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

enum { MOST_KERNELS = 64, MOST_CHANNELS = 1021, STACK_BYTES = 1 << 20, PATIENCE = 100 };

typedef void (*Entry)(intptr_t, intptr_t, intptr_t, intptr_t);
static struct { ucontext_t context; Entry entry; intptr_t arguments[4]; bool ended; int misses; }
    kernels[MOST_KERNELS];
static struct Fifo { void *name; char *items; long taken, given; } fifos[MOST_CHANNELS];
static ucontext_t scheduler;
static int launched, current, capacity;
static bool moved;

static struct Fifo *fifo_of(void *name, size_t size) {
    size_t slot = (uintptr_t)name % MOST_CHANNELS;
    while (fifos[slot].name && fifos[slot].name != name) slot = (slot + 1) % MOST_CHANNELS;
    if (!fifos[slot].name) fifos[slot] = (struct Fifo){name, malloc(capacity * size)};
    return &fifos[slot];
}

static bool miss(void) {
    kernels[current].misses++;
    if (rand() % 4 == 0) swapcontext(&kernels[current].context, &scheduler);
    return false;
}

static bool give(void *name, const void *item, size_t size) {
    struct Fifo *fifo = fifo_of(name, size);
    if (fifo->given - fifo->taken == capacity) return miss();
    memcpy(fifo->items + fifo->given++ % capacity * size, item, size);
    return moved = true;
}

static bool take(void *name, void *item, size_t size) {
    struct Fifo *fifo = fifo_of(name, size);
    if (fifo->given == fifo->taken) return miss();
    memcpy(item, fifo->items + fifo->taken++ % capacity * size, size);
    return moved = true;
}

static void enter(void) {
    intptr_t *arguments = kernels[current].arguments;
    kernels[current].entry(arguments[0], arguments[1], arguments[2], arguments[3]);
    kernels[current].ended = moved = true;
}

void launch(Entry entry, const intptr_t *arguments) {
    kernels[launched].entry = entry;
    memcpy(kernels[launched++].arguments, arguments, sizeof kernels[0].arguments);
}

// Runs what was launched, with `depth` items in every channel. Returns how many kernels never end
// and how many items nobody reads, added up.
int run_all(int depth, int seed) {
    char *stacks = malloc((size_t)launched * STACK_BYTES);
    int stuck = 0;
    capacity = depth;
    srand(seed);
    for (int k = 0; k < launched; k++) {
        getcontext(&kernels[k].context);
        kernels[k].context.uc_stack = (stack_t){.ss_sp = stacks + k * STACK_BYTES, .ss_size = STACK_BYTES};
        kernels[k].context.uc_link = &scheduler;
        makecontext(&kernels[k].context, enter, 0);
    }
    for (bool hopeful = true; hopeful;) {
        current = rand() % launched;
        moved = false;
        if (!kernels[current].ended) swapcontext(&scheduler, &kernels[current].context);
        hopeful = false;
        for (int k = 0; k < launched; k++) {
            if (moved) kernels[k].misses = 0;
            hopeful |= !kernels[k].ended && kernels[k].misses < PATIENCE;
        }
    }
    for (int k = 0; k < launched; k++) stuck += !kernels[k].ended;
    for (int f = 0; f < MOST_CHANNELS; f++) stuck += fifos[f].given - fifos[f].taken, free(fifos[f].items);
    memset(fifos, 0, sizeof fifos);
    memset(kernels, 0, sizeof kernels);
    free(stacks);
    launched = 0;
    return stuck;
}

typedef unsigned char uchar;
typedef unsigned int uint;
#define cl_intel_channels
#define kernel
#define global
#define local
#define channel static
#define depth(items)
#define max_global_work_dim(dimensions)
#define mem_fence(flags)
#define read_channel_nb_intel(c, ok) ({ __typeof__(c) item; *(ok) = take(&c, &item, sizeof c); item; })
#define read_channel_intel(c) ({ __typeof__(c) item; while (!take(&c, &item, sizeof c)); item; })
#define write_channel_nb_intel(c, value) ({ __typeof__(c) item = value; give(&c, &item, sizeof c); })
#define write_channel_intel(c, value) ({ __typeof__(c) item = value; while (!give(&c, &item, sizeof c)); })
