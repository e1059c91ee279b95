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
#define quick_at_least(x, bound) (x < bound ? bound : x)
#define quick_at_most(x, bound) (x > bound ? bound : x)
#define quick_inverse(x) (1 / (x))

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
#define PUBLISH_COPIES
#define BEGIN_PRODUCTS
#define COMMIT_PRODUCTS
#define AWAIT_PRODUCTS(left)
#define PIN(sums, count)

#define DESCRIBE(pointer) ((pointer) - shared) / 16
#define WGMMA(type, N, sums, a, b) \
    for (int i_ = 0; i_ < N / 2; i_++) \
        for (int k_ = 0; k_ < 8; k_++) { \
            const int at_ = (a) * 16 + ((int)get_local_id(0) / 32 % 4 * 16 + ROW(i_)) * 128 + k_ * 4; \
            local char *weight_ = shared + (b) * 16 + i_ / 4 * 1024 + k_ / 4 * 128 + COLUMN(i_) * 16 + k_ % 4 * 4; \
            sums[i_] += dot(unpack_##type(*(local uint *)(shared + (at_ ^ (at_ >> 7 & 7) << 4))), \
                            unpack_##type(*(local uint *)weight_)); \
        }

#define FENCE mem_fence(CLK_GLOBAL_MEM_FENCE)
#define acquire(counter) atomic_add(counter, 0)
#define release(counter, amount) atomic_add(counter, amount)
#define opaque_zero() 0
