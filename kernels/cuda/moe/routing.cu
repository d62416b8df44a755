/* routing.cu - which experts each row goes through, decided on the device so that a graph can.
 *
 * A block takes ROUTED_ROWS rows. It first chooses their experts, and notes for each expert which
 * of the rows took it. A slot's number is then a count of the notes before its own, so it does not
 * depend on the order in which threads arrive. With more than a few rows, that takes a second
 * launch.
 */
#include "kernels/cuda/moe/choose.cuh"
#include "kernels/cuda/moe/mixture.cuh"

constexpr uint32_t ROUTE_THREADS = MAX_EXPERTS, ROUTE_WARPS = ROUTE_THREADS / 32;

/* One multiprocessor takes too long to choose for more. So in a step that one block places, each
 * block of the first launch chooses for this many rows, and the second makes the notes. */
constexpr uint32_t FEW_ROWS = 4;

struct route_arguments {
    struct batch batch;
    cuda_routing routing;
    const float *scales;
    uint32_t stride; /* of the logits */
    uint32_t slots;  /* these three are as launched; what the step doesn't use is padding */
    uint32_t short_tiles;
    uint32_t tall_tiles;
    uint32_t block_rows;
    bool chooses;
    bool places;
};

using expert_words = uint32_t[MAX_EXPERTS];

DEVICE_INLINE void choose_for_rows(const route_arguments &work, uint32_t rows, expert_words &takers)
{
    const model_shape &shape = work.batch.shape;
    for (uint32_t i = warp_id(); i < rows; i += ROUTE_WARPS) {
        uint32_t row = blockIdx.x * work.block_rows + i;
        choose_experts(shape, work.routing.logits + row * work.stride,
                       [&](uint32_t turn, uint32_t expert, float share) {
                           work.routing.choices[row * shape.active_experts + turn] = {
                               expert, 0, work.scales ? share * work.scales[expert] : share};
                           atomicOr(&takers[expert], 1U << i);
                       });
    }
}

struct running_count {
    uint32_t before; /* of the threads before this one */
    uint32_t total;
};

/* The whole block calls it. */
DEVICE_INLINE running_count count_up(uint32_t own)
{
    __shared__ uint32_t of_warp[ROUTE_WARPS];
    uint32_t through = own;
#pragma unroll
    for (uint32_t step = 1; step < 32; step *= 2) {
        uint32_t earlier = __shfl_up_sync(ALL_LANES, through, step);
        through += lane_id() >= step ? earlier : 0;
    }
    __syncthreads();
    if (lane_id() == 31)
        of_warp[warp_id()] = through;
    __syncthreads();
    uint32_t other = lane_id() < ROUTE_WARPS ? of_warp[lane_id()] : 0;
    return {through - own + __reduce_add_sync(ALL_LANES, lane_id() < warp_id() ? other : 0),
            __reduce_add_sync(ALL_LANES, other)};
}

/* A thread has its expert's `slots`, and the blocks take turns at their tiles. */
DEVICE_INLINE void list_tiles(row_tile *tiles, uint32_t launched, uint32_t each,
                              uint32_t first_slot, uint32_t slots)
{
    if (launched == 0)
        return;
    running_count count = count_up((slots + each - 1) / each);
    for (uint32_t i = blockIdx.x; i * each < slots; i += gridDim.x)
        tiles[count.before + i] = {first_slot + i * each, min(slots - i * each, each), threadIdx.x};
    for (uint32_t i = count.total + blockIdx.x * ROUTE_THREADS + threadIdx.x; i < launched;
         i += gridDim.x * ROUTE_THREADS)
        tiles[i] = {};
}

DEVICE_INLINE void place_rows(const route_arguments &work, uint32_t rows, expert_words &takers)
{
    __shared__ expert_words first_slots; /* of this block's rows */
    const cuda_routing &routing = work.routing;
    uint32_t experts = work.batch.shape.experts, active = work.batch.shape.active_experts;
    if (!work.chooses && gridDim.x == 1) {
        for (uint32_t i = threadIdx.x; i < rows * active; i += ROUTE_THREADS)
            atomicOr(&takers[routing.choices[i].expert], 1U << i / active);
        __syncthreads();
    }
    uint32_t expert = threadIdx.x, slots = __popc(takers[expert]), earlier = 0;
    if (gridDim.x > 1 && expert < experts) {
        takers[expert] = routing.takers[blockIdx.x * experts + expert];
#pragma unroll 16
        for (uint32_t block = 0; block < gridDim.x; block++) {
            uint32_t count = __popc(routing.takers[block * experts + expert]);
            earlier += block < blockIdx.x ? count : 0;
            slots += count;
        }
    }
    running_count count = count_up(slots);
    first_slots[expert] = count.before + earlier;
    if (blockIdx.x == 0 && expert < experts)
        routing.first_slots[expert + 1] = count.before + slots;
    if (blockIdx.x == 0 && expert == 0)
        routing.first_slots[0] = 0;
    __syncthreads();

    for (uint32_t i = threadIdx.x; i < rows * active; i += ROUTE_THREADS) {
        expert_choice &choice = routing.choices[blockIdx.x * ROUTED_ROWS * active + i];
        uint32_t row = i / active, own = choice.expert;
        uint32_t slot = first_slots[own] + __popc(takers[own] & ((1U << row) - 1));
        choice.slot = slot;
        routing.slot_rows[slot] = blockIdx.x * ROUTED_ROWS + row;
        routing.slot_turns[slot] = i % active;
        routing.slot_experts[slot] = own;
    }
    for (uint32_t i = count.total + blockIdx.x * ROUTE_THREADS + threadIdx.x; i < work.slots;
         i += gridDim.x * ROUTE_THREADS)
        routing.slot_rows[i] = routing.slot_experts[i] = 0;
    list_tiles(routing.short_tiles, work.short_tiles, SHORT_TILE_SLOTS, count.before, slots);
    list_tiles(routing.tiles, work.tall_tiles, TALL_TILE_ROWS, count.before, slots);
}

__global__ __launch_bounds__(ROUTE_THREADS,
                             2) void route(const __grid_constant__ route_arguments work)
{
    __shared__ expert_words takers;
    let_next_kernel_start();
    uint32_t first = blockIdx.x * work.block_rows, experts = work.batch.shape.experts;
    uint32_t rows = min(max(work.batch.header->rows, first) - first, work.block_rows);
    takers[threadIdx.x] = 0;
    __syncthreads();

    await_inputs();
    if (work.chooses)
        choose_for_rows(work, rows, takers);
    __syncthreads();
    if (work.places)
        place_rows(work, rows, takers);
    else if (work.block_rows == ROUTED_ROWS && threadIdx.x < experts)
        work.routing.takers[blockIdx.x * experts + threadIdx.x] = takers[threadIdx.x];
}

void route_rows(const struct pass &pass, routing_kind kind, const float *scales)
{
    uint32_t blocks = divide_up(pass.sizes.rows, ROUTED_ROWS);
    route_arguments work = {pass.batch,
                            pass.space.routing,
                            scales,
                            output_stride(pass.config().shape.experts),
                            routed_slots(pass),
                            kind == ROUTING_GROUPED ? 0 : routed_tiles(pass, SHORT_TILE_SLOTS),
                            kind == ROUTING_TALL ? routed_tiles(pass, TALL_TILE_ROWS) : 0,
                            blocks == 1 ? FEW_ROWS : ROUTED_ROWS,
                            true,
                            pass.sizes.rows <= FEW_ROWS};
    launch(pass.device, route,
           {uint32_t(divide_up(pass.sizes.rows, work.block_rows)), ROUTE_THREADS}, work);
    if (work.places)
        return;
    work.block_rows = ROUTED_ROWS;
    std::swap(work.chooses, work.places);
    launch(pass.device, route, {blocks, ROUTE_THREADS}, work);
}
