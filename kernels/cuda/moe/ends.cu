/* ends.cu - the two ends of a mixture, with one block for each row: the norms that make its inputs,
 * and the sum of a row's experts, in the order of their numbers. */
#include "kernels/cuda/epilogue/norm.cuh"
#include "kernels/cuda/moe/choose.cuh"
#include "kernels/cuda/moe/mixture.cuh"

/* What RMSNorm multiplies a row by. The whole block calls it, once for each USE. */
template <int USE, typename T>
DEVICE_INLINE float inverse_size(const T *values, uint32_t width, float epsilon)
{
    float squares = 0;
    for (uint32_t column = 8 * threadIdx.x; column < width; column += 8 * blockDim.x)
        squares += sum_of_squares(load_octet(values + column));
    return rsqrtf(block_sum_and_max<USE>({squares, 0}).x / width + epsilon);
}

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
    float scale = inverse_size<0>(residual_RH + start, width, epsilon);
    for (uint32_t column = first; column < width; column += 8 * blockDim.x) {
        octet values = load_octet(residual_RH + start + column);
        scale_by(values, scale);
        store_octet(experts_RH + start + column, experts.weighted(values, column, column == first));
        scale_by(values, rsqrtf(width));
        store_octet(router_RH + start + column, router.weighted(values, column, column == first));
    }
}

void norm_mixture_inputs(const struct pass &pass, const struct mixture &mixture)
{
    with_dtype(pass.device, [&](auto element) {
        launch(pass.device, norm_inputs<decltype(element)>, end_shape(pass), pass.batch,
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
    void *mixed;        /* where the sum goes, or NULL to end the block with it */
    routing_kind kind;
};

/* In shared memory. */
struct row_shares {
    expert_choice choices[MAX_EXPERTS];
    uint32_t turns; /* 0 in the padding of a graph */
    float shared;

    /* One warp calls it. */
    DEVICE_INLINE void find(const mix_arguments &work, uint32_t row)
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
};

template <typename T, int KEPT>
__global__ __launch_bounds__(KEPT_OCTETS /
                             KEPT) void mix(const __grid_constant__ mix_arguments work,
                                            const __grid_constant__ end_arguments<T> end)
{
    __shared__ row_shares shares;
    let_next_kernel_start();
    if (work.kind == ROUTING_GROUPED)
        await_inputs(); /* otherwise project_tiles has waited for the routing */
    if (warp_id() == 0)
        shares.find(work, blockIdx.x);
    __syncthreads();
    auto sum = [&](uint32_t column) { return shares.sum<T>(work, blockIdx.x, column); };
    if (!work.mixed)
        return end_row<KEPT>(work.batch, end, blockIdx.x, true, sum);

    await_inputs();
    T *mixed = static_cast<T *>(work.mixed) + uint64_t(blockIdx.x) * work.stride;
    for (uint32_t at = 8 * threadIdx.x; at < work.batch.shape.hidden; at += 8 * blockDim.x)
        store_octet(mixed + at, sum(at));
}

/* Ends the block with experts_norm(mixed) + shared_norm(shared). */
template <typename T, int KEPT>
__global__ __launch_bounds__(KEPT_OCTETS / KEPT) void end_with_both_normed(
    const __grid_constant__ batch batch, const __grid_constant__ end_arguments<T> end,
    struct norm experts_norm, struct norm shared_norm, const T *mixed, const T *shared,
    uint32_t stride)
{
    let_next_kernel_start();
    uint32_t width = batch.shape.hidden, first = 8 * threadIdx.x;
    term_list terms = batch.rows[blockIdx.x].terms;
    row_norm<KEPT == 1> of_mixed(batch, terms, experts_norm, first);
    row_norm<KEPT == 1> of_shared(batch, terms, shared_norm, first);
    mixed += uint64_t(blockIdx.x) * stride;
    shared += uint64_t(blockIdx.x) * stride;
    await_inputs();
    float mixed_scale = inverse_size<2>(mixed, width, end.epsilon);
    float shared_scale = inverse_size<3>(shared, width, end.epsilon);
    end_row<KEPT>(batch, end, blockIdx.x, blockIdx.x < batch.header->rows, [&](uint32_t column) {
        octet y = of_mixed.weighted(load_octet(mixed + column), column, column == first);
        scale_by(y, mixed_scale);
        add_scaled(y, of_shared.weighted(load_octet(shared + column), column, column == first),
                   shared_scale);
        return y;
    });
}

void mix_and_end(const struct pass &pass, routing_kind kind, const struct mixture &mixture,
                 const block_end &end)
{
    const mixture_rows &own = pass.space.mixture;
    bool norms_both = mixture.shared_output_norm.weight, is_shard = pass.device->group;
    bool keeps_one = kept_octets_for(pass.sizes.rows) == 1;
    uint32_t stride = output_stride(pass.config().shape.hidden);
    mix_arguments work = {pass.batch,
                          pass.space.routing,
                          mixture.expert_scales,
                          pass.space.gemm_output,
                          mixture.shared_gate.weight.rows ? own.shared_output : nullptr,
                          stride,
                          norms_both || is_shard ? own.mixed : nullptr,
                          kind};
    with_dtype(pass.device, [&](auto element) {
        using T = decltype(element);
        launch_shape shape = end_shape(pass);
        launch(pass.device, keeps_one ? mix<T, 1> : mix<T, 4>, shape, work,
               end_arguments_for<T>(pass, end));
        if (!norms_both)
            return is_shard ? end_block(pass, {own.mixed, stride, 1}, end) : void();

        /* A norm needs the whole of its input, so the shards add up each of the two results. */
        for (void *values : {own.mixed, own.shared_output})
            if (is_shard)
                sum_shards(pass, values, uint64_t(pass.sizes.rows) * stride);
        shape.overlaps = !is_shard;
        launch(pass.device, keeps_one ? end_with_both_normed<T, 1> : end_with_both_normed<T, 4>,
               shape, pass.batch, end_arguments_for<T>(pass, end), mixture.experts_output_norm,
               mixture.shared_output_norm, own.mixed, own.shared_output, stride);
    });
}
