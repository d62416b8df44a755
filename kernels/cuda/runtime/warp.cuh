/* warp.cuh - loads, conversions and tensor-core MMAs for one warp.
 *
 * A warp is 8 quads of 4 lanes, and mma.m16n8k16 gives each lane fixed places in its operands.
 * Since a sum doesn't care about the order of its terms, the two MMAs here choose which column
 * or row each place stands for so that a lane's operands are whole 16-byte loads from global
 * memory. Memory-bound kernels thus need no shared memory to feed the tensor cores.
 */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>

#include <type_traits>

#define DEVICE_INLINE __device__ __forceinline__

constexpr uint32_t ALL_LANES = 0xffffffff;
constexpr float LOG2_E = 1.4426950408889634F;
constexpr float NO_SCORE = -1e30F; /* of a token that attention may not see */

DEVICE_INLINE uint32_t lane_id()
{
    return threadIdx.x % 32;
}

DEVICE_INLINE uint32_t warp_id()
{
    return threadIdx.x / 32;
}

DEVICE_INLINE uint32_t quad_id()
{
    return lane_id() / 4;
}

DEVICE_INLINE uint32_t lane_in_quad()
{
    return threadIdx.x % 4;
}

/* ---- Programmatic dependent launch. Before await_inputs() a kernel may read only what no kernel
 * of the step writes: the metadata, weights and adapters. */

DEVICE_INLINE void let_next_kernel_start()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE_INLINE void await_inputs()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* ---- Loads of 8 elements */

DEVICE_INLINE uint4 load_if(bool wanted, const void *address)
{
    return wanted ? *static_cast<const uint4 *>(address) : uint4{};
}

/* For bytes that are read once in a step: they leave L2 first, so that activations and the metadata
 * stay. */
DEVICE_INLINE uint64_t evict_first()
{
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

DEVICE_INLINE uint64_t evict_normal()
{
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

/* Where they aren't wanted, `bits` stay as they are. */
DEVICE_INLINE void reload_once_if(bool wanted, uint4 &bits, const void *address,
                                  uint64_t policy = evict_first())
{
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %6, 0;\n"
                 "@p ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32"
                 " {%0, %1, %2, %3}, [%4], %5; }"
                 : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w)
                 : "l"(address), "l"(policy), "r"(uint32_t(wanted)));
}

DEVICE_INLINE uint4 load_once_if(bool wanted, const void *address, uint64_t policy = evict_first())
{
    uint4 bits = {};
    reload_once_if(wanted, bits, address, policy);
    return bits;
}

DEVICE_INLINE void prefetch_line(const void *address)
{
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/* Starts bringing a 16-byte-aligned run into L2. */
DEVICE_INLINE void prefetch(const void *address, uint32_t bytes)
{
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#else
    for (uint32_t at = 0; at < bytes; at += 128)
        prefetch_line(static_cast<const char *>(address) + at);
#endif
}

DEVICE_INLINE uint32_t shared_address(const void *pointer)
{
    return __cvta_generic_to_shared(pointer);
}

/* Starts copying 16 bytes to shared memory, or zeros if they don't exist. */
DEVICE_INLINE void copy_or_clear(void *to, const void *from, bool exists = true)
{
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(exists ? 16 : 0)
                 : "memory");
}

DEVICE_INLINE float fast_exp2(float x)
{
    float out;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(out) : "f"(x));
    return out;
}

/* ---- Conversions */

template <typename T> constexpr bool is_bf16 = std::is_same_v<T, __nv_bfloat16>;

template <typename T> DEVICE_INLINE uint32_t pack_pair(float low, float high)
{
    uint32_t bits;
    if constexpr (is_bf16<T>)
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    else
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

template <typename T> DEVICE_INLINE float2 unpack_pair(uint32_t bits)
{
    if constexpr (is_bf16<T>)
        return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000)};
    else
        return {__half2float(__ushort_as_half(bits)), __half2float(__ushort_as_half(bits >> 16))};
}

DEVICE_INLINE uint32_t word_of(uint4 bits, int index)
{
    return index == 0 ? bits.x : index == 1 ? bits.y : index == 2 ? bits.z : bits.w;
}

/* Eight consecutive columns of one row. */
struct octet {
    float at[8];
};

template <typename T> DEVICE_INLINE octet unpack(uint4 bits)
{
    octet values;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        float2 pair = unpack_pair<T>(word_of(bits, i));
        values.at[2 * i] = pair.x;
        values.at[2 * i + 1] = pair.y;
    }
    return values;
}

template <typename T> DEVICE_INLINE uint4 pack(const octet &values)
{
    const float *at = values.at;
    return {pack_pair<T>(at[0], at[1]), pack_pair<T>(at[2], at[3]), pack_pair<T>(at[4], at[5]),
            pack_pair<T>(at[6], at[7])};
}

template <typename T> DEVICE_INLINE octet load_octet(const T *address)
{
    if constexpr (std::is_same_v<T, float>) {
        float4 a = reinterpret_cast<const float4 *>(address)[0];
        float4 b = reinterpret_cast<const float4 *>(address)[1];
        return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    } else {
        return unpack<T>(load_if(true, address));
    }
}

template <typename T> DEVICE_INLINE void store_octet(T *address, const octet &values)
{
    const float *at = values.at;
    if constexpr (std::is_same_v<T, float>) {
        reinterpret_cast<float4 *>(address)[0] = {at[0], at[1], at[2], at[3]};
        reinterpret_cast<float4 *>(address)[1] = {at[4], at[5], at[6], at[7]};
    } else {
        *reinterpret_cast<uint4 *>(address) = pack<T>(values);
    }
}

DEVICE_INLINE void add_scaled(octet &sum, const octet &term, float scale = 1)
{
#pragma unroll
    for (int i = 0; i < 8; i++)
        sum.at[i] += scale * term.at[i];
}

/* Adds partial sums `first` and up of a GEMM, `stride` elements apart. */
template <int AT_ONCE, typename T>
DEVICE_INLINE void add_partials(octet &sum, const T *gemm_output, uint32_t first, uint32_t partials,
                                uint32_t stride)
{
    for (; first < partials; first += AT_ONCE) {
        uint4 packed[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            packed[i] = load_if(first + i < partials, gemm_output + (first + i) * stride);
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (first + i < partials)
                add_scaled(sum, unpack<T>(packed[i]));
    }
}

DEVICE_INLINE void multiply_by(octet &values, const octet &factors, float scale = 1)
{
#pragma unroll
    for (int i = 0; i < 8; i++)
        values.at[i] *= scale * factors.at[i];
}

DEVICE_INLINE float sum_of_squares(const octet &values)
{
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; i++)
        sum += values.at[i] * values.at[i];
    return sum;
}

/* ---- Reductions over the lanes whose ids differ in bits FIRST to LAST: <1, 2> is a quad,
 * <4, 16> the same lane of every quad, and <1, 16> the warp. */

template <int FIRST, int LAST> DEVICE_INLINE float lanes_sum(float value)
{
#pragma unroll
    for (int bit = FIRST; bit <= LAST; bit *= 2)
        value += __shfl_xor_sync(ALL_LANES, value, bit);
    return value;
}

template <int FIRST, int LAST> DEVICE_INLINE float lanes_max(float value)
{
#pragma unroll
    for (int bit = FIRST; bit <= LAST; bit *= 2)
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, bit));
    return value;
}

DEVICE_INLINE octet octet_of_lane_xor(const octet &values, uint32_t bits)
{
    octet theirs;
#pragma unroll
    for (int i = 0; i < 8; i++)
        theirs.at[i] = __shfl_xor_sync(ALL_LANES, values.at[i], bits);
    return theirs;
}

template <typename T> DEVICE_INLINE const T *pointer_of_lane(const T *pointer, uint32_t lane)
{
    return reinterpret_cast<const T *>(
        __shfl_sync(ALL_LANES, reinterpret_cast<unsigned long long>(pointer), lane));
}

/* ---- MMAs. Sums are f32. Below, g is the lane's quad and q its place in it. */

/* c (16 x 8) += a (16 x 16) b (16 x 8). The lane's c is rows g, g, g + 8, g + 8 at columns
 * 2q, 2q + 1, 2q, 2q + 1. */
template <typename T>
DEVICE_INLINE void mma(float &c0, float &c1, float &c2, float &c3, uint4 a, uint2 b)
{
#define MMA(types)                                                         \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." types ".f32"              \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)                           \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
    if constexpr (is_bf16<T>)
        MMA("bf16.bf16");
    else
        MMA("f16.f16");
#undef MMA
}

template <typename T> DEVICE_INLINE void mma(float (&c)[4], uint4 a, uint2 b)
{
    mma<T>(c[0], c[1], c[2], c[3], a, b);
}

/* Dots 16 rows of a matrix with 8 vectors, over 32 columns. The lane passes the same 8 columns of
 * rows g and g + 8 and of vector g, and gets c as from mma, with the vectors as its columns. */
template <typename T>
DEVICE_INLINE void dot_rows(float (&c)[4], uint4 low, uint4 high, uint4 vector)
{
    mma<T>(c, {low.x, high.x, low.y, high.y}, {vector.x, vector.y});
    mma<T>(c, {low.z, high.z, low.w, high.w}, {vector.z, vector.w});
}

/* Makes 8 weighted sums of 16 rows, over 64 columns. The lane passes its quad's 8 columns of four
 * rows, and the weights of those same rows in sum g. It gets its quad's columns of sums 2q and
 * 2q + 1. */
template <typename T>
DEVICE_INLINE void sum_rows(octet &even, octet &odd, const uint4 (&rows)[4], uint2 weights)
{
#pragma unroll
    for (int i = 0; i < 4; i++) {
        uint32_t r0 = word_of(rows[0], i), r1 = word_of(rows[1], i);
        uint32_t r2 = word_of(rows[2], i), r3 = word_of(rows[3], i);
        uint4 columns = {__byte_perm(r0, r1, 0x5410), __byte_perm(r0, r1, 0x7632),
                         __byte_perm(r2, r3, 0x5410), __byte_perm(r2, r3, 0x7632)};
        mma<T>(even.at[2 * i], odd.at[2 * i], even.at[2 * i + 1], odd.at[2 * i + 1], columns,
               weights);
    }
}

/* Of a matrix of 16-bit values, where a lane has row g at columns 2q and 2q + 1. */
DEVICE_INLINE uint32_t transpose_8x8(uint32_t pair)
{
    uint32_t out;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(out) : "r"(pair));
    return out;
}

template <int WARPS> DEVICE_INLINE void sync_warps()
{
    asm volatile("bar.sync 1, %0;" ::"n"(32 * WARPS) : "memory");
}

/* Whether this block is the last of `parts` to get here. If so, it sees what the others wrote. */
DEVICE_INLINE bool arrives_last(uint32_t *counter, uint32_t parts)
{
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) {
        __threadfence();
        last = atomicInc(counter, parts - 1) == parts - 1;
        __threadfence();
    }
    return __syncthreads_or(last);
}

template <int WARPS, int GROUPS> using dot_shares = float[WARPS][8 * GROUPS][16];

/* Adds up the dot_rows results of a block's warps through shared memory, in a fixed order, and
 * calls take(matrix row, vector, sum) for each of the 16 x 8 GROUPS sums. The first WARPS warps
 * call it. */
template <int WARPS, int VECTORS, int GROUPS, typename Take>
DEVICE_INLINE void gather_dots(float (&shares)[WARPS][VECTORS][16], const float (&c)[GROUPS][4],
                               Take take)
{
#pragma unroll
    for (int i = 0; i < 4 * GROUPS; i++)
        shares[warp_id()][i / 4 * 8 + 2 * lane_in_quad() + i % 2][quad_id() + i % 4 / 2 * 8] =
            c[i / 4][i % 4];
    sync_warps<WARPS>();
    for (uint32_t at = threadIdx.x; at < 128 * GROUPS; at += 32 * WARPS) {
        float sum = 0;
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++)
            sum += shares[warp][at / 16][at % 16];
        take(at % 16, at / 16, sum);
    }
    sync_warps<WARPS>();
}
