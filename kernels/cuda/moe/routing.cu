/* routing.cu - which experts each row goes through, decided on the device so that a graph can.
 *
 * A slot is one row in one of its experts. Slots are sorted by expert and then by row, so each
 * expert has a run of them, in which rows with the same adapters are still neighbours. The same
 * kernels as for rows then run on slots, from lists like those that metadata.cu makes for rows.
 */
#include "kernels/cuda/runtime/pages.cuh"

struct route_arguments {
    struct batch batch;
    cuda_routing routing;
    uint32_t block_rows;
    uint32_t tile_rows;
    uint32_t slots; /* these three are as launched; what the step doesn't use is padding */
    uint32_t tiles;
    uint32_t blocks;
};

/* In shared memory. Each expert's slots and tiles end where the next one's start. */
struct route_counts {
    uint32_t slots[MAX_GPU_EXPERTS];
    uint32_t first_slot[MAX_GPU_EXPERTS + 1];
    uint32_t first_tile[MAX_GPU_EXPERTS + 1];
    uint32_t blocks;
    uint32_t bands;
};

/* A NaN is chosen first, and makes every share NaN. */
DEVICE_INLINE void choose(const model_shape &shape, const float *logits, expert_choice *choices,
                          route_counts &counts)
{
    float largest = 0, before = INFINITY, total = 0;
    int chosen = -1;
    for (uint32_t turn = 0; turn < shape.active_experts; turn++) {
        float best = 0;
        int next = -1;
        for (int expert = 0; expert < int(shape.experts); expert++) {
            float logit = fminf(logits[expert], INFINITY);
            bool is_left = logit < before || (logit == before && expert > chosen);
            if (is_left && (next < 0 || logit > best)) {
                best = logit;
                next = expert;
            }
        }
        before = best;
        chosen = next;
        largest = turn == 0 ? best : largest;
        choices[turn] = {uint32_t(chosen), 0, expf(best - largest)};
        total += choices[turn].share;
        atomicAdd(&counts.slots[chosen], 1);
    }
    for (uint32_t turn = 0; turn < shape.active_experts; turn++)
        choices[turn].share /= total;
}

DEVICE_INLINE uint32_t lanes_below()
{
    return (1U << lane_id()) - 1;
}

/* One warp gives an expert's rows their slots. */
DEVICE_INLINE void place_rows(const route_arguments &work, uint32_t expert, uint32_t slot)
{
    uint32_t rows = work.batch.header->rows, active = work.batch.shape.active_experts;
    for (uint32_t row = lane_id(); row - lane_id() < rows; row += 32) {
        expert_choice *own = nullptr;
        for (uint32_t i = row * active; row < rows && i < (row + 1) * active; i++)
            own = work.routing.choices[i].expert == expert ? &work.routing.choices[i] : own;
        uint32_t takers = __ballot_sync(ALL_LANES, own != nullptr);
        if (own) {
            own->slot = slot + __popc(takers & lanes_below());
            work.routing.slot_rows[own->slot] = row;
            work.routing.slot_experts[own->slot] = expert;
        }
        slot += __popc(takers);
    }
    __syncwarp();
}

DEVICE_INLINE term_list terms_of_slot(const route_arguments &work, uint32_t slot)
{
    return work.batch.rows[work.routing.slot_rows[slot]].terms;
}

/* Where in the lists a block lands is up to chance, and changes no result. */
DEVICE_INLINE void list_block(const route_arguments &work, route_counts &counts, uint32_t expert,
                              uint32_t first, uint32_t end)
{
    row_block block = {first, 1, 0, 0, terms_of_slot(work, first), 0, expert * EXPERT_SITES};
    while (block.rows < work.block_rows && first + block.rows < end &&
           same_terms(terms_of_slot(work, first + block.rows), block.terms))
        block.rows++;

    const step_term *terms = work.batch.terms + block.terms.first;
    for (uint32_t i = 0; i < block.terms.count; i++)
        block.bands += band_count(terms[i].rank);
    block.first_band = atomicAdd(&counts.bands, block.bands);
    list_bands(block, terms, work.routing.lists.bands + block.first_band);
    work.routing.lists.blocks[atomicAdd(&counts.blocks, 1)] = block;
}

/* One warp cuts an expert's slots into runs with the same adapters, and those into blocks. */
DEVICE_INLINE void list_blocks(const route_arguments &work, route_counts &counts, uint32_t expert)
{
    uint32_t first = counts.first_slot[expert], end = counts.first_slot[expert + 1];
    uint32_t open_run = first;
    for (uint32_t base = first; base < end; base += 32) {
        uint32_t slot = base + lane_id();
        bool starts_run = slot > first && slot < end &&
                          !same_terms(terms_of_slot(work, slot), terms_of_slot(work, slot - 1));
        uint32_t starts = __ballot_sync(ALL_LANES, starts_run) & (2 * lanes_below() + 1);
        uint32_t run = starts ? base + 31 - __clz(starts) : open_run;
        open_run = __shfl_sync(ALL_LANES, run, 31);
        if (slot < end && (slot - run) % work.block_rows == 0)
            list_block(work, counts, expert, slot, end);
    }
}

DEVICE_INLINE void list_tiles(const route_arguments &work, const route_counts &counts,
                              uint32_t expert)
{
    uint32_t slots = counts.slots[expert];
    for (uint32_t i = lane_id(); i * work.tile_rows < slots; i += 32)
        work.routing.tiles[counts.first_tile[expert] + i] = {
            counts.first_slot[expert] + i * work.tile_rows,
            min(slots - i * work.tile_rows, work.tile_rows), expert};
}

DEVICE_INLINE void pad_lists(const route_arguments &work, const route_counts &counts)
{
    const cuda_routing &routing = work.routing;
    uint32_t experts = work.batch.shape.experts;
    for (uint32_t i = counts.first_slot[experts] + threadIdx.x; i < work.slots; i += blockDim.x)
        routing.slot_rows[i] = routing.slot_experts[i] = 0;
    for (uint32_t i = counts.first_tile[experts] + threadIdx.x; i < work.tiles; i += blockDim.x)
        routing.tiles[i] = {};
    for (uint32_t i = counts.blocks + threadIdx.x; i < work.blocks; i += blockDim.x)
        routing.lists.blocks[i] = {};
    if (threadIdx.x == 0)
        *routing.band_total = counts.bands;
}

/* One block. */
__global__ __launch_bounds__(1024) void route(const __grid_constant__ route_arguments work,
                                              const float *logits, uint32_t stride)
{
    __shared__ route_counts counts;
    const model_shape &shape = work.batch.shape;
    uint32_t rows = work.batch.header->rows;
    for (uint32_t i = threadIdx.x; i < sizeof counts / sizeof(uint32_t); i += blockDim.x)
        reinterpret_cast<uint32_t *>(&counts)[i] = 0;
    __syncthreads();

    await_inputs();
    for (uint32_t row = threadIdx.x; row < rows; row += blockDim.x)
        choose(shape, logits + row * stride, work.routing.choices + row * shape.active_experts,
               counts);
    __syncthreads();
    for (uint32_t i = 0; threadIdx.x == 0 && i < shape.experts; i++) {
        counts.first_slot[i + 1] = counts.first_slot[i] + counts.slots[i];
        counts.first_tile[i + 1] =
            counts.first_tile[i] + (counts.slots[i] + work.tile_rows - 1) / work.tile_rows;
    }
    __syncthreads();
    for (uint32_t expert = warp_id(); expert < shape.experts; expert += blockDim.x / 32) {
        place_rows(work, expert, counts.first_slot[expert]);
        list_blocks(work, counts, expert);
        list_tiles(work, counts, expert);
    }
    __syncthreads();
    pad_lists(work, counts);
}

void route_rows(const struct pass &pass)
{
    const launch_sizes &sizes = pass.sizes;
    route_arguments work = {
        pass.batch,         pass.space.routing, sizes.block_rows,   tile_rows_for(sizes.rows),
        routed_slots(pass), routed_tiles(pass), routed_blocks(pass)};
    launch(pass.device, route, {1, sizes.rows > 256 ? 1024U : 256U}, work, pass.space.gemm_output,
           output_stride(pass.config().shape.experts));

    /* Later kernels read the lists before they wait, so none of them may start before this. */
    gather_rows(pass, pass.space.routing.slot_rows, work.slots, ACTIVATION_NORMED,
                pass.space.routed, false);
}

/* The grid's x is the row. */
template <typename T>
__global__ void mix(const __grid_constant__ batch batch, const expert_choice *choices,
                    const T *gemm_output, uint32_t stride, T *mixed_RH)
{
    let_next_kernel_start();
    uint64_t row = blockIdx.x;
    uint32_t column = 8 * (blockIdx.y * blockDim.x + threadIdx.x), width = batch.shape.hidden;
    uint32_t active = row < batch.header->rows ? batch.shape.active_experts : 0;
    await_inputs();
    if (column >= width)
        return;
    octet sum = {};
#pragma unroll 2
    for (const expert_choice *own = choices + row * active; own < choices + (row + 1) * active;
         own++)
        add_scaled(sum, load_octet(gemm_output + uint64_t(own->slot) * stride + column),
                   own->share);
    store_octet(mixed_RH + row * width + column, sum);
}

void mix_slots(const struct pass &pass, void *mixed)
{
    constexpr uint32_t THREADS = 128;
    uint32_t width = pass.config().shape.hidden;
    with_dtype(pass.device, [&](auto element) {
        launch(pass.device, mix<decltype(element)>,
               {dim3(pass.sizes.rows, divide_up(width, 8 * THREADS)), THREADS}, pass.batch,
               pass.space.routing.choices, pass.space.gemm_output, output_stride(width), mixed);
    });
}
