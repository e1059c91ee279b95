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

#define DEFINE_PACK(name, instruction) \
    INLINE uint name(const float low, const float high) { \
        uint bits; \
        __asm__(instruction " %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low)); \
        return bits; \
    }
#define DEFINE_PAIRWISE(function, type) \
    INLINE uint function##_##type(const uint pair, const uint bounds) { \
        uint bits; \
        __asm__(#function ".NaN." #type "x2 %0, %1, %2;" : "=r"(bits) : "r"(pair), "r"(bounds)); \
        return bits; \
    }
#define DEFINE_NARROW(type) \
    DEFINE_PACK(pack_##type, "cvt.rn." #type "x2.f32") \
    DEFINE_PACK(rectify_##type, "cvt.rn.relu." #type "x2.f32") \
    DEFINE_PAIRWISE(max, type) \
    DEFINE_PAIRWISE(min, type)
DEFINE_NARROW(f16)
DEFINE_NARROW(bf16)

INLINE float quick_exp(const float x) {
    float power;
    __asm__("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * M_LOG2E_F));
    return power;
}

INLINE float quick_tanh(const float x) {
    float result;
    __asm__("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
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

// Multiplying by a 1 that the compiler cannot see puts the words side by side once, not once for each use.
INLINE uint4 fragment(const uint x, const uint y, const uint z, const uint w) {
    uint one;
    __asm__("mov.u32 %0, %%nctaid.z;" : "=r"(one));
    return (uint4)(x, y, z, w) * one;
}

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

// wgmma reads 8x8 blocks that lie so many bytes apart along the depth and across it, or swizzled lines of 32,
// 64 or 128 bytes. Longer lines go on at the byte `next`. A description counts 16 bytes.
#define DESCRIBE(pointer) (ADDRESS(pointer) >> 4 & 0x3fff)
#define BLOCKS_AT(description, along, across) as_ulong((uint2)((description) + (along / 16 << 16), across / 16))
#define LINES_AT(description, line, next) \
    as_ulong((uint2)((description) + (next / 16 << 16), line / 2 | (line == 32 ? 3u : 128u / line) << 30))
#define BEGIN_PRODUCTS __asm__ volatile(HOPPER "wgmma.fence.sync.aligned;" ::: "memory")
#define COMMIT_PRODUCTS __asm__ volatile(HOPPER "wgmma.commit_group.sync.aligned;" ::: "memory")
#define AWAIT_PRODUCTS(left) __asm__ volatile(HOPPER "wgmma.wait_group.sync.aligned " #left ";" ::: "memory")
// Keeps the compiler from moving the sums' uses across this point.
#define PIN(sums, count) UNROLL for (int i_ = 0; i_ < count; i_++) __asm__ volatile("" : "+f"(sums[i_]) :: "memory")

// A signal is given once so many work-items have arrived at it. It can then be given again.
#define SET_UP_SIGNALS(signals, count, arrivals) UNROLL for (int i_ = 0; i_ < count; i_++) \
    __asm__ volatile("mbarrier.init.shared.b64 [%0], " #arrivals ";" :: "r"(ADDRESS(signals + i_)) : "memory")
#define PUBLISH_SIGNALS __asm__ volatile("fence.proxy.async.shared::cta;" ::: "memory")
#define SIGNAL(signal) __asm__ volatile("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(ADDRESS(signal)) : "memory")
#define SIGNAL_AFTER_COPIES(signal) \
    __asm__ volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(ADDRESS(signal)) : "memory")
// Copies a block to local memory, and arrives at the signal when that is done.
#define COPY_BLOCK(to, from, bytes, signal) \
    __asm__ volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%2], " #bytes ";\n" \
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], " #bytes ", [%2];" \
            :: "r"(ADDRESS(to)), "l"(from), "r"(ADDRESS(signal)) : "memory")
// Waits until the signal has been given for the time with this number, counted from 0.
#define AWAIT_SIGNAL(signal, time) \
    __asm__ volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra AGAIN;}" \
            :: "r"(ADDRESS(signal)), "r"((time) & 1) : "memory")

// Warpgroups that have different roles run side by side, and share out the group's registers.
#define OTHERWISE(condition) else
#define KEEP_REGISTERS(count) __asm__ volatile(HOPPER "setmaxnreg.dec.sync.aligned.u32 " #count ";")
#define TAKE_REGISTERS(count) __asm__ volatile(HOPPER "setmaxnreg.inc.sync.aligned.u32 " #count ";")

// Shows the compiler that a whole warp has this value.
INLINE int uniform(int value) {
    __asm__ volatile("shfl.sync.idx.b32 %0, %0, 0, 31, -1;" : "+r"(value));
    return value;
}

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
