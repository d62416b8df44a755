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
__global__ __launch_bounds__(32 * FINISH_WARPS, GROUPS == 1 ? 4 : 3) void finish_qkv(
    const __grid_constant__ unfinished<T> work, rope_arguments rope, T *queries_RHD)
{
    let_next_kernel_start();
    const model_shape &shape = work.batch.shape;
    row_block block = work.lists.blocks[blockIdx.y];
    uint32_t stacked_head = finishing_warp(), dim = shape.head_dim, half = dim / 2;
    if (block.rows == 0 || stacked_head >= shape.heads + 2 * shape.kv_heads)
        return;

    stacked_part part = qkv_part(shape, stacked_head);
    uint32_t site = part.index, head = stacked_head - part.first_column / dim;
    uint32_t within = min(8 * quad_id(), half - 8);
    finisher<T, GROUPS> front(work, block, part, head * dim, half);
    finisher<T, GROUPS> back(work, block, part, head * dim + half, half);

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
__global__ __launch_bounds__(32 * FINISH_WARPS, GROUPS == 1 ? 4 : 3) void finish_swiglu(
    const __grid_constant__ unfinished<T> work, T *activated_RI)
{
    let_next_kernel_start();
    row_block block = work.lists.blocks[blockIdx.y];
    uint32_t width = work.batch.shape.intermediate,
             column = finishing_warp() * work.turns_of(block) * TILE_COLUMNS;
    if (block.rows == 0 || column >= width)
        return;
    finisher<T, GROUPS> gate(work, block, {0, 0, width}, column, TILE_COLUMNS);
    finisher<T, GROUPS> up(work, block, {1, width, width}, column, TILE_COLUMNS);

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

/* Adds the projection to the residual or, without one, leaves it in the product's first plane. */
template <typename T, int GROUPS>
__global__ __launch_bounds__(32 * FINISH_WARPS, GROUPS == 1 ? 4 : 3) void finish_sum(
    const __grid_constant__ unfinished<T> work, uint32_t width, T *residual_RH)
{
    let_next_kernel_start();
    row_block block = work.lists.blocks[blockIdx.y];
    uint32_t column = finishing_warp() * work.turns_of(block) * TILE_COLUMNS;
    if (block.rows == 0 || column >= width)
        return;
    finisher<T, GROUPS> out(work, block, {0, 0, width}, column, TILE_COLUMNS);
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

static product_job job_for(const struct device *device, const projection &projection,
                           uint32_t stacked, const void *x)
{
    return {&projection.weight,
            projection.module,
            stacked,
            device->sizes.row_bands,
            x,
            device->sizes.rows,
            device->space.product,
            device->config.weight_dtype,
            product_stride(projection.weight.rows)};
}

static started start(struct device *device, const projection &projection, uint32_t stacked,
                     const void *x)
{
    product_job job = job_for(device, projection, stacked, x);
    return {job, projection.bias, multiply(device, job), device->sizes.row_blocks};
}

/* The same for one projection of all experts, each on its own slots. Experts have no biases. */
static started start_experts(struct device *device, const expert *experts,
                             projection expert::*which, uint32_t stacked, const void *x)
{
    const model_shape &shape = device->config.shape;
    product_job job = job_for(device, experts[0].*which, stacked, x);
    job.routed = true;
    job.rows = routed_slots(device);
    job.bands *= shape.active_experts;
    job.expert_bytes = static_cast<char *>((experts[shape.experts > 1].*which).weight.data) -
                       static_cast<char *>(job.weight->data);
    return {job, nullptr, multiply(device, job), routed_blocks(device)};
}

/* Launches the finishing kernel that kernel_for(T(), constant<GROUPS>()) returns, for `units` heads
 * or tiles, of which each warp takes `turns`. */
template <typename KernelFor, typename... Arguments>
static void finish(struct device *device, const started &product, uint32_t units, uint32_t turns,
                   KernelFor kernel_for, Arguments... arguments)
{
    with_row_groups(device, [&](auto element, auto groups) {
        auto work = unfinished_for<decltype(element)>(device, product, turns);
        launch(device, kernel_for(element, groups),
               finishing_shape(work.uneven ? units : divide_up(units, turns), product.blocks), work,
               arguments...);
    });
}

/* As many as let all warps run at once, so that none has to find its tiles after the wait. */
static uint32_t turns_for(const struct device *device, const started &product, uint32_t tiles)
{
    uint32_t warps = 4 * FINISH_WARPS * device->multiprocessors;
    return std::min<uint32_t>(divide_up(tiles * product.blocks, warps), 8);
}

static void activate(struct device *device, const started &gate_up)
{
    if (device->sizes.rowwise && !gate_up.job.routed)
        return finish_swiglu_by_row(device, gate_up);
    uint32_t tiles = tile_count(device->config.shape.intermediate);
    finish(
        device, gate_up, tiles, turns_for(device, gate_up, tiles),
        [](auto element, auto groups) { return finish_swiglu<decltype(element), groups()>; },
        device->space.activated);
}

static bool is_bare(const struct device *device, const started &product)
{
    return device->sizes.row_bands == 0 && !device->sizes.features && !product.bias;
}

static void add_to(struct device *device, const started &product, void *residual)
{
    uint32_t width = product.job.weight->rows, tiles = tile_count(width);
    finish(
        device, product, tiles, turns_for(device, product, tiles),
        [](auto element, auto groups) { return finish_sum<decltype(element), groups()>; }, width,
        residual);
}

/* Leaves the whole projection in one plane. */
static void complete(struct device *device, const started &product)
{
    if (!is_bare(device, product) || product.planes > 1)
        add_to(device, product, nullptr);
}

void kernel_qkv(struct device *device, uint32_t layer, const projection *qkv, struct norm q_norm,
                struct norm k_norm)
{
    const model_shape &shape = device->config.shape;
    rope_arguments rope = {layer, q_norm, k_norm, device->config.norm_epsilon,
                           device->space.rotations};
    started product = start(device, *qkv, 3, device->space.normed);
    if (device->sizes.rowwise)
        return finish_qkv_by_row(device, product, rope);
    finish(
        device, product, shape.heads + 2 * shape.kv_heads, 1,
        [](auto element, auto groups) { return finish_qkv<decltype(element), groups()>; }, rope,
        device->space.queries);
}

void kernel_swiglu(struct device *device, const projection *gate_up)
{
    activate(device, start(device, *gate_up, 2, device->space.normed));
}

void kernel_residual(struct device *device, enum activation input, const projection *projection,
                     struct norm norm)
{
    const cuda_workspace &space = device->space;
    started product = start(device, *projection, 1,
                            input == ACTIVATION_ATTENDED ? space.attended : space.activated);
    struct addend addend = {space.product, product.job.stride, product.planes};
    if (device->group) {
        complete(device, product);
        addend.planes = 1;
    } else if (!is_bare(device, product) && device->sizes.rowwise) {
        return add_and_norm_by_row(device, product, norm);
    } else if (!is_bare(device, product)) {
        add_to(device, product, space.residual);
        addend = {};
    }
    add_and_norm(device, addend, norm);
}

void kernel_mixture(struct device *device, const mixture *mixture, struct norm norm)
{
    const cuda_workspace &space = device->space;
    /* In 16 bits, the logits' rounding would show in the shares and break ties the wrong way. */
    product_job job = job_for(device, mixture->router, 1, space.normed);
    job.out_dtype = DTYPE_F32;
    started router = {job, nullptr, multiply(device, job), device->sizes.row_blocks};
    if (!is_bare(device, router))
        finish_wide(device, router);
    route_rows(device);
    activate(device, start_experts(device, mixture->experts, &expert::gate_up, 2, space.routed));
    complete(device, start_experts(device, mixture->experts, &expert::down, 1, space.activated));
    mix_slots(device, space.routed);
    add_and_norm(device, {space.routed, device->config.shape.hidden, 1}, norm);
}
