// What x86.cl computes, in plain OpenCL C. With it, tests reach the code round those instructions on any CPU.
#define LOW_SHORT(x) ((x) << 16 >> 16)
#define SHORTS(a, b) (((a) >> 16) * ((b) >> 16) + LOW_SHORT(a) * LOW_SHORT(b))
#define BYTE(a, b, n) (((a) >> 8 * n & 255) * ((b) << 24 - 8 * n >> 24))
#define SMALL_BYTES(a, b) (BYTE(a, b, 0) + BYTE(a, b, 1) + BYTE(a, b, 2) + BYTE(a, b, 3))
#define BFLOATS(a, b) \
    (as_float16((a) << 16) * as_float16((b) << 16) + as_float16((a) & -65536) * as_float16((b) & -65536))
#define ADD_SHORTS(c, a, b) c += SHORTS(a, b)
#define ADD_BYTES(c, a, b) c += SMALL_BYTES(a, b)
#define BFLOAT_REGISTERS
#define ADD_BFLOATS(c, a, b) c += BFLOATS(a, b)
#define TO_BFLOATS(x) to_bfloat_float16(x)

#define MATRIX_REGISTERS int16 matrices[8][16]
#define EACH(n) _Pragma("unroll 1") for (int n = 0; n < 16; n++)
#define MATRIX_ZERO(m) EACH(r_) matrices[m][r_] = 0
#define MATRIX_LOAD(m, from, pitch) \
    EACH(r_) __builtin_memcpy(&matrices[m][r_], (global const char *)(from) + r_ * (pitch), 64)
#define MATRIX_STORE(m, space, to, pitch) \
    EACH(r_) __builtin_memcpy((space char *)(to) + r_ * (pitch), &matrices[m][r_], 64)
#define WORD(m, r, k) (int16)(((int *)matrices[m])[16 * r + k])
#define MATRIX_BFLOATS(c, a, b) \
    EACH(r_) EACH(k_) matrices[c][r_] = as_int16(as_float16(matrices[c][r_]) + BFLOATS(WORD(a, r_, k_), matrices[b][k_]))
#define MATRIX_BYTES(c, a, b) EACH(r_) EACH(k_) matrices[c][r_] += SMALL_BYTES(WORD(a, r_, k_), matrices[b][k_])
