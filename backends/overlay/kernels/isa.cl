// The instruction set, as isa.py encodes it, and the arithmetic that the units share.
// Feature maps are unsigned bytes, channels last. Weights are signed bytes.

#if defined(cl_intel_channels) || defined(INTELFPGA_CL)
#define CHANNELS 1
#pragma OPENCL EXTENSION cl_intel_channels : enable
#define TASK __attribute__((max_global_work_dim(0))) kernel void
#else
#define CHANNELS 0
#define TASK __attribute__((reqd_work_group_size(1, 1, 1))) kernel void
#endif

// On a chip, each turn of such a loop is hardware of its own. A CPU does better to vectorize it.
#ifdef SYNTHESIS
#define PARALLEL _Pragma("unroll")
#else
#define PARALLEL
#endif

// Moves a shift register along. The copy is only wires on a chip, and lets a CPU use vectors.
#define SHIFT(type, registers, count, by) do { \
    type before[(count) - (by)]; \
    PARALLEL for (int i = 0; i < (count) - (by); i++) before[i] = registers[i]; \
    PARALLEL for (int i = 0; i < (count) - (by); i++) registers[i + (by)] = before[i]; \
} while (0)

#define INLINE static inline __attribute__((always_inline))

enum { DOWNLOAD, CONVOLVE, STEM, POOL, ELEMENTWISE, UPLOAD, UNITS };
enum { MAX, MEAN, MEAN_INSIDE };

typedef struct { int address, line, pixel, height, width, channels; } View;
typedef struct { int taps, stride, dilation, before; } Sweep;
typedef struct { int zero, multiplier; } Term;
typedef struct { int zero, low, high; } Clamp;

typedef struct {
    int unit, waits, signals;
    View source, other, target;
    Sweep y, x;
    int run, padding, weights, reduction;
    Term source_term, other_term;
    int shift;
    Clamp clamp;
} Instruction;

// What a unit takes or gives in one cycle.
typedef struct { uchar lane[LANES]; } Word;

INLINE int pieces(int size, int piece) { return (size + piece - 1) / piece; }

// Divides by 2**shift, with ties to even, and fits the result into a byte.
INLINE uchar requantize(long value, int shift, Clamp to) {
    long rounded = ((value + (1L << (shift - 1)) - 1 + ((value >> shift) & 1)) >> shift) + to.zero;
    return rounded < to.low ? to.low : rounded > to.high ? to.high : rounded;
}

// Tells the host what a binary was built as. Its first two numbers never change their meaning.
TASK describe(global int *restrict facts) {
    facts[0] = MAGIC;
    facts[1] = REVISION;
    facts[2] = MAIN_ROWS;
    facts[3] = MAIN_COLUMNS;
    facts[4] = MEMORY_KIB;
    facts[5] = CHANNELS;
}
