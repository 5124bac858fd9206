
// Tensors of float16, which operands point to as ushort. All arithmetic is in float32, so this
// needs no cl_khr_fp16, which NVIDIA's driver does not list.
HELPER vec load_halves(__global const ushort *p) { return vload_half(0, (__global const half *)p); }
HELPER void store_halves(__global ushort *p, vec v) { vstore_half(v, 0, (__global half *)p); }
HELPER vec load_strided_halves(__global const ushort *p, int stride, int count) { return load_halves(p); }
HELPER void store_strided_halves(__global ushort *p, int stride, int count, vec v) { store_halves(p, v); }
HELPER void store_within_halves(__global ushort *row, int column, int columns, vec v) { store_halves(row + column, v); }

HELPER float widen_halves(ushort bits) { return vload_half(0, (const half *)&bits); }
HELPER float4 widen_4_halves(ushort4 bits) { return vload_half4(0, (const half *)&bits); }
