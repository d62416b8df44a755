/* recurrent.cu - the delta rule row by row, with the convolution, the norms and the gate.
 *
 * A block has one value head of one sequence, and holds its state in registers: a warp has 16 keys
 * and a lane four columns. The state is read once, before the projections are ready, and written
 * once for each span.
 */
#include "kernels/cuda/delta_net/delta_net.cuh"

constexpr uint32_t WARPS = 8, WARP_KEYS = DELTA_DIM / WARPS;

/* The warps before it convolve q, k and v, in the order of enum delta_input. */
constexpr uint32_t RESULT_WARP = 3;

DEVICE_INLINE float4 operator*(float factor, float4 a)
{
    return {factor * a.x, factor * a.y, factor * a.z, factor * a.w};
}

DEVICE_INLINE float4 operator*(float4 a, float4 b)
{
    return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

DEVICE_INLINE float4 operator+(float4 a, float4 b)
{
    return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

DEVICE_INLINE float4 silu(float4 a)
{
    return {silu(a.x), silu(a.y), silu(a.z), silu(a.w)};
}

DEVICE_INLINE float warp_dot(float4 a, float4 b)
{
    return lanes_sum<1, 16>(a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w);
}

DEVICE_INLINE float4 as_floats(uint4 bits)
{
    return {__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z),
            __uint_as_float(bits.w)};
}

template <typename T> DEVICE_INLINE float4 load_four_if(bool wanted, const T *address)
{
    uint2 bits = wanted ? __ldcg(reinterpret_cast<const uint2 *>(address)) : uint2{};
    float2 low = unpack_pair<T>(bits.x), high = unpack_pair<T>(bits.y);
    return {low.x, low.y, high.x, high.y};
}

/* Four channels of q, k or v. */
struct convolution {
    float4 taps[DELTA_TAPS];
    float4 past[PAST_TAPS];

    DEVICE_INLINE void load(const delta_arguments &work, uint32_t state, uint32_t channel,
                            bool active)
    {
        const float *history = active ? work.history_in(state, channel) : nullptr;
#pragma unroll
        for (int tap = 0; tap < DELTA_TAPS; tap++) {
            int row = work.row_of_tap(tap);
            taps[tap] = as_floats(load_if(active && row >= 0, work.tap_at(tap, channel)));
            if (tap < PAST_TAPS)
                past[tap] = as_floats(load_if(history && row >= 0, history + row * CONV_CHANNELS));
        }
    }

    DEVICE_INLINE float4 take(float4 input)
    {
        float4 sum = taps[PAST_TAPS] * input;
#pragma unroll
        for (int tap = 0; tap < PAST_TAPS; tap++) {
            sum = sum + taps[tap] * past[tap];
            past[tap] = tap + 1 < PAST_TAPS ? past[tap + 1] : input;
        }
        return silu(sum);
    }

    DEVICE_INLINE void store(const delta_arguments &work, uint32_t state, uint32_t channel) const
    {
        float *history = work.history_in(state, channel);
#pragma unroll
        for (int tap = 0; tap < PAST_TAPS; tap++)
            if (int row = work.row_of_tap(tap); row >= 0)
                *reinterpret_cast<float4 *>(history + row * CONV_CHANNELS) = past[tap];
    }
};

struct recurrent_memory {
    float4 inputs[2][3][32];      /* q, k and v of even and of odd rows */
    float4 answers[2][WARPS][32]; /* each warp's part of S' q and S' k */

    DEVICE_INLINE float4 answer(delta_input input) const
    {
        float4 sum = answers[input][0][lane_id()];
#pragma unroll
        for (uint32_t warp = 1; warp < WARPS; warp++)
            sum = sum + answers[input][warp][lane_id()];
        return sum;
    }
};

struct state_share {
    float4 rows[WARP_KEYS];

    static DEVICE_INLINE bool has(const delta_params &params, uint32_t i)
    {
        return WARP_KEYS * warp_id() + i < params.key_dim && 4 * lane_id() < params.value_dim;
    }

    static DEVICE_INLINE uint32_t index(const delta_params &params, uint32_t i)
    {
        return (WARP_KEYS * warp_id() + i) * params.value_dim + 4 * lane_id();
    }

    DEVICE_INLINE void load(const delta_params &params, const float *matrix)
    {
#pragma unroll
        for (uint32_t i = 0; i < WARP_KEYS; i++)
            rows[i] = as_floats(load_once_if(matrix && has(params, i), matrix + index(params, i)));
    }

    DEVICE_INLINE void store(const delta_params &params, float *matrix) const
    {
#pragma unroll
        for (uint32_t i = 0; i < WARP_KEYS; i++)
            if (has(params, i))
                __stcs(reinterpret_cast<float4 *>(matrix + index(params, i)), rows[i]);
    }

    /* Calls visit(row of the state, the vector's element for its key). */
    template <typename Visit> DEVICE_INLINE void along(const float4 (&vector)[32], Visit visit)
    {
#pragma unroll
        for (uint32_t i = 0; i < WARP_KEYS; i += 4) {
            float4 four = vector[(WARP_KEYS * warp_id() + i) / 4];
            visit(rows[i], four.x);
            visit(rows[i + 1], four.y);
            visit(rows[i + 2], four.z);
            visit(rows[i + 3], four.w);
        }
    }
};

/* The value heads of a key head all read its history, and a span may overwrite that. So the last
 * to have read it writes it. The whole warp calls this once it has used what it read. */
DEVICE_INLINE bool reads_history_last(const delta_arguments &work, uint32_t input, uint32_t head)
{
    uint32_t last = work.heads_per_key() - 1;
    uint32_t *reads =
        &work.space.history_reads[(2 * blockIdx.y + input) * work.params.key_heads + head];
    return lane_id() == 0 && atomicInc(reads, last) == last;
}

/* A block has no loads on their way while it computes or starts. So each asks for the state of a
 * later one, which keeps memory busy. */
DEVICE_INLINE void prefetch_state(const delta_arguments &work, const step_spans &spans,
                                  uint32_t head)
{
    constexpr uint32_t PIECES = 16;
    uint32_t each = work.params.key_dim * work.params.value_dim / PIECES;
    const float *matrix = spans.count ? work.matrix_in(spans.items[0].from, head) : nullptr;
    if (matrix && lane_id() < PIECES)
        prefetch(matrix + lane_id() * each, each * sizeof(float));
}

/* The new state is decay S + k change', so its answer to q follows from the old one's answers to q
 * and k. The grid's x is the value head, and its y the sequence. */
template <typename T>
__global__ __launch_bounds__(32 * WARPS,
                             2) void delta_recur(const __grid_constant__ delta_arguments work,
                                                 bool beside_scan, uint32_t ahead)
{
    __shared__ recurrent_memory memory;
    let_next_kernel_start();
    const delta_params &params = work.params;
    const step_spans &spans = work.lists.recurrent[blockIdx.y];
    uint32_t span_count = spans.count, head = blockIdx.x, input = warp_id(), column = 4 * lane_id();
    step_span span = spans.items[0];
    if (span_count == 0)
        return;

    state_share state;
    state.load(params, work.matrix_in(span.from, head));
    if (warp_id() == WARPS - 1 && blockIdx.y + ahead < gridDim.y)
        prefetch_state(work, work.lists.recurrent[blockIdx.y + ahead], head);
    bool convolves = input < RESULT_WARP, has_columns = column < work.dim_of(min(input, DELTA_V));
    uint32_t own_head = input < DELTA_V ? head / work.heads_per_key() : head;
    uint32_t channel = work.first_channel(input, own_head) + column, first_row = span.first_row;
    convolution conv;
    conv.load(work, span.from, channel, convolves && has_columns);

    __shared__ octet norm_weight[DELTA_DIM / 8];
    if (input == RESULT_WARP && 8 * lane_id() < DELTA_DIM)
        norm_weight[lane_id()] = 8 * lane_id() < params.value_dim
                                     ? norm_weights(work.batch, work.batch.rows[first_row].terms,
                                                    work.norm, 8 * lane_id())
                                     : octet{};
    const projected_rows &source = convolves ? work.qkv : work.z;
    uint32_t source_column = convolves ? channel : head * params.value_dim + column;
    bool writes_history = input == DELTA_V;

    /* Beside the scan the inputs are ready, and are read past L1, which may be stale without a
     * wait. One block still waits, since the next kernel waits only for this one. */
    if (!beside_scan || (blockIdx.x == gridDim.x - 1 && blockIdx.y == gridDim.y - 1))
        await_inputs();
    for (uint32_t i = 1;; span = spans.items[i++]) {
        for (uint32_t row = span.first_row; row < span.first_row + span.rows; row++) {
            float4(&inputs)[3][32] = memory.inputs[row % 2];
            const delta_gate &own_gate = work.space.gates[row * params.value_heads + head];
            delta_gate gate = {__ldcg(&own_gate.rate), __ldcg(&own_gate.log2_decay)};
            float4 own =
                load_four_if(input <= RESULT_WARP && has_columns, source.at<T>(row, source_column));
            if (convolves) {
                own = conv.take(own);
                if (input != DELTA_V)
                    own = rsqrtf(warp_dot(own, own) + LENGTH_EPSILON) * own;
                inputs[input][lane_id()] = own;
            }
            __syncthreads();
            if (row == first_row && input < DELTA_V)
                writes_history = reads_history_last(work, input, own_head);

#pragma unroll
            for (delta_input asked : {DELTA_Q, DELTA_K}) {
                float4 sum = {};
                state.along(inputs[asked], [&](float4 values, float x) { sum = sum + x * values; });
                memory.answers[asked][warp_id()][lane_id()] = sum;
            }
            __syncthreads();

            float decay = exp2f(gate.log2_decay);
            float4 change =
                gate.rate * (inputs[DELTA_V][lane_id()] + -decay * memory.answer(DELTA_K));
            state.along(inputs[DELTA_K],
                        [&](float4 &values, float k) { values = decay * values + k * change; });
            if (input != RESULT_WARP)
                continue;

            float overlap = warp_dot(inputs[DELTA_Q][lane_id()], inputs[DELTA_K][lane_id()]);
            float4 out =
                rsqrtf(params.key_dim) * (decay * memory.answer(DELTA_Q) + overlap * change);
            const float *weight = norm_weight[lane_id() / 2].at + lane_id() % 2 * 4;
            out = rsqrtf(warp_dot(out, out) / params.value_dim + work.epsilon) * out *
                  float4{weight[0], weight[1], weight[2], weight[3]} * silu(own);
            if (has_columns)
                *reinterpret_cast<uint2 *>(work.result_at<T>(row, head) + column) = {
                    pack_pair<T>(out.x, out.y), pack_pair<T>(out.z, out.w)};
        }

        state.store(params, work.matrix_in(span.to, head));
        if (convolves && __any_sync(ALL_LANES, writes_history) && has_columns)
            conv.store(work, span.to, channel);
        if (i == span_count)
            return;
    }
}

void recur_by_row(const struct pass &pass, const delta_arguments &work)
{
    uint32_t ahead = std::max(pass.card().multiprocessors / work.params.value_heads, 1U);
    with_dtype(pass.device, [&](auto element) {
        launch(pass.device, delta_recur<decltype(element)>,
               {dim3(work.params.value_heads, pass.sizes.delta.recurrent), 32 * WARPS}, work,
               pass.sizes.delta.chunks > 0, ahead);
    });
}
