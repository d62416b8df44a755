/* norm.cuh - the end of a block of the model, as struct block_end defines it, for one row. */
#pragma once

#include "kernels/cuda/epilogue/fp8.cuh"
#include "kernels/cuda/runtime/pages.cuh"

template <typename T> struct end_arguments {
    block_end end;
    float epsilon;
    T *residual_RH;
    T *normed_RH;
    fp8_rows fp8;

    /* What RMSNorm multiplies by, besides its weights. */
    DEVICE_INLINE float inverse_size(float squares, uint32_t width) const
    {
        return rsqrtf(squares / width + epsilon);
    }

    DEVICE_INLINE float scale() const
    {
        return end.scale ? *end.scale : 1;
    }
};

template <typename T> end_arguments<T> end_arguments_for(const struct pass &pass, block_end end)
{
    return {end, pass.config().norm_epsilon, static_cast<T *>(pass.space.residual),
            static_cast<T *>(pass.space.normed), fp8_output(pass)};
}

/* values *= the norm's weights * scale, if there is such a norm. The first octet's weights can be
 * loaded before the kernel's inputs come. */
template <bool LOADS_EARLY> struct row_norm {
    const struct batch &batch;
    term_list terms;
    struct norm norm;
    octet early = {};

    DEVICE_INLINE row_norm(const struct batch &batch, term_list terms, struct norm norm,
                           uint32_t column)
        : batch(batch), terms(terms), norm(norm)
    {
        load(column);
    }

    /* Does nothing for a column past the row. */
    DEVICE_INLINE void load(uint32_t column)
    {
        if (LOADS_EARLY && norm.weight && column < batch.shape.hidden)
            early = norm_weights(batch, terms, norm, column);
    }

    DEVICE_INLINE octet weighted(octet values, uint32_t column, bool is_first) const
    {
        if (norm.weight)
            multiply_by(values,
                        LOADS_EARLY && is_first ? early : norm_weights(batch, terms, norm, column));
        return values;
    }
};

/* The sum of the threads' x, and their largest y. The whole block calls it, once for each USE. */
template <int USE> DEVICE_INLINE float2 block_sum_and_max(float2 own)
{
    __shared__ float2 of_warp[32];
    own = {lanes_sum<1, 16>(own.x), lanes_max<1, 16>(own.y)};
    if (lane_id() == 0)
        of_warp[warp_id()] = own;
    __syncthreads();
    own = lane_id() < blockDim.x / 32 ? of_warp[lane_id()] : float2{};
    return {lanes_sum<1, 16>(own.x), lanes_max<1, 16>(own.y)};
}

/* The most octets of a row that its threads keep in registers. Those beyond are read again. */
constexpr uint32_t KEPT_OCTETS = 768;

/* A small step has one octet for each thread, and room for several partial sums. A large one has
 * several, so that more rows are on their way at once. */
inline uint32_t kept_octets_for(uint32_t rows)
{
    return rows > LARGEST_GRAPH_ROWS ? 4 : 1;
}

inline launch_shape end_shape(const struct pass &pass)
{
    uint32_t rows = pass.sizes.rows, octets = std::min(pass.config().shape.hidden / 8, KEPT_OCTETS);
    return {rows, uint32_t(round_up(divide_up(octets, kept_octets_for(rows)), 32))};
}

/* The whole block calls it, and it awaits the kernel's inputs. result(column) gives eight columns
 * of y, and may be asked twice for those that are not kept. Without `has_result` the residual stays
 * as it is. */
template <int KEPT, typename T, typename Result>
DEVICE_INLINE void end_row(const batch &batch, const end_arguments<T> &work, uint64_t row,
                           bool has_result, Result result)
{
    uint32_t width = batch.shape.hidden, first = 8 * threadIdx.x, step = 8 * blockDim.x;
    T *residual = work.residual_RH + row * width;
    term_list terms = batch.rows[row].terms;
    row_norm<KEPT == 1> output_norm(batch, terms, work.end.output_norm, first);
    row_norm<KEPT == 1> next_norm(batch, terms, work.end.next_norm, first);
    float factor = work.end.factor, scale = work.scale();

    await_inputs();
    uint4 before[KEPT];
    octet kept[KEPT];
#pragma unroll
    for (uint32_t i = 0, column = first; i < KEPT; i++, column += step)
        before[i] = load_if(column < width, residual + column);
#pragma unroll
    for (uint32_t i = 0, column = first; i < KEPT; i++, column += step)
        kept[i] = has_result && column < width ? result(column) : octet{};

    if (has_result && output_norm.norm.weight) {
        float squares = 0;
#pragma unroll
        for (const octet &values : kept)
            squares += sum_of_squares(values);
        for (uint32_t column = first + KEPT * step; column < width; column += step)
            squares += sum_of_squares(result(column));
        factor *= work.inverse_size(block_sum_and_max<0>({squares, 0}).x, width);
    }

    float squares = 0, largest = 0;
    auto join = [&](uint32_t column, octet values, const octet &y, bool is_first) {
        if (has_result) {
            add_scaled(values, output_norm.weighted(y, column, is_first), factor);
            scale_by(values, scale);
            store_octet(residual + column, values);
        }
        squares += sum_of_squares(values);
        return values;
    };
#pragma unroll
    for (uint32_t i = 0, column = first; i < KEPT; i++, column += step) {
        if (column >= width)
            continue;
        kept[i] = join(column, unpack<T>(before[i]), kept[i], i == 0);
        kept[i] = next_norm.weighted(kept[i], column, i == 0);
        largest = largest_size(kept[i], largest);
    }

    /* What is read again has been rounded, so the largest is taken from that. */
    auto stored = [&](uint32_t column) {
        return next_norm.weighted(load_octet(residual + column), column, false);
    };
    for (uint32_t column = first + KEPT * step; column < width; column += step) {
        join(column, load_octet(residual + column), has_result ? result(column) : octet{}, false);
        largest = largest_size(stored(column), largest);
    }
    if (!next_norm.norm.weight)
        return;

    float2 both = block_sum_and_max<1>({squares, largest});
    normed_writer<T> writer(work.normed_RH, work.fp8, row, width, work.inverse_size(both.x, width),
                            both.y);
#pragma unroll
    for (uint32_t i = 0, column = first; i < KEPT; i++, column += step)
        if (column < width)
            writer.store(column, kept[i]);
    for (uint32_t column = first + KEPT * step; column < width; column += step)
        writer.store(column, stored(column));
}
