/* split_k_sm90.cu - W x and A x for a step of up to 128 rows, in one kernel.
 *
 * Such a step is one read of W and A, so all that matters is that memory never idles. Split-K
 * spreads a narrow matrix over the card. The kernel leaves registers and shared memory for the
 * epilogue kernel after it, which fetches its B meanwhile and then adds the partial sums.
 */
#include "kernels/cuda/gemm/knob.cuh"
#include "kernels/cuda/lora/ring_shrink_sm90.cuh"

constexpr uint32_t SPLIT_K_ARENA_BYTES = 204 << 10, SPLIT_K_THREADS = CONSUMER_THREADS + 32;

constexpr uint32_t LEAST_SHRINK_STAGE_BYTES =
    CONSUMER_WARPS * SHRINK_BYTES_PER_TILE + 8 * ROW_PADDING_BYTES;
constexpr uint32_t MOST_IDLE_ITEMS = 16,
                   MOST_BLOCK_ITEMS = SHRINK_ITEMS_PER_BLOCK + MOST_IDLE_ITEMS;

struct split_k_memory {
    char arena[SPLIT_K_ARENA_BYTES];
    float row_scales[CONSUMER_THREADS];
    ring_barriers barriers;
    ring_shrink_memory<CONSUMER_WARPS, MOST_BLOCK_ITEMS> shrink;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/* Items of A x go first to the `idle` blocks without a tile, up to `idle_items` each, and then to
 * all in turn. Returns how many this block has, and the one at `place` among them. */
DEVICE_INLINE uint32_t deal_items(uint32_t items, uint32_t idle, uint32_t idle_items,
                                  uint32_t place, uint32_t &item)
{
    uint32_t spare = min(items, idle * idle_items), from_end = gridDim.x - 1 - blockIdx.x;
    uint32_t first = from_end < idle ? (spare + idle - 1 - from_end) / idle : 0;
    item = place < first ? from_end + place * idle : spare + from_end + (place - first) * gridDim.x;
    return first + (items - spare + gridDim.x - 1 - from_end) / gridDim.x;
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
    uint32_t idle_items, T *gemm_output, uint32_t stride, uint64_t *stamps, uint32_t rot,
    uint32_t group)
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    stamp(stamps, 0);
    extern __shared__ __align__(1024) char shared_memory[];
    auto &memory = *reinterpret_cast<split_k_memory *>(shared_memory);
    auto &table = *reinterpret_cast<nf4_table *>(memory.arena + line.table_offset);
    const tile_schedule &schedule = line.schedule;
    if (threadIdx.x == CONSUMER_THREADS)
        memory.shrink.items_found.start(CONSUMER_THREADS);
    start_pipeline<KIND>(line, memory.barriers, table);

    ring_cursor ring = {memory.barriers, shared_memory, line.stages, line.stage_bytes};
    consumer me = {uniform_warp_id(), 1};
    bool produces = me.warp == CONSUMER_WARPS;
    uint32_t item;
    auto deal = [&] {
        return deal_items(shrink.items(), gridDim.x - schedule.workers, idle_items, threadIdx.x,
                          item);
    };
    if (produces) {
        for (uint32_t number = schedule.first(); number < schedule.tiles;
             number += schedule.workers) {
            gemm_tile tile = schedule.at(number);
            constexpr int FEWEST = operand_kind<KIND>::slabs_for(MOST_SPLIT_K_ROWS),
                          MOST = operand_kind<KIND>::slabs_for(1);
            // KNOB
            uint32_t start = KIND == QUANT_NONE ? number * rot % tile.steps : 0;
            for (uint32_t done = 0; done < tile.steps;) {
                gemm_tile part = tile;
                uint32_t at = start + done - (start + done >= tile.steps ? tile.steps : 0);
                part.first_step += at;
                part.shares_weights |= rot == 1024;
                part.steps = min(tile.steps - at, tile.steps - done);
                if (group && line.slabs == 1) {
                    part.steps = min(part.steps, done ? group : 4);
                    ring_cursor last = ring;
                    for (uint32_t i = 0; i < part.steps; i++, last.advance())
                        last.await_empty();
                }
                if (line.slabs == MOST)
                    load_tile<KIND, MOST>(line, part, number < schedule.workers && !done, ring);
                else
                    load_tile<KIND, FEWEST>(line, part, number < schedule.workers && !done, ring);
                done += part.steps;
            }

            /* The tile's sums are staged in a stage of the ring. */
            ring.await_empty();
            if (is_elected())
                ring.full().arrive();
            ring.advance();
        }
        await_inputs();
    } else {
        if (threadIdx.x < deal())
            memory.shrink.items[threadIdx.x] = shrink.find(item);
        memory.shrink.items_found.arrive();
        stamp(stamps, 1);
        await_inputs();
        stamp(stamps, 2);
        __syncwarp();
        for (uint32_t number = schedule.first(); number < schedule.tiles;
             number += schedule.workers) {
            gemm_tile tile = schedule.at(number);
            float sums[MOST_SPLIT_K_ROWS / 2];
            multiply_tile<T, KIND>(sums, line, tile, me, memory.row_scales, [&] {
                multiply_steps<T, KIND, false>(sums, line, tile, me, ring, table);
            });
            stamp(stamps, number < schedule.workers ? 3 : 4);
            staged_sums<T> staged = {reinterpret_cast<uint4 *>(ring.stage())};
            ring.await_full();
            staged.write(sums, tile.rows, me);
            sync_warps<CONSUMER_WARPS>();
            store_partial(staged, tile, gemm_output + tile.split * schedule.rows * stride, stride);
            publish_shared_writes();
            me.release(ring.advance());
        }
    }

    stamp(stamps, 6);
    shrink.run(deal(), me, ring, memory.shrink);
    stamp(stamps, 7);
#else
    (void)stamps, (void)rot, (void)group, (void)line, (void)shrink, (void)idle_items,
        (void)gemm_output, (void)stride;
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
    launch_shape shape = {pass.card().multiprocessors, SPLIT_K_THREADS, sizeof(split_k_memory)};

    with_operand_kind<false>(pass, job, choice, [&](auto element, auto kind) {
        using T = decltype(element);
        gemm_pipeline line = pipeline_for<kind()>(pass, job, x, choice,
                                                  operand_kind<kind()>::slabs_for(choice.tile_rows),
                                                  SPLIT_K_ARENA_BYTES, LEAST_SHRINK_STAGE_BYTES);
        if (!sm_knob("SM_FEWER", 0))
            line.stages = std::min(line.table_offset / line.stage_bytes, MOST_STAGES);
        uint32_t box = sm_knob("SM_NOX", job.rows);
        if (!choice.in_fp8 && box < choice.tile_rows) { // KNOB
            uint32_t columns = job.weight->columns;
            line.x_map =
                tensor_map(x, 2, true, {{columns, 0, 64}, {job.rows, 2ULL * columns, box}});
            line.copied_bytes -= line.slabs * (choice.tile_rows - box) * SLAB_ROW_BYTES;
        }
        launch(pass.device, split_k_kernel<T, kind()>, shape, line,
               ring_shrink_for<T>(pass, job, choice.shrink == SHRINK_INSIDE, line.stage_bytes),
               idle_items_for(line), job.out, job.stride, stamps_for(job, 0), sm_knob("SM_ROT", 0),
               sm_knob("SM_GROUP", 0));
    });
}
