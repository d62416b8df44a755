/* ends.cu - the two ends of a mixture, with one block for each row: the norms that make its inputs,
 * and the sum of a row's experts, in the order of their numbers. */
#include "kernels/cuda/epilogue/norm.cuh"
#include "kernels/cuda/moe/choose.cuh"
#include "kernels/cuda/moe/mixture.cuh"

/* A thread has one octet of a row, unless that is very wide. In a long step it has `in_long_step`,
 * so that more rows are on their way at once. */
static launch_shape row_shape(const struct pass &pass, uint32_t in_long_step)
{
    uint32_t octets = std::min(pass.config().shape.hidden / 8, KEPT_OCTETS);
    uint32_t each = pass.sizes.rows > LARGEST_GRAPH_ROWS ? in_long_step : 1;
    return {pass.sizes.rows, uint32_t(round_up(divide_up(octets, each), 32))};
}

/* A row, and what RMSNorm multiplies it by. */
template <typename T> struct sized_row {
    const T *values;
    octet own; /* the thread's first */
    float scale;

    DEVICE_INLINE sized_row(const T *values, uint32_t width)
        : values(values),
          own(8 * threadIdx.x < width ? load_octet(values + 8 * threadIdx.x) : octet{})
    {
    }

    /* The whole block calls it, once for each USE. */
    template <int USE> DEVICE_INLINE void measure(uint32_t width, float epsilon)
    {
        float squares = sum_of_squares(own);
#pragma unroll 1
        for (uint32_t at = 8 * (threadIdx.x + blockDim.x); at < width; at += 8 * blockDim.x)
            squares += sum_of_squares(load_octet(values + at));
        scale = rsqrtf(block_sum_and_max<USE>({squares, 0}).x / width + epsilon);
    }

    template <bool EARLY>
    DEVICE_INLINE octet normed(const row_norm<EARLY> &norm, uint32_t column) const
    {
        bool is_first = column == 8 * threadIdx.x;
        octet result =
            norm.weighted(is_first ? own : load_octet(values + column), column, is_first);
        scale_by(result, scale);
        return result;
    }
};

template <typename T>
__global__ void norm_inputs(const __grid_constant__ batch batch, struct norm router_norm,
                            struct norm experts_norm, float epsilon, const T *residual_RH,
                            T *router_RH, T *experts_RH)
{
    let_next_kernel_start();
    uint32_t width = batch.shape.hidden, first = 8 * threadIdx.x;
    uint64_t start = uint64_t(blockIdx.x) * width;
    term_list terms = batch.rows[blockIdx.x].terms;
    row_norm<true> router(batch, terms, router_norm, first);
    row_norm<true> experts(batch, terms, experts_norm, first);
    await_inputs();
    sized_row<T> row(residual_RH + start, width);
    row.template measure<0>(width, epsilon);
    for (uint32_t column = first; column < width; column += 8 * blockDim.x) {
        octet routed = row.normed(router, column);
        scale_by(routed, rsqrtf(width));
        store_octet(router_RH + start + column, routed);
        store_octet(experts_RH + start + column, row.normed(experts, column));
    }
}

void norm_mixture_inputs(const struct pass &pass, const struct mixture &mixture)
{
    with_dtype(pass.device, [&](auto element) {
        launch(pass.device, norm_inputs<decltype(element)>, row_shape(pass, 3), pass.batch,
               mixture.router_norm, mixture.experts_norm, pass.config().norm_epsilon,
               pass.space.residual, pass.space.mixture.router_input,
               pass.space.mixture.experts_input);
    });
}

struct mix_arguments {
    struct batch batch;
    cuda_routing routing;
    const float *scales;
    const void *slots;
    const void *shared; /* the shared expert's output, if it has a gate */
    uint32_t stride;    /* of those two, and of `mixed` */
    void *mixed;
    bool is_shard; /* the sum then goes to `mixed`, where the shards add theirs up */
    routing_kind kind;
};

/* In shared memory. */
struct row_shares {
    expert_choice choices[MAX_EXPERTS];
    uint32_t turns; /* 0 in the padding of a graph */
    float shared;

    DEVICE_INLINE void list(const mix_arguments &work, uint32_t row)
    {
        uint32_t active = row < work.batch.header->rows ? work.batch.shape.active_experts : 0;
        if (lane_id() == 0) {
            turns = active;
            shared = work.shared && active
                         ? 1 / (1 + __expf(-__ldcg(work.routing.shared_logits + 8 * row)))
                         : 0;
        }
        if (work.kind == ROUTING_LONE)
            return choose_experts(work.batch.shape, work.routing.logits,
                                  [&](uint32_t turn, uint32_t expert, float share) {
                                      choices[turn] = {expert, turn,
                                                       work.scales ? share * work.scales[expert]
                                                                   : share};
                                  });
        for (uint32_t turn = lane_id(); turn < active; turn += 32) {
            const expert_choice *own = work.routing.choices + row * active + turn;
            choices[turn] = {0, __ldcg(&own->slot), __ldcg(&own->share)};
        }
    }

    /* The whole block calls it. */
    DEVICE_INLINE void find(const mix_arguments &work)
    {
        if (work.kind == ROUTING_GROUPED)
            await_inputs(); /* otherwise project_tiles has waited for the routing */
        if (warp_id() == 0)
            list(work, blockIdx.x);
        __syncthreads();
    }

    template <typename T>
    DEVICE_INLINE octet sum(const mix_arguments &work, uint64_t row, uint32_t column) const
    {
        constexpr uint32_t AT_ONCE = 8;
        const T *slots = static_cast<const T *>(work.slots) + column;
        uint4 of_shared = load_if(work.shared && turns > 0,
                                  static_cast<const T *>(work.shared) + row * work.stride + column);
        octet total = {};
#pragma unroll 1
        for (uint32_t first = 0; first < turns; first += AT_ONCE) {
            uint4 packed[AT_ONCE];
#pragma unroll
            for (uint32_t i = 0; i < AT_ONCE; i++)
                packed[i] = load_if(first + i < turns,
                                    slots + uint64_t(choices[first + i].slot) * work.stride);
#pragma unroll
            for (uint32_t i = 0; i < AT_ONCE; i++)
                if (first + i < turns)
                    add_scaled(total, unpack<T>(packed[i]), choices[first + i].share);
        }
        add_scaled(total, unpack<T>(of_shared), shared);
        return total;
    }

    /* Returns the sum at the thread's first columns. Its others go to the row of work.mixed. */
    template <typename T> DEVICE_INLINE octet sum_row(const mix_arguments &work, T *mixed) const
    {
        uint32_t first = 8 * threadIdx.x, step = 8 * blockDim.x, width = work.batch.shape.hidden;
        octet own = {};
#pragma unroll 1
        for (int32_t at = first + (width - 1) / step * step; at >= 0; at -= step) {
            if (at >= int32_t(width))
                continue;
            own = sum<T>(work, blockIdx.x, at);
            if (work.is_shard || at != int32_t(first))
                store_octet(mixed + at, own);
        }
        return own;
    }
};

/* For a norm that is loaded only after the sum, when there are registers for it. The first few
 * blocks bring it to L2 for all. */
DEVICE_INLINE void fetch_weights(struct norm norm, uint32_t width)
{
    if (norm.weight && threadIdx.x == 0 && blockIdx.x < 8)
        prefetch(norm.weight, width * sizeof(float));
}

/* The same for the block's row of the residual, which a long step has pushed out of L2. */
template <typename T> DEVICE_INLINE void fetch_residual(const end_arguments<T> &end, uint32_t width)
{
    if (threadIdx.x == 0 && gridDim.x > LARGEST_GRAPH_ROWS)
        prefetch(end.residual_RH + uint64_t(blockIdx.x) * width, width * sizeof(T));
}

template <typename T>
__global__ __launch_bounds__(KEPT_OCTETS) void mix(const __grid_constant__ mix_arguments work,
                                                   const __grid_constant__ end_arguments<T> end)
{
    __shared__ row_shares shares;
    let_next_kernel_start();
    fetch_weights(end.end.next_norm, work.batch.shape.hidden);
    fetch_residual(end, work.batch.shape.hidden);
    shares.find(work);
    await_inputs();
    T *mixed = static_cast<T *>(work.mixed) + uint64_t(blockIdx.x) * work.stride;
    octet own = shares.sum_row(work, mixed);
    if (!work.is_shard)
        end_row<1>(work.batch, end, blockIdx.x, true, [&](uint32_t column) {
            return column == 8 * threadIdx.x ? own : load_octet(mixed + column);
        });
}

/* Ends the block with experts_norm(the sum) + shared_norm(shared). */
template <typename T>
__global__ __launch_bounds__(KEPT_OCTETS) void mix_both_normed(
    const __grid_constant__ mix_arguments work, const __grid_constant__ end_arguments<T> end,
    struct norm experts_norm, struct norm shared_norm, const T *shared_output)
{
    __shared__ row_shares shares;
    let_next_kernel_start();
    const batch &batch = work.batch;
    uint32_t width = batch.shape.hidden, row = blockIdx.x;
    uint64_t start = uint64_t(row) * work.stride;
    row_norm<false> of_mixed(batch, batch.rows[row].terms, experts_norm, 8 * threadIdx.x);
    row_norm<false> of_shared(batch, batch.rows[row].terms, shared_norm, 8 * threadIdx.x);
    fetch_weights(experts_norm, width);
    fetch_weights(shared_norm, width);
    fetch_weights(end.end.output_norm, width);
    fetch_weights(end.end.next_norm, width);
    fetch_residual(end, width);
    shares.find(work);
    await_inputs();
    T *sums = static_cast<T *>(work.mixed) + start;
    sized_row<T> shared(shared_output + start, width);
    sized_row<T> mixed(sums, work.is_shard ? width : 0);
    if (!work.is_shard)
        mixed.own = shares.sum_row(work, sums);
    shared.template measure<2>(width, end.epsilon);
    mixed.template measure<3>(width, end.epsilon);
    auto both = [&](uint32_t column) {
        octet y = mixed.normed(of_mixed, column);
        add_scaled(y, shared.normed(of_shared, column));
        return y;
    };
    uint32_t first = 8 * threadIdx.x;
    octet own = first < width ? both(first) : octet{};
    for (uint32_t column = first + 8 * blockDim.x; column < width; column += 8 * blockDim.x)
        store_octet(sums + column, both(column));
    end_row<1>(batch, end, row, shares.turns > 0,
               [&](uint32_t column) { return column == first ? own : load_octet(sums + column); });
}

void mix_and_end(const struct pass &pass, routing_kind kind, const struct mixture &mixture,
                 const block_end &end)
{
    const mixture_rows &own = pass.space.mixture;
    bool norms_both = mixture.shared_output_norm.weight, is_shard = pass.device->group;
    uint32_t stride = output_stride(pass.config().shape.hidden);
    mix_arguments work = {pass.batch,
                          pass.space.routing,
                          mixture.expert_scales,
                          pass.space.gemm_output,
                          mixture.shared_gate.weight.rows ? own.shared_output : nullptr,
                          stride,
                          own.mixed,
                          is_shard,
                          kind};
    with_dtype(pass.device, [&](auto element) {
        using T = decltype(element);
        launch_shape shape = row_shape(pass, 2);
        if (is_shard || !norms_both)
            launch(pass.device, mix<T>, shape, work, end_arguments_for<T>(pass, end));
        if (!norms_both)
            return is_shard ? end_block(pass, {own.mixed, stride, 1}, end) : void();

        /* A norm needs the whole of its input, so the shards add up each of the two results. */
        for (void *values : {own.mixed, own.shared_output})
            if (is_shard)
                sum_shards(pass, values, uint64_t(pass.sizes.rows) * stride);
        shape.overlaps = !is_shard;
        launch(pass.device, mix_both_normed<T>, shape, work, end_arguments_for<T>(pass, end),
               mixture.experts_output_norm, mixture.shared_output_norm, own.shared_output);
    });
}
