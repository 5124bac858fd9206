
// Dot products within each 32-bit lane, added to `sum`, which wraps.
//   dot_bytes   four unsigned bytes of `a` with four signed bytes of `w`
//   dot_shorts  two signed shorts with two
{% set dot, n, bits = target.dot, target.lanes if target.lanes > 1 else "", 32 * target.lanes %}
typedef uint{{ n }} uvec;
#define as_uvec as_uint{{ n }}
HELPER ivec wrapping_add(ivec a, ivec b) { return as_ivec(as_uvec(a) + as_uvec(b)); }
{% if n %}
typedef short shorts __attribute__((ext_vector_type(2 * LANES)));
typedef char chars __attribute__((ext_vector_type(4 * LANES)));
typedef ivec unaligned_ivec __attribute__((aligned(4)));
typedef int unaligned_int __attribute__((aligned(1), may_alias));
#define AS(type, x) __builtin_astype(x, type)
HELPER ivec load_ints(__global const int *p) { return *(__global const unaligned_ivec *)p; }
{% else %}
HELPER ivec load_ints(__global const int *p) { return *p; }
{% endif %}

{% if dot in ("avx512-vnni", "avx-vnni") %}
HELPER ivec dot_bytes(ivec sum, ivec a, ivec w) { return __builtin_ia32_vpdpbusd{{ bits }}(sum, a, w); }
HELPER ivec dot_shorts(ivec sum, ivec a, ivec w) { return __builtin_ia32_vpdpwssd{{ bits }}(sum, a, w); }
{% elif dot in ("avx512", "avx2", "ssse3") %}
// Sums of two products, which saturate. compiler/quantized/chains.py proves that they do not.
HELPER shorts narrow_products(ivec a, ivec w) { return __builtin_ia32_pmaddubsw{{ bits }}(AS(chars, a), AS(chars, w)); }
HELPER ivec widen(ivec sum, shorts parts) { return sum + __builtin_ia32_pmaddwd{{ bits }}(parts, (shorts)1); }
HELPER ivec dot_bytes(ivec sum, ivec a, ivec w) { return widen(sum, narrow_products(a, w)); }
HELPER ivec dot_shorts(ivec sum, ivec a, ivec w) {
    return wrapping_add(sum, __builtin_ia32_pmaddwd{{ bits }}(AS(shorts, a), AS(shorts, w)));
}
{% else %}
{% if dot == "arm-cl" %}
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_int8 : enable
{% elif dot == "khr" %}
// Needs OpenCL C 3.0.
{% endif %}
// The signed field of `size` bits that starts at bit `first`.
HELPER ivec field(ivec x, int first, int size) { return as_ivec(as_uvec(x) << (32 - size - first)) >> (32 - size); }
HELPER ivec dot_bytes(ivec sum, ivec a, ivec w) {
{% if dot == "arm-sdot" %}
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a ^ as_int(0x80808080u)), "w"(w));
{% elif dot == "arm-cl" %}
    sum += arm_dot(as_char4(a ^ as_int(0x80808080u)), as_char4(w));
{% elif dot == "dp4a" %}
    __asm__("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(w));
{% elif dot == "khr" %}
    sum += dot_4x8packed_us_int(as_uint(a), as_uint(w));
{% else %}
    UNROLL for (int i = 0; i < 32; i += 8) sum += (a >> i & 255) * field(w, i, 8);
{% endif %}
    return sum;
}
HELPER ivec dot_shorts(ivec sum, ivec a, ivec w) {
    return wrapping_add(sum, wrapping_add(field(a, 0, 16) * field(w, 0, 16), (a >> 16) * (w >> 16)));
}
{% endif %}
