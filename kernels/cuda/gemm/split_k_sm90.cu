/* split_k_sm90.cu - W x and A x for a step of up to 128 rows, in one kernel.
 *
 * Such a step is one read of W and A, so all that matters is that memory never idles. Split-K
 * spreads a narrow matrix over the card, and with many rows a pair of blocks shares each copy of x.
 * The kernel leaves registers and shared memory for the epilogue kernel after it, which fetches its
 * B meanwhile and then adds the partial sums.
 */
#include "kernels/cuda/lora/ring_shrink_sm90.cuh"

constexpr uint32_t SPLIT_K_ARENA_BYTES = 204 << 10, SPLIT_K_THREADS = CONSUMER_THREADS + 2 * 32;

constexpr uint32_t LEAST_SHRINK_STAGE_BYTES = shrink_stage_bytes(CONSUMER_WARPS);
constexpr uint32_t MOST_IDLE_ITEMS = 16;

/* Pairs may leave a tenth of the multiprocessors out. */
constexpr uint32_t MOST_BLOCK_ITEMS = SHRINK_ITEMS_PER_BLOCK * 10 / 9 + 1 + MOST_IDLE_ITEMS;

struct split_k_memory {
    char arena[SPLIT_K_ARENA_BYTES];
    float row_scales[CONSUMER_THREADS];
    ring_barriers barriers;
    pacer pacing;
    ring_shrink_memory<CONSUMER_WARPS, MOST_BLOCK_ITEMS> shrink;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/* Items of A x go first to the `idle` blocks without a tile, up to `idle_items` each, and then to
 * all in turn, those blocks last. Returns how many this block has, and the one at `place` among
 * them. */
DEVICE_INLINE uint32_t deal_items(uint32_t items, uint32_t idle, uint32_t idle_items,
                                  uint32_t place, uint32_t &item)
{
    uint32_t spare = min(items, idle * idle_items), from_end = gridDim.x - 1 - blockIdx.x;
    uint32_t first = from_end < idle ? (spare + idle - 1 - from_end) / idle : 0;
    item =
        place < first ? from_end + place * idle : spare + blockIdx.x + (place - first) * gridDim.x;
    return first + (items - spare + from_end) / gridDim.x;
}

/* Tiles start at different columns and wrap around, so that they don't all read the same lines of x
 * at once. The consumers of weights with scales count on the order. */
template <int KIND>
DEVICE_INLINE void load_staggered(const gemm_pipeline &line, gemm_tile tile, uint32_t number,
                                  ring_cursor &ring, pacer &pacing)
{
    using kind = operand_kind<KIND>;
    constexpr uint32_t STAGGER = 5; /* in steps, from one tile to the next */
    uint32_t start = kind::HAS_SCALES ? 0 : number * STAGGER % tile.steps;
    tile.copied_rows = line.schedule.blocks * line.box_rows;
    gemm_tile part = tile;
    part.first_step += start;
    part.steps -= start;
#pragma unroll 1
    for (uint32_t i = 0; i < 2; i++, part = tile, part.steps = start) {
        bool is_first = i == 0 && number < line.schedule.workers;
        if (line.slabs == kind::slabs_for(1))
            load_tile<KIND, kind::slabs_for(1)>(line, part, is_first, ring, &pacing);
        else
            load_tile<KIND, kind::slabs_for(MOST_SPLIT_K_ROWS)>(line, part, is_first, ring,
                                                                &pacing);
    }
}

template <typename T>
DEVICE_INLINE void store_partial(staged_sums<T> staged, const gemm_tile &tile, T *partial,
                                 uint32_t stride)
{
    uint32_t index = threadIdx.x % ROW_FRAGMENTS, column = tile.index * TILE_OUTPUTS + 8 * index;
#pragma unroll 4
    for (uint32_t row = threadIdx.x / ROW_FRAGMENTS; row < tile.rows && column < stride;
         row += CONSUMER_THREADS / ROW_FRAGMENTS)
        *reinterpret_cast<uint4 *>(partial + uint64_t(tile.first_row + row) * stride + column) =
            staged.read(row, index);
}
#endif

template <typename T, int KIND>
__global__ __maxnreg__(operand_kind<KIND>::HAS_SCALES ? 136 : 104) void split_k_kernel(
    const __grid_constant__ gemm_pipeline line, const __grid_constant__ ring_shrink<T> shrink,
    uint32_t idle_items, T *gemm_output, uint32_t stride)
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(1024) char shared_memory[];
    auto &memory = *reinterpret_cast<split_k_memory *>(shared_memory);
    auto &table = *reinterpret_cast<nf4_table *>(memory.arena + line.table_offset);
    const tile_schedule &schedule = line.schedule;
    if (threadIdx.x == CONSUMER_THREADS) {
        memory.shrink.items_found.start(32);
        memory.pacing.start();
    }
    start_pipeline<KIND>(line, memory.barriers, table);

    ring_cursor ring = {memory.barriers, shared_memory, line.stages, line.stage_bytes};
    consumer me = {uniform_warp_id(), schedule.blocks};
    uint32_t item;
    auto deal = [&](uint32_t place) {
        return deal_items(shrink.items(), gridDim.x - schedule.workers * schedule.blocks,
                          idle_items, place, item);
    };
    if (me.warp > CONSUMER_WARPS) {
        shrink.find_all(deal(0), memory.shrink, [&](uint32_t place) { return deal(place), item; });
        return end_pipeline(line);
    }
    if (me.warp == CONSUMER_WARPS) {
        for (uint32_t number = schedule.first(); number < schedule.tiles;
             number += schedule.workers) {
            load_staggered<KIND>(line, schedule.at(number), number, ring, memory.pacing);

            /* The tile's sums are staged in a stage of the ring. */
            ring.await_empty();
            if (is_elected())
                ring.full().arrive();
            ring.advance();
        }
    } else {
        await_inputs();
        if (threadIdx.x == 0)
            memory.pacing.stop();
        for (uint32_t number = schedule.first(); number < schedule.tiles;
             number += schedule.workers) {
            gemm_tile tile = schedule.at(number);
            float sums[MOST_SPLIT_K_ROWS / 2];
            multiply_tile<T, KIND>(sums, line, tile, me, memory.row_scales, [&] {
                multiply_steps<T, KIND, false>(sums, line, tile, me, ring, table);
            });
            staged_sums<T> staged = {ring.stage(), ring.stage_bytes / 2};
            ring.await_full();
            staged.write(sums, tile.rows, me);
            sync_warps<CONSUMER_WARPS>();
            store_partial(staged, tile, gemm_output + tile.split * schedule.rows * stride, stride);
            publish_shared_writes();
            me.release(ring.advance());
        }
    }

    shrink.run(deal(0), me, ring, memory.shrink, schedule.first() >= schedule.tiles);
    if (me.warp == CONSUMER_WARPS)
        await_releases(line, ring);
    end_pipeline(line);
#else
    (void)line, (void)shrink, (void)idle_items, (void)gemm_output, (void)stride;
    __trap();
#endif
}

/* As many bytes of A as the other blocks have of W. */
static uint32_t idle_items_for(const gemm_pipeline &line)
{
    const tile_schedule &schedule = line.schedule;
    uint64_t block_bytes = divide_up(schedule.tiles, schedule.workers) *
                           divide_up(schedule.steps, schedule.splits) *
                           (line.scale_offset - line.weight_offset);
    return std::clamp<uint64_t>(divide_up(block_bytes, uint64_t(line.weight.chunks) * TILE_BYTES),
                                1, MOST_IDLE_ITEMS);
}

void split_k_gemm(const struct pass &pass, const gemm_job &job, const void *x, gemm_choice choice)
{
    launch_shape shape = {grid_blocks(choice, pass.card()), SPLIT_K_THREADS,
                          sizeof(split_k_memory)};
    shape.cluster_blocks = choice.paired ? 2 : 0;

    with_operand_kind<false>(pass, job, choice, [&](auto element, auto kind) {
        using T = decltype(element);
        gemm_pipeline line = pipeline_for<kind()>(
            pass, job, x, choice, operand_kind<kind()>::slabs_for(choice.tile_rows),
            {SPLIT_K_ARENA_BYTES, 0, LEAST_SHRINK_STAGE_BYTES});

        /* What the arena has to spare can give the shrink more tiles in each stage. */
        line.stage_bytes = line.table_offset / line.stages / 1024 * 1024;
        uint32_t stage_tiles = CONSUMER_WARPS;
        while (shrink_stage_bytes(stage_tiles + CONSUMER_WARPS) <= line.stage_bytes)
            stage_tiles += CONSUMER_WARPS;
        launch(pass.device, split_k_kernel<T, kind()>, shape, line,
               ring_shrink_for<T>(pass, job, choice.shrink == SHRINK_INSIDE, stage_tiles),
               idle_items_for(line), job.out, job.stride);
    });
}
