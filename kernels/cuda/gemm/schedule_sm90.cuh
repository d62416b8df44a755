/* schedule_sm90.cuh - which tiles of a GEMM each block takes.
 *
 * The grid is persistent: a worker, which is a block or a cluster of two, takes one tile of each
 * wave. The blocks of a pair have the same rows and neighbouring outputs. With split-K, each split
 * of a tile has a run of the columns and gives a partial sum. For experts, the rows of the
 * tiles come from a list on the device.
 */
#pragma once

#include <numeric>

#include "kernels/cuda/gemm/gemm.cuh"

struct gemm_tile {
    uint32_t index; /* along the outputs */
    uint32_t first_row;
    uint32_t rows;
    uint32_t split;
    uint32_t first_step; /* a step is one stage's columns */
    uint32_t steps;
    uint32_t copied_rows;      /* of x */
    bool shares_weights;       /* with other tiles */
    uint32_t expert;           /* 0 for a dense matrix */
    const expert_tile *listed; /* and NULL */
};

/* For experts, x is copied in boxes of so many rows, as far as a tile needs them. */
constexpr uint32_t SLOT_BOX_ROWS = 32;

/* A block's first copy waits for the code that finds its tile, and a division is long. This is
 * exact for a dividend below 2^24 whose product with the divisor is below 2^40. */
struct divisor {
    uint64_t inverse;

    DEVICE_INLINE uint32_t into(uint32_t dividend) const
    {
        return dividend * inverse >> 40;
    }
};

inline divisor divisor_of(uint32_t value)
{
    return {divide_up(1ULL << 40, std::max(value, 1U))};
}

struct tile_schedule {
    uint32_t blocks; /* of a worker */
    uint32_t workers;
    uint32_t rows;
    uint32_t tile_rows;
    uint32_t row_tiles;
    uint32_t lacking; /* rows of the first row tile */
    uint32_t swath; /* the row tiles that go through all outputs together, so that x stays in L2 */
    uint32_t turn;  /* by so many row tiles a column is rotated for each wave before it */
    uint32_t output_tiles; /* for a worker's blocks together */
    uint32_t splits;
    uint32_t steps;
    uint32_t tiles;
    uint32_t whole_tiles; /* those after them are halves */
    divisor by_splits, by_swath_tiles, by_swath, by_last_swath, by_workers;
    const expert_tile *listed; /* or NULL. With it, count() is instead of `tiles` */
    const uint32_t *listed_count;

    DEVICE_INLINE uint32_t count() const
    {
        return listed ? *listed_count * output_tiles : tiles;
    }

    /* Past the end for a block that has none. */
    DEVICE_INLINE uint32_t first() const
    {
        uint32_t worker = blockIdx.x >> (blocks - 1);
        return worker < workers ? worker : tiles;
    }

    DEVICE_INLINE uint32_t block_in_worker() const
    {
        return blockIdx.x & (blocks - 1);
    }

    DEVICE_INLINE gemm_tile listed_at(uint32_t number) const
    {
        const expert_tile &near = listed[number / output_tiles];
        uint32_t within = number - near.first_in_swath * output_tiles;
        const expert_tile *own = listed + near.first_in_swath + within % near.swath;
        return {within / near.swath * blocks + block_in_worker(),
                own->first_slot,
                own->slots,
                0,
                0,
                steps,
                (own->slots + SLOT_BOX_ROWS - 1) / SLOT_BOX_ROWS * SLOT_BOX_ROWS,
                near.swath > 1,
                own->expert,
                own};
    }

    /* For the fused kernel, which takes experts and halves too. One block of a pair brings a half's
     * x. */
    DEVICE_INLINE gemm_tile any_at(uint32_t number) const
    {
        if (listed)
            return listed_at(number);
        bool is_half = number >= whole_tiles;
        gemm_tile tile = at(is_half ? (whole_tiles + number) / 2 : number);
        if (is_half) {
            uint32_t second = (whole_tiles + number) % 2;
            tile.first_row += second * (tile.rows / 2);
            tile.rows = (tile.rows + second) / 2;
            tile.copied_rows /= 2;
            tile.shares_weights = true;
        }
        return tile;
    }

    DEVICE_INLINE gemm_tile at(uint32_t number) const
    {
        uint32_t whole = by_splits.into(number), split = number - whole * splits;
        uint32_t above = by_swath_tiles.into(whole) * swath, height = min(row_tiles - above, swath);
        divisor by_height = height == swath ? by_swath : by_last_swath;
        uint32_t within = whole - above * output_tiles, column = by_height.into(within);

        uint32_t wave = by_workers.into((above * output_tiles + column * height) * splits);
        uint32_t turned = within + wave * turn, row_tile = turned - by_height.into(turned) * height;
        uint32_t end_row = (above + row_tile + 1) * tile_rows - lacking;
        uint32_t first_row = max(end_row, tile_rows) - tile_rows,
                 first_step = by_splits.into(split * steps);
        return {column * blocks + block_in_worker(),
                first_row,
                min(end_row, rows) - first_row,
                split,
                first_step,
                by_splits.into((split + 1) * steps) - first_step,
                tile_rows,
                row_tiles > 1,
                0,
                nullptr};
    }
};

inline uint32_t grid_blocks(gemm_choice choice, struct card card)
{
    return choice.paired ? 2 * card.pairs : card.multiprocessors;
}

/* How many tiles are cut in two by rows: all of a last wave that would leave half of the pairs
 * idle. Lower halves would only wait for L2. */
inline uint32_t halved_tiles(uint32_t tiles, gemm_choice choice, struct card card)
{
    if (!choice.paired || choice.tile_rows <= 2 * MOST_UNPAIRED_ROWS || tiles < card.pairs)
        return 0;
    uint32_t left = tiles % card.pairs;
    return 2 * left <= card.pairs ? left : 0;
}

/* It has no more workers than its number of waves needs. */
inline tile_schedule schedule_for(const gemm_problem &problem, gemm_choice choice, uint32_t steps,
                                  struct card card)
{
    tile_schedule schedule = {};
    schedule.blocks = choice.paired ? 2 : 1;
    schedule.rows = problem.rows;
    schedule.tile_rows = choice.tile_rows;
    schedule.row_tiles = divide_up(problem.rows, choice.tile_rows);

    /* Decoding rows come first, and have the most adapters. So that is where the low tile goes. */
    if (choice.kernel == GEMM_FUSED)
        schedule.lacking = schedule.row_tiles * choice.tile_rows - problem.rows;
    schedule.swath = divide_up(schedule.row_tiles, divide_up(problem.rows, SWATH_ROWS));
    schedule.output_tiles = divide_up(output_tiles(&problem, choice.kernel), schedule.blocks);
    schedule.splits = choice.splits;
    schedule.steps = steps;
    schedule.tiles = schedule.row_tiles * schedule.output_tiles * choice.splits;
    uint32_t halved = halved_tiles(schedule.tiles, choice, card);
    schedule.whole_tiles = schedule.tiles - halved;
    schedule.tiles += halved;
    uint32_t waves = divide_up(schedule.tiles, grid_blocks(choice, card) / schedule.blocks);
    schedule.workers = halved ? card.pairs : divide_up(schedule.tiles, waves);

    /* Rows with many adapters take longer, so a worker has to meet all row tiles in turn. */
    uint32_t stride = schedule.workers / choice.splits % schedule.swath;
    schedule.turn = std::gcd(stride, schedule.swath) == 1 ? 0 : schedule.swath + 1 - stride;
    schedule.by_splits = divisor_of(schedule.splits);
    schedule.by_swath_tiles = divisor_of(schedule.swath * schedule.output_tiles);
    schedule.by_swath = divisor_of(schedule.swath);
    schedule.by_last_swath = divisor_of(schedule.row_tiles % schedule.swath);
    schedule.by_workers = divisor_of(schedule.workers);
    return schedule;
}
