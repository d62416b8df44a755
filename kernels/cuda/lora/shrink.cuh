/* shrink.cuh - the first half of LoRA: low = weight * scale * A x, band by band.
 *
 * Nothing in either half is atomic. Sums have a fixed order, and a step repeats bit for bit.
 */
#pragma once

#include "kernels/cuda/gemm/gemm.cuh"

constexpr int SHRINK_WARPS = 8;

/* Where a band's 8 GROUPS rows x 16 ranks start in `low`. */
template <int GROUPS> DEVICE_INLINE uint32_t low_index(uint32_t band, uint32_t stacked_index)
{
    return (band * MAX_STACKED + stacked_index) * 8 * GROUPS * TILE_ROWS;
}

/* The segment bands of a job's rows or slots, and their `low`. */
struct segment_lists {
    const segment_band *bands;
    const segment_band *pieces;
    const uint32_t *piece_count;
    void *low;
    uint32_t low_stride; /* from one stacked projection's to the next */
};

inline segment_lists segment_lists_for(const struct pass &pass, const gemm_job &job)
{
    const row_metadata &rows = pass.space.metadata.all;
    const grouped_lists &slots = pass.space.grouped;
    uint32_t stride = pass.config().limits.bands * TILE_ROWS * TILE_ROWS;
    if (job.grouped)
        return {slots.bands, slots.pieces, &slots.counts->pieces, pass.space.routing.low,
                stride * pass.config().shape.active_experts};
    return {rows.segment_bands, rows.pieces, &rows.header->pieces, pass.space.low, stride};
}

/* One projection's band of A, for a piece. */
struct piece_factor {
    tiled_matrix a;
    uint32_t rank;
    uint32_t height; /* 0 where the module has no such band */
    float scale;
};

DEVICE_INLINE piece_factor factor_of(const batch &batch, const segment_band &piece, uint32_t module)
{
    const packed_module *packed =
        packed_version{batch, piece.first_page_id}.module(module + piece.module_offset);
    uint32_t rank = packed->rank;
    return {packed->a, rank, piece.index < band_count(rank) ? band_rows(rank, piece.index) : 0,
            packed->scale * piece.weight};
}

DEVICE_INLINE void add_to(float4 &sum, float4 term)
{
    sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
}

/* In one round each warp has two tiles in flight. */
constexpr uint32_t ROUND_TILES = 2 * SHRINK_WARPS;

SHARED_INLINE uint32_t shrink_rounds(uint32_t width)
{
    return (tile_count(width) + ROUND_TILES - 1) / ROUND_TILES;
}

/* The same columns of a band and of some rows of x. */
template <typename T> struct dot_operands {
    const T *x_RW;
    uint32_t rows;
    uint32_t width;
    uint32_t height; /* of the band */

    /* Adds the dots over tile `index` and the next, which lanes `lane` and the next have found. */
    template <int GROUPS, typename Load>
    DEVICE_INLINE void add(float (&sums)[GROUPS][4], uint32_t index, const T *found, uint32_t lane,
                           Load load_band) const
    {
        uint4 low[4], high[4], x[4][GROUPS];
        uint32_t g = quad_id();
#pragma unroll
        for (int i = 0; i < 4; i++) {
            uint32_t within = i % 2 * 32 + 8 * lane_in_quad();
            uint32_t column = (index + i / 2) * TILE_COLUMNS + within;
            const T *row = pointer_of_lane(found, lane + i / 2) + g * TILE_COLUMNS + within;
            low[i] = load_band(column < width && g < height, row);
            high[i] = load_band(column < width && g + 8 < height, row + 8 * TILE_COLUMNS);
#pragma unroll
            for (int group = 0; group < GROUPS; group++)
                x[i][group] = load_if(column < width && 8 * group + g < rows,
                                      x_RW + (8 * group + g) * width + column);
        }
#pragma unroll
        for (int i = 0; i < 4; i++)
#pragma unroll
            for (int group = 0; group < GROUPS; group++)
                dot_rows<T>(sums[group], low[i], high[i], x[i][group]);
    }
};

/* Dots rounds `first` to `end` of one band of a tiled matrix with `rows` rows of x, and calls
 * take(row of the band, row of x, sum) as gather_dots does. It awaits x itself. */
template <typename T, int GROUPS, typename Take>
DEVICE_INLINE void dot_band(packed_version version, tiled_matrix matrix, uint32_t matrix_rows,
                            uint32_t band, const T *x_RW, uint32_t rows, uint32_t width,
                            uint32_t first, uint32_t end, Take take)
{
    uint32_t height = band_rows(matrix_rows, band);
    float sums[GROUPS][4] = {};
    const T *found = nullptr;
    for (uint32_t round = first; round < end; round++) {
        /* Finding a tile takes dependent loads, so the lanes find those of 16 rounds at once. They
         * are asked for too, since no other block reads them. */
        uint32_t turn = (round - first) % 16;
        if (turn == 0) {
            uint32_t tile = (round + lane_id() / 2) * ROUND_TILES + 2 * warp_id() + lane_id() % 2;
            bool exists = tile < min(end * ROUND_TILES, tile_count(width));
            found = exists ? version.tile<T>(matrix, matrix_rows, width, band, tile) : nullptr;
            if (exists)
                prefetch(found, height * TILE_COLUMNS * sizeof(T));
            await_inputs();
        }

        dot_operands<T>{x_RW, rows, width, height}.add(
            sums, round * ROUND_TILES + 2 * warp_id(), found, 2 * turn,
            [](bool wanted, const T *row) { return load_once_if(wanted, row); });
    }
    __shared__ dot_shares<SHRINK_WARPS, GROUPS> shares;
    gather_dots(shares, sums, take);
}

/* A shrink's items are its bands, each for every one of the stacked projections. */
template <typename T> struct shrink_arguments {
    struct batch batch;
    const lora_band *bands;
    const uint32_t *band_total;
    uint32_t module;
    uint32_t stacked;
    const T *x_RK;
    uint32_t width;
    T *low;
    float *parts;
    uint32_t *parts_done;
    further_stack further;

    DEVICE_INLINE uint32_t items() const
    {
        return *band_total * stacked;
    }

    /* How many of these workers share each item. */
    DEVICE_INLINE uint32_t parts_for(uint32_t workers) const
    {
        return min(max(min(workers, MOST_SHRINK_PARTS) / max(items(), 1), 1), shrink_rounds(width));
    }
};

inline lora_lists lists_for(const struct pass &pass, const gemm_job &job)
{
    const cuda_workspace &space = pass.space;
    return job.role == ROLE_HEAD ? space.metadata.by_output : space.metadata.all.lists;
}

template <typename T>
shrink_arguments<T> shrink_arguments_for(const struct pass &pass, const gemm_job &job)
{
    const step_metadata &metadata = pass.space.metadata;
    bool is_head = job.role == ROLE_HEAD;
    return {pass.batch,
            lists_for(pass, job).bands,
            is_head ? &metadata.all.header->output_bands : &metadata.all.header->row_bands,
            job.module,
            job.stacked,
            static_cast<const T *>(job.x),
            job.weight->columns,
            static_cast<T *>(pass.space.low),
            pass.space.low_parts,
            pass.space.low_parts_done,
            job.further};
}

/* One item of a shrink, looked up in its version. */
struct band_of_a {
    lora_band listed;
    uint32_t item;
    tiled_matrix a;
    uint32_t rank;
    uint32_t height; /* 0 where the module has no such band */
    float scale;

    template <typename T>
    DEVICE_INLINE const T *tile(const shrink_arguments<T> &work, uint32_t index) const
    {
        return packed_version{work.batch, listed.first_page_id}.tile<T>(a, rank, work.width,
                                                                        listed.index, index);
    }

    /* The `take` for gather_dots. */
    template <int GROUPS, typename T>
    DEVICE_INLINE auto store_low(const shrink_arguments<T> &work) const
    {
        uint32_t index = item % work.stacked;
        T *low = (index < MAX_STACKED ? work.low : static_cast<T *>(work.further.low)) +
                 low_index<GROUPS>(item / work.stacked, index % MAX_STACKED);
        return [low, factor = scale](uint32_t r, uint32_t row, float sum) {
            low[row * TILE_ROWS + r] = T(factor * sum);
        };
    }
};

template <typename T>
DEVICE_INLINE band_of_a find_band(const shrink_arguments<T> &work, uint32_t item)
{
    lora_band listed = work.bands[item / work.stacked];
    uint32_t index = item % work.stacked;
    const packed_module *packed = packed_version{work.batch, listed.first_page_id}.module(
        (index < MAX_STACKED ? work.module : work.further.module) + index % MAX_STACKED);
    uint32_t rank = packed->rank;
    uint32_t height = listed.index < band_count(rank) ? band_rows(rank, listed.index) : 0;
    return {listed, item, packed->a, rank, height, packed->scale * listed.weight};
}

/* How many blocks or warps to launch: one for each item, or more if there is `room`. */
inline uint32_t shrink_workers(const gemm_job &job, uint32_t room)
{
    uint32_t items = job.bands * job.stacked;
    return items * std::clamp(room / std::max(items, 1U), 1U, shrink_rounds(job.weight->columns));
}

/* For row blocks of 8. The grid's first `blocks` blocks call this, and take turns at the items.
 * With blocks to spare, several share an item, and the last to finish adds up their parts in order.
 */
template <typename T>
DEVICE_INLINE void shrink_items(const shrink_arguments<T> &work, uint32_t blocks)
{
    constexpr uint32_t SUMS = 8 * TILE_ROWS;
    uint32_t items = work.items(), rounds = shrink_rounds(work.width),
             parts = work.parts_for(blocks);
    for (uint32_t at = blockIdx.x; at < items * parts; at += blocks) {
        uint32_t item = at / parts, part = at % parts;
        band_of_a band = find_band(work, item);
        if (band.height == 0)
            continue;
        auto store = band.store_low<1>(work);
        dot_band<T, 1>({work.batch, band.listed.first_page_id}, band.a, band.rank,
                       band.listed.index, work.x_RK + uint64_t(band.listed.first_row) * work.width,
                       band.listed.rows, work.width, part * rounds / parts,
                       (part + 1) * rounds / parts, [&](uint32_t r, uint32_t row, float sum) {
                           if (parts == 1)
                               store(r, row, sum);
                           else
                               work.parts[at * SUMS + row * TILE_ROWS + r] = sum;
                       });
        if (parts == 1 || !arrives_last(&work.parts_done[item], parts) || threadIdx.x >= SUMS)
            continue;
        float sum = 0;
#pragma unroll 8
        for (uint32_t i = item * parts; i < (item + 1) * parts; i++)
            sum += __ldcg(&work.parts[i * SUMS + threadIdx.x]);
        store(threadIdx.x % TILE_ROWS, threadIdx.x / TILE_ROWS, sum);
    }
}
