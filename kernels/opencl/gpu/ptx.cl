// NVIDIA's instructions, for compute capability 8.0 and later. emulated.cl has the same names.
// Every work-item of a group must reach those that exchange data within a warp.

#define SHARED_BYTES(bytes) (bytes)
#define SHARED_START 0
#define ADDRESS(pointer) ((uint)(ulong)(pointer))

INLINE float2 unpack_f16(const uint bits) {
    float low, high;
    __asm__("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
            : "=f"(low), "=f"(high) : "r"(bits));
    return (float2)(low, high);
}

INLINE float2 unpack_bf16(const uint bits) {
    return (float2)(as_float(bits << 16), as_float(bits & 0xffff0000u));
}

#define DEFINE_PACK(type) \
    INLINE uint pack_##type(const float low, const float high) { \
        uint bits; \
        __asm__("cvt.rn." #type "x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low)); \
        return bits; \
    }
DEFINE_PACK(f16)
DEFINE_PACK(bf16)

INLINE float quick_exp(const float x) {
    float power;
    __asm__("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * M_LOG2E_F));
    return power;
}

// These two keep NaN.
#define DEFINE_BOUND(name, instruction) \
    INLINE float quick_##name(const float x, const float bound) { \
        float result; \
        __asm__(#instruction ".NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(x), "f"(bound)); \
        return result; \
    }
DEFINE_BOUND(at_least, max)
DEFINE_BOUND(at_most, min)

INLINE float quick_inverse(const float x) {
    float inverse;
    __asm__("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
    return inverse;
}

// to[i] becomes from[i] of the lane whose number differs by the bits of `mask`.
#define SHUFFLE(to, from, count, mask) \
    UNROLL for (int i_ = 0; i_ < count; i_++) \
        __asm__ volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"(to[i_]) : "f"(from[i_]), "r"(mask))

// Each of the words holds, across the warp, an 8x8 matrix of narrow floats.
#define TRANSPOSE(words, count) \
    UNROLL for (int i_ = 0; i_ < count; i_++) \
        __asm__ volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(words[i_]))

// Adds the products of M fragments of 16x16 and N of 16x8 to M * N * 4 sums.
#define MMA(type, sums, a, b, M, N) \
    UNROLL for (int m_ = 0; m_ < M; m_++) UNROLL for (int n_ = 0; n_ < N; n_++) \
        __asm__ volatile("mma.sync.aligned.m16n8k16.row.col.f32." #type "." #type ".f32 " \
                "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                : "+f"(sums[(m_ * N + n_) * 4]), "+f"(sums[(m_ * N + n_) * 4 + 1]), \
                  "+f"(sums[(m_ * N + n_) * 4 + 2]), "+f"(sums[(m_ * N + n_) * 4 + 3]) \
                : "r"(a[m_].x), "r"(a[m_].y), "r"(a[m_].z), "r"(a[m_].w), "r"(b[n_].x), "r"(b[n_].y))

// Each of `to` gets four 8x8 matrices. Each lane points at one of their rows, `step` bytes further each time.
#define LOAD_MATRICES(to, count, row, step) \
    UNROLL for (int i_ = 0; i_ < count; i_++) { \
        uint x_, y_, z_, w_; \
        __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" \
                : "=r"(x_), "=r"(y_), "=r"(z_), "=r"(w_) : "r"(ADDRESS(row) + i_ * (step)) : "memory"); \
        to[i_] = (uint4)(x_, y_, z_, w_); \
    }

// Starts to copy 16 bytes to local memory, or zeros unless `inside`.
#define COPY(to, offset, from, inside) \
    __asm__ volatile("cp.async.cg.shared.global [%0 + " #offset "], [%1], 16, %2;" \
            :: "r"(ADDRESS(to)), "l"(from), "r"((inside) ? 16 : 0) : "memory")
#define COMMIT_COPIES __asm__ volatile("cp.async.commit_group;" ::: "memory")
#define AWAIT_COPIES(left) __asm__ volatile("cp.async.wait_group " #left ";" ::: "memory")
#define PREFETCH(pointer) __asm__ volatile("prefetch.global.L2 [%0];" :: "l"(pointer))

// The runtime takes these comments out of the PTX text: see `finish_ptx`.
#define RESIDENT(groups) __asm__ volatile("// resident: " #groups)
#define HOPPER "// hopper: "

// wgmma reads `a` as rows of 128 bytes in a swizzle, and `b` as 8x8 blocks, eight along the depth.
// A description counts 16 bytes.
#define DESCRIBE(pointer) (ADDRESS(pointer) >> 4 & 0x3fff)
#define ROWS_AT(description) as_ulong((uint2)((description) + (1 << 16), 64 | 1 << 30))
#define COLUMNS_AT(description) as_ulong((uint2)((description) + (8 << 16), 64))
#define PUBLISH_COPIES __asm__ volatile("fence.proxy.async.shared::cta;" ::: "memory")
#define BEGIN_PRODUCTS __asm__ volatile(HOPPER "wgmma.fence.sync.aligned;" ::: "memory")
#define COMMIT_PRODUCTS __asm__ volatile(HOPPER "wgmma.commit_group.sync.aligned;" ::: "memory")
#define AWAIT_PRODUCTS(left) __asm__ volatile(HOPPER "wgmma.wait_group.sync.aligned " #left ";" ::: "memory")
// Keeps the compiler from moving the sums' uses across this point.
#define PIN(sums, count) UNROLL for (int i_ = 0; i_ < count; i_++) __asm__ volatile("" : "+f"(sums[i_]) :: "memory")

#define FENCE __asm__ volatile("fence.acq_rel.gpu;" ::: "memory")

INLINE int acquire(global int *counter) {
    int value;
    __asm__ volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
    return value;
}

INLINE void release(global int *counter, const int amount) {
    __asm__ volatile("red.release.gpu.global.add.s32 [%0], %1;" :: "l"(counter), "r"(amount) : "memory");
}

INLINE long opaque_zero(void) {
    long zero;
    __asm__ volatile("mov.b64 %0, 0;" : "=l"(zero) :: "memory");
    return zero;
}
