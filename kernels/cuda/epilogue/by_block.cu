/* by_block.cu - a layer's projections, each finished by the kernel that uses its result. */
#include "kernels/cuda/lora/expand.cuh"

template <int SLOTS>
DEVICE_INLINE void norm_head(octet (&first)[SLOTS], octet (&second)[SLOTS],
                             const octet &first_weights, const octet &second_weights,
                             uint32_t head_dim, float epsilon)
{
#pragma unroll
    for (int slot = 0; slot < SLOTS; slot++) {
        float squares =
            lanes_sum<4, 16>(sum_of_squares(first[slot]) + sum_of_squares(second[slot]));
        float scale = rsqrtf(squares / head_dim + epsilon);
        multiply_by(first[slot], first_weights, scale);
        multiply_by(second[slot], second_weights, scale);
    }
}

DEVICE_INLINE void rotate(octet &first, octet &second, const octet &cosines, const octet &sines)
{
#pragma unroll
    for (int i = 0; i < 8; i++) {
        float a = first.at[i], b = second.at[i];
        first.at[i] = a * cosines.at[i] - b * sines.at[i];
        second.at[i] = b * cosines.at[i] + a * sines.at[i];
    }
}

/* One warp for each head of q, k and v. It finishes the head's halves separately, which puts both
 * elements of each RoPE pair in one lane. */
template <typename T, int GROUPS>
__global__ __launch_bounds__(32 * EPILOGUE_WARPS, GROUPS == 1 ? 4 : 3) void qkv_by_block(
    const __grid_constant__ epilogue_arguments<T> work, rope_arguments rope, T *queries_RHD)
{
    let_next_kernel_start();
    const model_shape &shape = work.batch.shape;
    row_block block = work.lists.blocks[blockIdx.y];
    uint32_t stacked_head = epilogue_warp(), dim = shape.head_dim, half = dim / 2;
    if (block.rows == 0 || stacked_head >= shape.heads + 2 * shape.kv_heads)
        return;

    stacked_part part = qkv_part(shape, stacked_head);
    uint32_t site = part.index, head = stacked_head - part.first_column / dim;
    uint32_t within = min(8 * quad_id(), half - 8);
    block_fragment<T, GROUPS> front(work, block, part, head * dim, half);
    block_fragment<T, GROUPS> back(work, block, part, head * dim + half, half);

    T *targets[2 * GROUPS];
#pragma unroll
    for (int slot = 0; slot < 2 * GROUPS; slot++) {
        uint64_t row = front.has(slot) ? front.row(slot) : block.first_row;
        targets[slot] =
            head_target(work.batch, work.batch.rows[row], row, rope.layer, site, head, queries_RHD);
    }

    await_inputs();
    octet first[2 * GROUPS], second[2 * GROUPS];
    auto front_operands = front.load(), back_operands = back.load();
    front.finish(front_operands, first);
    back.finish(back_operands, second);

    struct norm norm = site == SITE_Q ? rope.q_norm : rope.k_norm;
    if (site != SITE_V && norm.weight)
        norm_head(first, second, norm_weights(work.batch, block.terms, norm, within),
                  norm_weights(work.batch, block.terms, norm, half + within), dim, rope.epsilon);
#pragma unroll
    for (int slot = 0; slot < 2 * GROUPS; slot++) {
        if (!front.has(slot))
            continue;
        const float *rotation = rope.rotations + front.row(slot) * dim + within;
        if (site != SITE_V)
            rotate(first[slot], second[slot], load_octet(rotation), load_octet(rotation + half));
        store_octet(targets[slot] + within, first[slot]);
        store_octet(targets[slot] + half + within, second[slot]);
    }
}

template <typename T, int GROUPS>
__global__ __launch_bounds__(32 * EPILOGUE_WARPS, GROUPS == 1 ? 4 : 3) void swiglu_by_block(
    const __grid_constant__ epilogue_arguments<T> work, T *activated_RI)
{
    let_next_kernel_start();
    row_block block = work.lists.blocks[blockIdx.y];
    uint32_t width = work.batch.shape.intermediate,
             column = epilogue_warp() * work.turns_of(block) * TILE_COLUMNS;
    if (block.rows == 0 || column >= width)
        return;
    block_fragment<T, GROUPS> gate(work, block, {0, 0, width}, column, TILE_COLUMNS);
    block_fragment<T, GROUPS> up(work, block, {1, width, width}, column, TILE_COLUMNS);

    await_inputs();
    for (uint32_t turn = 0; turn < up.turns; turn++, gate.next_turn(), up.next_turn()) {
        octet gates[2 * GROUPS], values[2 * GROUPS];
        auto gate_operands = gate.load(), up_operands = up.load();
        gate.finish(gate_operands, gates);
        up.finish(up_operands, values);
#pragma unroll
        for (int slot = 0; slot < 2 * GROUPS; slot++) {
            if (!up.has(slot))
                continue;
            apply_gates(values[slot], gates[slot]);
            store_octet(activated_RI + up.row(slot) * width + up.column, values[slot]);
        }
    }
}

/* Adds the projection to the residual or, without one, leaves it in the product's first partial
 * sum. */
template <typename T, int GROUPS>
__global__ __launch_bounds__(32 * EPILOGUE_WARPS, GROUPS == 1 ? 4 : 3) void sum_by_block(
    const __grid_constant__ epilogue_arguments<T> work, uint32_t width, T *residual_RH)
{
    let_next_kernel_start();
    row_block block = work.lists.blocks[blockIdx.y];
    uint32_t column = epilogue_warp() * work.turns_of(block) * TILE_COLUMNS;
    if (block.rows == 0 || column >= width)
        return;
    block_fragment<T, GROUPS> out(work, block, {0, 0, width}, column, TILE_COLUMNS);
    auto target = [&](int slot) {
        return residual_RH ? residual_RH + out.row(slot) * width + out.column : out.product(slot);
    };

    await_inputs();
    for (uint32_t turn = 0; turn < out.turns; turn++, out.next_turn()) {
        uint4 before[2 * GROUPS];
#pragma unroll
        for (int slot = 0; slot < 2 * GROUPS; slot++)
            before[slot] = load_if(residual_RH && out.has(slot), target(slot));
        octet values[2 * GROUPS];
        out.finish(out.load(), values);
#pragma unroll
        for (int slot = 0; slot < 2 * GROUPS; slot++) {
            add_scaled(values[slot], unpack<T>(before[slot]));
            if (out.has(slot))
                store_octet(target(slot), values[slot]);
        }
    }
}

static gemm_job job_for(const struct pass &pass, const projection &projection, uint32_t stacked,
                        const void *x)
{
    return {&projection.weight,
            projection.module,
            stacked,
            pass.sizes.row_bands,
            x,
            pass.sizes.rows,
            pass.space.product,
            pass.config().weight_dtype,
            product_stride(projection.weight.rows)};
}

static queued_gemm start(const struct pass &pass, const projection &projection, uint32_t stacked,
                         const void *x)
{
    gemm_job job = job_for(pass, projection, stacked, x);
    return {job, projection.bias, queue_gemm(pass, job), pass.sizes.row_blocks};
}

/* The same for one projection of all experts, each on its own slots. Experts have no biases. */
static queued_gemm start_experts(const struct pass &pass, const expert *experts,
                                 projection expert::*which, uint32_t stacked, const void *x)
{
    const model_shape &shape = pass.config().shape;
    gemm_job job = job_for(pass, experts[0].*which, stacked, x);
    job.routed = true;
    job.rows = routed_slots(pass);
    job.bands *= shape.active_experts;
    job.expert_bytes = static_cast<char *>((experts[shape.experts > 1].*which).weight.data) -
                       static_cast<char *>(job.weight->data);
    return {job, nullptr, queue_gemm(pass, job), routed_blocks(pass)};
}

/* Launches the epilogue kernel that kernel_for(T(), constant<GROUPS>()) returns, for `units` heads
 * or tiles, of which each warp takes `turns`. */
template <typename KernelFor, typename... Arguments>
static void finish(const struct pass &pass, const queued_gemm &product, uint32_t units,
                   uint32_t turns, KernelFor kernel_for, Arguments... arguments)
{
    with_row_groups(pass, [&](auto element, auto groups) {
        auto work = epilogue_arguments_for<decltype(element)>(pass, product, turns);
        launch(pass.device, kernel_for(element, groups),
               epilogue_shape(work.uneven ? units : divide_up(units, turns), product.blocks), work,
               arguments...);
    });
}

/* As many as let all warps run at once, so that none has to find its tiles after the wait. */
static uint32_t turns_for(const struct pass &pass, const queued_gemm &product, uint32_t tiles)
{
    uint32_t warps = 4 * EPILOGUE_WARPS * pass.card().multiprocessors;
    return std::min<uint32_t>(divide_up(tiles * product.blocks, warps), 8);
}

static void activate(const struct pass &pass, const queued_gemm &gate_up)
{
    if (pass.sizes.rowwise && !gate_up.job.routed)
        return finish_swiglu_by_row(pass, gate_up);
    uint32_t tiles = tile_count(pass.config().shape.intermediate);
    finish(
        pass, gate_up, tiles, turns_for(pass, gate_up, tiles),
        [](auto element, auto groups) { return swiglu_by_block<decltype(element), groups()>; },
        pass.space.activated);
}

static bool is_bare(const struct pass &pass, const queued_gemm &product)
{
    return pass.sizes.row_bands == 0 && !pass.sizes.features && !product.bias;
}

static void add_to(const struct pass &pass, const queued_gemm &product, void *residual)
{
    uint32_t width = product.job.weight->rows, tiles = tile_count(width);
    finish(
        pass, product, tiles, turns_for(pass, product, tiles),
        [](auto element, auto groups) { return sum_by_block<decltype(element), groups()>; }, width,
        residual);
}

/* Leaves the whole projection in one partial sum. */
static void complete(const struct pass &pass, const queued_gemm &product)
{
    if (!is_bare(pass, product) || product.partials > 1)
        add_to(pass, product, nullptr);
}

void kernel_qkv(struct device *device, uint32_t layer, const projection *qkv, struct norm q_norm,
                struct norm k_norm)
{
    const struct pass pass = device->pass;
    const model_shape &shape = pass.config().shape;
    rope_arguments rope = {layer, q_norm, k_norm, pass.config().norm_epsilon, pass.space.rotations};
    queued_gemm product = start(pass, *qkv, 3, pass.space.normed);
    if (pass.sizes.rowwise)
        return finish_qkv_by_row(pass, product, rope);
    finish(
        pass, product, shape.heads + 2 * shape.kv_heads, 1,
        [](auto element, auto groups) { return qkv_by_block<decltype(element), groups()>; }, rope,
        pass.space.queries);
}

void kernel_swiglu(struct device *device, const projection *gate_up)
{
    const struct pass pass = device->pass;
    activate(pass, start(pass, *gate_up, 2, pass.space.normed));
}

void kernel_residual(struct device *device, enum activation input, const projection *projection,
                     struct norm norm)
{
    const struct pass pass = device->pass;
    const cuda_workspace &space = pass.space;
    queued_gemm product = start(pass, *projection, 1,
                                input == ACTIVATION_ATTENDED ? space.attended : space.activated);
    struct addend addend = {space.product, product.job.stride, product.partials};
    if (pass.device->group) {
        complete(pass, product);
        addend.partials = 1;
    } else if (!is_bare(pass, product) && pass.sizes.rowwise) {
        return add_and_norm_by_row(pass, product, norm);
    } else if (!is_bare(pass, product)) {
        add_to(pass, product, space.residual);
        addend = {};
    }
    add_and_norm(pass, addend, norm);
}

void kernel_mixture(struct device *device, const mixture *mixture, struct norm norm)
{
    const struct pass pass = device->pass;
    const cuda_workspace &space = pass.space;
    /* In 16 bits, the logits' rounding would show in the shares and break ties the wrong way. */
    gemm_job job = job_for(pass, mixture->router, 1, space.normed);
    job.out_dtype = DTYPE_F32;
    queued_gemm router = {job, nullptr, queue_gemm(pass, job), pass.sizes.row_blocks};
    if (!is_bare(pass, router))
        finish_wide(pass, router);
    route_rows(pass);
    activate(pass, start_experts(pass, mixture->experts, &expert::gate_up, 2, space.routed));
    complete(pass, start_experts(pass, mixture->experts, &expert::down, 1, space.activated));
    mix_slots(pass, space.routed);
    add_and_norm(pass, {space.routed, pass.config().shape.hidden, 1}, norm);
}
