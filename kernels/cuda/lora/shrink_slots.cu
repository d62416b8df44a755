/* shrink_slots.cu - A x for the experts of a long prompt, which have pieces enough to fill the
 * card.
 *
 * A block takes one piece through all columns, and each of its warps has 16 of the slots. For gate
 * and up it reads the slots' rows where they are, and also writes them out as the GEMM's x. Those
 * writes leave L2 first, since other experts have yet to read the rows.
 */
#include "kernels/cuda/lora/shrink.cuh"

constexpr uint32_t SLOT_THREADS = 32 * (LONG_PIECE_ROWS / 16);
constexpr uint32_t STAGES = 3, STAGE_TILES = 2, ROW_OCTETS = STAGE_TILES * TILE_COLUMNS / 8;
constexpr uint32_t ROWS_AT_ONCE = SLOT_THREADS / ROW_OCTETS, TURNS = LONG_PIECE_ROWS / ROWS_AT_ONCE;
static_assert(SLOT_THREADS == TILE_ROWS * TILE_COLUMNS / 8,
              "a thread copies one octet of a tile of A");

/* Rows of x, then the ranks of each projection. Odd rows have octets swapped, against bank
 * conflicts. */
template <int STACKED> struct slot_stage {
    uint4 octets[LONG_PIECE_ROWS + STACKED * TILE_ROWS][ROW_OCTETS];

    DEVICE_INLINE uint4 &at(uint32_t row, uint32_t octet)
    {
        return octets[row][octet ^ row % 2 * 4];
    }
};

template <typename T> struct slot_arguments {
    shrink_arguments<T> shrink;
    segment_lists lists;
    const T *x_by_row; /* or NULL, to read shrink.x_RK, which is by slot */
    const uint32_t *slot_rows;
};

template <typename T, int STACKED>
DEVICE_INLINE void shrink_piece(const slot_arguments<T> &work, const segment_band &piece,
                                slot_stage<STACKED> *stages)
{
    const shrink_arguments<T> &shrink = work.shrink;
    packed_version version = {shrink.batch, piece.first_page_id};
    piece_factor factors[STACKED];
#pragma unroll
    for (int i = 0; i < STACKED; i++)
        factors[i] = factor_of(shrink.batch, piece, shrink.module + i);

    uint32_t width = shrink.width, tiles = tile_count(width);
    uint32_t own_row = threadIdx.x / ROW_OCTETS, own_octet = threadIdx.x % ROW_OCTETS;
    const T *x = work.x_by_row ? work.x_by_row : shrink.x_RK;
    const T *sources[TURNS], *found[STACKED];
#pragma unroll
    for (uint32_t i = 0; i < TURNS; i++) {
        uint32_t slot = piece.first_row + min(own_row + i * ROWS_AT_ONCE, piece.rows - 1);
        sources[i] = x + uint64_t(work.x_by_row ? work.slot_rows[slot] : slot) * width;
    }
    bool gathers = work.x_by_row && piece.gathers;
    T *target = const_cast<T *>(shrink.x_RK) + uint64_t(piece.first_row + own_row) * width;

    auto start_copies = [&](uint32_t tile, slot_stage<STACKED> &stage) {
    /* Finding a tile takes dependent loads, so the lanes find 32 at once. */
#pragma unroll
        for (int i = 0; i < STACKED && tile % 32 == 0; i++)
            found[i] = factors[i].height
                           ? version.tile<T>(factors[i].a, factors[i].rank, width, piece.index,
                                             min(tile + lane_id(), tiles - 1))
                           : x;
        if (tile == 0)
            await_inputs();
        uint32_t column = tile * TILE_COLUMNS + 8 * own_octet, rank = threadIdx.x / 8;
#pragma unroll
        for (uint32_t i = 0; i < TURNS; i++)
            if (own_row + i * ROWS_AT_ONCE < piece.rows)
                copy_or_clear(&stage.at(own_row + i * ROWS_AT_ONCE, own_octet),
                              sources[i] + min(column, width - 8), column < width);
#pragma unroll
        for (uint32_t i = 0; i < STACKED * STAGE_TILES; i++) {
            uint32_t projection = i / STAGE_TILES, own = tile + i % STAGE_TILES;
            bool exists = own < tiles && rank < factors[projection].height;
            copy_or_clear(&stage.at(LONG_PIECE_ROWS + projection * TILE_ROWS + rank,
                                    i % STAGE_TILES * 8 + threadIdx.x % 8),
                          pointer_of_lane(found[projection], own % 32) +
                              (exists ? 8 * threadIdx.x : 0),
                          exists);
        }
    };

    float sums[STACKED][2][4] = {};
    uint32_t steps = (tiles + STAGE_TILES - 1) / STAGE_TILES;
#pragma unroll 1
    for (uint32_t ahead = 0; ahead < steps + STAGES - 1; ahead++) {
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
        __syncthreads();
        if (ahead < steps)
            start_copies(ahead * STAGE_TILES, stages[ahead % STAGES]);
        asm volatile("cp.async.commit_group;" ::: "memory");
        if (ahead < STAGES - 1)
            continue;

        uint32_t step = ahead - (STAGES - 1), column = 8 * (step * ROW_OCTETS + own_octet);
        slot_stage<STACKED> &stage = stages[step % STAGES];
#pragma unroll
        for (uint32_t row = 0; row < LONG_PIECE_ROWS; row += ROWS_AT_ONCE)
            if (gathers && own_row + row < piece.rows && column < width)
                __stcs(reinterpret_cast<uint4 *>(target + row * width + column),
                       stage.at(own_row + row, own_octet));
        if (16 * warp_id() >= piece.rows)
            continue;
#pragma unroll
        for (uint32_t first = 0; first < ROW_OCTETS; first += 4) {
            uint32_t octet = first + lane_in_quad();
#pragma unroll
            for (uint32_t i = 0; i < 2 * STACKED; i++) {
                uint32_t rank = LONG_PIECE_ROWS + i / 2 * TILE_ROWS + quad_id();
                dot_rows<T>(sums[i / 2][i % 2], stage.at(rank, octet), stage.at(rank + 8, octet),
                            stage.at(16 * warp_id() + i % 2 * 8 + quad_id(), octet));
            }
        }
    }

#pragma unroll
    for (uint32_t i = 0; i < 4 * STACKED; i++) {
        uint32_t projection = i / 4, row = 16 * warp_id() + i / 2 % 2 * 8 + quad_id();
        const float *own = &sums[projection][i / 2 % 2][i % 2 * 2];
        float scale = factors[projection].scale;
        uint32_t ranks = transpose_8x8(pack_pair<T>(scale * own[0], scale * own[1]));
        T *low = static_cast<T *>(work.lists.low) + projection * work.lists.low_stride;
        if (row < piece.rows)
            *reinterpret_cast<uint32_t *>(low + (piece.first_low + row) * TILE_ROWS + i % 2 * 8 +
                                          2 * lane_in_quad()) = ranks;
    }
}

template <typename T, int STACKED>
__global__
__launch_bounds__(SLOT_THREADS,
                  3) void shrink_long_pieces(const __grid_constant__ slot_arguments<T> work)
{
    extern __shared__ uint4 staged_octets[];
    let_next_kernel_start();
    for (uint32_t at = blockIdx.x; at < *work.lists.piece_count; at += gridDim.x)
        shrink_piece(work, segment_band(work.lists.pieces[at]),
                     reinterpret_cast<slot_stage<STACKED> *>(staged_octets));
    await_inputs(); /* even with no piece, since the next kernel waits only for this one */
}

void shrink_slots(const struct pass &pass, const gemm_job &job, const void *x_by_row)
{
    uint32_t blocks = job.rows / LONG_PIECE_ROWS + 2 * pass.config().shape.experts;
    uint32_t stage_bytes = job.stacked == 1 ? sizeof(slot_stage<1>) : sizeof(slot_stage<2>);
    with_dtype(pass.device, [&](auto element) {
        using T = decltype(element);
        launch(pass.device, job.stacked == 1 ? shrink_long_pieces<T, 1> : shrink_long_pieces<T, 2>,
               {blocks, SLOT_THREADS, STAGES * stage_bytes},
               slot_arguments<T>{shrink_arguments_for<T>(pass, job), segment_lists_for(pass, job),
                                 static_cast<const T *>(x_by_row), pass.space.routing.slot_rows});
    });
}
