// What every kernel may use. `vec` is one vector register of floats: a single float on a GPU.
{% set n = target.lanes if target.lanes > 1 else "" %}
#define LANES {{ target.lanes }}
typedef float{{ n }} vec;
typedef int{{ n }} ivec;
#define as_vec as_float{{ n }}
#define as_ivec as_int{{ n }}

{% if target.features %}
// The driver's own library is built without these instructions and passes wide vectors in another
// way, so kernels call its scalar functions only.
#define WIDE __attribute__((target("{{ target.features | join(",") }}"), min_vector_width(512)))
{% else %}
#define WIDE
{% endif %}
#define HELPER static WIDE __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("nounroll")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

typedef vec unaligned_vec __attribute__((aligned(4)));
typedef union { vec all; float lane[LANES]; } lanes;

HELPER vec load(__global const float *p) { return *(__global const unaligned_vec *)p; }
HELPER void store(__global float *p, vec v) { *(__global unaligned_vec *)p = v; }

// Stores `v` at `row + column`, but nothing at or past `row + columns`.
HELPER void store_within(__global float *row, int column, int columns, vec v) {
    if (columns % LANES == 0 || column + LANES <= columns) {
        store(row + column, v);
    } else {
        const lanes parts = {v};
        UNROLL for (int i = 0; i < columns % LANES; i++) row[column + i] = parts.lane[i];
    }
}

// The first `count` lanes from `p`, `stride` apart. The others are not to be relied on.
HELPER vec load_strided(__global const float *p, int stride, int count) {
    if (stride == 0) return (vec)*p;
    if (stride == 1) return load(p);
    lanes parts = {(vec)0.0f};
    for (int i = 0; i < MIN(count, LANES); i++) parts.lane[i] = p[i * stride];
    return parts.all;
}

// e^x = 2^n e^r, with n the integer nearest to x / ln 2 and a Taylor series for the small rest r.
HELPER vec vexp(vec x) {
    x = x < -104.0f ? (vec)-104.0f : x;
    x = x > 89.0f ? (vec)89.0f : x;
    const float rounder = 12582912.0f;  // 1.5 * 2^23: adding it leaves an integer in the low bits
    const vec shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    const vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
    vec p = r * (1.0f / 720) + 1.0f / 120;
    p = ((((p * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1.0f) * r + 1.0f;
    // In two halves, because 2^n alone may overflow where the result does not.
    const ivec whole = as_ivec(shifted) - as_int(rounder), first = whole >> 1;
    return p * as_vec((first + 127) << 23) * as_vec((whole - first + 127) << 23);
}

HELPER vec vtanh(vec x) {
    const vec s = x * x;
    const vec near_zero = x + x * s * (-1.0f / 3 + s * (2.0f / 15 - s * (17.0f / 315)));
    return s < 0.03f ? near_zero : 1.0f - 2.0f / (vexp(2.0f * x) + 1.0f);
}

// Abramowitz and Stegun's 7.1.26, and a series where that would lose the digits of a small result.
HELPER vec verf(vec x) {
    const vec s = x * x, t = 1.0f / (1.0f + 0.3275911f * (x < 0.0f ? -x : x));
    vec p = t * 1.061405429f - 1.453152027f;
    p = (((p * t + 1.421413741f) * t - 0.284496736f) * t + 0.254829592f) * t;
    const vec size = 1.0f - p * vexp(-s);
    const vec near_zero = 1.12837917f * x * (1.0f + s * (-1.0f / 3 + s * 0.1f));
    return s < 0.01f ? near_zero : x < 0.0f ? -size : size;
}
