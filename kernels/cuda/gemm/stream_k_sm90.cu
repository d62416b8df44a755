/* stream_k_sm90.cu - W x and A x for 16-bit weights and a few rows, in one kernel.
 *
 * Such a step is one read of W and A, so all that matters is that memory never idles:
 *
 * - Each multiprocessor has one block, and all blocks read equal bytes (stream-K). W is cut into
 * units of 128 outputs by 128 columns, and a block takes a run of them. Outputs that several blocks
 * share come out as several partial sums, which the epilogue kernel adds.
 * - The bands of A are dealt to the same blocks, which get fewer units for it.
 * - One producer warp fills a ring in shared memory for one warp group. The filling starts while
 * the kernels before this one still run.
 */
#include "kernels/cuda/lora/ring_shrink_sm90.cuh"

constexpr int UNIT = 128;
constexpr int UNIT_TILES = 16; /* of A, which are as many bytes as a unit of W */
constexpr int STAGES = 4;
constexpr int USING_THREADS = 128;
constexpr int STREAM_THREADS =
    USING_THREADS + 2 * 32; /* with the producer and the finder of items */

struct stream_arguments {
    CUtensorMap weight;
    CUtensorMap x;
    uint32_t outputs; /* with their padding */
    uint32_t rows;
    uint32_t stride;
    uint32_t partials;
    uint32_t steps;   /* the units of one tile of outputs */
    uint32_t units;   /* of all tiles */
    uint32_t sharers; /* the blocks that have units */
    uint32_t grain;   /* a block's first unit is a multiple of this */
    uint32_t relief;  /* the units that a block is spared for one item of the shrink */
    bool has_bands;
};

struct unit_stage {
    uint16_t weight[2][UNIT][TILE_COLUMNS];
    uint16_t x[2][STREAMED_ROWS][TILE_COLUMNS];
};

constexpr uint32_t STAGE_BYTES = sizeof(unit_stage) + 1024;
static_assert(STAGE_BYTES >= UNIT_TILES * SHRINK_BYTES_PER_TILE + 8 * ROW_PADDING_BYTES);

struct stream_memory {
    char ring[STAGES * STAGE_BYTES];
    ring_barriers barriers;
    ring_shrink_memory<USING_THREADS / 32, SHRINK_ITEMS_PER_BLOCK> shrink;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/* This block's work. All blocks have the same number of items, but for some that have one more.
 * Those are spread evenly or, if there are blocks without units, come last. */
struct share {
    const stream_arguments &work;
    uint32_t each;
    uint32_t extra;

    DEVICE_INLINE share(const stream_arguments &work, uint32_t items)
        : work(work), each(items / gridDim.x), extra(items % gridDim.x)
    {
    }

    DEVICE_INLINE uint32_t first_item(uint32_t block) const
    {
        uint32_t without = gridDim.x - extra;
        return block * each + (work.sharers < gridDim.x ? max(block, without) - without
                                                        : block * extra / gridDim.x);
    }

    DEVICE_INLINE uint32_t first_unit(uint32_t block) const
    {
        if (block >= work.sharers)
            return work.units;
        uint32_t unit = block * (work.units + work.relief * extra) / work.sharers -
                        work.relief * (block * extra / gridDim.x);
        return unit - unit % work.grain;
    }

    /* How many blocks before this one have a part of the tile that holds `unit`. */
    DEVICE_INLINE uint32_t partial_of(uint32_t unit) const
    {
        uint32_t partial = 0;
        while (first_unit(blockIdx.x - partial) > unit - unit % work.steps)
            partial++;
        return partial;
    }
};

/* ---- W x, for up to ROWS rows of x */

/* Where a unit starts in W. Dividing for each would slow the producer. */
struct unit_place {
    uint32_t column;
    uint32_t output;

    DEVICE_INLINE void advance(const stream_arguments &work)
    {
        column += UNIT;
        if (column == work.steps * UNIT)
            *this = {0, output + UNIT};
    }
};

/* Only the rows of x that exist are copied, since TMA is slow to fill in zeros. What a stage holds
 * beyond them goes to sums that are not stored. */
DEVICE_INLINE void fill_units(ring_cursor &ring, const stream_arguments &work, uint32_t first,
                              uint32_t count)
{
    unit_place weights = {first % work.steps * UNIT, first / work.steps * UNIT}, x = weights;
    auto load_weights = [&](const ring_cursor &at) {
        auto &stage = *reinterpret_cast<unit_stage *>(at.stage());
        if (is_elected()) {
            at.full().arrive_expecting((UNIT + work.rows) * UNIT * 2);
            for (uint32_t i = 0; i < 2; i++)
                tma_load(stage.weight[i], work.weight,
                         {weights.column + i * TILE_COLUMNS, weights.output}, at.full(),
                         evict_first());
        }
        weights.advance(work);
    };
    prefetch_map(work.x);
    ring_cursor ahead = ring;
#pragma unroll 1
    for (uint32_t turn = 0; turn < min(count, STAGES); turn++, ahead.advance())
        load_weights(ahead);
    await_inputs();
#pragma unroll 1
    for (uint32_t turn = 0; turn < count; turn++, ring.advance(), x.advance(work)) {
        if (turn >= STAGES) {
            ring.await_empty();
            load_weights(ring);
        }
        auto &stage = *reinterpret_cast<unit_stage *>(ring.stage());
        if (is_elected())
            for (uint32_t i = 0; i < 2; i++)
                tma_load(stage.x[i], work.x, {x.column + i * TILE_COLUMNS, 0}, ring.full(),
                         evict_normal());
    }
}

template <int ROWS, typename Out>
DEVICE_INLINE void store_partial(const stream_arguments &work, const float (&sums)[2][ROWS / 2],
                                 uint32_t first_output, Out *partial)
{
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
        int part = i % 2, j = i / 2;
        uint32_t output = first_output + part * 64 + 16 * warp_id() + j % 4 / 2 * 8 + quad_id();
        uint32_t row = j / 4 * 8 + 2 * lane_in_quad() + j % 2;
        if (row < work.rows && output < work.outputs)
            partial[row * work.stride + output] = Out(sums[part][j]);
    }
}

/* A tile that fewer blocks share than there are partial sums has zeros in the rest. */
template <typename Out>
DEVICE_INLINE void clear_partials(const stream_arguments &work, uint32_t first_partial,
                                  uint32_t first_output, Out *gemm_output)
{
    uint32_t output = first_output + threadIdx.x % 16 * 8;
    for (uint32_t row = first_partial * work.rows + threadIdx.x / 16;
         row < work.partials * work.rows && output < work.outputs; row += USING_THREADS / 16)
        store_octet(gemm_output + row * work.stride + output, {});
}

template <typename T, int ROWS, typename Out>
DEVICE_INLINE void use_units(ring_cursor &ring, const consumer &me, const share &mine,
                             uint32_t unit, uint32_t end, Out *gemm_output)
{
    const stream_arguments &work = mine.work;
    for (uint32_t partial = unit < end ? mine.partial_of(unit) : 0; unit < end; partial = 0) {
        uint32_t tile = unit / work.steps, tile_end = (tile + 1) * work.steps;
        float sums[2][ROWS / 2] = {};
        for (; unit < min(end, tile_end); unit++) {
            auto &stage = *reinterpret_cast<const unit_stage *>(ring.await_full());
            wgmma_begin();
#pragma unroll
            for (int column = 0; column < UNIT; column += 16)
#pragma unroll
                for (int part = 0; part < 2; part++)
                    wgmma<ROWS>::template shared<T>(
                        sums[part], operand_at(&stage.weight[column / 64][part * 64][column % 64]),
                        operand_at(&stage.x[column / 64][0][column % 64]));
            wgmma_commit();
            wgmma_wait<0>();
#pragma unroll
            for (auto &part : sums)
                pin<ROWS / 2>(part);
            me.release(ring.advance());
        }
        store_partial<ROWS>(work, sums, tile * UNIT,
                            gemm_output + partial * work.rows * work.stride);
        if (unit == tile_end)
            clear_partials(work, partial + 1, tile * UNIT, gemm_output);
    }
}

/* For a block with few units, whose first item would else wait for memory. */
DEVICE_INLINE void fetch_start(const streamed_band &band, uint32_t width)
{
    uint32_t tiles = min(min(band.adjacent_tiles, tile_count(width)), 2 * STAGES * UNIT_TILES);
    if (band.height > 0)
        prefetch(band.start, tiles * band.height * TILE_BYTES / TILE_ROWS);
}

template <typename T, int ROWS, typename Out>
DEVICE_INLINE void stream_share(const stream_arguments &work, const ring_shrink<T> &shrink,
                                Out *gemm_output)
{
    extern __shared__ __align__(1024) char shared_memory[];
    auto &shared = *reinterpret_cast<stream_memory *>(shared_memory);
    share mine(work, __shfl_sync(ALL_LANES, shrink.items(), 0));
    if (threadIdx.x == 0) {
        shared.shrink.items_found.start(32);
        shared.barriers.start(USING_THREADS / 32);
        prefetch_map(work.weight);
    }
    __syncthreads();
    let_next_kernel_start();

    uint32_t unit = mine.first_unit(blockIdx.x), end = mine.first_unit(blockIdx.x + 1);
    uint32_t item = mine.first_item(blockIdx.x), items = mine.first_item(blockIdx.x + 1) - item;
    consumer me = {uniform_warp_id(), 1};
    ring_cursor ring = {shared.barriers, shared.ring, STAGES, STAGE_BYTES};
    if (me.warp > USING_THREADS / 32) {
        shrink.find_all(items, shared.shrink, [&](uint32_t place) { return item + place; });
        if (lane_id() == 0 && items > 0 && end - unit <= 2 * STAGES)
            fetch_start(shared.shrink.items[0], shrink.work.width);
        return;
    }
    if (me.warp == USING_THREADS / 32)
        fill_units(ring, work, unit, end - unit);
    else
        use_units<T, ROWS>(ring, me, mine, unit, end, gemm_output);
    shrink.run(items, me, ring, shared.shrink);
}
#endif

template <typename T, int ROWS, typename Out>
__global__ __launch_bounds__(STREAM_THREADS) void stream_k_kernel(
    const __grid_constant__ stream_arguments work, const __grid_constant__ ring_shrink<T> shrink,
    Out *gemm_output)
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    stream_share<T, ROWS>(work, shrink, gemm_output);
#else
    (void)work, (void)shrink, (void)gemm_output;
    __trap();
#endif
}

/* A row-major matrix of 16-bit values, to be copied in boxes of `box_rows` x 64. */
static CUtensorMap map_of(const void *data, uint32_t rows, uint32_t columns, uint32_t box_rows)
{
    return tensor_map(data, 2, true,
                      {{columns, 0, TILE_COLUMNS}, {rows, 2ULL * columns, box_rows}});
}

static void share_out(stream_arguments &work, uint32_t blocks, uint32_t width, bool one_partial)
{
    uint32_t tiles = divide_up(work.outputs, UNIT);
    work.steps = divide_up(width, UNIT);
    work.units = tiles * work.steps;
    if (one_partial || tiles > 2 * blocks || tiles * UNIT > SPLIT_OUTPUTS / 3) {
        work.sharers = std::min(blocks, tiles);
        work.grain = work.steps;
        work.partials = 1;
        return;
    }

    /* A block's first unit is less than `relief` past its even place, and no block is left with
     * none, so this many partial sums hold the parts of any tile. */
    work.sharers = std::min({blocks, work.units, 5 * tiles});
    work.grain = 1;
    if (work.has_bands && work.sharers == blocks)
        work.relief =
            std::min<uint32_t>(divide_up(tile_count(width), UNIT_TILES), work.units / blocks - 1);
    work.partials = 1 + divide_up((work.steps - 1 + work.relief) * work.sharers, work.units);
}

uint32_t stream_k_gemm(const struct pass &pass, const gemm_job &job)
{
    stream_arguments work = {};
    uint32_t width = job.weight->columns;
    work.outputs = round_up(job.weight->rows, MATRIX_ROW_GROUP);
    work.rows = job.rows;
    work.stride = job.stride;
    work.has_bands = job.bands > 0;
    work.weight = map_of(job.weight->data, work.outputs, width, UNIT);
    work.x = map_of(job.x, job.rows, width, job.rows);
    share_out(work, pass.card().multiprocessors, width, job.is_f32());

    launch_shape shape = {pass.card().multiprocessors, STREAM_THREADS, sizeof(stream_memory)};
    with_dtype(pass.device, [&](auto element) {
        using T = decltype(element);
        auto run = [&](auto kernel) {
            launch(pass.device, kernel, shape, work,
                   ring_shrink_for<T>(pass, job, true, STAGE_BYTES), job.out);
        };
        if (job.is_f32())
            run(job.rows > 32 ? stream_k_kernel<T, 64, float> : stream_k_kernel<T, 32, float>);
        else /* see most_stream_k_rows */
            run(job.rows > 16 ? stream_k_kernel<T, 32, T> : stream_k_kernel<T, 16, T>);
    });
    return work.partials;
}
