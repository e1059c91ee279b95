// x86's dot products, by clang's built-in functions. WIDTH is the number of words in a vector.
#define AS(type, x) __builtin_astype(x, type __attribute__((vector_size(sizeof(x)))))
#if WIDTH == 16
#define X86(name, ...) as_int16(__builtin_ia32_##name##512(__VA_ARGS__))
#else
#define X86(name, ...) as_int8(__builtin_ia32_##name##256(__VA_ARGS__))
#endif
#define SHORTS(a, b) X86(pmaddwd, AS(short, a), AS(short, b))
#define SMALL_BYTES(a, b) SHORTS(X86(pmaddubsw, AS(char, a), AS(char, b)), ((a & 0) + 0x10001))
#define ADD_SHORTS(c, a, b) c = X86(vpdpwssd, c, a, b)
#define ADD_BYTES(c, a, b) c = X86(vpdpbusd, c, a, b)

#if __clang_major__ < 16
#define BFLOAT short
#define BFLOAT_PAIRS(x) x
#else
#define BFLOAT __bf16
#define BFLOAT_PAIRS(x) AS(__bf16, x)
#endif
// LLVM 16 and 17 crash on a broadcast that is then taken as bfloat16, so it is mixed with hidden zeros.
#if __clang_major__ == 16 || __clang_major__ == 17
#define BFLOAT_REGISTERS const volatile int16 hidden_zeros = 0; const int16 zeros = hidden_zeros
#else
#define BFLOAT_REGISTERS const int16 zeros = 0
#endif
#define ADD_BFLOATS(c, a, b) c = __builtin_ia32_dpbf16ps_512(c, BFLOAT_PAIRS((a | zeros)), BFLOAT_PAIRS(b))
// Denormals become zero.
#define TO_BFLOATS(x) as_ushort16(__builtin_ia32_cvtneps2bf16_512_mask(x, AS(BFLOAT, (ushort16)0), 0xffff))

// AMX. The configuration gives each of the eight registers 16 rows of 64 bytes.
constant ulong8 matrix_shapes = {1, 0, 0x0040004000400040, 0x0040004000400040, 0, 0, 0x1010101010101010, 0};
#define MATRIX_REGISTERS \
    if (previous < 0) __builtin_ia32_tile_loadconfig((const void *)(ulong)&matrix_shapes)
#define MATRIX_ZERO(m) __builtin_ia32_tilezero(m)
#define MATRIX_LOAD(m, from, pitch) __builtin_ia32_tileloadd64(m, (const void *)(ulong)(from), pitch)
#define MATRIX_STORE(m, space, to, pitch) __builtin_ia32_tilestored64(m, (void *)(ulong)(to), pitch)
#define MATRIX_BFLOATS(c, a, b) __builtin_ia32_tdpbf16ps(c, a, b)
#define MATRIX_BYTES(c, a, b) __builtin_ia32_tdpbusd(c, a, b)
