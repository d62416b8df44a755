/* fp8.cuh - quantizing a row of activations to FP8, as fp8_round_row in kernels/quant.h defines it.
 */
#pragma once

#include "kernels/cuda/runtime/device.cuh"
#include "kernels/cuda/runtime/warp.cuh"

DEVICE_INLINE void scale_by(octet &values, float scale)
{
#pragma unroll
    for (int i = 0; i < 8; i++)
        values.at[i] *= scale;
}

DEVICE_INLINE float largest_size(const octet &values, float so_far = 0)
{
#pragma unroll
    for (int i = 0; i < 8; i++)
        so_far = fmaxf(so_far, fabsf(values.at[i]));
    return so_far;
}

/* The nearest E4M3 code, for cards without an instruction for it. */
DEVICE_INLINE uint32_t fp8_code(float value)
{
    /* Scaled by this, E4M3's numbers are those of f32 with 20 fewer bits, subnormal ones too. */
    uint32_t bits = __float_as_uint(fminf(fabsf(value), 448) * 0x1p-120F);
    return (bits + 0x7ffff + (bits >> 20 & 1)) >> 20 | (value < 0 ? 0x80 : 0);
}

DEVICE_INLINE uint16_t pack_fp8_pair(float low, float high)
{
#if __CUDA_ARCH__ >= 890
    uint16_t bits;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
    return bits;
#else
    return fp8_code(low) | fp8_code(high) << 8;
#endif
}

DEVICE_INLINE void store_fp8(void *codes, const octet &values, float factor)
{
    uint16_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
        pairs[i] = pack_fp8_pair(values.at[2 * i] * factor, values.at[2 * i + 1] * factor);
    *static_cast<ushort4 *>(codes) = {pairs[0], pairs[1], pairs[2], pairs[3]};
}

struct fp8_row_writer {
    uint8_t *codes;
    float *scale_at;
    float scale;
    float inverse;

    DEVICE_INLINE fp8_row_writer(fp8_rows out, uint64_t row, uint32_t width, float largest)
        : codes(out.codes + row * fp8_row_bytes(width)), scale_at(out.scales + row),
          scale(fp8_row_scale(largest)), inverse(fp8_row_inverse(largest))
    {
    }

    DEVICE_INLINE void store(uint32_t column, const octet &values) const
    {
        store_fp8(codes + column, values, inverse);
        if (column == 0)
            *scale_at = scale;
    }
};

/* The end of a norm: stores values * scale, and the same in FP8 if that is wanted. Rounding keeps
 * the order of sizes, so the largest stored size follows from the largest before the scale. */
template <typename T> struct normed_writer {
    T *normed;
    float scale;
    bool quantizes;
    fp8_row_writer fp8;

    DEVICE_INLINE normed_writer(T *normed_RH, fp8_rows out, uint64_t row, uint32_t width,
                                float scale, float largest)
        : normed(normed_RH + row * width), scale(scale), quantizes(out.codes),
          fp8(out, row, width, float(T(largest * scale)))
    {
    }

    DEVICE_INLINE void store(uint32_t column, octet values) const
    {
        scale_by(values, scale);
        uint4 packed = pack<T>(values);
        *reinterpret_cast<uint4 *>(normed + column) = packed;
        if (quantizes)
            fp8.store(column, unpack<T>(packed));
    }
};
