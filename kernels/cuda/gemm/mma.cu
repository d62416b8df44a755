/* mma.cu - W x with the weights unpacked in registers, for quantized matrices and for
 * experts. Rows come in tiles, and each tile of routed rows has its own expert's weights.
 *
 * The grid's first blocks do A x, which so needs no launch of its own.
 */
#include "kernels/cuda/gemm/chunk.cuh"
#include "kernels/cuda/lora/shrink.cuh"

constexpr int WARPS = SHRINK_WARPS;
constexpr uint32_t MOST_PARTIALS = 8;
constexpr uint32_t BLOCKS_PER_BAND = 12; /* so that A x ends before W x does */
constexpr uint32_t CHUNKS_AHEAD = 4;     /* that a tall tile has on their way to L2 */

struct mma_arguments {
    chunked_matrix weight;
    const void *x;
    void *out;
    const row_tile *routed_tiles; /* or NULL for the rows in their order */
    const uint32_t *slot_rows;    /* or NULL where x is by slot */
    uint32_t rows;
    uint32_t tiles;
    uint32_t partials; /* each has a run of the columns */
    uint32_t shrink_blocks;
    uint32_t early; /* the rounds of a short tile that are asked for before the wait */
    bool wide;      /* out is f32 */
};

/* One block's part. Neighbours in the grid have the same weights, so that L2 serves all but one. */
struct mma_share {
    row_tile tile;
    uint32_t partial;
    uint32_t strip; /* of outputs */
    uint32_t first; /* chunk */
    uint32_t end;

    DEVICE_INLINE mma_share(const mma_arguments &work, uint32_t tile_rows)
    {
        uint32_t block = blockIdx.x - work.shrink_blocks, index = block % work.tiles;
        tile = work.routed_tiles
                   ? work.routed_tiles[index]
                   : row_tile{index * tile_rows, min(work.rows - index * tile_rows, tile_rows), 0};
        partial = block / work.tiles % work.partials;
        strip = block / work.tiles / work.partials;
        first = partial * work.weight.chunks / work.partials;
        end = (partial + 1) * work.weight.chunks / work.partials;
    }

    template <typename T> DEVICE_INLINE const T *x(const mma_arguments &work, uint32_t row) const
    {
        row += tile.first_row;
        return static_cast<const T *>(work.x) +
               uint64_t(work.slot_rows ? work.slot_rows[row] : row) * work.weight.columns;
    }

    template <typename T> DEVICE_INLINE T *out(const mma_arguments &work, uint32_t row) const
    {
        return static_cast<T *>(work.out) +
               uint64_t(partial * work.rows + tile.first_row + row) * work.weight.outputs;
    }
};

/* ---- Short tiles. This is one read of W: a block has 32 outputs, and its warps take turns at the
 * chunks without waiting for each other. */

template <typename T, int KIND>
__global__ __launch_bounds__(32 * WARPS,
                             3) void short_gemm(const __grid_constant__ mma_arguments work,
                                                const __grid_constant__ shrink_arguments<T> shrink)
{
    using reader_type = chunk_reader<T, KIND>;
    constexpr uint32_t BATCH = reader_type::PIECES == 2 ? 2 : 1, ROUND = BATCH * WARPS;
    extern __shared__ nf4_table table[];
    let_next_kernel_start();
    if (blockIdx.x < work.shrink_blocks)
        return shrink_items(shrink, work.shrink_blocks);
    mma_share mine(work, SHORT_TILE_ROWS);
    if (mine.tile.rows == 0)
        return;

    reader_type reader(work.weight, *table, mine.tile.expert, mine.strip * MATRIX_ROW_GROUP,
                       evict_first());
    uint32_t first = mine.first + warp_id() * BATCH;
    typename reader_type::chunk loaded[BATCH];
#pragma unroll
    for (uint32_t i = 0; i < BATCH; i++)
        loaded[i] = reader.load(first + i, first + i < mine.end);
#pragma unroll 1
    for (uint32_t index = first + ROUND; index < first + work.early * ROUND; index += ROUND)
        reader.fetch(index, min(index + BATCH, mine.end));
    if (warp_id() == 0)
        reader.fetch_scales(mine.first, mine.end);
    if constexpr (KIND == QUANT_NF4)
        fill_table(*table, work.weight);
    await_inputs();

    const T *x = mine.x<T>(work, quad_id());
    uint32_t columns =
        quad_id() < mine.tile.rows ? min(work.weight.columns, mine.end * CHUNK_COLUMNS) : 0;
    uint4 inputs[BATCH][2];
    auto load_inputs = [&](uint32_t i, uint32_t index) {
#pragma unroll
        for (uint32_t half = 0; half < 2; half++) {
            uint32_t column = index * CHUNK_COLUMNS + reader.column_of(half);
            inputs[i][half] = load_if(column < columns, x + column);
        }
    };
#pragma unroll
    for (uint32_t i = 0; i < BATCH; i++)
        load_inputs(i, first + i);

    /* A chunk's registers are loaded again as soon as it is done. Without a branch between the
     * chunks, the compiler would put all loads last. */
    float sums[2][4] = {};
#pragma unroll 1
    for (uint32_t next = first + ROUND; next < mine.end + ROUND; next += ROUND) {
#pragma unroll
        for (uint32_t i = 0; i < BATCH && next + i < mine.end + ROUND; i++) {
#pragma unroll
            for (uint32_t j = 0; j < 4; j++) {
                uint32_t half = j / 2, pair = j % 2;
                dot_rows<T>(sums[pair], reader.unpack(loaded[i], 2 * pair, half),
                            reader.unpack(loaded[i], 2 * pair + 1, half), inputs[i][half]);
            }
            loaded[i] = reader.load(next + i, next + i < mine.end);
            load_inputs(i, next + i);
        }
    }

    __shared__ dot_shares<WARPS, 2> shares;
    gather_dots(shares, sums, [&](uint32_t place, uint32_t vector, float sum) {
        uint32_t row = vector % 8;
        uint32_t output =
            mine.strip * MATRIX_ROW_GROUP + 4 * (place % 8) + 2 * (vector / 8) + place / 8;
        if (row < mine.tile.rows && work.wide)
            mine.out<float>(work, row)[output] = sum;
        else if (row < mine.tile.rows)
            mine.out<T>(work, row)[output] = T(sum);
    });
}

/* ---- Tall tiles. Each warp has 32 outputs of its own, and they share x through a ring. */

constexpr uint32_t X_STAGES = 4;

/* A lane's two octets lie side by side. The padding is against bank conflicts. */
using x_stage = uint4[TALL_TILE_ROWS][CHUNK_COLUMNS / 8 + 1];

template <typename T, int KIND>
DEVICE_INLINE void start_copy(x_stage &stage, const mma_arguments &work, const mma_share &mine,
                              uint32_t index)
{
    uint32_t half = quad_id() % 2;
    uint32_t column = index * CHUNK_COLUMNS + chunk_reader<T, KIND>::column_of(half);
#pragma unroll
    for (uint32_t i = 0; i < TALL_TILE_ROWS; i += 4 * WARPS) {
        uint32_t row = i + threadIdx.x / 8;
        bool exists = row < mine.tile.rows && column < work.weight.columns;
        if (index < mine.end && row / 16 * 16 < mine.tile.rows)
            copy_or_clear(&stage[row][2 * lane_in_quad() + half],
                          exists ? mine.x<T>(work, row) + column : work.x, exists);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <typename T, int KIND>
__global__ __launch_bounds__(32 * WARPS, KIND == QUANT_NONE ? 1 : 2) void tall_gemm(
    const __grid_constant__ mma_arguments work, const __grid_constant__ shrink_arguments<T> shrink)
{
    constexpr uint32_t GROUPS = TALL_TILE_ROWS / 8;
    extern __shared__ x_stage stages[];
    auto &table = *reinterpret_cast<nf4_table *>(stages + X_STAGES);
    let_next_kernel_start();
    if (blockIdx.x < work.shrink_blocks)
        return shrink_items(shrink, work.shrink_blocks);
    mma_share mine(work, TALL_TILE_ROWS);
    if (mine.tile.rows == 0)
        return;

    uint32_t first_output = (mine.strip * WARPS + warp_id()) * MATRIX_ROW_GROUP;
    uint32_t own_end = first_output < work.weight.outputs ? mine.end : 0;
    chunk_reader<T, KIND> reader(work.weight, table, mine.tile.expert, first_output,
                                 work.rows > TALL_TILE_ROWS ? evict_normal() : evict_first());
    auto next = reader.load(mine.first, mine.first < own_end);
    reader.fetch(mine.first + 1, min(mine.first + CHUNKS_AHEAD, own_end));
    reader.fetch_scales(mine.first, own_end);
    if constexpr (KIND == QUANT_NF4)
        fill_table(table, work.weight);
    await_inputs();
    for (uint32_t index = mine.first; index < mine.first + X_STAGES - 1; index++)
        start_copy<T, KIND>(stages[index % X_STAGES], work, mine, index);

    float sums[GROUPS][2][4] = {};
    for (uint32_t index = mine.first; index < mine.end; index++) {
        asm volatile("cp.async.wait_group %0;" ::"n"(X_STAGES - 2) : "memory");
        __syncthreads();
        start_copy<T, KIND>(stages[(index + X_STAGES - 1) % X_STAGES], work, mine,
                            index + X_STAGES - 1);
        auto loaded = next;
        next = reader.load(index + 1, index + 1 < own_end);
        reader.fetch(index + CHUNKS_AHEAD, min(index + CHUNKS_AHEAD + 1, own_end));
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint4 weights[4];
#pragma unroll
            for (int output = 0; output < 4; output++)
                weights[output] = reader.unpack(loaded, output, half);
#pragma unroll
            for (uint32_t group = 0; group < GROUPS; group++) {
                if (group % 2 == 0 && 8 * group >= mine.tile.rows)
                    break;
                uint4 x =
                    stages[index % X_STAGES][8 * group + quad_id()][2 * lane_in_quad() + half];
                dot_rows<T>(sums[group][0], weights[0], weights[1], x);
                dot_rows<T>(sums[group][1], weights[2], weights[3], x);
            }
        }
    }

#pragma unroll
    for (uint32_t i = 0; i < 2 * GROUPS; i++) {
        uint32_t row = i / 2 * 8 + 2 * lane_in_quad() + i % 2;
        const auto &[low, high] = sums[i / 2];
        if (row < mine.tile.rows && first_output < work.weight.outputs)
            *reinterpret_cast<uint2 *>(mine.out<T>(work, row) + first_output + 4 * quad_id()) = {
                pack_pair<T>(low[i % 2], low[2 + i % 2]),
                pack_pair<T>(high[i % 2], high[2 + i % 2])};
    }
}

/* ---- Launching */

/* As many as fill the card, leave each block some chunks, and fit in space.gemm_output. */
static uint32_t partials_for(const mma_arguments &work, uint32_t blocks, uint32_t room,
                             uint32_t fewest_chunks)
{
    uint64_t fitting =
        1 + uint64_t(STREAMED_ROWS) * SPLIT_OUTPUTS / work.rows / work.weight.outputs;
    uint64_t partials =
        std::min<uint64_t>({room / blocks, work.weight.chunks / fewest_chunks, fitting});
    return std::clamp<uint64_t>(partials, 1, MOST_PARTIALS);
}

uint32_t mma_gemm(const struct pass &pass, const gemm_job &job, const void *ordered_x, bool shrinks)
{
    uint32_t tile_rows = job.is_f32() ? SHORT_TILE_ROWS : tile_rows_for(pass.sizes.rows);
    bool is_short = tile_rows == SHORT_TILE_ROWS;
    mma_arguments work = {};
    work.weight = chunked(pass, *job.weight, job.expert_bytes);
    work.x = ordered_x;
    work.out = job.out;
    work.routed_tiles = job.is_routed() ? pass.space.routing.tiles : nullptr;
    work.slot_rows = job.x_by_row ? pass.space.routing.slot_rows : nullptr;
    work.rows = job.rows;
    work.tiles = job.is_routed() ? routed_tiles(pass, tile_rows) : divide_up(job.rows, tile_rows);
    work.shrink_blocks = shrinks ? shrink_workers(job, std::min(BLOCKS_PER_BAND * job.bands,
                                                                pass.card().multiprocessors))
                                 : 0;
    work.wide = job.is_f32();
    work.early = work.wide ? divide_up(work.weight.chunks, WARPS) : 1;

    uint32_t blocks =
        work.tiles * divide_up(work.weight.outputs, MATRIX_ROW_GROUP * (is_short ? 1 : WARPS));
    uint32_t room = (is_short ? 3 : 2) * pass.card().multiprocessors;
    room -= is_short ? std::min(work.shrink_blocks, room / 3) : 0;

    /* Epilogue kernels add partial sums only in 16 bits, and for blocks of 8 rows. */
    bool splits = !work.wide && pass.sizes.block_rows == 8;
    work.partials = splits ? partials_for(work, blocks, room, is_short ? 2 * WARPS : 4) : 1;

    quant_type kind = job.weight->quant.kind;
    launch_shape shape = {work.shrink_blocks + blocks * work.partials, 32 * WARPS,
                          table_bytes(kind) +
                              (is_short ? 0 : X_STAGES * uint32_t(sizeof(x_stage)))};
    shape.overlaps =
        !job.x_by_row; /* it reads the routing, which comes just before, before it waits */
    with_quant_type(pass, kind, [&](auto element, auto codes) {
        using T = decltype(element);
        launch(pass.device, is_short ? short_gemm<T, codes()> : tall_gemm<T, codes()>, shape, work,
               shrink_arguments_for<T>(pass, job));
    });
    return work.partials;
}
