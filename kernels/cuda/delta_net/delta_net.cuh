/* delta_net.cuh - what the kernels of a Gated DeltaNet layer are given, after its projections. */
#pragma once

#include "kernels/cuda/runtime/pages.cuh"

constexpr float LENGTH_EPSILON = 1e-6F;
constexpr int PAST_TAPS = DELTA_TAPS - 1;

/* Rows of whole sums, in the weights' dtype. */
struct projected_rows {
    const void *values;
    uint32_t stride;

    template <typename T> DEVICE_INLINE const T *at(uint64_t row, uint32_t column) const
    {
        return static_cast<const T *>(values) + row * stride + column;
    }
};

enum delta_input {
    DELTA_Q,
    DELTA_K,
    DELTA_V,
};

struct delta_arguments {
    struct batch batch;
    delta_params params;
    place states[STATE_PARTS];
    delta_lists lists;
    delta_workspace space;
    projected_rows qkv;
    projected_rows z;
    const float *conv;
    struct norm norm;
    float epsilon;
    void *attended;

    DEVICE_INLINE uint32_t heads_per_key() const
    {
        return params.value_heads / params.key_heads;
    }

    DEVICE_INLINE uint32_t dim_of(uint32_t input) const
    {
        return input == DELTA_V ? params.value_dim : params.key_dim;
    }

    DEVICE_INLINE uint32_t first_channel(uint32_t input, uint32_t head) const
    {
        return input * params.key_heads * params.key_dim + head * dim_of(input);
    }

    /* These two give NULL for NO_STATE. */
    DEVICE_INLINE float *matrix_in(uint32_t state, uint32_t head) const
    {
        return item_in(state, STATE_MATRICES, head, params.key_dim * params.value_dim, 0);
    }

    DEVICE_INLINE float *history_in(uint32_t state, uint32_t channel) const
    {
        return item_in(state, STATE_CONVOLUTION, channel / CONV_CHANNELS,
                       (params.conv_width - 1) * CONV_CHANNELS, channel % CONV_CHANNELS);
    }

    /* The kernels count DELTA_TAPS taps, of which a narrower convolution lacks the first. This is
     * a tap's row in the weights and in the history, or less than 0. */
    DEVICE_INLINE int row_of_tap(int tap) const
    {
        return tap + int(params.conv_width) - DELTA_TAPS;
    }

    DEVICE_INLINE const float *tap_at(int tap, uint32_t channel) const
    {
        return conv + row_of_tap(tap) * int(delta_channels(&params)) + channel;
    }

    template <typename T> DEVICE_INLINE T *result_at(uint64_t row, uint32_t head) const
    {
        return static_cast<T *>(attended) + (row * params.value_heads + head) * params.value_dim;
    }

  private:
    DEVICE_INLINE float *item_in(uint32_t state, state_part part, uint32_t item,
                                 uint32_t item_values, uint32_t index) const
    {
        if (state == NO_STATE)
            return nullptr;
        place at = place_of_item(states[part], item, item_values * sizeof(float), batch.page.bytes);
        return page_start<float>(batch, batch.page_ids[state + at.page]) + at.byte / sizeof(float) +
               index;
    }
};

DEVICE_INLINE float silu(float x)
{
    float sigmoid;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1 + fast_exp2(-LOG2_E * x)));
    return x * sigmoid;
}

/* projections.cu: q, k, v and z with all that adapters add, and space.gates. */
struct delta_projections {
    projected_rows qkv;
    projected_rows z;
};
delta_projections project_delta_inputs(const struct pass &pass, const delta_net &net);

/* recurrent.cu: the rule for the sequences that go row by row. */
void recur_by_row(const struct pass &pass, const delta_arguments &work);

/* prepare.cu, scan.cu and finish.cu: the three stages of the rule in chunks. */
void prepare_chunks(const struct pass &pass, const delta_arguments &work);
void scan_chunks(const struct pass &pass, const delta_arguments &work);
void finish_chunks(const struct pass &pass, const delta_arguments &work);
