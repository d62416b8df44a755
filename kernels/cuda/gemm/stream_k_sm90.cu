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
#include "kernels/cuda/gemm/knob.cuh"
#include "kernels/cuda/lora/ring_shrink_sm90.cuh"

constexpr uint32_t UNIT_BYTES = 32 << 10;
constexpr uint32_t UNIT_TILES = UNIT_BYTES / TILE_BYTES; /* of A */
constexpr uint32_t FEW_UNITS = 8;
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
    uint64_t *stamps; // KNOB
    uint32_t pace, delay, early, preloads;
};

/* A unit of W, and its columns of up to ROWS rows of x. A unit of fewer outputs leaves fewer
 * partial sums, but needs more of x. */
template <int MOST_ROWS, int UNIT_OUTPUTS> struct unit_stage {
    static constexpr uint32_t ROWS = MOST_ROWS, OUTPUTS = UNIT_OUTPUTS;
    static constexpr uint32_t COLUMNS = UNIT_BYTES / 2 / OUTPUTS, BOXES = COLUMNS / TILE_COLUMNS;

    uint16_t weight[BOXES][OUTPUTS][TILE_COLUMNS];
    uint16_t x[BOXES][ROWS][TILE_COLUMNS];
};

/* It follows the ring. */
struct stream_memory {
    ring_barriers barriers;
    mbarrier ready;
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

/* ---- W x */

/* Where a unit starts in W. Dividing for each would slow the producer. */
template <typename Stage> struct unit_place {
    const stream_arguments &work;
    uint32_t column;
    uint32_t output;

    DEVICE_INLINE unit_place(const stream_arguments &work, uint32_t unit)
        : work(work), column(unit % work.steps * Stage::COLUMNS),
          output(unit / work.steps * Stage::OUTPUTS)
    {
    }

    DEVICE_INLINE void advance()
    {
        column += Stage::COLUMNS;
        if (column == work.steps * Stage::COLUMNS) {
            column = 0;
            output += Stage::OUTPUTS;
        }
    }

    /* Only the rows of x that exist are copied, since TMA is slow to fill in zeros. What a stage
     * holds beyond them goes to sums that are not stored. */
    DEVICE_INLINE void load_x(const ring_cursor &ring) const
    {
        auto &stage = *reinterpret_cast<Stage *>(ring.stage());
        if (is_elected())
            for (uint32_t i = 0; i < Stage::BOXES; i++)
                tma_load(stage.x[i], work.x, {column + i * TILE_COLUMNS, 0}, ring.full(),
                         evict_normal());
    }

    DEVICE_INLINE void load_weights(const ring_cursor &ring) const
    {
        auto &stage = *reinterpret_cast<Stage *>(ring.stage());
        if (is_elected()) {
            ring.full().arrive_expecting((Stage::OUTPUTS + work.rows) * Stage::COLUMNS * 2);
            for (uint32_t i = 0; i < Stage::BOXES; i++)
                tma_load(stage.weight[i], work.weight, {column + i * TILE_COLUMNS, output},
                         ring.full(), evict_first());
        }
    }
};

/* Until the inputs have come, W is asked for no faster than memory delivers it. A queue would hold
 * up every load of the small kernels that still run. The first round's x is left to a consumer. */
template <typename Stage>
DEVICE_INLINE void fill_units(ring_cursor &ring, unit_place<Stage> unit, uint32_t count,
                              mbarrier &ready)
{
    const stream_arguments &work = unit.work;
    pause_cycles(work.pace * (blockIdx.x % 8) / 8 * work.delay, ready);
#pragma unroll 1
    for (uint32_t turn = 0; turn < count; turn++, ring.advance(), unit.advance()) {
        if (turn == ring.stages) {
            stamp(work.stamps, 1, USING_THREADS);
            await_inputs();
        }
        ring.await_empty();
        unit.load_weights(ring);
        if (turn >= ring.stages)
            unit.load_x(ring);
        else if (turn + 1 < count)
            pause_cycles(turn + 1 < work.early ? 0 : work.pace, ready);
    }
}

template <typename Stage>
DEVICE_INLINE void load_first_x(ring_cursor ring, unit_place<Stage> unit, uint32_t count,
                                mbarrier &ready)
{
    prefetch_map(unit.work.x);
    await_inputs();
    stamp(unit.work.stamps, 2);
    if (is_elected())
        ready.arrive();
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
template <int OUTPUTS, typename Out>
DEVICE_INLINE void clear_partials(const stream_arguments &work, uint32_t first_partial,
                                  uint32_t first_output, Out *gemm_output)
{
    constexpr uint32_t OCTETS = OUTPUTS / 8;
    uint32_t output = first_output + threadIdx.x % OCTETS * 8;
#pragma unroll 1
    for (uint32_t row = first_partial * work.rows + threadIdx.x / OCTETS;
         row < work.partials * work.rows && output < work.outputs; row += USING_THREADS / OCTETS)
        store_octet(gemm_output + row * work.stride + output, {});
}

/* Two sums are in the making at once: each of half the unit's outputs, or of half its columns. */
template <typename T, typename Stage, typename Out>
DEVICE_INLINE void use_units(ring_cursor &ring, const consumer &me, const stream_arguments &work,
                             uint32_t unit, uint32_t end, uint32_t partial, Out *gemm_output)
{
    constexpr int ROWS = Stage::ROWS;
    constexpr bool IS_TALL = Stage::OUTPUTS > 64;
    uint32_t first = unit; // KNOB
    for (uint32_t tile = unit / work.steps; unit < end; partial = 0, tile++) {
        uint32_t tile_end = (tile + 1) * work.steps, output = tile * Stage::OUTPUTS;
        float sums[2][ROWS / 2] = {};
#pragma unroll 1
        for (; unit < min(end, tile_end); unit++) {
            auto &stage = *reinterpret_cast<const Stage *>(ring.await_full());
            if (unit == first)
                stamp(work.stamps, 3);
            uint64_t weight = operand_at(stage.weight), x = operand_at(stage.x);
#pragma unroll
            for (auto &part : sums)
                pin<ROWS / 2>(part);
            wgmma_begin();
#pragma unroll
            for (int i = 0; i < 16; i++) {
                int half = i % 2, box = i / 8 + (IS_TALL ? 0 : 2 * half), within = i / 2 % 4 * 32;
                wgmma<ROWS>::template shared<T>(
                    sums[half],
                    weight +
                        (box * sizeof stage.weight[0] + IS_TALL * half * 64 * 128 + within) / 16,
                    x + (box * sizeof stage.x[0] + within) / 16);
            }
            wgmma_commit();
            wgmma_wait<0>();
#pragma unroll
            for (auto &part : sums)
                pin<ROWS / 2>(part);
            me.release(ring.advance());
        }
        stamp(work.stamps, 4);
        Out *out = gemm_output + partial * work.rows * work.stride;
        if constexpr (IS_TALL)
            store_partial<ROWS>(work, sums[1], output + 64, out);
#pragma unroll
        for (int i = 0; i < ROWS / 2 && !IS_TALL; i++)
            sums[0][i] += sums[1][i];
        store_partial<ROWS>(work, sums[0], output, out);
        if (unit == tile_end)
            clear_partials<Stage::OUTPUTS>(work, partial + 1, output, gemm_output);
        stamp(work.stamps, 5);
    }
}

/* For a block with few units, whose first item would else wait for memory. */
DEVICE_INLINE void fetch_start(const streamed_band &band, uint32_t width)
{
    uint32_t tiles = min(min(band.adjacent_tiles, tile_count(width)), FEW_UNITS * UNIT_TILES);
    if (band.height > 0)
        prefetch(band.start, tiles * band.height * TILE_BYTES / TILE_ROWS);
}

template <typename T, typename Stage, typename Out>
DEVICE_INLINE void stream_share(const stream_arguments &work, const ring_shrink<T> &shrink,
                                Out *gemm_output)
{
    stamp(work.stamps, 0);
    extern __shared__ __align__(1024) char shared_memory[];
    auto &shared =
        *reinterpret_cast<stream_memory *>(shared_memory + work.stages * work.stage_bytes);
    let_next_kernel_start();
    uint32_t all_items = shrink.items();
    if (threadIdx.x == 0) {
        prefetch_map(work.weight);
        shared.shrink.items_found.start(32);
        shared.ready.start(1);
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
        if (items)
            stamp(work.stamps, 6, USING_THREADS + 32);
        return;
    }
    if (me.warp < USING_THREADS / 32) {
        uint32_t partial = unit < end ? mine.partial_of(unit) : 0;
        if (me.warp == 0)
            load_first_x<Stage>(ring, {work, unit}, end - unit, shared.ready);
        else if (work.preloads)
            await_inputs();
        use_units<T, Stage>(ring, me, work, unit, end, partial, gemm_output);
    } else {
        fill_units<Stage>(ring, {work, unit}, end - unit, shared.ready);
    }
    if (items > 0) {
        shrink.run(items, me, ring, shared.shrink, unit == end);
        stamp(work.stamps, 7);
    }
}
#endif

template <typename T, typename Stage, typename Out>
__global__ __launch_bounds__(STREAM_THREADS) void stream_k_kernel(
    const __grid_constant__ stream_arguments work, const __grid_constant__ ring_shrink<T> shrink,
    Out *gemm_output)
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    stream_share<T, Stage>(work, shrink, gemm_output);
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

/* `work` comes with its steps, and with as many stages as fit. */
static void share_out(stream_arguments &work, const gemm_job &job, uint32_t tiles, uint32_t blocks)
{
    constexpr uint32_t MOST_TILE_SHARERS = 6; /* an epilogue loads that many partial sums at once */
    work.units = tiles * work.steps;
    if (job.is_f32() || work.outputs > SPLIT_OUTPUTS / 3 ||
        work.outputs > 2 * blocks * TILE_OUTPUTS) {
        work.sharers = std::min(blocks, tiles);
        work.grain = work.steps;
        work.partials = 1;
        return;
    }

    /* Where the rings hold all of W before x comes, a few items get blocks of their own, and the
     * rings are no larger than that takes. */
    uint32_t items = job.bands * job.stacked, spare = items <= blocks / 8 ? items : 0;
    uint32_t each =
        std::max(divide_up(work.units, blocks - spare), divide_up(work.steps, MOST_TILE_SHARERS));
    bool is_small = spare == items && each <= sm_knob("SM_SMALL", work.stages);
    uint32_t tile_sharers = divide_up(work.steps, each), room = blocks - (is_small ? spare : 0);
    if (is_small && each <= sm_knob("SM_FIT", 0))
        work.stages = std::clamp(each, 2U, work.stages);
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

template <typename T, typename Stage, typename Out>
static uint32_t launch_stream_k(const struct pass &pass, const gemm_job &job)
{
    stream_arguments work = {};
    uint32_t width = job.weight->columns, blocks = pass.card().multiprocessors;
    work.outputs = round_up(job.weight->rows, MATRIX_ROW_GROUP);
    work.rows = job.rows;
    work.stride = job.stride;
    work.weight = map_of(job.weight->data, work.outputs, width, Stage::OUTPUTS);
    work.x = map_of(job.x, job.rows, width, job.rows);
    work.steps = divide_up(width, Stage::COLUMNS);
    work.stage_bytes = round_up(
        std::max<uint32_t>(sizeof(Stage), shrink_stage_bytes(UNIT_TILES, std::min(job.rows, 8U))),
        1024);
    work.stages = std::min(MOST_RING_BYTES / work.stage_bytes, sm_knob("SM_STAGES", 8));
    share_out(work, job, divide_up(work.outputs, Stage::OUTPUTS), blocks);
    work.stamps = stamps_for(job.module, 0);
    work.pace = sm_knob("SM_PACE", 2300);
    work.delay = sm_knob("SM_DELAY", 1);
    work.early = sm_knob("SM_EARLY", 1);
    work.preloads = sm_knob("SM_PRE", 0);

    uint32_t shared_bytes = work.stages * work.stage_bytes + sizeof(stream_memory);
    launch_shape shape = {blocks, STREAM_THREADS, shared_bytes};
    shape.keeps_shared_memory = true;
    launch(pass.device, stream_k_kernel<T, Stage, Out>, shape, work,
           ring_shrink_for<T>(pass, job, true, UNIT_TILES), job.out);
    return work.partials;
}

uint32_t stream_k_gemm(const struct pass &pass, const gemm_job &job)
{
    uint32_t partials = 0;
    with_dtype(pass.device, [&](auto element) {
        using T = decltype(element);
        auto run = job.is_f32() ? (job.rows > 32 ? launch_stream_k<T, unit_stage<64, 128>, float>
                                                 : launch_stream_k<T, unit_stage<32, 128>, float>)
                   : job.rows > 16
                       ? launch_stream_k<T, unit_stage<32, 128>, T> /* see most_stream_k_rows */
                   : job.rows > sm_knob("SM_WIDE", 16) ? launch_stream_k<T, unit_stage<16, 128>, T>
                                                       : launch_stream_k<T, unit_stage<16, 64>, T>;
        partials = run(pass, job);
    });
    return partials;
}
