/* chunk.cuh - how a quantized matrix lies on a GPU, and unpacking it in registers.
 *
 * A chunk is 32 outputs by 64 columns, and a warp takes it straight from global memory. Lane (g, q)
 * has outputs 4g to 4g + 3 at the 16 columns from 16q. Those lie in one group, so whatever the
 * group size, a lane needs one scale for each of its outputs.
 *
 *   codes   [32 outputs][chunk][piece][place_of_lane][16 bytes], output after output
 *   scales  [32 outputs][group][output], each the pair (factor, offset) in the weights' dtype
 *
 * Bit operations turn two codes into two 16-bit numbers, and weight = (number - offset) * factor.
 * No FP8 or integer tensor cores are needed. FP8 has no offset, and keeps there what rounding took
 * from its factor. NF4 has only the factor, and MXFP4 only a byte, the factor's exponent. A plain
 * matrix, which is row-major, reads the same way.
 *
 * With 4-bit codes a lane's 16 bytes hold two outputs. Word i of them has columns 2i and 2i + 1 of
 * each eight, which is what wgmma wants in lane i of a quad. So ldmatrix can deal them out.
 */
#pragma once

#include "kernels/cuda/gemm/gemm.cuh"

constexpr int CHUNK_COLUMNS = QUANTIZED_COLUMN_GROUP;
static_assert(NF4_GROUP == CHUNK_COLUMNS);

/* Where in a piece lane (g, q) has its codes. This is TMA's 64-byte swizzle, so wgmma can read an
 * FP8 chunk as it lies, and no two quads meet in a bank of shared memory. */
SHARED_INLINE uint32_t place_of_lane(uint32_t g, uint32_t q)
{
    return 4 * g + (q ^ g / 2);
}

/* Which of the four pairs in a word of 4-bit codes is for this output's first or second eight
 * columns. */
SHARED_INLINE uint32_t place_of_pair(uint32_t output, uint32_t half)
{
    return output % 2 * 2 + half;
}

/* NF4's take half of the room that quantized_layout_of gives them. */
__host__ __device__ constexpr uint32_t chunked_scale_bytes(int kind)
{
    return kind == QUANT_MXFP4 ? 1 : kind == QUANT_NF4 ? 2 : 4;
}

/* An FP8 factor is the scale times this, which makes up the exponent's bias. */
SHARED_INLINE float fp8_factor_unit(bool bf16)
{
    return bf16 ? 0x1p120F : 0x1p8F;
}

/* What takes the sums of an output's FP8 codes to real values, from its pair of scales. */
template <typename T> DEVICE_INLINE float fp8_factor(uint32_t pair)
{
    float2 parts = unpack_pair<T>(pair);
    return (parts.x + parts.y) * (1 / fp8_factor_unit(is_bf16<T>));
}

/* One matrix, or the first of the experts' alike ones. */
struct chunked_matrix {
    const char *data;
    uint64_t expert_bytes;
    uint64_t scales;  /* in bytes from the codes */
    uint32_t outputs; /* with their padding */
    uint32_t columns;
    uint32_t chunks; /* in a row */
    uint32_t groups;
    uint32_t group_inverse; /* 2^31 over the GROUP_UNITs in a group, rounded up */
    uint16_t nf4[16];

    /* Of the columns from GROUP_UNIT * unit. */
    DEVICE_INLINE uint32_t group_of(uint32_t unit) const
    {
        return min(__umulhi(2 * unit, group_inverse), groups - 1);
    }
};

/* quantized.cu */
chunked_matrix chunked(const struct pass &pass, const matrix &weight, uint64_t expert_bytes);

/* Calls work(T(), constant<KIND>()), for a kernel that has no need of MXFP4: only experts are. */
template <typename Work> void with_dense_type(const struct pass &pass, quant_type kind, Work work)
{
    with_dtype(pass.device, [&](auto element) {
        switch (kind) {
        case QUANT_NONE:
            return work(element, constant<QUANT_NONE>());
        case QUANT_INT8:
            return work(element, constant<QUANT_INT8>());
        case QUANT_NF4:
            return work(element, constant<QUANT_NF4>());
        case QUANT_FP8:
            return work(element, constant<QUANT_FP8>());
        case QUANT_UINT4:
            return work(element, constant<QUANT_UINT4>());
        case QUANT_MXFP4:
            report_failure("this GEMM does not take MXFP4");
        }
    });
}

/* The same for all kinds. */
template <typename Work> void with_quant_type(const struct pass &pass, quant_type kind, Work work)
{
    if (kind == QUANT_MXFP4)
        with_dtype(pass.device, [&](auto element) { work(element, constant<QUANT_MXFP4>()); });
    else
        with_dense_type(pass, kind, work);
}

/* NF4 has no arithmetic form. A byte of codes indexes a table of pairs in shared memory, which has
 * a copy for each lane so that no two lanes meet in a bank. */
using nf4_table = uint32_t[256][32];

constexpr uint32_t table_bytes(int kind)
{
    return kind == QUANT_NF4 ? sizeof(nf4_table) : 0;
}

DEVICE_INLINE void fill_table(nf4_table &table, const chunked_matrix &weight)
{
    for (uint32_t i = threadIdx.x; i < sizeof table / sizeof(uint4); i += blockDim.x) {
        uint32_t pair = weight.nf4[i / 8 % 16] | weight.nf4[i / 128] << 16;
        reinterpret_cast<uint4 *>(table)[i] = {pair, pair, pair, pair};
    }
    __syncthreads();
}

template <typename T> using pair_of = std::conditional_t<is_bf16<T>, __nv_bfloat162, __half2>;

template <typename To, typename From> DEVICE_INLINE To bit_cast(From from)
{
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

/* (bits & mask) | more, which the compiler would make two instructions of. */
DEVICE_INLINE uint32_t mask_and_set(uint32_t bits, uint32_t mask, uint32_t more)
{
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(more));
    return bits;
}

/* Two of a word's bytes, each with its sign extended to 16 bits. */
DEVICE_INLINE uint32_t signed_bytes(uint32_t word, bool upper)
{
    asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(upper ? 0xb3a2 : 0x9180));
    return word;
}

/* Two of eight MXFP4 codes in bf16, as their values times 2^-126. */
DEVICE_INLINE uint32_t tiny_fp4_pair(uint32_t word, uint32_t pair)
{
    uint32_t shift = pair % 2 * 4;
    return (word >> pair / 2 * 8 & 0x000f000f << shift) * (0x1040 >> shift) & 0x81c081c0;
}

/* Two of the eight codes in `word`, or of the four. quantized.cu chooses factors to match. */
template <typename T, int KIND>
DEVICE_INLINE pair_of<T> numbers(uint32_t word, uint32_t pair, pair_of<T> offset,
                                 const nf4_table &table)
{
    using P = pair_of<T>;

    /* 128 in bf16 and 1,024 in f16: the lowest bit of each counts ones. */
    [[maybe_unused]] constexpr uint32_t COUNTING = is_bf16<T> ? 0x43004300 : 0x64006400;

    if constexpr (KIND == QUANT_NF4) {
        /* A dot product of bytes picks the codes and makes an address of them in one go. */
        uint32_t at =
            __dp4a(word, uint32_t(sizeof *table) << 8 * pair, shared_address(&table[0][lane_id()]));
        return *static_cast<const P *>(__cvta_shared_to_generic(at));
    } else if constexpr (KIND == QUANT_UINT4) {
        return __hsub2(bit_cast<P>(mask_and_set(word >> 4 * pair, 0x000f000f, COUNTING)), offset);
    } else if constexpr (KIND == QUANT_MXFP4) {
        /* As for FP8. But a large scale would overflow with the bias, so that is a factor apart. */
        [[maybe_unused]] uint32_t codes = word >> 4 * pair & 0x000f000f;
        uint32_t bits =
            is_bf16<T> ? tiny_fp4_pair(word, pair) : (codes << 12 | codes << 9) & 0x8e008e00;
        return __hmul2(bit_cast<P>(bits), bit_cast<P>(is_bf16<T> ? 0x7e807e80 : 0x74007400));
    } else if constexpr (KIND == QUANT_FP8) {
        /* Sign, exponent and fraction move to their places, and the factor makes up the bias.
         */
        uint32_t bytes = signed_bytes(word, pair % 2);
        return bit_cast<P>(is_bf16<T> ? bytes * 16 & 0x87f087f0 : bytes * 128 & 0xbf80bf80);
    } else {
        /* The low seven bits less the top one, counting ones in bf16 and 2^-7 in f16. */
        constexpr uint32_t BASE = is_bf16<T> ? COUNTING : 0x48004800;
        uint32_t bytes = __byte_perm(word, 0, pair % 2 ? 0x4342 : 0x4140);
        return __hsub2(bit_cast<P>(mask_and_set(bytes, 0x007f007f, BASE)),
                       bit_cast<P>(mask_and_set(bytes, 0x00800080, BASE)));
    }
}

template <typename T, int KIND>
DEVICE_INLINE uint32_t dequantize_pair(uint32_t word, uint32_t pair, uint32_t scale_bits,
                                       const nf4_table &table)
{
    auto scale = bit_cast<pair_of<T>>(scale_bits);
    return bit_cast<uint32_t>(__hmul2(numbers<T, KIND>(word, pair, {scale.y, scale.y}, table),
                                      pair_of<T>{scale.x, scale.x}));
}

/* What dequantize_pair takes as the scale, from one of four MXFP4 exponents. */
template <typename T> DEVICE_INLINE uint32_t exponent_scale(uint32_t exponents, uint32_t index)
{
    uint32_t exponent = __byte_perm(exponents, 0, 0x4440 + index);
    return is_bf16<T> ? exponent << 7 : pack_pair<T>(__uint_as_float(exponent << 23), 0);
}

/* The same from one of two NF4 factors. */
DEVICE_INLINE uint32_t half_of(uint32_t factors, uint32_t index)
{
    return factors >> 16 * index;
}

/* The 32 outputs of one warp. The first may be any multiple of 4, but only the lanes whose outputs
 * the matrix has may fetch or load. */
template <typename T, int KIND> struct chunk_reader {
    static constexpr int PIECES = KIND == QUANT_NONE                        ? 8
                                  : KIND == QUANT_INT8 || KIND == QUANT_FP8 ? 4
                                                                            : 2;

    /* The scales of a lane's four outputs. */
    using lane_scales = std::conditional_t<KIND == QUANT_MXFP4, uint32_t,
                                           std::conditional_t<KIND == QUANT_NF4, uint2, uint4>>;

    struct chunk {
        uint4 pieces[PIECES];
        lane_scales scales;
    };

    const chunked_matrix &weight;
    const nf4_table &table;
    const uint4 *codes;
    const lane_scales *scales;
    uint32_t quad; /* that its outputs have in their chunk */
    uint64_t policy;

    DEVICE_INLINE chunk_reader(const chunked_matrix &weight, const nf4_table &table,
                               uint32_t expert, uint32_t first_output, uint64_t policy)
        : weight(weight), table(table), policy(policy)
    {
        const char *start = weight.data + expert * weight.expert_bytes;
        uint64_t width = KIND == QUANT_NONE ? weight.columns : weight.chunks * CHUNK_COLUMNS;
        quad = (first_output / 4 + quad_id()) % 8;
        if (KIND != QUANT_NONE)
            first_output += 4 * quad_id() - 4 * quad;
        codes = reinterpret_cast<const uint4 *>(start + first_output * width * PIECES / 4);
        scales = reinterpret_cast<const lane_scales *>(start + weight.scales) +
                 first_output / 4 * weight.groups;
    }

    /* Where in a chunk the lane's first or second eight columns are. */
    static DEVICE_INLINE uint32_t column_of(int half)
    {
        return KIND == QUANT_NONE ? 32 * half + 8 * lane_in_quad() : 16 * lane_in_quad() + 8 * half;
    }

    /* Starts bringing chunks from `first` to `end` into L2. The whole warp calls it. */
    DEVICE_INLINE void fetch(uint32_t first, uint32_t end) const
    {
        if (first >= end)
            return;
        if constexpr (KIND == QUANT_NONE) {
            uint32_t octets = weight.columns / 8;
            prefetch(codes + lane_id() * octets + 8 * first,
                     16 * (min(8 * end, octets) - 8 * first));
        } else if (lane_id() == 0) {
            prefetch(codes + first * 32 * PIECES, (end - first) * 512 * PIECES);
        }
    }

    DEVICE_INLINE void fetch_scales(uint32_t first, uint32_t end) const
    {
        uint32_t group = weight.group_of(4 * first);
        if (KIND != QUANT_NONE && first < end && lane_id() == 0)
            prefetch(scales + 8 * group,
                     8 * sizeof *scales * (weight.group_of(4 * end - 1) + 1 - group));
    }

    /* One that isn't wanted is all zeros. */
    DEVICE_INLINE chunk load(uint32_t index, bool wanted) const
    {
        chunk loaded;
#pragma unroll
        for (int i = 0; i < PIECES; i++) {
            if constexpr (KIND == QUANT_NONE) {
                uint32_t column = index * CHUNK_COLUMNS + column_of(i % 2);
                loaded.pieces[i] = load_once_if(
                    wanted && column < weight.columns,
                    codes + ((4 * quad_id() + i / 2) * weight.columns + column) / 8, policy);
            } else {
                const uint4 *own = codes + place_of_lane(quad, lane_in_quad());
                loaded.pieces[i] =
                    load_once_if(wanted, own + uint64_t(index) * 32 * PIECES + 32 * i, policy);
            }
        }
        uint32_t group = KIND == QUANT_NF4 ? index : weight.group_of(4 * index + lane_in_quad());
        const lane_scales *own = scales + 8 * group + quad;
        if constexpr (sizeof(lane_scales) < sizeof(uint4))
            loaded.scales = wanted ? __ldg(own) : lane_scales{};
        else
            loaded.scales = load_once_if(KIND != QUANT_NONE && wanted, own, policy);
        return loaded;
    }

    /* The weights of the lane's output 0 to 3 at the eight columns of column_of(half). */
    DEVICE_INLINE uint4 unpack(const chunk &loaded, int output, int half) const
    {
        if constexpr (KIND == QUANT_NONE) {
            return loaded.pieces[2 * output + half];
        } else {
            uint32_t pairs[4], scale;
            if constexpr (KIND == QUANT_MXFP4)
                scale = exponent_scale<T>(loaded.scales, output);
            else if constexpr (KIND == QUANT_NF4)
                scale = half_of(output < 2 ? loaded.scales.x : loaded.scales.y, output % 2);
            else
                scale = word_of(loaded.scales, output);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                if constexpr (PIECES == 2)
                    pairs[i] = dequantize_pair<T, KIND>(word_of(loaded.pieces[output / 2], i),
                                                        place_of_pair(output, half), scale, table);
                else
                    pairs[i] = dequantize_pair<T, KIND>(
                        word_of(loaded.pieces[output], 2 * half + i / 2), i, scale, table);
            }
            return {pairs[0], pairs[1], pairs[2], pairs[3]};
        }
    }

    /* The same over SHRUNK, for a kernel that multiplies its sums by that. MXFP4 then needs one
     * factor and not two, and still takes scales of up to 2^31. */
    static constexpr float SHRUNK = KIND == QUANT_MXFP4 && is_bf16<T> ? 0x1p30F : 1;

    DEVICE_INLINE uint4 unpack_shrunk(const chunk &loaded, int output, int half) const
    {
        if constexpr (SHRUNK == 1) {
            return unpack(loaded, output, half);
        } else {
            uint32_t exponent = min(__byte_perm(loaded.scales, 0, 0x4440 + output) + 96, 255U);
            auto factor = bit_cast<pair_of<T>>(exponent * 0x00800080);
            uint32_t pairs[4], place = place_of_pair(output, half);
#pragma unroll
            for (int i = 0; i < 4; i++)
                pairs[i] =
                    bit_cast<uint32_t>(__hmul2(bit_cast<pair_of<T>>(tiny_fp4_pair(
                                                   word_of(loaded.pieces[output / 2], i), place)),
                                               factor));
            return {pairs[0], pairs[1], pairs[2], pairs[3]};
        }
    }
};
