/* epilogue.cuh - what follows W x + B t, written once, on fragments of eight columns of one row.
 *
 * Three kinds of kernel call these: the fused GEMM, by_block.cu and by_row.cu. They differ only in
 * how a thread comes by its fragments.
 */
#pragma once

#include "kernels/cuda/runtime/kv.cuh"

/* One of the stacked projections. */
struct stacked_part {
    uint32_t index;
    uint32_t first_column; /* in the GEMM's output */
    uint32_t width;
};

/* The outputs of the first stacked projection, and of each of the others. */
struct stacking {
    uint32_t first_width;
    uint32_t other_width;

    DEVICE_INLINE stacked_part part(uint32_t index) const
    {
        return index == 0
                   ? stacked_part{0, 0, first_width}
                   : stacked_part{index, first_width + (index - 1) * other_width, other_width};
    }

    /* Columns past the end count to the last one. */
    DEVICE_INLINE stacked_part part_at(uint32_t column) const
    {
        return part(
            other_width == 0 ? 0 : (column >= first_width) + (column >= first_width + other_width));
    }
};

/* ---- Gains and biases */

struct output_vectors {
    const float *bias; /* the base's, or NULL */
    uint32_t features; /* those that put a gain or a bias on these modules */

    /* values = gain * values + biases, at eight columns of `part`, for ROWS rows with the same
     * adapters. Of several partial sums, all take the gain and one the biases. */
    template <int ROWS>
    DEVICE_INLINE void apply(const batch &batch, term_list terms, uint32_t module,
                             stacked_part part, uint32_t column, octet (&values)[ROWS],
                             bool adds_biases = true) const
    {
        if (terms.features & features)
            apply_vectors(batch, terms, module, column, values, adds_biases);
        if (bias && adds_biases) {
            octet own = load_octet(bias + part.first_column + column);
#pragma unroll
            for (int i = 0; i < ROWS; i++)
                add_scaled(values[i], own);
        }
    }
};

/* ---- GLUs. Each is g * sigmoid(g * (slope + cubic * g^2)) * u, since 1 + tanh(x) is
 * 2 sigmoid(2 x). */

struct glu_epilogue {
    float slope = 1;
    float cubic = 0;
    float limit = 0; /* of GLU_CLAMPED, and else 0 */

    /* Makes the result of `values`, which are up's. A NaN goes through the clamp. */
    DEVICE_INLINE void apply(octet &values, octet gates) const
    {
        if (limit > 0) {
#pragma unroll
            for (int i = 0; i < 8; i++) {
                float up = values.at[i];
                gates.at[i] = gates.at[i] > limit ? limit : gates.at[i];
                values.at[i] = 1 + (fabsf(up) > limit ? copysignf(limit, up) : up);
            }
        }
#pragma unroll
        for (int i = 0; i < 8; i++) {
            float gate = gates.at[i];
            values.at[i] *= __fdividef(gate, 1 + __expf(-gate * (slope + cubic * gate * gate)));
        }
    }
};

inline glu_epilogue glu_of(const mlp &mlp)
{
    constexpr float GELU_SLOPE = 2 * 0.7978845608F; /* twice the root of 2 / pi */
    return mlp.glu == GLU_GELU_TANH ? glu_epilogue{GELU_SLOPE, GELU_SLOPE * 0.044715F, 0}
           : mlp.glu == GLU_CLAMPED ? glu_epilogue{mlp.clamp.slope, 0, mlp.clamp.limit}
                                    : glu_epilogue{};
}

/* ---- q, k and v: the head's norm, RoPE, and where the head goes */

struct qkv_epilogue {
    layer_kv kv;
    struct norm q_norm;
    struct norm k_norm;
    float epsilon;
    const float *rotations;
    void *queries_RHD;

    struct rotation {
        octet cosines;
        octet sines;
    };

    /* This and rotation_at need only the metadata, so a kernel can call them before its inputs
     * come. */
    template <typename T>
    DEVICE_INLINE T *target(const batch &batch, uint64_t row, uint32_t site, uint32_t head) const
    {
        if (site == SITE_Q)
            return static_cast<T *>(queries_RHD) +
                   (row * batch.shape.heads + head) * batch.shape.head_dim;
        return kv.at<T>(batch, kv.slot_of_row(batch, row), site == SITE_K ? KV_KEYS : KV_VALUES,
                        head);
    }

    /* `within` is the fragment's first column in its head, whose size is a power of two. */
    DEVICE_INLINE rotation rotation_at(const batch &batch, uint64_t row, uint32_t within) const
    {
        uint32_t half = batch.shape.head_dim / 2;
        const float *cosines = rotations + row * 2 * half + (within & (half - 1));
        return {load_octet(cosines), load_octet(cosines + half)};
    }

    /* The whole warp calls it. A lane has one fragment, or two that are half a head apart. A head
     * lies in neighbouring lanes or, ACROSS_QUADS, in the same lane of each quad. */
    template <bool ACROSS_QUADS = false, int FRAGMENTS>
    DEVICE_INLINE void apply(const batch &batch, term_list terms, uint32_t site, uint32_t within,
                             const rotation &turn, octet (&values)[FRAGMENTS]) const
    {
        uint32_t dim = batch.shape.head_dim, half = dim / 2;
        if (q_norm.weight) {
            float squares = sum_of_squares(values[0]);
            if constexpr (FRAGMENTS == 2)
                squares += sum_of_squares(values[1]);
            if constexpr (ACROSS_QUADS)
                squares = lanes_sum<4, 16>(squares);
            else
                for (uint32_t bit = 1; bit < dim / (8 * FRAGMENTS); bit *= 2)
                    squares += __shfl_xor_sync(ALL_LANES, squares, bit);
#pragma unroll
            for (int i = 0; i < FRAGMENTS && site != SITE_V; i++)
                multiply_by(
                    values[i],
                    norm_weights(batch, terms, site == SITE_Q ? q_norm : k_norm, within + i * half),
                    rsqrtf(squares / dim + epsilon));
        }

        octet partners[FRAGMENTS];
#pragma unroll
        for (int i = 0; i < FRAGMENTS; i++)
            partners[i] =
                FRAGMENTS == 2 ? values[FRAGMENTS - 1 - i] : octet_of_lane_xor(values[i], half / 8);
#pragma unroll
        for (int i = 0; i < FRAGMENTS && site != SITE_V; i++) {
            multiply_by(values[i], turn.cosines);
            multiply_by(partners[i], turn.sines);
            add_scaled(values[i], partners[i], (FRAGMENTS == 2 ? i == 0 : within < half) ? -1 : 1);
        }
    }
};
