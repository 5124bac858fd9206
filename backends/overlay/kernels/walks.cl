// Address generators: the order in which an instruction's words are read and written.
//
// A walk is a nest of counters, stepped once a cycle so that it needs no nest of loops. An array
// goes over the image once for each block of output channels, and takes a tap in parts as wide as
// its rows. The other units go over it once, and take a pixel in slices of a word.

enum { BLOCK, Y, X, SLICE, TAP_Y, TAP_X, PART, COUNTERS };

typedef struct {
    int at[COUNTERS], limit[COUNTERS];
    bool ended;
} Walk;

// The lanes from `first` up to `end` of a word, whose lane 0 is at `address`.
typedef struct { int address, first, end; } Span;

INLINE int width_taken(int unit) {
    return unit == CONVOLVE ? MAIN_ROWS : unit == STEM ? STEM_ROWS : LANES;
}

INLINE int width_given(int unit) {
    return unit == CONVOLVE ? MAIN_COLUMNS : unit == STEM ? STEM_COLUMNS : LANES;
}

INLINE bool is_array(int unit) { return unit == CONVOLVE || unit == STEM; }

INLINE Walk one_word(void) {
    Walk walk;
    PARALLEL for (int i = 0; i < COUNTERS; i++) walk.at[i] = 0, walk.limit[i] = 1;
    walk.ended = false;
    return walk;
}

INLINE Walk over_target(const Instruction *in, int unit) {
    Walk walk = one_word();
    walk.limit[is_array(unit) ? BLOCK : SLICE] = pieces(in->target.channels, width_given(unit));
    walk.limit[Y] = in->target.height;
    walk.limit[X] = in->target.width;
    return walk;
}

// The parts of an addition are its operands.
INLINE Walk over_source(const Instruction *in, int unit) {
    Walk walk = over_target(in, unit);
    walk.limit[TAP_Y] = in->y.taps;
    walk.limit[TAP_X] = in->x.taps;
    walk.limit[PART] = is_array(unit) ? pieces(in->run, width_taken(unit)) : 1 + !!in->other.height;
    return walk;
}

// Returns whether that was the last word of a window.
INLINE bool advance(Walk *walk) {
    bool carry = true, closes_window = false;
    PARALLEL for (int i = COUNTERS - 1; i >= 0; i--) {
        int next = walk->at[i] + carry;
        carry = next == walk->limit[i];
        walk->at[i] = carry ? 0 : next;
        if (i == TAP_Y) closes_window = carry;
    }
    walk->ended = carry;
    return closes_window;
}

INLINE int position(Sweep sweep, int output, int tap) {
    return output * sweep.stride + tap * sweep.dilation - sweep.before;
}

// A run may cover several pixels, so it is cut at both ends of the line.
INLINE Span source_span(const Instruction *in, int unit, const Walk *walk) {
    View view = unit == ELEMENTWISE && walk->at[PART] ? in->other : in->source;
    int y = position(in->y, walk->at[Y], walk->at[TAP_Y]);
    int x = position(in->x, walk->at[X], walk->at[TAP_X]);
    int in_run = walk->at[is_array(unit) ? PART : SLICE] * width_taken(unit);
    int in_line = x * view.pixel + in_run;
    int left_of_run = in->run - in_run;
    int left_of_line = (view.width - 1) * view.pixel + view.channels - in_line;
    int end = left_of_run < left_of_line ? left_of_run : left_of_line;
    Span span = {view.address + y * view.line + in_line, -in_line, end};
    if (y < 0 || y >= view.height) span.end = 0;
    return span;
}

INLINE Span target_span(const Instruction *in, int unit, const Walk *walk) {
    View view = in->target;
    int width = width_given(unit), done = (walk->at[BLOCK] + walk->at[SLICE]) * width;
    int address = view.address + walk->at[Y] * view.line + walk->at[X] * view.pixel + done;
    Span span = {address, 0, view.channels - done < width ? view.channels - done : width};
    return span;
}

// Macros, because `memory` may be in any address space.
#define FOR_LANES_OF(span) \
    PARALLEL for (int i = 0; i < LANES; i++) if (i >= (span).first && i < (span).end)
#define LOAD(word, memory, span, padding) do { \
    PARALLEL for (int i = 0; i < LANES; i++) (word).lane[i] = (padding); \
    FOR_LANES_OF(span) (word).lane[i] = (memory)[(span).address + i]; \
} while (0)
#define STORE(memory, span, word) do { \
    FOR_LANES_OF(span) (memory)[(span).address + i] = (word).lane[i]; \
} while (0)

// The on-chip side of an instruction. A download takes one empty word, which lets it start, and an
// upload gives one, which says that it has ended.
typedef struct { Walk reads, writes; } Port;

INLINE Port open_port(const Instruction *in, int unit) {
    Port port;
    port.reads = unit == DOWNLOAD ? one_word() : over_source(in, unit);
    port.writes = unit == UPLOAD ? one_word() : over_target(in, unit);
    return port;
}

INLINE Span chip_source(const Instruction *in, int unit, const Port *port) {
    Span none = {0, 0, 0};
    return unit == DOWNLOAD ? none : source_span(in, unit, &port->reads);
}

INLINE Span chip_target(const Instruction *in, int unit, const Port *port) {
    Span none = {0, 0, 0};
    return unit == UPLOAD ? none : target_span(in, unit, &port->writes);
}
