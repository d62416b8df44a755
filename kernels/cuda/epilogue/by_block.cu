/* by_block.cu - the epilogue kernels that add B t on tensor cores, a row block at a time. */
#include "kernels/cuda/lora/expand.cuh"

/* One warp for each plain head of q, k and v. It computes the head's halves separately, which puts
 * both elements of each RoPE pair in one lane. */
template <typename T, int GROUPS>
__global__ __launch_bounds__(32 * EPILOGUE_WARPS, GROUPS == 1 ? 4 : 3) void qkv_by_block(
    const __grid_constant__ epilogue_arguments<T> work, const __grid_constant__ qkv_epilogue qkv,
    uint32_t stacked_heads)
{
    let_next_kernel_start();
    row_block block = work.lists.blocks[blockIdx.y];
    uint32_t stacked_head = epilogue_warp(), dim = qkv.head_dim, half = dim / 2;
    if (block.rows == 0 || stacked_head >= stacked_heads)
        return;

    stacked_part part = work.widths.part_at(stacked_head * dim);
    uint32_t site = part.index, head = stacked_head - part.first_column / dim;
    uint32_t within = min(8 * quad_id(), half - 8);
    block_fragment<T, GROUPS> front(work, block, part, head * dim, half);
    block_fragment<T, GROUPS> back(work, block, part, head * dim + half, half);

    char *targets[2 * GROUPS];
#pragma unroll
    for (int slot = 0; slot < 2 * GROUPS; slot++) {
        uint64_t row = front.has(slot) ? front.row(slot) : block.first_row;
        targets[slot] = qkv.target<T>(work.batch, row, site, head);
    }

    await_inputs();
    octet first[2 * GROUPS], second[2 * GROUPS];
    auto front_operands = front.load(), back_operands = back.load();
    front.epilogue(front_operands, first);
    back.epilogue(back_operands, second);

#pragma unroll
    for (int slot = 0; slot < 2 * GROUPS; slot++) {
        octet halves[] = {first[slot], second[slot]};
        uint64_t row = front.has(slot) ? front.row(slot) : block.first_row;
        qkv.apply<T, true>(work.batch, block.terms, row, site, head, targets[slot], within,
                           qkv.rotation_at(row, within), halves, front.has(slot));
    }
}

template <typename T, int GROUPS>
__global__ __launch_bounds__(32 * EPILOGUE_WARPS, GROUPS == 1 ? 4 : 3) void glu_by_block(
    const __grid_constant__ epilogue_arguments<T> work, glu_epilogue glu, T *activated_RI)
{
    let_next_kernel_start();
    row_block block = work.lists.blocks[blockIdx.y];
    uint32_t width = work.widths.first_width,
             column = epilogue_warp() * work.turns_of(block) * TILE_COLUMNS;
    if (block.rows == 0 || column >= width)
        return;
    block_fragment<T, GROUPS> gate(work, block, {0, 0, width}, column, TILE_COLUMNS);
    block_fragment<T, GROUPS> up(work, block, {1, width, width}, column, TILE_COLUMNS);

    await_inputs();
    for (uint32_t turn = 0; turn < up.turns; turn++, gate.next_turn(), up.next_turn()) {
        octet gates[2 * GROUPS], values[2 * GROUPS];
        auto gate_operands = gate.load(), up_operands = up.load();
        gate.epilogue(gate_operands, gates);
        up.epilogue(up_operands, values);
#pragma unroll
        for (int slot = 0; slot < 2 * GROUPS; slot++) {
            if (!up.has(slot))
                continue;
            glu.apply(values[slot], gates[slot]);
            store_octet(activated_RI + up.row(slot) * width + up.column, values[slot]);
        }
    }
}

/* Adds the projection to the residual or, without one, leaves it in the GEMM's output's first
 * partial sum. The warps go through the stacked projections in turn. */
template <typename T, int GROUPS>
__global__ __launch_bounds__(32 * EPILOGUE_WARPS, GROUPS == 1 ? 4 : 3) void sum_by_block(
    const __grid_constant__ epilogue_arguments<T> work, uint32_t stacked, T *residual_RH)
{
    let_next_kernel_start();
    row_block block = work.lists.blocks[blockIdx.y];
    uint32_t each = work.turns_of(block) * TILE_COLUMNS, column = epilogue_warp() * each;
    stacked_part part = work.widths.part(0);
    while (column >= part.width && part.index + 1 < stacked) {
        column -= (part.width + each - 1) / each * each;
        part = work.widths.part(part.index + 1);
    }
    if (block.rows == 0 || column >= part.width)
        return;
    block_fragment<T, GROUPS> out(work, block, part, column, TILE_COLUMNS);
    auto target = [&](int slot) {
        return residual_RH ? residual_RH + out.row(slot) * part.width + out.column
                           : out.gemm_output(slot);
    };

    await_inputs();
    for (uint32_t turn = 0; turn < out.turns; turn++, out.next_turn()) {
        uint4 before[2 * GROUPS];
#pragma unroll
        for (int slot = 0; slot < 2 * GROUPS; slot++)
            before[slot] = load_if(residual_RH && out.has(slot), target(slot));
        octet values[2 * GROUPS];
        out.epilogue(out.load(), values);
#pragma unroll
        for (int slot = 0; slot < 2 * GROUPS; slot++) {
            add_scaled(values[slot], unpack<T>(before[slot]));
            if (out.has(slot))
                store_octet(target(slot), values[slot]);
        }
    }
}

/* Launches the epilogue kernel that kernel_for(T(), constant<GROUPS>()) returns, for `units` heads
 * or tiles, of which each warp takes `turns`. */
template <typename KernelFor, typename... Arguments>
static void launch_epilogue(const struct pass &pass, const queued_gemm &gemm, uint32_t units,
                            uint32_t turns, KernelFor kernel_for, Arguments... arguments)
{
    with_row_groups(pass, [&](auto element, auto groups) {
        auto work = epilogue_arguments_for<decltype(element)>(pass, gemm, turns);
        launch(pass.device, kernel_for(element, groups),
               epilogue_shape(work.uneven ? units : divide_up(units, turns), gemm.job.blocks), work,
               arguments...);
    });
}

/* As many as let all warps run at once, so that none has to find its tiles after the wait. */
static uint32_t turns_for(const struct pass &pass, const queued_gemm &gemm, uint32_t tiles)
{
    uint32_t warps = 4 * EPILOGUE_WARPS * pass.card().multiprocessors;
    return std::min<uint32_t>(divide_up(tiles * gemm.job.blocks, warps), 8);
}

void qkv_epilogue_by_block(const struct pass &pass, const queued_gemm &qkv)
{
    uint32_t stacked_heads = qkv.job.weight->rows / qkv.job.qkv.head_dim;
    launch_epilogue(
        pass, qkv, stacked_heads, 1,
        [](auto element, auto groups) { return qkv_by_block<decltype(element), groups()>; },
        qkv.job.qkv, stacked_heads);
}

void glu_epilogue_by_block(const struct pass &pass, const queued_gemm &gate_up)
{
    uint32_t tiles = tile_count(gate_up.job.widths.first_width);
    launch_epilogue(
        pass, gate_up, tiles, turns_for(pass, gate_up, tiles),
        [](auto element, auto groups) { return glu_by_block<decltype(element), groups()>; },
        gate_up.job.glu, pass.space.activated);
}

void sum_epilogue_by_block(const struct pass &pass, const queued_gemm &gemm, void *residual)
{
    const gemm_job &job = gemm.job;
    uint32_t turns = turns_for(pass, gemm, tile_count(job.weight->rows)), tiles = 0;
    for (uint32_t i = 0; i < job.stacked; i++)
        tiles = round_up(tiles, turns) + tile_count(job.widths.part(i).width);
    launch_epilogue(
        pass, gemm, tiles, turns,
        [](auto element, auto groups) { return sum_by_block<decltype(element), groups()>; },
        job.stacked, residual);
}
