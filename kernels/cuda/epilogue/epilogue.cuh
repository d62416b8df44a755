/* epilogue.cuh - what follows W x + B t, written once, on fragments of eight columns of one row.
 *
 * Three kinds of kernel call these: the fused GEMM, by_block.cu and by_row.cu. They differ only in
 * how a thread comes by its fragments.
 */
#pragma once

#include "kernels/cuda/epilogue/fp8.cuh"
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
    uint32_t last_width = 0; /* of the third, where that differs from the second */

    __host__ __device__ stacked_part part(uint32_t index) const
    {
        return index == 0 ? stacked_part{0, 0, first_width}
                          : stacked_part{index, first_width + (index - 1) * other_width,
                                         index == 2 && last_width ? last_width : other_width};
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
    uint32_t pairs; /* 0 without RoPE */
    const float *rotations;
    void *queries_RHD;
    uint32_t heads;
    uint32_t head_dim;

    /* Only heads.cuh reads these. */
    uint32_t head_threads;
    void *gates_RHD; /* or NULL */
    query_growth growth;
    bool keys_as_values;
    bool norms_values;

    /* Whether apply() does all that the heads need. */
    bool is_plain() const
    {
        return (head_dim == 32 || head_dim == 64 || head_dim == 128) &&
               (pairs == 0 || 2 * pairs == head_dim) && !gates_RHD && !growth.span &&
               !keys_as_values && !norms_values && !q_norm.weight == !k_norm.weight;
    }

    struct rotation {
        octet cosines;
        octet sines;
    };

    template <typename T>
    DEVICE_INLINE char *in_heads(void *all_RHD, uint64_t row, uint32_t head) const
    {
        return static_cast<char *>(all_RHD) + (row * heads + head) * head_dim * sizeof(T);
    }

    /* This and rotation_at need only the metadata, so a kernel can call them before its inputs
     * come. */
    template <typename T>
    DEVICE_INLINE char *target(const batch &batch, uint64_t row, uint32_t site, uint32_t head) const
    {
        if (site == SITE_Q)
            return in_heads<T>(queries_RHD, row, head);
        return kv.at<char>(batch, kv.slot_of_row(batch, row), side_of(site), head);
    }

    static DEVICE_INLINE kv_side side_of(uint32_t site)
    {
        return site == SITE_K ? KV_KEYS : KV_VALUES;
    }

    DEVICE_INLINE const float *cosines_of(uint64_t row) const
    {
        return rotations + row * 2 * pairs;
    }

    /* Of eight pairs, where there is a multiple of eight. */
    DEVICE_INLINE rotation rotation_at(uint64_t row, uint32_t pair) const
    {
        if (pairs == 0)
            return {};
        return {load_octet(cosines_of(row) + pair), load_octet(cosines_of(row) + pairs + pair)};
    }

    /* Stores a thread's fragments, which are half a head apart from column `within` on. All threads
     * call it, and of_head(size) gives the largest of the sizes that a head's threads pass. */
    template <typename T, int FRAGMENTS, typename OfHead>
    DEVICE_INLINE void store(const batch &batch, uint64_t row, uint32_t site, uint32_t head,
                             char *target, uint32_t within, const octet (&values)[FRAGMENTS],
                             bool wanted, OfHead of_head) const
    {
        if (kv.is_fp8) {
            /* As integers, sizes keep their order and a NaN is the largest. */
            uint32_t bits = 0;
#pragma unroll
            for (int i = 0; i < 8 * FRAGMENTS; i++)
                bits = max(bits, __float_as_uint(values[i / 8].at[i % 8]) & 0x7fffffff);
            float largest = __uint_as_float(of_head(bits));
            if (wanted && site != SITE_Q) {
#pragma unroll
                for (int i = 0; i < FRAGMENTS; i++)
                    store_fp8(target + within + i * head_dim / 2, values[i],
                              fp8_row_inverse(largest));
                if (within == 0)
                    *kv.scale_at(batch, kv.slot_of_row(batch, row), side_of(site), head) =
                        __nv_bfloat16(largest < INFINITY ? fp8_row_scale(largest) : NAN);
                return;
            }
        }
#pragma unroll
        for (int i = 0; i < FRAGMENTS && wanted; i++)
            store_octet(reinterpret_cast<T *>(target) + within + i * head_dim / 2, values[i]);
    }

    /* A plain head lies in neighbouring lanes or, ACROSS_QUADS, in the same lane of each quad. */
    template <bool ACROSS_QUADS, typename Value, typename Combine>
    DEVICE_INLINE Value reduce(Value value, Combine combine) const
    {
        for (uint32_t bit = ACROSS_QUADS ? 4 : 1; bit < (ACROSS_QUADS ? 32 : head_dim / 16);
             bit *= 2)
            value = combine(value, __shfl_xor_sync(ALL_LANES, value, bit));
        return value;
    }

    /* All of it, for plain heads. The whole warp calls it, and a lane has the two fragments that
     * RoPE pairs. */
    template <typename T, bool ACROSS_QUADS>
    DEVICE_INLINE void apply(const batch &batch, term_list terms, uint64_t row, uint32_t site,
                             uint32_t head, char *target, uint32_t within, const rotation &turn,
                             octet (&values)[2], bool wanted) const
    {
        if (q_norm.weight) {
            float squares =
                reduce<ACROSS_QUADS>(sum_of_squares(values[0]) + sum_of_squares(values[1]),
                                     [](float a, float b) { return a + b; });
#pragma unroll
            for (int i = 0; i < 2 && site != SITE_V; i++)
                multiply_by(values[i],
                            norm_weights(batch, terms, site == SITE_Q ? q_norm : k_norm,
                                         within + i * head_dim / 2),
                            rsqrtf(squares / head_dim + epsilon));
        }

        octet partners[] = {values[1], values[0]};
#pragma unroll
        for (int i = 0; i < 2 && pairs && site != SITE_V; i++) {
            multiply_by(values[i], turn.cosines);
            multiply_by(partners[i], turn.sines);
            add_scaled(values[i], partners[i], i == 0 ? -1 : 1);
        }
        store<T>(batch, row, site, head, target, within, values, wanted, [&](uint32_t size) {
            return reduce<ACROSS_QUADS>(size, [](uint32_t a, uint32_t b) { return max(a, b); });
        });
    }
};
