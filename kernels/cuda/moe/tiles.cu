/* tiles.cu - a whole projection in one launch, for weights that meet few rows: A x, W x, B t,
 * gains, biases and any GLU. Each weight and each factor is read once for a tile of 16 slots.
 *
 * The grid's first blocks do A x. The others multiply by W, and then wait for their tile's A x,
 * which has usually ended by then. They can wait because blocks start in the order of the grid.
 */
#include "kernels/cuda/moe/tile.cuh"

constexpr uint32_t BLOCKS_PER_MULTIPROCESSOR = 3;

/* A tile's counter goes up as each of its blocks ends, and the last one takes it back to 0. */
DEVICE_INLINE void count_block(const tile_work &job, uint32_t index)
{
    atomicInc(job.done + index, job.shrinkers + job.multipliers - 1);
}

DEVICE_INLINE uint32_t load_acquire(const uint32_t *address)
{
    uint32_t value;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
    return value;
}

/* No other block counts before all of these have. */
DEVICE_INLINE void await_shrinkers(const tile_work &job, uint32_t index)
{
    while (load_acquire(job.done + index) < job.shrinkers)
        __nanosleep(20);
    __syncwarp();
}

/* ---- A x */

/* The warps take turns at the band's tiles, two at a time. */
template <typename T>
DEVICE_INLINE void shrink_item(const tile_arguments &work, const tile_work &job,
                               const open_tile &mine, tile_item item, uint32_t side)
{
    packed_version version = {work.batch, item.first_page_id};
    const packed_module *packed = version.module(mine.module(job, side));
    uint32_t rank = packed->rank, width = job.weight.columns, tiles = tile_count(width);
    tiled_matrix a = packed->a;
    float scale = packed->scale * item.weight;
    for (uint32_t i = threadIdx.x; item.index == 0 && i < job.next_modules; i += blockDim.x)
        prefetch_line(version.module(job.module + 1 + i));
    if (item.index >= band_count(rank))
        return;

    uint32_t height = band_rows(rank, item.index);
    uint32_t row = mine.slots[item.first + min(quad_id(), item.slots - 1)].x_row;
    dot_operands<T> dots = {static_cast<const T *>(job.x) + (int64_t(row) - quad_id()) * width,
                            item.slots, width, height};
    float sums[1][4] = {};
    const T *found = nullptr;
    for (uint32_t round = 0; round < shrink_rounds(width); round++) {
        if (round % 16 == 0) {
            uint32_t tile = (round + lane_id() / 2) * ROUND_TILES + 2 * warp_id() + lane_id() % 2;
            found = tile < tiles ? version.tile<T>(a, rank, width, item.index, tile) : nullptr;
            if (found)
                prefetch(found, height * TILE_COLUMNS * sizeof(T));
            await_inputs();
        }
        dots.add(sums, round * ROUND_TILES + 2 * warp_id(), found, round % 16 * 2,
                 [](bool wanted, const T *values) { return load_once_if(wanted, values); });
    }
    __shared__ dot_shares<TILE_WARPS, 1> shares;
    gather_dots(shares, sums, [&](uint32_t r, uint32_t slot, float sum) {
        if (slot < item.slots)
            mine.low<T>(work, item.first + slot, item.band, side)[r] = T(scale * sum);
    });
}

template <typename T>
DEVICE_INLINE void shrink_tile(const tile_arguments &work, const tile_work &job,
                               const open_tile &mine, uint32_t index, uint32_t part)
{
    static_assert(TILE_WARPS == SHRINK_WARPS);
    if (mine.items() == 0)
        return;
    for (uint32_t at = part; at < mine.items() * job.stacked; at += job.shrinkers)
        shrink_item<T>(work, job, mine, mine.item(work.batch, at / job.stacked), at % job.stacked);
    await_inputs();
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        count_block(job, index);
    }
}

/* ---- W x + B t */

/* A warp's outputs. With a GLU, the strips of a block are gate's and up's in turn. */
struct warp_strip {
    uint32_t way;
    uint32_t side;
    uint32_t column; /* the first, within the side */

    DEVICE_INLINE warp_strip(const tile_work &job, uint32_t part, uint32_t warp)
    {
        uint32_t shift = __ffs(job.ways) - 1, strip = (part * TILE_WARPS + warp) >> shift;
        way = warp & (job.ways - 1);
        side = strip & (job.stacked - 1);
        column = (strip >> (job.stacked - 1)) * MATRIX_ROW_GROUP;
    }
};

/* Lane (g, q) has outputs 4g to 4g + 3 of slots 2q and 2q + 1, as [8 slots][two outputs][mma's]. */
using strip_sums = float[SHORT_TILE_SLOTS / 8][2][4];

/* One item's ranks of B at a strip. */
template <typename T> struct strip_of_b {
    const T *values;
    uint32_t band;
    uint8_t height; /* 0 where the module has no such band */
    uint8_t first;
    uint8_t slots;
};

/* A strip's warps take turns at the items. The lanes find 32 of a warp's, from its `first`. */
template <typename T>
DEVICE_INLINE void find_b(strip_of_b<T> (&found)[32], const tile_arguments &work,
                          const tile_work &job, const open_tile &mine, warp_strip strip,
                          uint32_t first)
{
    uint32_t number = strip.way + (first + lane_id()) * job.ways;
    __syncwarp();
    if (number < mine.items()) {
        tile_item item = mine.item(work.batch, number);
        const T *tile = nullptr;
        uint32_t height = find_tile_of_b(work.batch, item, mine.module(job, strip.side), job.width,
                                         strip.column / TILE_COLUMNS, tile);
        if (height > 0)
            prefetch(tile, height * TILE_COLUMNS * sizeof(T));
        found[lane_id()] = {tile + strip.column % TILE_COLUMNS, item.band, uint8_t(height),
                            uint8_t(item.first), uint8_t(item.slots)};
    }
    __syncwarp();
}

/* Lane q of a quad takes ranks 4q to 4q + 3 of both operands. The other slots get zeros for t, and
 * stay as they are because B is finite. B is on its way while `await_low` waits. */
template <typename T, typename Await>
DEVICE_INLINE void add_b(strip_sums &sums, const tile_arguments &work, const open_tile &mine,
                         uint32_t side, strip_of_b<T> b, Await await_low)
{
    uint32_t rank = 4 * lane_in_quad(), slot = b.first / 8 * 8 + quad_id();
    uint2 r[4], low = {};
#pragma unroll
    for (uint32_t i = 0; i < 4; i++)
        r[i] = rank + i < b.height ? *reinterpret_cast<const uint2 *>(
                                         b.values + (rank + i) * TILE_COLUMNS + 4 * quad_id())
                                   : uint2{};
    await_low();
    if (b.height > 0 && slot - b.first < b.slots)
        low = __ldcg(reinterpret_cast<const uint2 *>(mine.low<T>(work, slot, b.band, side) + rank));
#pragma unroll
    for (uint32_t pair = 0; pair < 2; pair++) {
        auto word = [&](int i) { return pair ? r[i].y : r[i].x; };
        uint4 outputs = {
            __byte_perm(word(0), word(1), 0x5410), __byte_perm(word(0), word(1), 0x7632),
            __byte_perm(word(2), word(3), 0x5410), __byte_perm(word(2), word(3), 0x7632)};
        if (b.first < 8)
            mma<T>(sums[0][pair], outputs, low);
        else
            mma<T>(sums[1][pair], outputs, low);
    }
}

/* Goes down from chunk `index`, which is loaded, with DEPTH chunks in registers. So only the first
 * can lack columns, and a lane's inputs can stay zeros until it has some. */
template <uint32_t GROUPS, uint32_t DEPTH, typename T, int KIND>
DEVICE_INLINE void multiply_strip(strip_sums &sums, const tile_work &job, const open_tile &mine,
                                  const chunk_reader<T, KIND> &reader, int32_t index,
                                  const typename chunk_reader<T, KIND>::chunk &first)
{
    const int32_t ways = job.ways, second_half = reader.column_of(1) - reader.column_of(0);
    const int32_t way = warp_id() & (ways - 1);

    /* The warps of a strip ask L2 for runs of DEPTH chunks, below those that are on their way. */
    const int32_t lead = job.rolls ? (1 + job.ahead) * ways + way * (DEPTH - 1) - 1 : INT32_MAX;
    const T *x[GROUPS];
    int32_t columns[GROUPS]; /* from there */
#pragma unroll
    for (uint32_t group = 0, slot = quad_id(); group < GROUPS; group++, slot += 8) {
        x[group] = static_cast<const T *>(job.ordered_x) +
                   uint64_t(mine.slots[slot].x_row) * job.weight.columns + reader.column_of(0);
        columns[group] = slot < mine.tile.rows ? job.weight.columns - reader.column_of(0) : 0;
    }

    typename chunk_reader<T, KIND>::chunk loaded[DEPTH] = {first};
    uint4 inputs[DEPTH][GROUPS][2] = {};
    auto load_inputs = [&](uint32_t stage, int32_t chunk) {
#pragma unroll
        for (uint32_t i = 0; i < 2 * GROUPS; i++)
            if (chunk * CHUNK_COLUMNS + int32_t(i % 2) * second_half < columns[i / 2])
                inputs[stage][i / 2][i % 2] =
                    load_if(true, x[i / 2] + chunk * CHUNK_COLUMNS + i % 2 * second_half);
    };
    load_inputs(0, index);
#pragma unroll
    for (int32_t stage = 1; stage < int32_t(DEPTH); stage++) {
        if (index < stage * ways)
            break;
        loaded[stage] = reader.load(index - stage * ways, true);
        load_inputs(stage, index - stage * ways);
    }

#pragma unroll 1
    while (index >= 0) {
        if (KIND != QUANT_NONE && index > lead)
            reader.fetch(max(index - lead - int32_t(DEPTH), 0), index - lead);
#pragma unroll
        for (uint32_t stage = 0; stage < DEPTH && index >= 0; stage++, index -= ways) {
#pragma unroll
            for (uint32_t i = 0; i < 4; i++) {
                uint32_t half = i / 2, pair = i % 2;
                uint4 low = reader.unpack_shrunk(loaded[stage], 2 * pair, half);
                uint4 high = reader.unpack_shrunk(loaded[stage], 2 * pair + 1, half);
#pragma unroll
                for (uint32_t group = 0; group < GROUPS; group++)
                    dot_rows<T>(sums[group][pair], low, high, inputs[stage][group][half]);
            }
            int32_t next = index - int32_t(DEPTH) * ways;
            if (next >= 0) {
                loaded[stage] = reader.load(next, true);
                load_inputs(stage, next);
            }
        }
    }
#pragma unroll
    for (uint32_t i = 0; i < 8 * GROUPS; i++)
        sums[i / 8][i / 4 % 2][i % 4] *= reader.SHRUNK;
}

/* The padding is against bank conflicts. */
using block_sums = float[TILE_WARPS][SHORT_TILE_SLOTS][MATRIX_ROW_GROUP + 4];

/* A thread takes eight outputs of one slot: it adds up their warps' sums, and does the rest. */
template <typename T>
DEVICE_INLINE void store_outputs(const tile_arguments &work, const tile_work &job,
                                 const open_tile &mine, uint32_t part, const block_sums &shares)
{
    uint32_t warps = job.ways * job.stacked, octets = 4 * TILE_WARPS / warps;
    output_vectors vectors = {job.bias ? job.bias + mine.tile.expert * job.bias_stride : nullptr,
                              FEATURE_VECTORS};
    for (uint32_t at = threadIdx.x; at < mine.tile.rows * octets; at += 32 * TILE_WARPS) {
        uint32_t slot = at / octets, warp = at % octets / 4 * warps, within = at % 4 * 8;
        uint32_t column = warp_strip(job, part, warp).column + within;
        uint64_t row = mine.tile.first_row + slot;
        if (column >= job.width)
            continue;
        octet values[1] = {}, gates;
#pragma unroll 1
        for (uint32_t side = 0; side < job.stacked; side++) {
            gates = values[0];
            values[0] = {};
            for (uint32_t way = 0; way < job.ways; way++)
                add_scaled(values[0], load_octet(&shares[warp++][slot][within]));
            add_partials<1>(values[0],
                            static_cast<const T *>(job.given) + row * job.weight.outputs +
                                side * job.width + column,
                            0, job.partials, job.partial_stride);
            vectors.apply(work.batch, mine.slots[slot].terms, mine.module(job, side),
                          {side, side * job.width, job.width}, column, values);
        }
        if (job.stacked == 2)
            job.glu.apply(values[0], gates);
        if (job.is_f32)
            store_octet(static_cast<float *>(job.out) + row * job.stride + column, values[0]);
        else
            store_octet(static_cast<T *>(job.out) + row * job.stride + column, values[0]);
    }
}

template <typename T, int KIND>
DEVICE_INLINE void multiply_tile(const tile_arguments &work, const tile_work &job,
                                 const open_tile &mine, uint32_t index, uint32_t part)
{
    extern __shared__ nf4_table table[];
    __shared__ strip_of_b<T> found[TILE_WARPS][32];
    __shared__ __align__(16) block_sums shares;

    warp_strip strip(job, part, warp_id());
    bool is_used = strip.column < job.width;
    int32_t chunks = is_used ? job.weight.chunks : 0, last = chunks - 1 - int32_t(strip.way);

    /* Lanes past the matrix read its last outputs again. */
    uint32_t first_output =
        min(strip.side * job.width + strip.column, job.weight.outputs - 4 - 4 * quad_id());
    chunk_reader<T, KIND> reader(job.weight, *table, mine.tile.expert, first_output,
                                 !job.is_routed && job.tiles > 1 ? evict_normal() : evict_first());
    auto first = reader.load(max(last, 0), last >= 0);
    int32_t end = chunks - int32_t(job.ways + strip.way * job.ahead);
    if (end > 0)
        reader.fetch(max(end - int32_t(job.ahead), 0), end);
    reader.fetch_scales(0, strip.way == 0 ? chunks : 0);
    if (is_used)
        find_b(found[warp_id()], work, job, mine, strip, 0);
    if constexpr (KIND == QUANT_NF4)
        fill_table(*table, job.weight);
    await_inputs();
    if (work.triggers_late)
        let_next_kernel_start();

    strip_sums sums = {};
    if (last >= 0 && mine.tile.rows <= 8)
        multiply_strip<1, chunk_reader<T, KIND>::PIECES == 2 ? 2 : 1>(sums, job, mine, reader, last,
                                                                      first);
    else if (last >= 0)
        multiply_strip<2, 1>(sums, job, mine, reader, last, first);
    uint32_t items = is_used ? mine.items() : 0;
    for (uint32_t turn = 0; strip.way + turn * job.ways < items; turn++) {
        if (turn > 0 && turn % 32 == 0)
            find_b(found[warp_id()], work, job, mine, strip, turn);
        add_b(sums, work, mine, strip.side, found[warp_id()][turn % 32], [&] {
            if (turn == 0)
                await_shrinkers(job, index);
        });
    }

#pragma unroll
    for (uint32_t i = 0; i < SHORT_TILE_SLOTS / 4; i++) {
        uint32_t slot = i / 2 * 8 + 2 * lane_in_quad() + i % 2;
        const auto &[low, high] = sums[i / 2];
        if (slot < mine.tile.rows)
            *reinterpret_cast<float4 *>(&shares[warp_id()][slot][4 * quad_id()]) = {
                low[i % 2], low[2 + i % 2], high[i % 2], high[2 + i % 2]};
    }
    __syncthreads();
    if (threadIdx.x == 0 && mine.items() > 0)
        count_block(job, index);
    store_outputs<T>(work, job, mine, part, shares);
}

/* Neighbours in the grid have the same outputs, so that L2 serves an expert's further tiles. */
template <typename T, int KIND>
__global__ __launch_bounds__(32 * TILE_WARPS, BLOCKS_PER_MULTIPROCESSOR) void tile_gemm(
    const __grid_constant__ tile_arguments work)
{
    __shared__ open_tile mine;
    bool is_second = blockIdx.x >= work.jobs[0].blocks();
    const tile_work &job = work.jobs[is_second];
    uint32_t block = blockIdx.x - (is_second ? work.jobs[0].blocks() : 0);
    uint32_t index = block % job.tiles, part = block / job.tiles;
    if (!mine.open(work, job, index))
        return;
    if (part >= job.shrinkers)
        return multiply_tile<T, KIND>(work, job, mine, index, part - job.shrinkers);
    let_next_kernel_start();
    shrink_tile<T>(work, job, mine, index, part);
}

/* ---- Launching */

/* Enough for a tile with its share of the slots, each on adapters of its own. */
static uint32_t shrinkers_for(const struct pass &pass, const tile_work &job, uint32_t slots)
{
    const launch_sizes &sizes = pass.sizes;
    uint32_t runs = std::min<uint32_t>(divide_up(slots, job.tiles),
                                       sizes.block_rows == 8 ? sizes.row_blocks : 2);
    uint32_t bands = divide_up(sizes.row_bands, std::max(sizes.row_blocks, 1U));
    return job.stacked * std::min(runs * bands, SHORT_TILE_SLOTS);
}

/* A strip gets many warps, unless that leaves each too little, or makes many short-lived blocks. */
static void share_out(const struct pass &pass, tile_work &job, quant_type kind)
{
    constexpr uint32_t FEWEST_CHUNKS = 4, SHORTEST_SHARE_BYTES = 16 << 10,
                       PREFETCHED_BYTES = 7 << 20;
    uint32_t chunk_bytes =
        MATRIX_ROW_GROUP * CHUNK_COLUMNS * (kind == QUANT_NONE ? 16 : code_bits(kind)) / 8;
    uint32_t strips = divide_up(job.width, MATRIX_ROW_GROUP) * job.stacked;
    uint32_t room = BLOCKS_PER_MULTIPROCESSOR * pass.card().multiprocessors;

    /* A lone row's blocks keep in step, so memory would idle between their waves. A plain matrix
     * still needs several warps side by side, to read long runs of its rows. */
    bool wants_one_wave = pass.sizes.rows == 1 && kind != QUANT_NONE;
    for (job.ways = TILE_WARPS / job.stacked;; job.ways /= 2) {
        job.multipliers = divide_up(strips * job.ways, TILE_WARPS);
        uint32_t chunks = job.weight.chunks / job.ways;
        bool fits = job.tiles * job.multipliers <= room;
        bool is_long = !wants_one_wave && chunks * chunk_bytes >= SHORTEST_SHARE_BYTES;
        if (job.ways == 1 || (chunks >= FEWEST_CHUNKS && (fits || is_long)))
            break;
    }
    uint32_t warps = std::min(job.tiles * job.multipliers, room) * TILE_WARPS;
    job.ahead = std::min<uint32_t>(PREFETCHED_BYTES / warps / chunk_bytes,
                                   divide_up(job.weight.chunks, job.ways));

    /* Plain weights have bytes enough on their way, and a lone row in 8 bits is slower with it. */
    job.rolls = kind != QUANT_NONE && (code_bits(kind) == 4 || pass.sizes.rows > 1);
}

/* Queues what has to come before the job's kernel, if anything. */
static tile_work prepare(const struct pass &pass, routing_kind kind, const tile_job &job,
                         uint32_t *done)
{
    const projection &first = *job.projection, &second = job.second ? *job.second : first;
    gemm_job gemm = job_for(pass, job.second ? ROLE_EXPERTS : ROLE_GATE_UP, first, job.x);
    gemm.rows = job.second ? routed_slots(pass) : pass.sizes.rows;
    gemm.expert_bytes =
        static_cast<char *>(second.weight.data) - static_cast<char *>(first.weight.data);

    tile_work work = {};
    work.weight = chunked(pass, first.weight, gemm.expert_bytes);
    work.bias = first.bias;
    work.bias_stride = second.bias - first.bias;
    work.x = job.x;
    work.out = job.out;
    work.stride = job.stride;
    work.module = first.module;
    work.stacked = job.glu ? 2 : 1;
    work.width = first.weight.rows / work.stacked;
    work.glu = job.glu ? glu_of(*job.glu) : glu_epilogue{};
    work.turn = job.turn;
    work.is_routed = job.second;
    work.x_by_slot = job.x_by_slot;
    work.is_f32 = job.is_f32;
    work.tiles =
        job.second ? routed_tiles(pass, SHORT_TILE_SLOTS) : divide_up(gemm.rows, SHORT_TILE_SLOTS);
    work.shrinkers = shrinkers_for(pass, work, gemm.rows);
    work.done = done;
    if (job.is_router && pass.sizes.rows <= STREAMED_ROWS)
        work.next_modules = pass.config().shape.experts * EXPERT_SITES;
    if (job.second && kind == ROUTING_TALL) {
        work.given = gemm.out;
        gemm.bands = 0;
        gemm.x_by_row = !job.x_by_slot;
        work.partials = queue_gemm(pass, gemm).partials;
        work.partial_stride = gemm.rows * gemm.stride;
        work.weight.chunks = 0;
    } else {
        work.ordered_x = ordered_input(pass, gemm);
    }
    share_out(pass, work, first.weight.quant.kind);
    return work;
}

/* Just room for a multiprocessor's blocks. Left alone, it keeps the carveout of the GEMM before,
 * whose L1 is too small for the loads that are in flight here. */
static uint32_t carveout_for(void (*kernel)(tile_arguments), uint32_t dynamic_bytes)
{
    constexpr uint32_t LARGEST_CARVEOUT_BYTES = 228 << 10, RESERVED_BYTES = 1 << 10;
    cudaFuncAttributes code = {};
    CHECK(cudaFuncGetAttributes(&code, kernel));
    uint64_t block_bytes = code.sharedSizeBytes + dynamic_bytes + RESERVED_BYTES;
    return divide_up(100 * BLOCKS_PER_MULTIPROCESSOR * block_bytes, LARGEST_CARVEOUT_BYTES);
}

void project_tiles(const struct pass &pass, routing_kind kind, bool is_first, const tile_job &job,
                   const tile_job *other)
{
    quant_format quant = job.projection->weight.quant;
    if (other) {
        quant_format others = other->projection->weight.quant;
        if (others.kind != quant.kind || (others.permuted && quant.permuted)) {
            project_tiles(pass, kind, is_first, job, nullptr);
            return project_tiles(pass, kind, is_first, *other, nullptr);
        }
    }

    const cuda_routing &routing = pass.space.routing;
    tile_arguments work = {
        pass.batch, routing, pass.sizes.block_rows, kind == ROUTING_LONE, is_first, job.is_f32, {}};
    work.jobs[0] = prepare(pass, kind, job, routing.tiles_done);
    if (other)
        work.jobs[1] = prepare(pass, kind, *other, routing.tiles_done + work.jobs[0].tiles);
    launch_shape shape = {work.jobs[0].blocks() + work.jobs[1].blocks(), 32 * TILE_WARPS,
                          table_bytes(quant.kind)};
    with_quant_type(pass, quant.kind, [&](auto element, auto codes) {
        auto kernel = tile_gemm<decltype(element), codes()>;
        static const uint32_t carveout = carveout_for(kernel, shape.shared_bytes);
        shape.carveout = carveout;
        launch(pass.device, kernel, shape, work);
    });
}
