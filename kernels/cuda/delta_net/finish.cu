/* finish.cu - after the scan: the norm and the gate of each chunk's results, and the convolution's
 * histories, which every chunk has read by now. */
#include "kernels/cuda/delta_net/tiles.cuh"

/* A thread has eight columns of eight rows. */
constexpr uint32_t FINISH_THREADS = CHUNK / 8 * DELTA_DIM / 8;

template <typename T>
DEVICE_INLINE void write_results(const delta_arguments &work, const delta_chunk &chunk,
                                 uint32_t head)
{
    const delta_params &params = work.params;
    uint32_t first = threadIdx.x / 16 * 8, column = threadIdx.x % 16 * 8;
    uint32_t rows = column < params.value_dim ? chunk.rows : 0;
    octet weights = rows > 0 ? norm_weights(work.batch, work.batch.rows[chunk.first_row].terms,
                                            work.norm, column)
                             : octet{};

    await_inputs();
    uint4 results[8], gates[8];
#pragma unroll
    for (uint32_t i = 0; i < 8; i++) {
        results[i] =
            load_once_if(first < rows, values_at(work, blockIdx.x, head, first, column + i));
        gates[i] = load_once_if(first + i < rows, work.z.at<T>(chunk.first_row + first + i,
                                                               head * params.value_dim + column));
    }
    transpose_octets(results);

    /* The queries have unit length so far. */
    float epsilon = work.epsilon * params.key_dim, share = 1.0F / params.value_dim;
#pragma unroll
    for (uint32_t i = 0; i < 8; i++) {
        octet values = unpack<__half>(results[i]), z = unpack<T>(gates[i]);
        multiply_by(values, weights,
                    rsqrtf(lanes_sum<1, 8>(sum_of_squares(values)) * share + epsilon));
#pragma unroll
        for (int j = 0; j < 8; j++)
            values.at[j] *= silu(z.at[j]);
        if (first + i < rows)
            store_octet(work.result_at<T>(chunk.first_row + first + i, head) + column, values);
    }
}

/* Eight channels of what a tap sees, `row` rows into a sequence's rows of this step. */
template <typename T>
DEVICE_INLINE octet tapped_input(const delta_arguments &work, const float *history,
                                 uint32_t first_row, uint32_t row, int tap, uint32_t channel)
{
    int seen = int(row) + tap - PAST_TAPS, kept = work.row_of_tap(tap) + int(row);
    if (seen >= 0)
        return load_octet(work.qkv.at<T>(first_row + seen, channel));
    return history && kept >= 0 ? load_octet(history + kept * CONV_CHANNELS) : octet{};
}

/* Each span's history comes from the rows, and from the span's before where it has too few. */
template <typename T>
DEVICE_INLINE void write_histories(const delta_arguments &work, const step_spans &spans,
                                   uint32_t channel)
{
    await_inputs();
    for (const step_span *span = spans.items; span < spans.items + spans.count; span++) {
        const float *from = work.history_in(span->from, channel);
        float *to = work.history_in(span->to, channel);
        for (int tap = DELTA_TAPS - work.params.conv_width; tap < PAST_TAPS; tap++)
            store_octet(to + work.row_of_tap(tap) * CONV_CHANNELS,
                        tapped_input<T>(work, from, span->first_row, span->rows, tap, channel));
    }
}

/* The grid's x is the chunk. Along y, a sequence's first chunk has blocks for the histories, and
 * then come the value heads. */
template <typename T>
__global__ __launch_bounds__(FINISH_THREADS,
                             4) void delta_finish(const __grid_constant__ delta_arguments work)
{
    let_next_kernel_start();
    delta_chunk chunk = work.lists.chunks[blockIdx.x];
    uint32_t history_blocks = gridDim.y - work.params.value_heads;
    uint32_t channel = 8 * (blockIdx.y * FINISH_THREADS + threadIdx.x);
    if (blockIdx.y >= history_blocks)
        write_results<T>(work, chunk, blockIdx.y - history_blocks);
    else if (chunk.rows_before == 0 && channel < delta_channels(&work.params))
        write_histories<T>(work, work.lists.chunked[chunk.sequence].spans, channel);
}

void finish_chunks(const struct pass &pass, const delta_arguments &work)
{
    uint32_t blocks =
        divide_up(delta_channels(&work.params), 8 * FINISH_THREADS) + work.params.value_heads;
    with_dtype(pass.device, [&](auto element) {
        launch(pass.device, delta_finish<decltype(element)>,
               {dim3(pass.sizes.delta.chunks, blocks), FINISH_THREADS}, work);
    });
}
