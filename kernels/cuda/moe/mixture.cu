/* mixture.cu - a mixture of experts, from its router to the end of its block.
 *
 * A decode step launches the router, routing, gate and up, down, and the sum with the next
 * norm. The shared expert and its gate go along in those, and a lone row needs no routing.
 */
#include "kernels/cuda/moe/mixture.cuh"

/* With more rows, the shared expert is faster as a dense MLP. Only then does it take activations in
 * FP8. */
constexpr uint32_t MOST_SHARED_TILES = 4;

static bool is_permuted(const mlp &expert)
{
    return expert.gate_up.weight.quant.permuted || expert.down.weight.quant.permuted;
}

static routing_kind routing_for(const struct pass &pass, const mlp &expert)
{
    if (takes_grouped(pass, &expert))
        return ROUTING_GROUPED;
    if (routed_slots(pass) > SHORT_TILE_SLOTS * pass.config().shape.experts)
        return ROUTING_TALL;
    return pass.sizes.rows == 1 && !is_permuted(expert) ? ROUTING_LONE : ROUTING_SHORT;
}

/* In 16 bits, the rounding of a router's logits would show in the shares and break ties the wrong
 * way. */
static void find_logits(const struct pass &pass, const mixture &mixture)
{
    const cuda_workspace &space = pass.space;
    const void *x = mixture.router_norm.weight ? space.mixture.router_input : space.normed;
    uint32_t stride = output_stride(pass.config().shape.experts);
    tile_job router = {&mixture.router, {},   x,  false, space.routing.logits,
                       stride,          true, {}, 0,     true};
    tile_job gate = {
        &mixture.shared_gate, {}, space.normed, false, space.routing.shared_logits, 8, true, {}, 1};
    bool has_gate = mixture.shared_gate.weight.rows;
    if (pass.sizes.rows <= LARGEST_GRAPH_ROWS)
        return project_tiles(pass, ROUTING_SHORT, false, router, has_gate ? &gate : nullptr);

    /* So many short tiles would each read the router again. */
    gemm_job job = job_for(pass, ROLE_ROUTER, mixture.router, x);
    job.out = space.routing.logits;
    queued_gemm gemm = queue_gemm(pass, job);
    if (!lacks_nothing(pass, gemm))
        f32_epilogue(pass, gemm);
    if (has_gate)
        project_tiles(pass, ROUTING_SHORT, false, gate, nullptr);
}

static void run_as_dense(struct device *device, const mlp &shared)
{
    const struct pass &pass = device->pass;
    kernel_glu(device, &shared);
    gemm_job job = job_for(pass, ROLE_RESIDUAL, shared.down, pass.space.activated);
    job.keeps_sums = job.in_one_sum = true;
    job.out = pass.space.mixture.shared_output;
    complete(pass, queue_gemm(pass, job));
}

/* Leaves the slots' results in space.gemm_output. `shared` goes along, unless it is NULL. */
static void run_in_tiles(const struct pass &pass, routing_kind kind, const mlp *experts,
                         const mlp *shared, const void *x)
{
    const cuda_workspace &space = pass.space;
    const model_shape &shape = pass.config().shape;
    const mlp &first = experts[0], &second = experts[shape.experts > 1];
    uint32_t stride = output_stride(shape.hidden), turn = shape.active_experts;

    /* The kernels that need their input by slot read the routing before they wait. */
    bool gathers = is_permuted(first);
    if (gathers)
        gather_rows(pass, space.routing.slot_rows, routed_slots(pass), x, shape.hidden,
                    space.routed, false);

    // clang-format off
    tile_job gate_up = {&first.gate_up, &second.gate_up, gathers ? space.routed : x, gathers, space.activated, shape.intermediate, false, &first, 0};
    tile_job down = {&first.down, &second.down, space.activated, true, space.gemm_output, stride, false, {}, 0};
    // clang-format on
    if (!shared) {
        project_tiles(pass, kind, true, gate_up, nullptr);
        return project_tiles(pass, kind, false, down, nullptr);
    }
    void *activated = space.mixture.shared_activated;
    // clang-format off
    project_tiles(pass, kind, true, {&shared->gate_up, {}, space.normed, false, activated, shared->gate_up.weight.rows / 2, false, shared, turn}, &gate_up);
    project_tiles(pass, kind, false, {&shared->down, {}, activated, false, space.mixture.shared_output, stride, false, {}, turn}, &down);
    // clang-format on
}

void kernel_mixture(struct device *device, const mixture *mixture, const block_end *end)
{
    const struct pass &pass = device->pass;
    routing_kind kind = routing_for(pass, mixture->experts[0]);
    const mlp *shared = mixture->shared.down.weight.rows ? &mixture->shared : nullptr;
    if (shared &&
        (kind == ROUTING_GROUPED || pass.sizes.rows > MOST_SHARED_TILES * SHORT_TILE_SLOTS)) {
        run_as_dense(device, *shared);
        shared = nullptr;
    }

    if (mixture->router_norm.weight)
        norm_mixture_inputs(pass, *mixture);
    find_logits(pass, *mixture);
    if (kind != ROUTING_LONE)
        route_rows(pass, kind, mixture->expert_scales);
    const void *x =
        mixture->experts_norm.weight ? pass.space.mixture.experts_input : pass.space.normed;
    if (kind == ROUTING_GROUPED)
        grouped_experts(pass, mixture->experts, x);
    else
        run_in_tiles(pass, kind, mixture->experts, shared, x);
    mix_and_end(pass, kind, *mixture, *end);
}
