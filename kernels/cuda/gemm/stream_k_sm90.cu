/* stream_k_sm90.cu - W x and A x for a step of few rows, in one kernel. Hopper only.
 *
 * Such a step is one read of W and A, so all that matters is that memory never idles:
 *
 * - Each multiprocessor has one block, and all blocks read equal bytes. W is cut into units of 128
 *   outputs by 128 columns, and a block takes a run of them. Outputs that several blocks share come
 *   out as several partial sums, which the kernel that reads the product adds.
 * - The bands of A are dealt to the same blocks, which get fewer units for it. A kernel of their
 * own would wait microseconds for each dependent load, behind the queue that W keeps full.
 * - One warp fills a ring in shared memory and four use it. The filling starts while the kernels
 *   before this one still run.
 */
#include <cudaTypedefs.h>

#include "kernels/cuda/lora/shrink.cuh"
#include "kernels/cuda/runtime/sm90.cuh"

constexpr int UNIT = 128;
constexpr int UNIT_TILES = 16; /* of A, which are as many bytes as a unit of W */
constexpr int STAGES = 4;

/* Filled before the wait; more would delay the small kernel that is still running. */
[[maybe_unused]] constexpr int EARLY_STAGES = 2;
constexpr int USING_THREADS = 128;
constexpr int MOST_ITEMS = 64; /* of the shrink, for one block */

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

struct __align__(1024) stage
{
    union {
        uint16_t weight[2][UNIT][TILE_COLUMNS];
        uint16_t tiles[UNIT_TILES * TILE_ROWS][TILE_COLUMNS];
    };
    union {
        uint16_t x[2][STREAMED_ROWS][TILE_COLUMNS];
        uint16_t band_x[8][UNIT_TILES * TILE_COLUMNS + 32]; /* padded against bank conflicts */
    };
};

/* A band's tiles lie side by side up to the end of a page, so most stages are one copy. */
struct streamed_band : band_of_a {
    const char *start;
    uint32_t adjacent_tiles;
};

struct ring {
    stage stages[STAGES];
    mbarrier filled[STAGES];
    mbarrier emptied[STAGES];
    mbarrier items_found;
    streamed_band items[MOST_ITEMS];
    dot_shares<USING_THREADS / 32, 1> shares;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/* This block's work. All blocks have the same number of items, but for some spread evenly among
 * them that have one more. */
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
        return block * each + block * extra / gridDim.x;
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

/* The filling warp's and the using warps' common count of stages. */
struct ring_cursor {
    struct ring &ring;
    uint32_t turn = 0;

    DEVICE_INLINE uint32_t slot() const
    {
        return turn % STAGES;
    }

    DEVICE_INLINE stage &await_empty()
    {
        if (turn >= STAGES)
            ring.emptied[slot()].await(turn / STAGES - 1);
        return ring.stages[slot()];
    }

    DEVICE_INLINE const stage &await_full()
    {
        ring.filled[slot()].await(turn / STAGES);
        return ring.stages[slot()];
    }

    DEVICE_INLINE void release()
    {
        ring.emptied[slot()].arrive();
        turn++;
    }
};

/* ---- W x. HALVES is the number of groups of 32 rows of x. */

template <int HALVES>
DEVICE_INLINE void fill_units(ring_cursor &at, const stream_arguments &work, uint32_t first,
                              uint32_t count)
{
    auto copy_weight = [&](uint32_t turn) {
        mbarrier &filled = at.ring.filled[turn % STAGES];
        uint32_t row = (first + turn) / work.steps * UNIT,
                 column = (first + turn) % work.steps * UNIT;
        if (lane_id() != 0)
            return;
        filled.arrive_expecting((UNIT + 32 * HALVES) * UNIT * 2);
        for (int i = 0; i < 2; i++)
            tma_load(at.ring.stages[turn % STAGES].weight[i], work.weight, row,
                     column + i * TILE_COLUMNS, filled, evict_first());
    };
    prefetch_map(work.x);
    for (uint32_t turn = 0; turn < min(count, EARLY_STAGES); turn++)
        copy_weight(turn);
    await_inputs();
    for (; at.turn < count; at.turn++) {
        stage &stage = at.await_empty();
        if (at.turn >= EARLY_STAGES)
            copy_weight(at.turn);
        for (int i = 0; i < 2 && lane_id() == 0; i++)
            tma_load(stage.x[i], work.x, 0,
                     (first + at.turn) % work.steps * UNIT + i * TILE_COLUMNS,
                     at.ring.filled[at.slot()], evict_normal());
        __syncwarp();
    }
}

template <int HALVES, typename Out>
DEVICE_INLINE void store_partial(const stream_arguments &work, const float (&sums)[2 * HALVES][16],
                                 uint32_t first_output, Out *partial)
{
#pragma unroll
    for (int i = 0; i < 32 * HALVES; i++) {
        int part = i / 16, j = i % 16;
        uint32_t output = first_output + part % 2 * 64 + 16 * warp_id() + j % 4 / 2 * 8 + quad_id();
        uint32_t row = part / 2 * 32 + j / 4 * 8 + 2 * lane_in_quad() + j % 2;
        if (row < work.rows && output < work.outputs)
            partial[row * work.stride + output] = Out(sums[part][j]);
    }
}

/* A tile that fewer blocks share than there are partial sums has zeros in the rest. */
template <typename Out>
DEVICE_INLINE void clear_partials(const stream_arguments &work, uint32_t first_partial,
                                  uint32_t first_output, Out *product)
{
    uint32_t output = first_output + threadIdx.x % 16 * 8;
    for (uint32_t row = first_partial * work.rows + threadIdx.x / 16;
         row < work.partials * work.rows && output < work.outputs; row += USING_THREADS / 16)
        store_octet(product + row * work.stride + output, {});
}

template <typename T, int HALVES, typename Out>
DEVICE_INLINE void use_units(ring_cursor &at, const share &mine, uint32_t unit, uint32_t end,
                             Out *product)
{
    const stream_arguments &work = mine.work;
    for (uint32_t partial = unit < end ? mine.partial_of(unit) : 0; unit < end; partial = 0) {
        uint32_t tile = unit / work.steps, tile_end = (tile + 1) * work.steps;
        float sums[2 * HALVES][16] = {};
        for (; unit < min(end, tile_end); unit++) {
            const stage &stage = at.await_full();
            begin_group_products();
#pragma unroll
            for (int column = 0; column < UNIT; column += 16)
#pragma unroll
                for (int part = 0; part < 2 * HALVES; part++)
                    group_product<T>(sums[part],
                                     &stage.weight[column / 64][part % 2 * 64][column % 64],
                                     &stage.x[column / 64][part / 2 * 32][column % 64]);
            end_group_products(sums);
            at.release();
        }
        store_partial<HALVES>(work, sums, tile * UNIT, product + partial * work.rows * work.stride);
        if (unit == tile_end)
            clear_partials(work, partial + 1, tile * UNIT, product);
    }
}

/* ---- A x. In a stage, each warp uses four tiles. */

template <typename T>
DEVICE_INLINE streamed_band find_streamed_band(const shrink_arguments<T> &work, uint32_t item)
{
    band_of_a band = find_band(work, item);
    if (band.height == 0)
        return {band, nullptr, 0};
    page_layout page = work.batch.page;
    place first = place_of_tile(band.a, band.rank, work.width, band.listed.index, 0, page);
    return {band, packed_version{work.batch, band.listed.first_page_id}.at<char>(first),
            uint32_t((page.bytes - first.byte) / (band.height * TILE_COLUMNS * sizeof(T)))};
}

template <typename T>
DEVICE_INLINE void fill_band(ring_cursor &at, const shrink_arguments<T> &work,
                             const streamed_band &band)
{
    uint32_t tiles = tile_count(work.width), tile_bytes = band.height * TILE_COLUMNS * sizeof(T);
    for (uint32_t first = 0; first < tiles; first += UNIT_TILES, at.turn++) {
        uint32_t count = min(tiles - first, UNIT_TILES), column = first * TILE_COLUMNS;
        uint32_t row_bytes = min(work.width - column, UNIT_TILES * TILE_COLUMNS) * sizeof(T);
        bool at_once = first + count <= band.adjacent_tiles;
        const void *tile = band.start + first * tile_bytes;
        if (!at_once)
            tile = band.tile(work, first + min(lane_id(), count - 1));

        stage &stage = at.await_empty();
        mbarrier &filled = at.ring.filled[at.slot()];
        if (lane_id() == 0)
            filled.arrive_expecting(count * tile_bytes + band.listed.rows * row_bytes);
        __syncwarp();
        if (lane_id() < (at_once ? 1 : count))
            tma_copy(stage.tiles[lane_id() * band.height], tile,
                     at_once ? count * tile_bytes : tile_bytes, filled, evict_first());
        if (lane_id() < band.listed.rows)
            tma_copy(stage.band_x[lane_id()],
                     work.x_RK + (band.listed.first_row + lane_id()) * work.width + column,
                     row_bytes, filled, evict_normal());
        __syncwarp();
    }
}

template <typename T>
DEVICE_INLINE void use_band(ring_cursor &at, const shrink_arguments<T> &work, const band_of_a &band)
{
    float sums[1][4] = {};
    uint32_t g = quad_id(), height = band.height, rows = band.listed.rows;
    for (uint32_t first = 0; first < work.width; first += UNIT_TILES * TILE_COLUMNS) {
        const stage &stage = at.await_full();
#pragma unroll
        for (int i = 0; i < 8; i++) {
            uint32_t column = (8 * warp_id() + i) * 32 + 8 * lane_in_quad();
            const uint16_t *a =
                &stage.tiles[column / TILE_COLUMNS * height + g][column % TILE_COLUMNS];
            bool exists = first + column < work.width;
            dot_rows<T>(sums[0], load_if(exists && g < height, a),
                        load_if(exists && g + 8 < height, a + 8 * TILE_COLUMNS),
                        load_if(exists && g < rows, &stage.band_x[g][column]));
        }
        at.release();
    }
    gather_dots(at.ring.shares, sums, band.store_low<1>(work));
}

template <typename T, int HALVES, typename Out>
DEVICE_INLINE void stream_share(const stream_arguments &work, const shrink_arguments<T> &shrink,
                                Out *product)
{
    extern __shared__ char shared_memory[];
    auto &shared =
        *reinterpret_cast<ring *>(shared_memory + -shared_address(shared_memory) % alignof(ring));
    share mine(work, work.has_bands ? shrink.items() : 0);
    if (threadIdx.x == 0) {
        for (int i = 0; i < STAGES; i++) {
            shared.filled[i].start(1);
            shared.emptied[i].start(USING_THREADS);
        }
        shared.items_found.start(USING_THREADS);
        prefetch_map(work.weight);
    }
    __syncthreads();
    let_next_kernel_start();

    uint32_t unit = mine.first_unit(blockIdx.x), end = mine.first_unit(blockIdx.x + 1);
    uint32_t item = mine.first_item(blockIdx.x), items = mine.first_item(blockIdx.x + 1) - item;
    bool fills = threadIdx.x >= USING_THREADS;
    ring_cursor at = {shared};
    if (fills) {
        fill_units<HALVES>(at, work, unit, end - unit);
    } else {
        if (threadIdx.x < items)
            shared.items[threadIdx.x] = find_streamed_band(shrink, item + threadIdx.x);
        shared.items_found.arrive();
        __syncwarp();
        use_units<T, HALVES>(at, mine, unit, end, product);
    }

    shared.items_found.await(0);
    for (const streamed_band *band = shared.items; band < shared.items + items; band++) {
        if (band->height > 0 && fills)
            fill_band(at, shrink, *band);
        else if (band->height > 0)
            use_band(at, shrink, *band);
    }
}
#endif

template <typename T, int HALVES, typename Out>
__global__ __launch_bounds__(USING_THREADS + 32) void stream_k_kernel(
    const __grid_constant__ stream_arguments work,
    const __grid_constant__ shrink_arguments<T> shrink, Out *product)
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    stream_share<T, HALVES>(work, shrink, product);
#else
    (void)work, (void)shrink, (void)product;
    __trap();
#endif
}

/* A row-major matrix of 16-bit values, to be copied in boxes of `box_rows` x 64. */
static CUtensorMap map_of(const void *data, uint32_t rows, uint32_t columns, uint32_t box_rows)
{
    /* Looked up, so that the worker can start, and say so, on a machine with no driver. */
    static const auto encode = [] {
        void *function = nullptr;
        CHECK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                               cudaEnableDefault));
        return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
    }();
    CUtensorMap map = {};
    const cuuint64_t sizes[] = {columns, rows}, row_bytes = 2ULL * columns;
    const cuuint32_t box[] = {TILE_COLUMNS, box_rows}, steps[] = {1, 1};
    if (!encode || encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void *>(data), sizes,
                          &row_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                          CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS)
        report_failure("cuTensorMapEncodeTiled failed for %u x %u", rows, columns);
    return map;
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

uint32_t streamable_bands(const struct pass &pass)
{
    return MOST_ITEMS * pass.card().multiprocessors / MAX_STACKED;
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
    work.x = map_of(job.x, job.rows, width, round_up(job.rows, 32));
    share_out(work, pass.card().multiprocessors, width, job.out_dtype == DTYPE_F32);

    launch_shape shape = {pass.card().multiprocessors, USING_THREADS + 32,
                          sizeof(ring) + alignof(ring)};
    with_dtype(pass.device, [&](auto element) {
        using T = decltype(element);
        auto run = [&](auto kernel) {
            launch(pass.device, kernel, shape, work, shrink_arguments_for<T>(pass, job), job.out);
        };
        if (job.out_dtype == DTYPE_F32)
            run(job.rows > 32 ? stream_k_kernel<T, 2, float> : stream_k_kernel<T, 1, float>);
        else
            run(job.rows > 32 ? stream_k_kernel<T, 2, T> : stream_k_kernel<T, 1, T>);
    });
    return work.partials;
}
