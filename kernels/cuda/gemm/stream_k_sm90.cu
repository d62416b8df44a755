/* stream_k_sm90.cu - W x and A x for 16-bit weights and a few rows, in one kernel.
 *
 * Such a step is one read of W and A, so all that matters is that memory never idles:
 *
 * - Each multiprocessor has one block, and all blocks read equal bytes (stream-K). W is cut into
 * units of 128 outputs by 128 columns, and a block takes a run of them. Outputs that several blocks
 * share come out as several partial sums, which the epilogue kernel adds.
 * - The bands of A are dealt to the same blocks, which get fewer units for it. Beside a small
 * matrix they have blocks of their own.
 * - One producer warp fills a ring in shared memory for one warp group. The filling starts while
 * the kernels before this one still run.
 */
#include "kernels/cuda/lora/ring_shrink_sm90.cuh"

constexpr uint32_t UNIT = 128;
constexpr uint32_t UNIT_BYTES = UNIT * UNIT * 2;
constexpr uint32_t UNIT_TILES = UNIT_BYTES / TILE_BYTES; /* of A */
constexpr uint32_t MOST_RING_BYTES = 204 << 10;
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
    uint32_t stages;
    uint32_t stage_bytes;
    uint32_t unit_cycles; /* of pacing */
};

/* For up to ROWS rows of x. */
template <int ROWS> struct unit_stage {
    uint16_t weight[2][UNIT][TILE_COLUMNS];
    uint16_t x[2][ROWS][TILE_COLUMNS];
};

/* It follows the ring. */
struct stream_memory {
    ring_barriers barriers;
    pacer pacing;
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
template <int ROWS> struct unit_place {
    const stream_arguments &work;
    uint32_t column;
    uint32_t output;

    DEVICE_INLINE unit_place(const stream_arguments &work, uint32_t unit)
        : work(work), column(unit % work.steps * UNIT), output(unit / work.steps * UNIT)
    {
    }

    DEVICE_INLINE void advance()
    {
        column += UNIT;
        if (column == work.steps * UNIT) {
            column = 0;
            output += UNIT;
        }
    }

    DEVICE_INLINE void load_weights(const ring_cursor &ring) const
    {
        auto &stage = *reinterpret_cast<unit_stage<ROWS> *>(ring.stage());
        if (is_elected()) {
            ring.full().arrive_expecting((UNIT + work.rows) * UNIT * 2);
            for (uint32_t i = 0; i < 2; i++)
                tma_load(stage.weight[i], work.weight, {column + i * TILE_COLUMNS, output},
                         ring.full(), evict_first());
        }
    }

    /* Only the rows of x that exist are copied, since TMA is slow to fill in zeros. What a stage
     * holds beyond them goes to sums that are not stored. */
    DEVICE_INLINE void load_x(const ring_cursor &ring) const
    {
        auto &stage = *reinterpret_cast<unit_stage<ROWS> *>(ring.stage());
        if (is_elected())
            for (uint32_t i = 0; i < 2; i++)
                tma_load(stage.x[i], work.x, {column + i * TILE_COLUMNS, 0}, ring.full(),
                         evict_normal());
    }
};

/* The ring's first round is paced, from a start that is staggered among the blocks. */
template <int ROWS>
DEVICE_INLINE void fill_units(ring_cursor &ring, unit_place<ROWS> unit, uint32_t count,
                              pacer &pacing)
{
    uint32_t cycles = unit.work.unit_cycles;
#pragma unroll 1
    for (uint32_t turn = 0; turn < count; turn++, ring.advance(), unit.advance()) {
        if (turn < ring.stages)
            pacing.pause(turn == 0 ? cycles * (blockIdx.x % 8) / 8 : cycles);
        else if (turn == ring.stages)
            await_inputs();
        ring.await_empty();
        unit.load_weights(ring);
        if (turn >= ring.stages)
            unit.load_x(ring);
    }
}

/* A consumer warp brings that round's x, since the producer may still be busy with W. */
template <int ROWS>
DEVICE_INLINE void load_first_x(ring_cursor ring, unit_place<ROWS> unit, uint32_t count,
                                pacer &pacing)
{
    prefetch_map(unit.work.x);
    await_inputs();
    if (is_elected())
        pacing.stop();
#pragma unroll 1
    for (uint32_t turn = 0; turn < min(count, ring.stages); turn++, ring.advance(), unit.advance())
        unit.load_x(ring);
}

/* `sums` are those of 64 outputs. */
template <int ROWS, typename Out>
DEVICE_INLINE void store_partial(const stream_arguments &work, const float (&sums)[ROWS / 2],
                                 uint32_t first_output, Out *partial)
{
    uint32_t output = first_output + 16 * warp_id() + quad_id();
    if (output >= work.outputs)
        return;
    Out *own = partial + 2 * lane_in_quad() * work.stride + output;
#pragma unroll
    for (uint32_t first = 0; first < ROWS; first += 8) {
        if (first >= work.rows)
            break;
#pragma unroll
        for (uint32_t i = 0; i < 4; i++)
            if (first + 2 * lane_in_quad() + i % 2 < work.rows)
                own[(first + i % 2) * work.stride + i / 2 * 8] = Out(sums[first / 2 + i]);
    }
}

/* A tile that fewer blocks share than there are partial sums has zeros in the rest. */
template <typename Out>
DEVICE_INLINE void clear_partials(const stream_arguments &work, uint32_t first_partial,
                                  uint32_t first_output, Out *gemm_output)
{
    constexpr uint32_t OCTETS = UNIT / 8;
    uint32_t output = first_output + threadIdx.x % OCTETS * 8;
#pragma unroll 1
    for (uint32_t row = first_partial * work.rows + threadIdx.x / OCTETS;
         row < work.partials * work.rows && output < work.outputs; row += USING_THREADS / OCTETS)
        store_octet(gemm_output + row * work.stride + output, {});
}

/* `partial` is that of the first unit's tile. */
template <typename T, int ROWS, typename Out>
DEVICE_INLINE void use_units(ring_cursor &ring, const consumer &me, const stream_arguments &work,
                             uint32_t unit, uint32_t end, uint32_t partial, Out *gemm_output)
{
    for (uint32_t tile = unit / work.steps; unit < end; partial = 0, tile++) {
        uint32_t tile_end = (tile + 1) * work.steps;
        float sums[2][ROWS / 2] = {};
        auto pin_sums = [&] { pin<ROWS / 2>(sums[0]), pin<ROWS / 2>(sums[1]); };
#pragma unroll 1
        for (; unit < min(end, tile_end); unit++) {
            auto &stage = *reinterpret_cast<const unit_stage<ROWS> *>(ring.await_full());
            uint64_t weight = operand_at(stage.weight), x = operand_at(stage.x);
            pin_sums();
            wgmma_begin();
#pragma unroll
            for (uint32_t column = 0; column < UNIT; column += 16) {
                auto at =
                    [&](uint32_t rows,
                        uint32_t row) { /* in units of 16 bytes */
                                        return ((column / 64 * rows + row) * 64 + column % 64) / 8;
                    };
#pragma unroll
                for (int part = 0; part < 2; part++)
                    wgmma<ROWS>::template shared<T>(sums[part], weight + at(UNIT, part * 64),
                                                    x + at(ROWS, 0));
            }
            wgmma_commit();
            wgmma_wait<0>();
            pin_sums();
            me.release(ring.advance());
        }
#pragma unroll
        for (int part = 0; part < 2; part++)
            store_partial<ROWS>(work, sums[part], tile * UNIT + part * 64,
                                gemm_output + partial * work.rows * work.stride);
        if (unit == tile_end)
            clear_partials(work, partial + 1, tile * UNIT, gemm_output);
    }
}

/* For a block with few units, whose first item would else wait for memory. */
constexpr uint32_t FEW_UNITS = 8;

DEVICE_INLINE void fetch_start(const streamed_band &band, uint32_t width)
{
    uint32_t tiles = min(min(band.adjacent_tiles, tile_count(width)), FEW_UNITS * UNIT_TILES);
    if (band.height > 0)
        prefetch(band.start, tiles * band.height * TILE_BYTES / TILE_ROWS);
}

template <typename T, int ROWS, typename Out>
DEVICE_INLINE void stream_share(const stream_arguments &work, const ring_shrink<T> &shrink,
                                Out *gemm_output)
{
    extern __shared__ __align__(1024) char shared_memory[];
    auto &shared =
        *reinterpret_cast<stream_memory *>(shared_memory + work.stages * work.stage_bytes);
    let_next_kernel_start();
    uint32_t all_items = shrink.items();
    if (threadIdx.x == 0) {
        prefetch_map(work.weight);
        shared.shrink.items_found.start(32);
        shared.pacing.start();
        shared.barriers.start(USING_THREADS / 32);
    }
    __syncthreads();

    share mine(work, __shfl_sync(ALL_LANES, all_items, 0));
    uint32_t unit = mine.first_unit(blockIdx.x), end = mine.first_unit(blockIdx.x + 1);
    uint32_t item = mine.first_item(blockIdx.x), items = mine.first_item(blockIdx.x + 1) - item;
    consumer me = {uniform_warp_id(), 1};
    ring_cursor ring = {shared.barriers, shared_memory, work.stages, work.stage_bytes};
    if (me.warp > USING_THREADS / 32) {
        shrink.find_all(items, shared.shrink, [&](uint32_t place) { return item + place; });
        if (lane_id() == 0 && items > 0 && end - unit <= FEW_UNITS)
            fetch_start(shared.shrink.items[0], shrink.work.width);
        return;
    }
    if (me.warp == USING_THREADS / 32) {
        fill_units<ROWS>(ring, {work, unit}, end - unit, shared.pacing);
    } else {
        uint32_t partial = unit < end ? mine.partial_of(unit) : 0;
        if (me.warp == 0)
            load_first_x<ROWS>(ring, {work, unit}, end - unit, shared.pacing);
        use_units<T, ROWS>(ring, me, work, unit, end, partial, gemm_output);
    }
    if (items > 0)
        shrink.run(items, me, ring, shared.shrink, unit == end);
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

/* `work` comes with its stages. */
static void share_out(stream_arguments &work, const gemm_job &job, uint32_t blocks)
{
    constexpr uint32_t MOST_TILE_SHARERS = 6; /* an epilogue loads that many partial sums at once */
    uint32_t tiles = divide_up(work.outputs, UNIT);
    work.steps = divide_up(job.weight->columns, UNIT);
    work.units = tiles * work.steps;
    if (job.is_f32() || tiles > 2 * blocks || tiles * UNIT > SPLIT_OUTPUTS / 3) {
        work.sharers = std::min(blocks, tiles);
        work.grain = work.steps;
        work.partials = 1;
        return;
    }

    /* A matrix is small if the rings hold all of it before x comes. Then a few items get blocks of
     * their own, whose rings do the same for A. */
    uint32_t items = job.bands * job.stacked, spare = items <= blocks / 8 ? items : 0;
    uint32_t each =
        std::max(divide_up(work.units, blocks - spare), divide_up(work.steps, MOST_TILE_SHARERS));
    bool is_small = spare == items && each <= work.stages;
    uint32_t tile_sharers = divide_up(work.steps, each), room = blocks - (is_small ? spare : 0);
    work.grain = 1;
    if (is_small ? tile_sharers * tiles <= room : MOST_TILE_SHARERS * tiles < blocks) {
        work.sharers = tile_sharers * tiles;
        work.partials = tile_sharers;
        return;
    }

    /* A block's first unit is less than `relief` past its even place, and no block is left with
     * none, so this many partial sums hold the parts of any tile. */
    work.sharers = std::min(room, work.units);
    if (items > 0 && work.sharers == blocks)
        work.relief = std::min<uint32_t>(divide_up(tile_count(job.weight->columns), UNIT_TILES),
                                         work.units / blocks - 1);
    work.partials = 1 + divide_up((work.steps - 1 + work.relief) * work.sharers, work.units);
}

template <typename T, int ROWS, typename Out>
static uint32_t launch_stream_k(const struct pass &pass, const gemm_job &job)
{
    stream_arguments work = {};
    uint32_t width = job.weight->columns, blocks = pass.card().multiprocessors;
    work.outputs = round_up(job.weight->rows, MATRIX_ROW_GROUP);
    work.rows = job.rows;
    work.stride = job.stride;
    work.weight = map_of(job.weight->data, work.outputs, width, UNIT);
    work.x = map_of(job.x, job.rows, width, job.rows);
    uint32_t shrink_bytes = shrink_stage_bytes(UNIT_TILES, std::min(job.rows, 8U));
    work.stage_bytes = round_up(larger_of(sizeof(unit_stage<ROWS>), shrink_bytes), 1024);
    work.stages = MOST_RING_BYTES / work.stage_bytes;
    work.unit_cycles = pacing_cycles(UNIT_BYTES);
    share_out(work, job, blocks);

    uint32_t shared_bytes = work.stages * work.stage_bytes + sizeof(stream_memory);
    launch_shape shape = {blocks, STREAM_THREADS, shared_bytes};
    shape.carveout = GEMM_CARVEOUT;
    launch(pass.device, stream_k_kernel<T, ROWS, Out>, shape, work,
           ring_shrink_for<T>(pass, job, true, UNIT_TILES), job.out);
    return work.partials;
}

uint32_t stream_k_gemm(const struct pass &pass, const gemm_job &job)
{
    uint32_t partials = 0;
    with_dtype(pass.device, [&](auto element) {
        using T = decltype(element);
        if (job.is_f32())
            partials = job.rows > 32 ? launch_stream_k<T, 64, float>(pass, job)
                                     : launch_stream_k<T, 32, float>(pass, job);
        else /* see most_stream_k_rows */
            partials = job.rows > 16 ? launch_stream_k<T, 32, T>(pass, job)
                                     : launch_stream_k<T, 16, T>(pass, job);
    });
    return partials;
}
