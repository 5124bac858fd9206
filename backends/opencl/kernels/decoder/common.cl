
// What a decoder's kernels share. decoder/layout.py describes the weights and the cache, and
// decoder/table.py the `step`.
enum {
{% for name, value in sizes.items() %}
    {{ name }} = {{ value }},
{% endfor %}
};

typedef struct { int id, position, blocks; } Token;  // `blocks` is where in `step` its own are listed
typedef struct { int first, count, segment; } Tile;
typedef struct { int row, first, count; } Split;
typedef struct { int tokens, wanted_rows, wanted, tiles, splits; } Header;
HELPER __global const Header *header(__global const int *step) { return (__global const Header *)step; }
HELPER __global const Token *tokens(__global const int *step) { return (__global const Token *)(header(step) + 1); }

// Where an activation lies, in a matrix of `width` columns. On a CPU, a product's tile of rows is
// contiguous, and within it each group of columns: the product then needs one pointer for all rows.
HELPER int at(int row, int column, int width) {
{% if target.family == "cpu" %}
    const uint r = row, c = column;
    return r / TILE_ROWS * (TILE_ROWS * width) + c / GROUP * (TILE_ROWS * GROUP) + r % TILE_ROWS * GROUP + c % GROUP;
{% else %}
    return row * width + column;
{% endif %}
}

{% set n = target.lanes if target.lanes > 1 else "" %}
{% if target.host_threads and "f16c" in target.abilities and target.lanes >= 8 %}
typedef ushort{{ n }} hvec16;
HELPER vec load_fp16(__global const ushort *p) {
    vec v;
    __asm__("vcvtph2ps %1, %0" : "=v"(v) : "m"(*(__global const hvec16 *)p));
    return v;
}
HELPER void to_fp16(ushort *p, vec v) { __asm__("vcvtps2ph $0, %1, %0" : "=m"(*(hvec16 *)p) : "v"(v)); }
{% else %}
HELPER vec load_fp16(__global const ushort *p) { return vload_half{{ n }}(0, (__global const half *)p); }
HELPER void to_fp16(ushort *p, vec v) { vstore_half{{ n }}(v, 0, (half *)p); }
{% endif %}
// A word holds two bfloat16, which are the upper halves of floats.
HELPER vec low_bf16(ivec words) { return as_vec(words << 16); }
HELPER vec high_bf16(ivec words) { return as_vec(words & -65536); }

{% if has_half_cache %}
typedef ushort cached;
HELPER vec load_cached(__global const cached *p) { return load_fp16(p); }
HELPER void store_cached(__global cached *p, int stride, vec v) {
    ushort lane[LANES] __attribute__((aligned(2 * LANES)));
    to_fp16(lane, minimum(maximum(v, (vec)-65504.0f), (vec)65504.0f));
    UNROLL for (int i = 0; i < LANES; i++) p[i * stride] = lane[i];
}
{% else %}
typedef float cached;
HELPER vec load_cached(__global const cached *p) { return load(p); }
HELPER void store_cached(__global cached *p, int stride, vec v) { store_strided(p, stride, LANES, v); }
{% endif %}
// Where a head's keys begin in the layer's part of a block. Its values follow them.
HELPER long keys_at(int block, int head) { return (long)block * BLOCK_SIZE + head * (2 * HEAD_SIZE); }

HELPER long panel_bytes(int depth) { return depth / GROUP * (long)GROUP_BYTES; }

// One weight of a panel, in the column `lane` of its `side`.
HELPER float weight_of(__global const uchar *panel, int k, int side, int lane) {
{% if weight_type == "int8" %}
    __global const uchar *group = panel + k / GROUP * GROUP_BYTES;
    const uint scales = ((__global const uint *)(group + GROUP * 2 * SIDE))[lane];
    const int place = ((k % GROUP / 2 * 2 + side) * SIDE + lane) * 2 + k % 2;
    return ((__global const char *)group)[place] * as_float(side ? scales & 0xffff0000u : scales << 16);
{% elif weight_type == "bf16" %}
    const uint word = ((__global const uint *)panel)[k * SIDE + lane];
    return as_float(side ? word & 0xffff0000u : word << 16);
{% elif weight_type == "fp16" %}
    return vload_half((2 * k + side) * SIDE + lane, (__global const half *)panel);
{% else %}
    return ((__global const float *)panel)[(2 * k + side) * SIDE + lane];
{% endif %}
}

HELPER vec silu(vec x) { return x / (1.0f + vexp(-x)); }
HELPER vec gelu(vec x) { return vgelu(x); }
HELPER vec tanh_gelu(vec x) { return x / (1.0f + vexp(-1.59576912f * (x + 0.044715f * x * x * x))); }
HELPER vec relu(vec x) { return maximum(x, (vec)0.0f); }
{% if target.family == "cpu" %}
{% include "decoder/cpu/multiply.cl" %}
{% include "decoder/cpu/partial.cl" %}
{% endif %}

