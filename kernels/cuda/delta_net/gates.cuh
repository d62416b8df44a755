/* gates.cuh - from b and a to the rule's rates and decays.
 *
 * A shard may have any number of heads, so a thread has one output of one row. Where the blocks
 * also compute W x, each has GATE_OUTPUTS outputs of a row block.
 */
#pragma once

#include "kernels/cuda/lora/expand.cuh"

constexpr uint32_t GATE_OUTPUTS = 8;
static_assert(GATE_OUTPUTS * 16 == 32 * EPILOGUE_WARPS);

/* Less than this leaves nothing of a state, and would cost sums of logarithms their precision. */
constexpr float LEAST_LOG2_DECAY = -64;

enum gate_source {
    GATES_JOINED,     /* W x follows z's in its partial sums */
    GATES_IN_F32,     /* it is in `sums` */
    GATES_MULTIPLIED, /* here */
};

struct gate_arguments {
    gate_source source;
    const float *sums;
    const void *weight;
    const void *x;
    uint32_t stride; /* of `sums` */
    uint32_t heads;
    const segment_band *segment_bands; /* if `low` is laid out for a fused GEMM */
    uint32_t low_stride;
    const float *a_log;
    const float *dt_bias;
    delta_gate *gates;
};

/* b and a are projections 1 and 2 of z's shrink. */
template <typename T, int GROUPS> struct gate_fragment {
    const epilogue_arguments<T> &z;
    const gate_arguments &work;
    const row_block &block;
    bool multiplies = GROUPS == 1 && work.source == GATES_MULTIPLIED;
    uint32_t thread = blockIdx.x * blockDim.x + threadIdx.x;
    uint32_t row = block.first_row + (multiplies ? thread % 16 : thread / (2 * work.heads));
    uint32_t output = multiplies ? thread / 16 : thread % (2 * work.heads);
    bool exists = row < block.first_row + block.rows && output < 2 * work.heads;
    bool is_a = output >= work.heads;
    uint32_t head = output - is_a * work.heads;

    DEVICE_INLINE const T *weights() const
    {
        return static_cast<const T *>(work.weight) +
               uint64_t(blockIdx.x) * GATE_OUTPUTS * z.batch.shape.hidden;
    }

    DEVICE_INLINE const T *low_of(uint32_t band) const
    {
        if (!work.segment_bands)
            return z.low + low_index<GROUPS>(block.first_band + band, 1 + is_a) +
                   (row - block.first_row) * TILE_ROWS;
        const segment_band &whole = work.segment_bands[z.batch.rows[row].first_segment_band + band];
        return z.low + (1 + is_a) * work.low_stride +
               (whole.first_low + row - whole.first_row) * TILE_ROWS;
    }

    /* B t. It has the first band's B before it awaits the inputs. */
    DEVICE_INLINE float expand() const
    {
        float sum = 0;
        for (uint32_t band = 0; exists && band < block.bands; band++) {
            const T *tile = nullptr, *low = low_of(band);
            uint32_t height =
                find_tile_of_b(z.batch, z.lists.bands[block.first_band + band], z.module + 1 + is_a,
                               work.heads, head / TILE_COLUMNS, tile);
            T b[TILE_ROWS];
#pragma unroll
            for (uint32_t rank = 0; rank < TILE_ROWS; rank++)
                b[rank] = rank < height ? tile[rank * TILE_COLUMNS + head % TILE_COLUMNS] : T(0.0F);
            await_inputs();
            octet t[] = {unpack<T>(load_if(height > 0, low)),
                         unpack<T>(load_if(height > 0, low + 8))};
#pragma unroll
            for (uint32_t rank = 0; rank < TILE_ROWS; rank++)
                sum += float(b[rank]) * t[rank / 8].at[rank % 8];
        }
        return sum;
    }

    /* W x, for up to eight rows. The whole block calls it. */
    DEVICE_INLINE float multiply() const
    {
        constexpr uint32_t AT_ONCE = 10, STEP = 32 * EPILOGUE_WARPS;
        uint32_t width = z.batch.shape.hidden, own = 32 * warp_id() + 8 * lane_in_quad();
        const T *w = weights() + quad_id() * width + own;
        const T *x = static_cast<const T *>(work.x) + (block.first_row + quad_id()) * width + own;
        float sums[1][4] = {}, sum = 0;
        __syncwarp();
        for (uint32_t first = 0; first < width; first += AT_ONCE * STEP) {
            uint4 of_w[AT_ONCE], of_x[AT_ONCE];
#pragma unroll
            for (uint32_t i = 0, at = first; i < AT_ONCE; i++, at += STEP) {
                of_w[i] = load_if(at + own < width, w + at);
                of_x[i] = load_if(at + own < width && quad_id() < block.rows, x + at);
            }
#pragma unroll
            for (uint32_t i = 0; i < AT_ONCE; i++)
                dot_rows<T>(sums[0], of_x[i], {}, of_w[i]);
        }
        __shared__ dot_shares<EPILOGUE_WARPS, 1> shares;
        gather_dots(shares, sums, [&](uint32_t, uint32_t, float whole) { sum = whole; });
        return sum;
    }

    DEVICE_INLINE float multiplied() const
    {
        if (work.source == GATES_IN_F32)
            return work.sums[row * work.stride + output];
        const T *first = z.gemm_output + row * z.stride + z.widths.first_width + output;
        float sum = 0;
#pragma unroll 4
        for (uint32_t partial = 0; partial < z.partials; partial++)
            sum += float(first[partial * z.partial_stride]);
        return sum;
    }

    DEVICE_INLINE void run() const
    {
        if (!multiplies && !exists)
            return;
        if (multiplies && threadIdx.x < GATE_OUTPUTS)
            prefetch(weights() + threadIdx.x * z.batch.shape.hidden,
                     z.batch.shape.hidden * sizeof(T));
        float speed = exists ? expf(work.a_log[head]) : 0,
              dt_bias = exists ? work.dt_bias[head] : 0;
        float sum = expand();
        await_inputs();
        sum += multiplies ? multiply() : multiplied();
        if (!exists)
            return;

        for (uint32_t i = 0; block.terms.features & FEATURE_VECTORS && i < block.terms.count; i++) {
            packed_version version = version_of_term(z.batch, block.terms.first + i);
            const packed_module *packed = version.module(z.module + 1 + is_a);
            if (packed->has_gain)
                sum *= *version.value<float>(packed->gain, head);
            if (packed->has_bias)
                sum += z.batch.terms[block.terms.first + i].weight *
                       *version.value<float>(packed->bias, head);
        }

        delta_gate &gate = work.gates[row * work.heads + head];
        if (is_a) {
            sum += dt_bias;
            float decay = -LOG2_E * speed * (fmaxf(sum, 0) + log1pf(expf(-fabsf(sum))));
            gate.log2_decay = decay < LEAST_LOG2_DECAY ? LEAST_LOG2_DECAY : decay;
        } else {
            gate.rate = 1 / (1 + expf(-sum));
        }
    }
};
