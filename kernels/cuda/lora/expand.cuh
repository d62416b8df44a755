/* expand.cuh - the second half of LoRA: W x + B low, with gains and biases.
 *
 * This is for the epilogue kernels. It runs on tensor cores and straight from the pool's tiles,
 * so the full-width delta is never stored.
 */
#pragma once

#include "kernels/cuda/lora/shrink.cuh"

/* What a projection's epilogue kernel is given. `Sum` is T, or float for the head. */
template <typename T, typename Sum = T> struct epilogue_arguments {
    struct batch batch;
    lora_lists lists;
    const T *low;
    Sum *gemm_output; /* W x of the stacked projections */
    uint32_t stride;
    uint32_t partials;
    uint32_t partial_stride;
    uint32_t turns;
    bool uneven; /* there are warps enough for one turn each, in blocks of many bands */
    uint32_t module;
    stacking widths;
    output_vectors vectors;

    DEVICE_INLINE uint32_t turns_of(const row_block &block) const
    {
        return uneven ? max(turns / max(block.bands, 1U), 1U) : turns;
    }
};

/* Returns the tile's ranks, or 0 where the module has no such band. */
template <typename T, typename Band>
DEVICE_INLINE uint32_t find_tile_of_b(const batch &batch, const Band &band, uint32_t module,
                                      uint32_t width, uint32_t index, const T *&tile)
{
    packed_version version = {batch, band.first_page_id};
    const packed_module *packed = version.module(module);
    uint32_t rank = packed->rank;
    tiled_matrix b = packed->b;
    if (band.index >= band_count(rank))
        return 0;
    tile = version.tile<T>(b, rank, width, band.index, index);
    return band_rows(rank, band.index);
}

/* A warp computes one row block over `turns` consecutive tiles, up to 64 columns in each turn. Each
 * quad has eight of the columns, and lane q of a quad has rows q, q + 4, ... as its slots.
 *
 * Finding a tile of B takes a chain of dependent loads, so the lanes find the next 32 at once, and
 * each tile is fetched to L2 one turn ahead. Constructing it starts that, and needs
 * nothing from earlier kernels. epilogue() comes after await_inputs().
 */
template <typename T, int GROUPS, typename Sum = T> struct block_fragment {
    static constexpr int SLOTS = 2 * GROUPS;

    const epilogue_arguments<T, Sum> &work;
    const row_block &block;
    stacked_part part;
    uint32_t column; /* this lane's first in this turn, within the part */
    bool active;     /* whether this lane has columns */
    uint32_t first_tile;
    uint32_t turns;
    uint32_t used = 0; /* tiles of B so far: all bands of one turn, then of the next */

    const T *tile;   /* number used / 32 * 32 + lane */
    uint32_t height; /* its ranks; 0 where the band has nothing for this module */
    bool fetched;

    DEVICE_INLINE block_fragment(const epilogue_arguments<T, Sum> &work, const row_block &block,
                                 stacked_part part, uint32_t first_column, uint32_t columns)
        : work(work), block(block), part(part), column(first_column + 8 * quad_id()),
          active(8 * quad_id() < columns && column < part.width),
          first_tile(first_column / TILE_COLUMNS),
          turns(min(work.turns_of(block), tile_count(part.width) - first_tile))
    {
        fetch_sums(0);
        find_tiles();
        fetch_ahead();
    }

    DEVICE_INLINE uint32_t module() const
    {
        return work.module + part.index;
    }

    DEVICE_INLINE void next_turn()
    {
        column += TILE_COLUMNS;
        active = column < part.width;
    }

    static DEVICE_INLINE uint32_t row_in_block(int slot)
    {
        return 4 * slot + lane_in_quad();
    }

    DEVICE_INLINE bool has(int slot) const
    {
        return active && row_in_block(slot) < block.rows;
    }

    DEVICE_INLINE uint64_t row(int slot) const
    {
        return block.first_row + row_in_block(slot);
    }

    DEVICE_INLINE Sum *gemm_output(int slot) const
    {
        return work.gemm_output + row(slot) * work.stride + part.first_column + column;
    }

    DEVICE_INLINE void find_tiles()
    {
        uint32_t mine = used + lane_id();
        tile = nullptr;
        height = 0;
        fetched = false;
        if (mine < turns * block.bands)
            height =
                find_tile_of_b(work.batch, work.lists.bands[block.first_band + mine % block.bands],
                               module(), part.width, first_tile + mine / block.bands, tile);
    }

    /* A large output is no longer in L2. Each lane asks for half of one row's columns in a turn.
     */
    DEVICE_INLINE void fetch_sums(uint32_t turn) const
    {
        uint32_t at = (first_tile + turn) * TILE_COLUMNS + lane_id() % 2 * 32;
        if (GROUPS == 2 && turn < turns && at < part.width && lane_id() / 2 < block.rows)
            prefetch_line(work.gemm_output +
                          uint64_t(block.first_row + lane_id() / 2) * work.stride +
                          part.first_column + at);
    }

    DEVICE_INLINE void fetch_ahead()
    {
        if (height > 0 && !fetched && lane_id() >= used % 32 &&
            lane_id() < used % 32 + block.bands) {
            prefetch(tile, height * TILE_COLUMNS * sizeof(T));
            fetched = true;
        }
    }

    /* A tile of B, of which lane q has ranks 4q to 4q + 3, and the same ranks of low. */
    struct band_operands {
        uint4 b[4];
        uint2 low[GROUPS];
    };

    DEVICE_INLINE band_operands load_band(uint32_t band)
    {
        uint32_t ranks = __shfl_sync(ALL_LANES, height, used % 32), first_rank = 4 * lane_in_quad();
        const T *b = pointer_of_lane(tile, used % 32) + column % TILE_COLUMNS;
        band_operands loaded;
#pragma unroll
        for (int i = 0; i < 4; i++)
            loaded.b[i] =
                load_if(active && first_rank + i < ranks, b + (first_rank + i) * TILE_COLUMNS);

        /* Sums 2q and 2q + 1 must be rows q and q + 4. */
        const T *low = work.low + low_index<GROUPS>(block.first_band + band, part.index) +
                       (quad_id() / 2 + quad_id() % 2 * 4) * TILE_ROWS + first_rank;
#pragma unroll
        for (int group = 0; group < GROUPS; group++)
            loaded.low[group] =
                ranks ? *reinterpret_cast<const uint2 *>(low + 8 * group * TILE_ROWS) : uint2{};
        if (++used % 32 == 0)
            find_tiles();
        fetch_ahead();
        return loaded;
    }

    static DEVICE_INLINE void expand(const band_operands &band, octet (&values)[SLOTS])
    {
#pragma unroll
        for (int group = 0; group < GROUPS; group++)
            sum_rows<T>(values[2 * group], values[2 * group + 1], band.b, band.low[group]);
    }

    /* What most turns need in all. Only steps of few rows have more than one partial sum. */
    static constexpr int EARLY_PARTIALS = !std::is_same_v<Sum, T> ? 0 : GROUPS == 1 ? 2 : 1;
    struct operands {
        uint4 partials[SLOTS][EARLY_PARTIALS + !EARLY_PARTIALS];
        band_operands first_band;
    };

    /* Starts a turn's loads. A kernel with two fragments starts both before either's epilogue. */
    DEVICE_INLINE operands load()
    {
        operands loaded;
#pragma unroll
        for (int slot = 0; slot < SLOTS; slot++)
#pragma unroll
            for (int partial = 0; partial < EARLY_PARTIALS; partial++)
                loaded.partials[slot][partial] =
                    load_if(has(slot) && partial < work.partials,
                            gemm_output(slot) + partial * work.partial_stride);
        fetch_sums(column / TILE_COLUMNS - first_tile + 1);
        loaded.first_band = load_band(0);
        return loaded;
    }

    /* values = gain * (W x + B low) + biases. The whole warp calls it. */
    DEVICE_INLINE void epilogue(const operands &loaded, octet (&values)[SLOTS])
    {
#pragma unroll
        for (int slot = 0; slot < SLOTS; slot++) {
            values[slot] = {};
            if constexpr (EARLY_PARTIALS == 0)
                values[slot] = has(slot) ? load_octet(gemm_output(slot)) : octet{};
            else if (GROUPS == 1 && has(slot))
                add_partials<4>(values[slot], gemm_output(slot), EARLY_PARTIALS, work.partials,
                                work.partial_stride);
#pragma unroll
            for (int partial = 0; partial < EARLY_PARTIALS; partial++)
                add_scaled(values[slot], unpack<T>(loaded.partials[slot][partial]));
        }

        /* Further bands go two at a time, since each load is a wait. */
        if (block.bands > 0)
            expand(loaded.first_band, values);
        for (uint32_t band = 1; band < block.bands; band += 2) {
            band_operands first = load_band(band), second = {};
            if (band + 1 < block.bands)
                second = load_band(band + 1);
            expand(first, values);
            expand(second, values);
        }

        if (active)
            work.vectors.apply(work.batch, block.terms, module(), part, column, values);
    }

    /* Runs all turns, and leaves their results in the first partial sum. */
    DEVICE_INLINE void complete_in_place()
    {
        for (uint32_t turn = 0; turn < turns; turn++, next_turn()) {
            octet values[SLOTS];
            epilogue(load(), values);
#pragma unroll
            for (int slot = 0; slot < SLOTS; slot++)
                if (has(slot))
                    store_octet(gemm_output(slot), values[slot]);
        }
    }
};

/* Epilogue kernels run this many independent warps in a block. Warps go along the columns in the
 * grid's x, and row blocks are its y. */
constexpr int EPILOGUE_WARPS = 4;

DEVICE_INLINE uint32_t epilogue_warp()
{
    return blockIdx.x * EPILOGUE_WARPS + warp_id();
}

inline launch_shape epilogue_shape(uint32_t warps, uint32_t row_blocks)
{
    return {dim3(divide_up(warps, EPILOGUE_WARPS), row_blocks), 32 * EPILOGUE_WARPS};
}

template <typename T, typename Sum = T>
epilogue_arguments<T, Sum> epilogue_arguments_for(const struct pass &pass, const queued_gemm &gemm,
                                                  uint32_t turns)
{
    const gemm_job &job = gemm.job;
    return {pass.batch,
            lists_for(pass, job),
            static_cast<const T *>(pass.space.low),
            static_cast<Sum *>(job.out),
            job.stride,
            gemm.partials,
            job.stride * job.rows,
            turns,
            pass.sizes.row_bands > pass.sizes.row_blocks,
            job.module,
            job.widths,
            job.vectors()};
}

/* head.cu: completes an f32 GEMM where it lies. */
void f32_epilogue(const struct pass &pass, const queued_gemm &gemm);

/* by_block.cu. Without a residual to add it to, the sum is left in the first partial sum. */
void qkv_epilogue_by_block(const struct pass &pass, const queued_gemm &qkv);
void glu_epilogue_by_block(const struct pass &pass, const queued_gemm &gate_up);
void sum_epilogue_by_block(const struct pass &pass, const queued_gemm &gemm, void *residual);

/* heads.cu. The kernel takes partial sums that lack nothing. */
qkv_epilogue qkv_epilogue_for(const struct pass &pass, const struct attention &attention);
void qkv_epilogue_of_sums(const struct pass &pass, const queued_gemm &qkv);

/* by_row.cu */
void qkv_epilogue_by_row(const struct pass &pass, const queued_gemm &qkv);
void glu_epilogue_by_row(const struct pass &pass, const queued_gemm &gate_up);
void end_block_by_row(const struct pass &pass, const queued_gemm &gemm, const block_end &end);
