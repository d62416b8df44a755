/* shrink_segments.cu - A x before a fused GEMM: low = weight * scale * A x, piece by piece.
 *
 * A block takes a run of the columns of one piece, for all stacked projections at once, so x is
 * read once and A once for each 32 rows. Its warps take turns at the tiles. Where several blocks
 * share a piece, the last to finish adds up their parts in order.
 */
#include "kernels/cuda/lora/shrink.cuh"

constexpr uint32_t WARPS = 4, BLOCKS_PER_MULTIPROCESSOR = 3;
constexpr uint32_t GROUPS = PIECE_ROWS / 8, PIECE_SUMS = PIECE_ROWS * TILE_ROWS;
constexpr uint32_t MOST_BLOCKS =
    MOST_SHRINK_PARTS * TILE_ROWS * TILE_ROWS / (MAX_STACKED * PIECE_SUMS);
static_assert(PIECE_SUMS == 4 * 32 * WARPS, "a thread adds up four ranks of one row");

/* Adds the dots over tiles `first` to `end`, of which this warp takes every WARPS-th. */
template <typename T, int STACKED>
DEVICE_INLINE void dot_piece(float (&sums)[STACKED][GROUPS][4], const shrink_arguments<T> &work,
                             const segment_band &piece, const piece_factor (&factors)[STACKED],
                             uint32_t first, uint32_t end)
{
    constexpr uint32_t AT_ONCE = STACKED == 1 ? 2 : 1; /* tiles */
    packed_version version = {work.batch, piece.first_page_id};
    uint32_t g = quad_id();
    const T *x = work.x_RK + uint64_t(piece.first_row + g) * work.width;
    const T *found[STACKED];
    for (uint32_t turn = 0, tile = first + warp_id(); tile < end;
         turn += AT_ONCE, tile += AT_ONCE * WARPS) {
        /* Finding a tile takes dependent loads, so the lanes find those of 32 turns at once. */
        if (turn % 32 == 0) {
#pragma unroll
            for (int i = 0; i < STACKED; i++) {
                uint32_t own = tile + lane_id() * WARPS;
                bool exists = own < end && factors[i].height > 0;
                found[i] = exists ? version.tile<T>(factors[i].a, factors[i].rank, work.width,
                                                    piece.index, own)
                                  : nullptr;
                if (exists &&
                    piece.rows < PIECE_ROWS) /* a prompt's pieces fetch A for each other */
                    prefetch(found[i], factors[i].height * TILE_COLUMNS * sizeof(T));
            }
            await_inputs();
        }

        uint4 low[2 * AT_ONCE][STACKED], high[2 * AT_ONCE][STACKED], rows[2 * AT_ONCE][GROUPS];
#pragma unroll
        for (uint32_t j = 0; j < 2 * AT_ONCE; j++) {
            uint32_t own = tile + j / 2 * WARPS, within = j % 2 * 32 + 8 * lane_in_quad(),
                     column = own * TILE_COLUMNS + within;
            bool exists = own < end && column < work.width;
#pragma unroll
            for (int i = 0; i < STACKED; i++) {
                const T *a =
                    pointer_of_lane(found[i], turn % 32 + j / 2) + g * TILE_COLUMNS + within;
                low[j][i] = load_if(exists && g < factors[i].height, a);
                high[j][i] = load_if(exists && g + 8 < factors[i].height, a + 8 * TILE_COLUMNS);
            }
#pragma unroll
            for (uint32_t group = 0; group < GROUPS; group++)
                rows[j][group] = load_once_if(exists && 8 * group + g < piece.rows,
                                              x + 8 * group * work.width + column, evict_normal());
        }
#pragma unroll
        for (uint32_t j = 0; j < 2 * AT_ONCE; j++)
#pragma unroll
            for (uint32_t i = 0; i < STACKED * GROUPS; i++)
                dot_rows<T>(sums[i / GROUPS][i % GROUPS], low[j][i / GROUPS], high[j][i / GROUPS],
                            rows[j][i % GROUPS]);
    }
}

template <typename T, int STACKED>
__global__ __launch_bounds__(32 * WARPS, BLOCKS_PER_MULTIPROCESSOR) void shrink_pieces(
    const __grid_constant__ shrink_arguments<T> work, const __grid_constant__ segment_lists lists)
{
    __shared__ __align__(16) float shares[WARPS][STACKED][PIECE_ROWS][TILE_ROWS + 4];
    let_next_kernel_start();
    uint32_t count = *lists.piece_count, tiles = tile_count(work.width);
    uint32_t parts = max(min(gridDim.x / max(count, 1), tiles / (2 * WARPS)), 1);
    uint32_t row = threadIdx.x / 4, rank = threadIdx.x % 4 * 4;
    for (uint32_t at = blockIdx.x; at < count * parts; at += gridDim.x) {
        uint32_t part = at % parts;
        segment_band piece = lists.pieces[at / parts];
        piece_factor factors[STACKED];
#pragma unroll
        for (int i = 0; i < STACKED; i++)
            factors[i] = factor_of(work.batch, piece, work.module + i);
        float sums[STACKED][GROUPS][4] = {};
        dot_piece(sums, work, piece, factors, part * tiles / parts, (part + 1) * tiles / parts);
        await_inputs();

#pragma unroll
        for (int i = 0; i < STACKED * GROUPS * 4; i++)
            shares[warp_id()][i / 4 / GROUPS][i / 4 % GROUPS * 8 + 2 * lane_in_quad() + i % 2]
                  [quad_id() + i % 4 / 2 * 8] = sums[i / 4 / GROUPS][i / 4 % GROUPS][i % 4];
        __syncthreads();
        float4 totals[STACKED] = {};
        auto *own_parts =
            reinterpret_cast<float4 *>(work.parts + (at - part) * STACKED * PIECE_SUMS) +
            threadIdx.x;
#pragma unroll
        for (int i = 0; i < STACKED; i++) {
#pragma unroll
            for (uint32_t warp = 0; warp < WARPS; warp++)
                add_to(totals[i], *reinterpret_cast<float4 *>(&shares[warp][i][row][rank]));
            if (parts > 1 && row < piece.rows)
                own_parts[(part * STACKED + i) * blockDim.x] = totals[i];
        }
        __syncthreads();
        if ((parts > 1 && !arrives_last(&work.parts_done[at / parts], parts)) || row >= piece.rows)
            continue;

        if (parts > 1) {
#pragma unroll
            for (float4 &total : totals)
                total = {};
#pragma unroll 4
            for (part = 0; part < parts; part++)
#pragma unroll
                for (int i = 0; i < STACKED; i++)
                    add_to(totals[i], __ldcg(&own_parts[(part * STACKED + i) * blockDim.x]));
        }
#pragma unroll
        for (int i = 0; i < STACKED; i++) {
            float scale = factors[i].scale;
            *reinterpret_cast<uint2 *>(static_cast<T *>(lists.low) + i * lists.low_stride +
                                       (piece.first_low + row) * TILE_ROWS + rank) = {
                pack_pair<T>(scale * totals[i].x, scale * totals[i].y),
                pack_pair<T>(scale * totals[i].z, scale * totals[i].w)};
        }
    }
    await_inputs(); /* even with no piece, since the next kernel waits only for this one */
}

void shrink_segments(const struct pass &pass, const gemm_job &job)
{
    launch_shape shape = {
        std::min(BLOCKS_PER_MULTIPROCESSOR * pass.card().multiprocessors, MOST_BLOCKS), 32 * WARPS};
    with_dtype(pass.device, [&](auto element) {
        using T = decltype(element);
        launch(pass.device,
               job.stacked == 1   ? shrink_pieces<T, 1>
               : job.stacked == 2 ? shrink_pieces<T, 2>
                                  : shrink_pieces<T, 3>,
               shape, shrink_arguments_for<T>(pass, job), segment_lists_for(pass, job));
    });
}
