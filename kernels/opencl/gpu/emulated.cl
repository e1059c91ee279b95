// What ptx.cl defines, in plain OpenCL C, so that any driver can check the templates that use it.
// Lanes exchange values through memory in front of `shared`.

#define SHARED_START 32768
#define SHARED_BYTES(bytes) (SHARED_START + (bytes))
#define LANE ((int)get_local_id(0) % 32)
#define SLOT(lane) ((local uint *)(shared - SHARED_START) + ((int)get_local_id(0) - LANE + (lane)) * 32)
#define MEET barrier(CLK_LOCAL_MEM_FENCE)

INLINE float2 unpack_f16(const uint bits) {
    return vload_half2(0, (const half *)&bits);
}

INLINE float2 unpack_bf16(const uint bits) {
    return (float2)(as_float(bits << 16), as_float(bits & 0xffff0000u));
}

INLINE uint pack_f16(const float low, const float high) {
    uint bits;
    vstore_half2((float2)(low, high), 0, (half *)&bits);
    return bits;
}

INLINE uint pack_bf16(const float low, const float high) {
    const float2 pair = (float2)(low, high);
    const uint2 bits = as_uint2(pair), nearest = pair != pair ? 0x7fffu : bits + 0x7fffu + (bits >> 16 & 1u) >> 16;
    return nearest.x | nearest.y << 16;
}

#define quick_exp exp
#define quick_tanh tanh
#define quick_at_least(x, bound) (x < bound ? bound : x)
#define quick_at_most(x, bound) (x > bound ? bound : x)
#define quick_inverse(x) (1 / (x))

#define DEFINE_PAIRWISE(function, bound, type) \
    INLINE uint function##_##type(const uint pair, const uint bounds) { \
        const float2 x = unpack_##type(pair), limit = unpack_##type(bounds), result = bound(x, limit); \
        return pack_##type(result.x, result.y); \
    }
#define DEFINE_NARROW(type) \
    DEFINE_PAIRWISE(max, quick_at_least, type) \
    DEFINE_PAIRWISE(min, quick_at_most, type) \
    INLINE uint rectify_##type(const float low, const float high) { \
        return max_##type(pack_##type(low, high), 0); \
    }
DEFINE_NARROW(f16)
DEFINE_NARROW(bf16)

#define SHUFFLE(to, from, count, mask) { \
    for (int i_ = 0; i_ < count; i_++) SLOT(LANE)[i_] = as_uint(from[i_]); \
    MEET; \
    for (int i_ = 0; i_ < count; i_++) to[i_] = as_float(SLOT(LANE ^ (mask))[i_]); \
    MEET; \
}

#define TRANSPOSE(words, count) { \
    for (int i_ = 0; i_ < count; i_++) SLOT(LANE)[i_] = words[i_]; \
    MEET; \
    for (int i_ = 0, from_ = LANE % 4 * 8 + LANE / 8, shift_ = LANE / 4 % 2 * 16; i_ < count; i_++) \
        words[i_] = SLOT(from_)[i_] >> shift_ & 0xffff | SLOT(from_ + 4)[i_] >> shift_ << 16; \
    MEET; \
}

// Sum i of a fragment is in this row and column. Word w of lane l holds the depths 8 w + 2 (l % 4) and the next.
#define ROW(i) (LANE / 4 + (i) / 2 % 2 * 8)
#define COLUMN(i) (LANE % 4 * 2 + (i) % 2)

#define fragment(x, y, z, w) (uint4)(x, y, z, w)

#define MMA(type, sums, a, b, M, N) { \
    for (int m_ = 0; m_ < M; m_++) vstore4(a[m_], m_, SLOT(LANE)); \
    for (int n_ = 0; n_ < N; n_++) vstore2(b[n_], 2 * M + n_, SLOT(LANE)); \
    MEET; \
    for (int i_ = 0; i_ < M * N * 4; i_++) \
        for (int k_ = 0; k_ < 8; k_++) \
            sums[i_] += dot(unpack_##type(SLOT(ROW(i_) % 8 * 4 + k_ % 4)[i_ / (4 * N) * 4 + k_ / 4 * 2 + ROW(i_) / 8]), \
                            unpack_##type(SLOT(COLUMN(i_) * 4 + k_ % 4)[4 * M + i_ / 4 % N * 2 + k_ / 4])); \
    MEET; \
}

#define LOAD_MATRICES(to, count, row, step) { \
    *SLOT(LANE) = (row) - shared; \
    MEET; \
    for (int i_ = 0; i_ < count * 4; i_++) \
        ((uint *)to)[i_] = ((local uint *)(shared + *SLOT(i_ % 4 * 8 + LANE / 4) + i_ / 4 * (step)))[LANE % 4]; \
    MEET; \
}

#define COPY(to, offset, from, inside) *(local uint4 *)(to + offset) = (inside) ? *(global const uint4 *)(from) : (uint4)0
#define COMMIT_COPIES
#define AWAIT_COPIES(left)
#define PREFETCH(pointer)
#define RESIDENT(groups)
#define BEGIN_PRODUCTS
#define COMMIT_PRODUCTS
#define AWAIT_PRODUCTS(left)
#define PIN(sums, count)

// Roles run one after the other, so a ring must be long enough for all that a group copies.
#define OTHERWISE(condition) MEET; if (condition)
#define COPY_BLOCK(to, from, bytes, signal) copy_vectors((local uint4 *)(to), (global const uint4 *)(from), bytes / 16)
#define SET_UP_SIGNALS(signals, count, arrivals)
#define PUBLISH_SIGNALS
#define SIGNAL(signal)
#define SIGNAL_AFTER_COPIES(signal)
#define AWAIT_SIGNAL(signal, time)
#define KEEP_REGISTERS(count)
#define TAKE_REGISTERS(count)
#define uniform(value) (value)

INLINE void copy_vectors(local uint4 *to, global const uint4 *from, const int count) {
    for (int n = 0; n < count; n++) to[n] = from[n];
}

#define DESCRIBE(pointer) ((pointer) - shared) / 16
#define BLOCKS_AT(description, along, across) (int4)((description) * 16, 0, along, across)
#define LINES_AT(description, line, next) (int4)((description) * 16, line, next, 0)

INLINE local char *element_at(local char *shared, const int4 layout, const int n, const int k, const int transposed) {
    const int line = layout.y;
    if (!line) return shared + layout.x + k / 8 * layout.z + n / 8 * layout.w + n % 8 * 16 + k % 8 * 2;
    const int at = layout.x + (transposed ? k * line + 2 * n % line + 2 * n / line * layout.z : n * line + 2 * k);
    return shared + (at ^ (at >> 7) % (line / 16) << 4);
}

#define ELEMENT(type, layout, n, k, transposed) \
    unpack_##type(*(local ushort *)element_at(shared, layout, n, k, transposed)).x
#define EACH_TERM(N, sums, adds) \
    for (int i_ = 0; i_ < N / 2; i_++) \
        for (int k_ = (adds ? 0 : ((sums)[i_] = 0)), n_ = i_ / 4 * 8 + COLUMN(i_); k_ < 16; k_++)

#define WGMMA(type, N, sums, a, b, adds) EACH_TERM(N, sums, adds) \
    (sums)[i_] += ELEMENT(type, a, (int)get_local_id(0) / 32 % 4 * 16 + ROW(i_), k_, 0) * ELEMENT(type, b, n_, k_, 0)

#define WGMMA_HELD(type, N, sums, a, b, adds) { \
    vstore4(a, 0, SLOT(LANE)); \
    MEET; \
    EACH_TERM(N, sums, adds) (sums)[i_] += ELEMENT(type, b, n_, k_, 1) * \
        unpack_##type(SLOT(ROW(i_) % 8 * 4 + k_ / 2 % 4)[k_ / 8 * 2 + ROW(i_) / 8] >> k_ % 2 * 16).x; \
    MEET; \
}

#define FENCE mem_fence(CLK_GLOBAL_MEM_FENCE)
#define acquire(counter) atomic_add(counter, 0)
#define release(counter, amount) atomic_add(counter, amount)
#define opaque_zero() 0
