// What every kernel may use. `vec` is one vector register of floats: a single float on a GPU.
{% set n = target.lanes if target.lanes > 1 else "" %}
#define LANES {{ target.lanes }}
typedef float{{ n }} vec;
typedef int{{ n }} ivec;
#define as_vec as_float{{ n }}
#define as_ivec as_int{{ n }}

{% if features %}
// The driver's own library is built without these instructions and passes wide vectors in another
// way, so kernels call its scalar functions only.
#define WIDE __attribute__((target("{{ features | join(",") }}"), min_vector_width(512)))
{% else %}
#define WIDE
{% endif %}
#define HELPER static WIDE __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define UNROLL_BY_8 _Pragma("unroll 8")
#define ROLLED _Pragma("nounroll")
#define prefetch_line(p) __builtin_prefetch((const void *)(size_t)(p), 0, 3)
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

HELPER void store_strided(__global float *p, int stride, int count, vec v) {
    const lanes parts = {v};
    if (stride == 1 && count >= LANES) store(p, v);
    else for (int i = 0; i < MIN(count, LANES); i++) p[i * stride] = parts.lane[i];
}

// The first `count` lanes of `v`, and `filler` in the others.
HELPER vec first_lanes(vec v, int count, float filler) {
    return (ivec)({{ range(target.lanes) | join(", ") }}) < count ? v : (vec)filler;
}

// Unlike MAX and MIN, these pass on a NaN from either side.
HELPER vec maximum(vec a, vec b) { return a > b || a != a ? a : b; }
HELPER vec minimum(vec a, vec b) { return a < b || a != a ? a : b; }
HELPER vec absolute(vec x) { return as_vec(as_ivec(x) & 0x7fffffff); }
HELPER vec plus(vec a, vec b) { return a + b; }
HELPER vec times(vec a, vec b) { return a * b; }

// Combines all the lanes, by rotating them, and leaves the result in each.
{% for combine in ("maximum", "minimum", "plus", "times") %}
HELPER vec {{ combine }}_of_lanes(vec v) {
{% for turn in (8, 4, 2, 1) if turn < target.lanes %}
    v = {{ combine }}(v, v.s{% for i in range(target.lanes) %}{{ "%x" % ((i + turn) % target.lanes) }}{% endfor %});
{% endfor %}
    return v;
}
{% endfor %}

// The functions from here on are long. Their names start with v, by which the compiler knows them.

// e^x = 2^n e^r, with n the integer nearest to x / ln 2 and a Taylor series for the small rest r.
HELPER vec vexp(vec x) {
    const ivec vanishes = x < -104.0f;  // set aside, because an underflow stalls some processors
    x = vanishes ? (vec)0.0f : x;
    x = x > 89.0f ? (vec)89.0f : x;
    const float rounder = 12582912.0f;  // 1.5 * 2^23: adding it leaves an integer in the low bits
    const vec shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    const vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
    vec p = r * (1.0f / 720) + 1.0f / 120;
    p = ((((p * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1.0f) * r + 1.0f;
    // In two halves, because 2^n alone may overflow where the result does not.
    const ivec whole = as_ivec(shifted) - as_int(rounder), first = whole >> 1;
    p = p * as_vec((first + 127) << 23) * as_vec((whole - first + 127) << 23);
    return vanishes ? (vec)0.0f : p;
}

HELPER vec vexpm1(vec x) {
    const vec near_zero = x + x * x * (0.5f + x * (1.0f / 6 + x * (1.0f / 24 + x * (1.0f / 120))));
    return x * x < 0.02f ? near_zero : vexp(x) - 1.0f;
}

// ln x = n ln 2 + ln m, with m between sqrt(1/2) and sqrt(2), and ln m = 2 atanh((m - 1) / (m + 1)).
HELPER vec vlog(vec x) {
    const ivec subnormal = x < FLT_MIN, bits = as_ivec(subnormal ? x * 0x1p23f : x);
    const ivec whole = (bits - as_int(M_SQRT1_2_F)) >> 23;
    const float rounder = 12582912.0f;
    const vec n = as_vec(whole + as_int(rounder)) - (subnormal ? (vec)(rounder + 23) : (vec)rounder);
    const vec m = as_vec(bits - (whole << 23)), r = (m - 1.0f) / (m + 1.0f), s = r * r;
    const vec y = n * M_LN2_F + r * (2.0f + s * (2.0f / 3 + s * (2.0f / 5 + s * (2.0f / 7))));
    return x > 0.0f ? (x < INFINITY ? y : x) : x == 0.0f ? (vec)-INFINITY : (vec)NAN;
}

// ln(1 + x) for x >= 0. The quotient makes up for what rounding the sum has lost.
HELPER vec vlog1p(vec x) {
    const vec sum = 1.0f + x;
    return sum == 1.0f ? x : vlog(sum) * (x / (sum - 1.0f));
}

HELPER vec vsoftplus(vec x) { return maximum(x, (vec)0.0f) + vlog1p(vexp(-absolute(x))); }

HELPER vec vtanh(vec x) {
    const vec s = x * x;
    const vec near_zero = x + x * s * (-1.0f / 3 + s * (2.0f / 15 - s * (17.0f / 315)));
    return s < 0.03f ? near_zero : 1.0f - 2.0f / (vexp(2.0f * x) + 1.0f);
}

// 2^t for t <= 0. The polynomial is a minimax fit, good to about 1e-7. From -127 down it is 0.
HELPER vec vexp2_negative(vec t) {
    const float rounder = 12582912.0f + 127;  // leaves the bits of 2^n's exponent at the low end
    t = t < -127.0f ? (vec)-127.0f : t;
    const vec shifted = t + rounder, r = t - (shifted - rounder);
    const vec power = ((r * 1.32647425e-3f + 9.671518e-3f) * r + 5.55073376e-2f) * r + 0.24022242f;
    return ((power * r + 0.693146978f) * r + 1.0f) * as_vec(as_ivec(shifted) << 23);
}

// The normal distribution's tail beyond a is 2^P(a). With this minimax fit, the result is off by under 1e-6.
HELPER vec vgelu(vec x) {
    const vec a = absolute(x);
    const vec p = ((a * -4.92511108e-4f + 7.22965015e-3f) * a - 5.22209173e-2f) * a - 0.459526264f;
    const vec tail = vexp2_negative((p * a - 1.15101811f) * a - 1.00000328f);
    return x * (x < 0.0f ? tail : 1.0f - tail);
}

// erf a = 1 - 2^(a P(a)) up to 4, past which it rounds to 1. P is a minimax fit, good to about
// 1e-7. A series takes over where that would lose a small result's digits.
HELPER vec verf(vec x) {
    const vec s = x * x, a = s > 16.0f ? (vec)4.0f : absolute(x);
    vec p = ((a * 1.00221165e-4f - 4.61574735e-4f) * a - 2.30223097e-3f) * a + 2.94525035e-2f;
    p = ((p * a - 0.148963661f) * a - 0.918328647f) * a - 1.62791373f;
    const vec size = 1.0f - vexp2_negative(a * p);
    const vec near_zero = 1.12837917f * x * (1.0f + s * (-1.0f / 3 + s * 0.1f));
    return s < 0.01f ? near_zero : x < 0.0f ? -size : size;
}

// x^-0.75 for normal x > 0, as the cube of x^-0.25: a guess from the bits, and three of Newton's steps.
HELPER vec vpow_minus_three_quarters(vec x) {
    const ivec infinite = x == INFINITY;
    x = x > 1e37f ? (vec)1e37f : x;
    vec y = as_vec(0x4f58cae5 - (as_ivec(x) >> 2));
    UNROLL for (int i = 0; i < 3; i++) y *= 1.25f - 0.25f * x * (y * y) * (y * y);
    return infinite ? (vec)0.0f : y * y * y;
}

// Adding 2^23 rounds half to even. Anything larger is whole already.
HELPER vec vrint(vec x) {
    const vec size = absolute(x), whole = size + 0x1p23f - 0x1p23f;
    return size < 0x1p23f ? as_vec(as_ivec(whole) | (as_ivec(x) ^ as_ivec(size))) : x;
}

// The rest are the driver's own, one lane at a time.
#define BY_LANE(name) HELPER vec v##name(vec x) { \
    lanes parts = {x}; \
    for (int i = 0; i < LANES; i++) parts.lane[i] = name(parts.lane[i]); \
    return parts.all; \
}
BY_LANE(sqrt) BY_LANE(floor) BY_LANE(ceil)
BY_LANE(sin) BY_LANE(cos) BY_LANE(tan) BY_LANE(asin) BY_LANE(acos) BY_LANE(atan)
BY_LANE(sinh) BY_LANE(cosh) BY_LANE(asinh) BY_LANE(acosh) BY_LANE(atanh)

HELPER vec vpow(vec x, vec y) {
    lanes base = {x};
    const lanes exponent = {y};
    for (int i = 0; i < LANES; i++) base.lane[i] = pow(base.lane[i], exponent.lane[i]);
    return base.all;
}
