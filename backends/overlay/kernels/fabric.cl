// What joins the units to the on-chip memory. A unit only ever says TAKE and GIVE.

#define BUFFERS \
    global const Instruction *restrict stream, global const char *restrict weights, \
    global CARD uchar *restrict card

#if CHANNELS
// All kernels are launched once and run side by side. Only one kernel can own a local memory, so
// `core` holds it, with the wait flags and each unit's address generators.

#define CARD volatile  // one kernel reads what another has written, so nothing may be cached
#define FENCE() mem_fence(CLK_GLOBAL_MEM_FENCE | CLK_CHANNEL_MEM_FENCE)

channel Instruction orders[UNITS] __attribute__((depth(1)));
channel Word operands[UNITS] __attribute__((depth(CHANNEL_DEPTH)));
channel Word results[UNITS] __attribute__((depth(CHANNEL_DEPTH)));

#define TAKE(unit, word) word = read_channel_intel(operands[unit])
#define GIVE(unit, word) write_channel_intel(results[unit], word)
#define UNIT(name) TASK name(BUFFERS, int count)
#define FOR_EACH_INSTRUCTION(of) \
    for (int next = 0; next < count; next++) \
        if (stream[next].unit == of) { \
            const Instruction in = stream[next]; \
            write_channel_intel(orders[of], in);
#define END }

TASK core(int count) {
    local uchar chip[MEMORY_KIB * 1024];
    enum { IDLE, WAITING, RUNNING };
    Instruction in[UNITS];
    Port port[UNITS];
    int state[UNITS] = {IDLE};
    int flags[UNITS][UNITS] = {{0}};  // [for whom][from whom]

    while (count) {
        PARALLEL for (int unit = 0; unit < UNITS; unit++) {
            bool ready = true;
            if (state[unit] == IDLE) {
                in[unit] = read_channel_nb_intel(orders[unit], &ready);
                if (ready) state[unit] = WAITING;
            } else if (state[unit] == WAITING) {
                PARALLEL for (int from = 0; from < UNITS; from++)
                    ready &= flags[unit][from] >= (in[unit].waits >> from & 1);
                if (ready) {
                    PARALLEL for (int from = 0; from < UNITS; from++)
                        flags[unit][from] -= in[unit].waits >> from & 1;
                    port[unit] = open_port(&in[unit], unit);
                    state[unit] = RUNNING;
                }
            } else {
                Word word;
                if (!port[unit].reads.ended) {
                    Span span = chip_source(&in[unit], unit, &port[unit]);
                    LOAD(word, chip, span, in[unit].padding);
                    if (write_channel_nb_intel(operands[unit], word)) advance(&port[unit].reads);
                }
                word = read_channel_nb_intel(results[unit], &ready);
                if (ready) {
                    Span span = chip_target(&in[unit], unit, &port[unit]);
                    STORE(chip, span, word);
                    advance(&port[unit].writes);
                }
                if (port[unit].writes.ended) {
                    PARALLEL for (int to = 0; to < UNITS; to++)
                        flags[to][unit] += in[unit].signals >> to & 1;
                    state[unit] = IDLE;
                    count--;
                }
            }
        }
    }
}

#else
// Plain OpenCL lets no kernel wait for another. So a launch runs one instruction, on its unit's own
// queue; the host turns wait flags into events; and the on-chip memory is a buffer.

#define CARD
#define FENCE()

#define TAKE(unit, word) do { \
    Span taken = chip_source(&in, unit, &port); \
    LOAD(word, chip, taken, in.padding); \
    advance(&port.reads); \
} while (0)
#define GIVE(unit, word) do { \
    Span given = chip_target(&in, unit, &port); \
    STORE(chip, given, word); \
    advance(&port.writes); \
} while (0)
#define UNIT(name) TASK name(BUFFERS, int number, global uchar *restrict chip)
#define FOR_EACH_INSTRUCTION(of) { \
    const Instruction in = stream[number]; \
    Port port = open_port(&in, of);
#define END }

#endif
