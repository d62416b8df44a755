/* pipeline_sm90.cuh - the main loop of a GEMM on Hopper: a producer warp brings W and x into a ring
 * by TMA, and two consumer warp groups multiply them by wgmma.
 *
 * W is wgmma's first operand, 64 outputs for each warp group, and the rows of x are its N. So a
 * tile can have one of many heights, and quantized weights can come from registers. KIND is the
 * weights' quant_type, or IN_FP8 or PROMOTING where both operands are FP8.
 *
 *   a stage   x [slab][row][128 bytes], then W [half][...], then scales [half][strip][group][32]
 *
 * A strip is 32 outputs, which lie in the order of chunk.cuh for all kinds. That gives a thread the
 * sums of two neighbouring outputs.
 */
#pragma once

#include "kernels/cuda/gemm/chunk.cuh"
#include "kernels/cuda/gemm/pacing_sm90.cuh"
#include "kernels/cuda/gemm/schedule_sm90.cuh"
#include "kernels/cuda/runtime/ldmatrix.cuh"
#include "kernels/cuda/runtime/sm90.cuh"
#include "kernels/cuda/runtime/wgmma.cuh"

constexpr int IN_FP8 = QUANT_MXFP4 + 1, PROMOTING = IN_FP8 + 1;
constexpr uint32_t HALF_OUTPUTS = TILE_OUTPUTS / 2;
constexpr uint32_t CONSUMER_WARPS = 8, CONSUMER_THREADS = 32 * CONSUMER_WARPS;
constexpr uint32_t SLAB_ROW_BYTES = 128;

template <int KIND> struct operand_kind {
    static constexpr bool FP8_MMAS = KIND == IN_FP8 || KIND == PROMOTING;
    static constexpr bool DEQUANTIZES = KIND != QUANT_NONE && !FP8_MMAS;
    static constexpr bool HAS_SCALES = DEQUANTIZES || KIND == PROMOTING; /* in each stage */
    static constexpr uint32_t BITS = KIND == QUANT_NONE                                    ? 16
                                     : KIND == QUANT_INT8 || KIND == QUANT_FP8 || FP8_MMAS ? 8
                                                                                           : 4;
    static constexpr uint32_t SLAB_CHUNKS = FP8_MMAS ? 2 : 1;
    static constexpr uint32_t SLAB_COLUMNS = SLAB_CHUNKS * CHUNK_COLUMNS;
    static constexpr uint32_t CHUNK_BYTES = MATRIX_ROW_GROUP * CHUNK_COLUMNS * BITS / 8;
    static constexpr uint32_t SCALE_BYTES = chunked_scale_bytes(KIND);
    static constexpr uint32_t HALF_SLAB_BYTES = 2 * SLAB_CHUNKS * CHUNK_BYTES;

    /* In a stage of a tile with few rows, there are several, since a stage has a fixed cost. */
    __host__ __device__ static constexpr uint32_t slabs_for(uint32_t rows)
    {
        return BITS == 4 && rows <= 32 ? 4 : rows <= 64 || DEQUANTIZES ? 2 : 1;
    }
};

/* Calls work(T(), constant<KIND>()). Only the fused GEMM takes experts. */
template <bool FUSED, typename Work>
void with_operand_kind(const struct pass &pass, const gemm_job &job, gemm_choice choice, Work work)
{
    if (choice.promotes)
        with_dtype(pass.device, [&](auto element) { work(element, constant<PROMOTING>()); });
    else if (choice.in_fp8)
        work(__nv_bfloat16(), constant<IN_FP8>());
    else if constexpr (FUSED)
        with_quant_type(pass, job.weight->quant.kind, work);
    else
        with_dense_type(pass, job.weight->quant.kind, work);
}

struct gemm_pipeline {
    CUtensorMap weight_map;
    CUtensorMap scale_map;
    CUtensorMap x_map;
    chunked_matrix weight;
    const float *row_scales; /* of x in FP8 */
    tile_schedule schedule;
    uint32_t second_half; /* how many outputs after the first a tile's second half starts */
    uint32_t tile_step;   /* and how many after it the next tile does */
    uint32_t slabs;
    bool is_memory_bound;
    bool even_groups;      /* of scales: they have whole slabs, the same ones in each stage */
    uint32_t box_rows;     /* of x_map */
    uint32_t stage_groups; /* the most groups of scales that a stage touches */
    uint32_t weight_offset;
    uint32_t scale_offset;
    uint32_t copied_bytes;
    uint32_t stage_bytes;
    uint32_t stages;
    uint32_t table_offset;
    uint32_t early_stages; /* whose weights are asked for before the kernel ahead ends */
    uint32_t stage_cycles; /* of pacing */

    DEVICE_INLINE uint32_t first_output(const gemm_tile &tile, uint32_t half) const
    {
        return tile.index * tile_step + half * second_half;
    }

    /* A kind with a fixed group gets only the one main loop that it needs. */
    template <int KIND> DEVICE_INLINE bool has_even_groups() const
    {
        static_assert(NF4_GROUP == CHUNK_COLUMNS && MXFP4_GROUP < CHUNK_COLUMNS);
        return KIND == QUANT_NF4 || (KIND != QUANT_MXFP4 && even_groups);
    }
};

/* The shared memory that holds the ring, NF4's table, and what the kernel keeps for itself. */
struct pipeline_room {
    uint32_t arena_bytes;
    uint32_t kept_bytes;
    uint32_t least_stage_bytes;
};

template <int KIND>
gemm_pipeline pipeline_for(const struct pass &pass, const gemm_job &job, const void *x,
                           gemm_choice choice, uint32_t slabs, pipeline_room room)
{
    using kind = operand_kind<KIND>;
    gemm_pipeline line = {};
    const chunked_matrix &weight = line.weight = chunked(pass, *job.weight, job.expert_bytes);
    uint32_t columns = weight.columns, strips = weight.outputs / MATRIX_ROW_GROUP;
    uint32_t stage_columns = slabs * kind::SLAB_COLUMNS, group = job.weight->quant.group;
    line.schedule =
        schedule_for(problem_of(pass, job), choice, divide_up(columns, stage_columns), pass.card());
    if (job.grouped) {
        line.schedule.listed = pass.space.grouped.tiles;
        line.schedule.listed_count = &pass.space.grouped.counts->tiles;
        line.schedule.workers = grid_blocks(choice, pass.card()) / line.schedule.blocks;
        line.schedule.by_workers = divisor_of(line.schedule.workers);
    }
    bool interleaves = choice.kernel == GEMM_FUSED && job.role == ROLE_GATE_UP;
    line.second_half = interleaves ? job.widths.first_width : HALF_OUTPUTS;
    line.tile_step = interleaves ? HALF_OUTPUTS : TILE_OUTPUTS;
    line.slabs = slabs;
    line.is_memory_bound = job.rows <= MOST_SPLIT_K_ROWS;
    line.row_scales = pass.space.fp8.scales;

    uint32_t box_rows = line.box_rows =
        job.grouped ? SLOT_BOX_ROWS : choice.tile_rows / line.schedule.blocks;
    tensor_dimension experts = {job.grouped ? pass.config().shape.experts : 1,
                                std::max<uint64_t>(job.expert_bytes, DEVICE_ALIGNMENT), 1};
    uint64_t row_bytes = 2ULL * columns;

    /* TMA is slow to fill in zeros, so split-K copies only the rows that exist, or in a pair
     * their groups of eight. */
    bool is_split_k = choice.kernel == GEMM_SPLIT_K;
    uint32_t absent_rows =
        is_split_k && !choice.paired ? box_rows - std::min(job.rows, box_rows) : 0;
    if (is_split_k && choice.paired && job.rows < choice.tile_rows)
        box_rows = line.box_rows = round_up(divide_up(job.rows, 2), 8);
    box_rows -= absent_rows;
    if (kind::FP8_MMAS)
        line.x_map = tensor_map(pass.space.fp8.codes, 1, true,
                                {{columns, 0, 128}, {job.rows, fp8_row_bytes(columns), box_rows}});
    else
        line.x_map = tensor_map(x, 2, true, {{columns, 0, 64}, {job.rows, row_bytes, box_rows}});
    if (KIND == QUANT_NONE)
        line.weight_map = tensor_map(weight.data, 2, true,
                                     {{columns, 0, 64},
                                      {8, 4 * row_bytes, 8},
                                      {4, row_bytes, 4},
                                      {strips, MATRIX_ROW_GROUP * row_bytes, 2},
                                      experts});
    else
        line.weight_map = tensor_map(weight.data, 8, false,
                                     {{kind::CHUNK_BYTES / 8, 0, kind::CHUNK_BYTES / 8},
                                      {strips, uint64_t(weight.chunks) * kind::CHUNK_BYTES, 2},
                                      {weight.chunks, kind::CHUNK_BYTES, slabs * kind::SLAB_CHUNKS},
                                      experts});
    if (kind::HAS_SCALES) {
        bool aligned = !group || stage_columns % group == 0 || group % stage_columns == 0;
        line.even_groups = aligned && group % kind::SLAB_COLUMNS == 0;
        line.stage_groups = (group ? divide_up(stage_columns, group) : 1) + !aligned;
        if (KIND == QUANT_MXFP4) /* a copy starts at a multiple of 128 bytes */
            line.stage_groups = round_up(line.stage_groups, 2);
        constexpr uint32_t STRIP_BYTES = MATRIX_ROW_GROUP * kind::SCALE_BYTES;
        line.scale_map = tensor_map(weight.data + weight.scales, 8, false,
                                    {{STRIP_BYTES / 8, 0, STRIP_BYTES / 8},
                                     {weight.groups, STRIP_BYTES, line.stage_groups},
                                     {strips, uint64_t(STRIP_BYTES) * weight.groups, 2},
                                     experts});
    }

    uint32_t weight_bytes = 2 * slabs * kind::HALF_SLAB_BYTES;
    line.weight_offset = slabs * choice.tile_rows * SLAB_ROW_BYTES;
    line.scale_offset = line.weight_offset + weight_bytes;
    line.copied_bytes = line.scale_offset + line.stage_groups * TILE_OUTPUTS * kind::SCALE_BYTES;
    line.stage_bytes = round_up(std::max(line.copied_bytes, room.least_stage_bytes), 1024);
    line.copied_bytes -= slabs * absent_rows * SLAB_ROW_BYTES;
    line.table_offset = room.arena_bytes - table_bytes(KIND);
    line.stages = std::min((line.table_offset - room.kept_bytes) / line.stage_bytes, MOST_STAGES);
    line.stage_cycles = pacing_cycles(weight_bytes);
    return line;
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/* Every thread calls these two, first and last. A block of a pair may neither signal the other's
 * barriers before they exist, nor end while the other still signals its own. */
template <int KIND>
DEVICE_INLINE void start_pipeline(const gemm_pipeline &line, ring_barriers &barriers,
                                  nf4_table &table)
{
    if (threadIdx.x == CONSUMER_THREADS) {
        prefetch_map(line.weight_map);
        prefetch_map(line.x_map);
        barriers.start(CONSUMER_WARPS * line.schedule.blocks);
    }
    if constexpr (KIND == QUANT_NF4)
        fill_table(table, line.weight);
    __syncthreads();
    if (line.schedule.blocks > 1)
        sync_cluster();
    let_next_kernel_start();
}

DEVICE_INLINE void end_pipeline(const gemm_pipeline &line)
{
    if (line.schedule.blocks > 1)
        sync_cluster();
}

/* ---- The producer */

/* It calls this last. The other block's releases may still be on their way after end_pipeline(),
 * whose barrier orders nothing, and one that finds its block gone is a fault. */
DEVICE_INLINE void await_releases(const gemm_pipeline &line, ring_cursor &ring)
{
#pragma unroll 1
    for (uint32_t i = 0; line.schedule.blocks > 1 && i < ring.stages; i++, ring.advance())
        ring.await_empty();
}

/* One lane calls these two. */
template <int KIND, int SLABS>
DEVICE_INLINE void load_weights(const gemm_pipeline &line, const gemm_tile &tile,
                                uint32_t first_slab, const ring_cursor &ring, uint64_t policy)
{
    using kind = operand_kind<KIND>;
    ring.full().arrive_expecting(line.copied_bytes -
                                 (line.schedule.tile_rows - tile.copied_rows) * SLAB_ROW_BYTES);
#pragma unroll
    for (uint32_t half = 0; half < 2; half++) {
        uint32_t strip = line.first_output(tile, half) / MATRIX_ROW_GROUP;
        char *to = ring.stage() + line.weight_offset + half * SLABS * kind::HALF_SLAB_BYTES;
        if constexpr (KIND == QUANT_NONE) {
#pragma unroll
            for (uint32_t slab = 0; slab < SLABS; slab++)
                tma_load(to + slab * kind::HALF_SLAB_BYTES, line.weight_map,
                         {(first_slab + slab) * kind::SLAB_COLUMNS, 0, 0, strip, tile.expert},
                         ring.full(), policy);
        } else {
            tma_load(to, line.weight_map, {0, strip, first_slab * kind::SLAB_CHUNKS, tile.expert},
                     ring.full(), policy);
        }
        if constexpr (kind::HAS_SCALES)
            tma_load(
                ring.stage() + line.scale_offset +
                    half * line.stage_groups * HALF_OUTPUTS * kind::SCALE_BYTES,
                line.scale_map,
                {0, line.weight.group_of(4 * kind::SLAB_CHUNKS * first_slab), strip, tile.expert},
                ring.full(), evict_normal());
    }
}

/* In a pair, each block brings half of the rows to both. */
template <int KIND, int SLABS>
DEVICE_INLINE void load_x(const gemm_pipeline &line, const gemm_tile &tile, uint32_t first_slab,
                          const ring_cursor &ring)
{
    const tile_schedule &schedule = line.schedule;
    constexpr uint32_t COLUMNS = operand_kind<KIND>::SLAB_COLUMNS;
    if constexpr (SLABS > 1) {
#pragma unroll
        for (uint32_t slab = 0; slab < SLABS; slab++)
            tma_load(ring.stage() + slab * schedule.tile_rows * SLAB_ROW_BYTES, line.x_map,
                     {(first_slab + slab) * COLUMNS, tile.first_row}, ring.full(), evict_normal());
    } else {
#pragma unroll 1
        for (uint32_t row = schedule.block_in_worker() * line.box_rows; row < tile.copied_rows;
             row += schedule.blocks * line.box_rows) {
            char *to = ring.stage() + row * SLAB_ROW_BYTES;
            const uint32_t at[] = {first_slab * COLUMNS, tile.first_row + row};
            if (schedule.blocks > 1)
                tma_load_for_pair(to, line.x_map, at, ring.full());
            else
                tma_load(to, line.x_map, at, ring.full(), evict_normal());
        }
    }
}

/* The whole producer warp calls it. For the block's first tile it awaits the kernel's inputs. With
 * `pacing`, it may ask for a whole ring of W until then. */
template <int KIND, int SLABS>
DEVICE_INLINE void load_tile(const gemm_pipeline &line, const gemm_tile &tile, bool is_first,
                             ring_cursor &ring, pacer *pacing = nullptr)
{
    uint64_t policy = tile.shares_weights ? evict_normal() : evict_first();
    uint32_t early = is_first ? min(pacing ? line.stages : line.early_stages, tile.steps) : 0;
    ring_cursor ahead = ring;
#pragma unroll 1
    for (uint32_t step = 0; step < early; step++, ahead.advance()) {
        if (is_elected())
            load_weights<KIND, SLABS>(line, tile, (tile.first_step + step) * SLABS, ahead, policy);
        if (pacing && !pacing->pause(line.stage_cycles))
            early = step + 1;
    }
    if (is_first)
        await_inputs();
#pragma unroll 1
    for (uint32_t step = 0; step < tile.steps; step++, ring.advance()) {
        ring.await_empty();
        if (is_elected()) {
            if (step >= early)
                load_weights<KIND, SLABS>(line, tile, (tile.first_step + step) * SLABS, ring,
                                          policy);
            load_x<KIND, SLABS>(line, tile, (tile.first_step + step) * SLABS, ring);
        }
    }
}

/* ---- The consumers */

/* Where a consumer's sums lie in its tile: sums[4j + 2i + e] is output first_output() + i of its
 * half, in row 8j + 2 lane_in_quad() + e. */
struct consumer {
    uint32_t warp;
    uint32_t blocks; /* that fill its stages */

    DEVICE_INLINE uint32_t half() const
    {
        return warp / 4;
    }

    DEVICE_INLINE uint32_t strip() const
    {
        return warp / 2 % 2;
    }

    DEVICE_INLINE uint32_t first_output() const
    {
        return MATRIX_ROW_GROUP * strip() + 4 * quad_id() + warp % 2 * 2;
    }

    DEVICE_INLINE void sync_half() const
    {
        constexpr uint32_t FIRST_BARRIER = 3;
        sync_at(FIRST_BARRIER + half(), WARP_GROUP_THREADS);
    }

    DEVICE_INLINE void release(mbarrier &empty) const
    {
        __syncwarp();
        if (lane_id() < blocks)
            empty.arrive_in(lane_id());
    }
};

/* The scales of a consumer's two outputs. */
template <typename T, int KIND> DEVICE_INLINE uint2 load_scales(const char *own)
{
    if constexpr (KIND == QUANT_MXFP4) {
        uint32_t exponents = *reinterpret_cast<const uint16_t *>(own);
        return {exponent_scale<T>(exponents, 0), exponent_scale<T>(exponents, 1)};
    } else if constexpr (KIND == QUANT_NF4) {
        uint32_t factors = *reinterpret_cast<const uint32_t *>(own);
        return {half_of(factors, 0), half_of(factors, 1)};
    } else {
        return *reinterpret_cast<const uint2 *>(own);
    }
}

/* A consumer's part of a chunk in shared memory. */
template <typename T, int KIND> struct staged_chunk {
    static constexpr uint32_t PIECE_BYTES = 512, BITS = operand_kind<KIND>::BITS;
    const char *pieces;
    uint4 packed;

    DEVICE_INLINE void open(const consumer &me, const char *chunk)
    {
        pieces = chunk + me.warp % 2 * BITS / 4 * PIECE_BYTES;
        if constexpr (BITS == 4)
            packed =
                load_matrices<false>(pieces + 16 * place_of_lane(lane_id() % 8, lane_id() / 8));
    }

    /* The first operand for one of its four units of 16 columns. */
    DEVICE_INLINE uint4 dequantize(uint32_t unit, uint2 scales, const nf4_table &table) const
    {
        auto pair_for = [&](uint32_t output, uint32_t half) {
            uint32_t scale = output ? scales.y : scales.x;
            if constexpr (BITS == 4) {
                return dequantize_pair<T, KIND>(word_of(packed, unit), place_of_pair(output, half),
                                                scale, table);
            } else {
                auto *words = reinterpret_cast<const uint32_t *>(
                    pieces + output * PIECE_BYTES + 16 * place_of_lane(quad_id(), unit));
                return dequantize_pair<T, KIND>(words[2 * half + lane_in_quad() / 2],
                                                lane_in_quad(), scale, table);
            }
        };
        return {pair_for(0, 0), pair_for(1, 0), pair_for(0, 1), pair_for(1, 1)};
    }
};

/* One warp group dequantizes while the other's MMAs run, or its own for the units before. None of
 * them runs on into the next stage, since ptxas would then serialize them all. Looking up scales is
 * a quarter of a unit's work. EVEN groups need it once for a slab, at places that never change. */
template <typename T, int KIND, int N, int SLABS, bool EVEN, int SUMS>
DEVICE_INLINE void multiply_dequantizing(float (&sums)[SUMS], const gemm_pipeline &line,
                                         const gemm_tile &tile, const consumer &me,
                                         ring_cursor &ring, const nf4_table &table)
{
    using kind = operand_kind<KIND>;
    constexpr uint32_t UNITS = 4 * SLABS, AT_ONCE = SLABS > 1 ? 8 : kind::BITS == 4 ? 2 : 4;
    constexpr uint32_t GROUP_BYTES = MATRIX_ROW_GROUP * kind::SCALE_BYTES;
    uint32_t slab_step = line.schedule.tile_rows * SLAB_ROW_BYTES / 16;

#pragma unroll 1
    for (uint32_t step = 0; step < tile.steps; step++) {
        uint32_t first_unit = EVEN ? 0 : (tile.first_step + step) * UNITS,
                 first_group = line.weight.group_of(first_unit);
        const char *stage = ring.await_full();
        const char *chunks = stage + line.weight_offset +
                             me.half() * SLABS * kind::HALF_SLAB_BYTES +
                             me.strip() * kind::CHUNK_BYTES;
        const char *groups = stage + line.scale_offset +
                             me.warp / 2 * line.stage_groups * GROUP_BYTES +
                             me.first_output() % MATRIX_ROW_GROUP * kind::SCALE_BYTES;
        uint64_t x = operand_at(stage);
        staged_chunk<T, KIND> chunk;
        uint2 scales;
#pragma unroll
        for (uint32_t first = 0; first < UNITS; first += AT_ONCE) {
            uint4 weights[AT_ONCE];
#pragma unroll
            for (uint32_t unit = first; unit < first + AT_ONCE; unit++) {
                uint32_t slab = unit / 4,
                         group = line.weight.group_of(first_unit + unit) - first_group;
                if (unit % 4 == 0)
                    chunk.open(me, chunks + slab * kind::HALF_SLAB_BYTES);
                if (unit % 4 == 0 || !EVEN)
                    scales = load_scales<T, KIND>(groups + group * GROUP_BYTES);
                weights[unit - first] = chunk.dequantize(unit % 4, scales, table);
            }
            pin(weights);
            wgmma_begin();
#pragma unroll
            for (uint32_t unit = first; unit < first + AT_ONCE; unit++)
                wgmma<N>::template registers<T>(sums, weights[unit - first],
                                                x + unit / 4 * slab_step + unit % 4 * 2);
            wgmma_commit();
        }
        wgmma_wait<0>();
        me.release(ring.advance());
    }
}

/* The tensor cores sum one slab, in registers of its own, for which a tall tile goes in pieces. One
 * warp group scales and adds those while the other's MMAs run. */
template <typename T, int N, int SLABS, int SUMS>
DEVICE_INLINE void multiply_promoting(float (&sums)[SUMS], const gemm_pipeline &line,
                                      const gemm_tile &tile, const consumer &me, ring_cursor &ring)
{
    using kind = operand_kind<PROMOTING>;
    constexpr int PIECE = N <= 64 ? N : N < MOST_FUSED_ROWS ? N / 2 : N / 4;
    constexpr uint32_t NEXT_CHUNK = 2 * kind::CHUNK_BYTES / 16;
    uint32_t slab_step = line.schedule.tile_rows * SLAB_ROW_BYTES / 16;
    float slab_sums[PIECE / 2] = {};

#pragma unroll 1
    for (uint32_t step = 0; step < tile.steps; step++) {
        uint32_t first_unit = (tile.first_step + step) * SLABS * 8;
        const char *stage = ring.await_full();
        const char *scales = stage + line.scale_offset + me.warp / 2 * line.stage_groups * 128 +
                             me.first_output() % MATRIX_ROW_GROUP * 4;
        uint64_t weights =
            operand_at<64>(stage + line.weight_offset + me.half() * SLABS * kind::HALF_SLAB_BYTES);
#pragma unroll
        for (uint32_t slab = 0; slab < SLABS; slab++, weights += 2 * NEXT_CHUNK) {
            uint32_t group =
                line.weight.group_of(first_unit + 8 * slab) - line.weight.group_of(first_unit);
            uint2 pairs = load_scales<T, PROMOTING>(scales + 128 * group);
#pragma unroll
            for (uint32_t first = 0; first < N; first += PIECE) {
                uint64_t rows = operand_at(stage) + slab * slab_step + first * SLAB_ROW_BYTES / 16;
                pin<PIECE / 2>(slab_sums);
                wgmma_begin();
                wgmma<PIECE>::template shared_fp8<0>(slab_sums, weights, rows);
#pragma unroll
                for (uint32_t i = 1; i < 4; i++)
                    wgmma<PIECE>::shared_fp8(slab_sums, weights + i / 2 * NEXT_CHUNK + i % 2 * 2,
                                             rows + 2 * i);
                wgmma_commit();
                float factors[] = {fp8_factor<T>(pairs.x), fp8_factor<T>(pairs.y)};
                wgmma_wait<0>();
                pin<PIECE / 2>(slab_sums);
                if (slab == SLABS - 1 && first + PIECE == N)
                    me.release(ring.advance());
#pragma unroll
                for (uint32_t i = 0; i < PIECE / 2; i++)
                    sums[first / 2 + i] += factors[i % 4 / 2] * slab_sums[i];
                pin<N / 2>(sums);
            }
        }
    }
}

/* A stage is released once the MMAs of the next have been queued behind its own, or at once where
 * it matters more to have it filled again. */
template <typename T, int KIND, int N, int SLABS, int SUMS>
DEVICE_INLINE void multiply_in_place(float (&sums)[SUMS], const gemm_pipeline &line,
                                     const gemm_tile &tile, const consumer &me, ring_cursor &ring)
{
    using kind = operand_kind<KIND>;
    uint32_t slab_step = line.schedule.tile_rows * SLAB_ROW_BYTES / 16;
    mbarrier *before = nullptr;

#pragma unroll 1
    for (uint32_t step = 0; step < tile.steps; step++) {
        const char *stage = ring.await_full();
        uint64_t x = operand_at(stage);
        uint64_t weights =
            operand_at < KIND == IN_FP8
                ? 64
                : 128 > (stage + line.weight_offset + me.half() * SLABS * kind::HALF_SLAB_BYTES);
        wgmma_begin();
#pragma unroll
        for (uint32_t i = 0; i < 4 * SLABS; i++) {
            uint64_t rows = x + i / 4 * slab_step + i % 4 * 2;
            if constexpr (KIND == IN_FP8)
                wgmma<N>::shared_fp8(
                    sums, weights + i / 2 * (2 * kind::CHUNK_BYTES / 16) + i % 2 * 2, rows);
            else
                wgmma<N>::template shared<T>(
                    sums, weights + i / 4 * (kind::HALF_SLAB_BYTES / 16) + i % 4 * 2, rows);
        }
        wgmma_commit();
        if (line.is_memory_bound) {
            wgmma_wait<0>();
            me.release(ring.advance());
            continue;
        }
        wgmma_wait<1>();
        if (step > 0)
            me.release(*before);
        before = &ring.advance();
    }
    wgmma_wait<0>();
    if (before)
        me.release(*before);
}

/* Calls work(constant<N>()) with the least height after SHORTER that holds `rows`. */
template <bool FUSED, bool COARSE, int SHORTER = 0, typename Work>
DEVICE_INLINE void with_height(uint32_t rows, Work work)
{
    constexpr int N = HEIGHT_AFTER(SHORTER, FUSED, COARSE);
    if constexpr (N == (FUSED ? MOST_FUSED_ROWS : MOST_SPLIT_K_ROWS))
        work(constant<N>());
    else if (rows <= N)
        work(constant<N>());
    else
        with_height<FUSED, COARSE, N>(rows, work);
}

/* What takes FP8 sums back to real values. It is loaded before the main loop and applied after.
 * Promoted sums have their outputs' scales already. */
template <typename T, bool PROMOTED> struct fp8_scales {
    uint2 outputs;
    float row;

    DEVICE_INLINE void load(const gemm_pipeline &line, const gemm_tile &tile, const consumer &me)
    {
        uint32_t output = line.first_output(tile, me.half()) + me.first_output();
        auto *pairs = reinterpret_cast<const uint2 *>(line.weight.data + line.weight.scales);
        outputs = !PROMOTED && output < line.weight.outputs ? pairs[output / 2] : uint2{};
        row = threadIdx.x < tile.rows ? line.row_scales[tile.first_row + threadIdx.x] : 0;
    }

    template <int SUMS>
    DEVICE_INLINE void apply(float (&sums)[SUMS], float (&row_scales)[CONSUMER_THREADS]) const
    {
        sync_warps<CONSUMER_WARPS>(); /* all have read those of the tile before */
        row_scales[threadIdx.x] = row;
        float factors[] = {PROMOTED ? 1 : fp8_factor<T>(outputs.x),
                           PROMOTED ? 1 : fp8_factor<T>(outputs.y)};
        sync_warps<CONSUMER_WARPS>();
#pragma unroll
        for (int j = 0; j < SUMS / 4; j++) {
            float2 rows = reinterpret_cast<const float2 *>(row_scales)[4 * j + lane_in_quad()];
#pragma unroll
            for (int i = 0; i < 4; i++)
                sums[4 * j + i] *= factors[i / 2] * (i % 2 ? rows.y : rows.x);
        }
    }
};

/* Adds W x over the tile's steps. The stages of a fused GEMM have one slab, so its last tile can be
 * lower than the others. */
template <typename T, int KIND, bool FUSED, int SUMS>
DEVICE_INLINE void multiply_steps(float (&sums)[SUMS], const gemm_pipeline &line,
                                  const gemm_tile &tile, const consumer &me, ring_cursor &ring,
                                  const nf4_table &table)
{
    with_height<FUSED, operand_kind<KIND>::HAS_SCALES>(
        FUSED ? tile.rows : line.schedule.tile_rows, [&](auto rows) {
            constexpr int N = decltype(rows)::value,
                          SLABS = FUSED ? 1 : operand_kind<KIND>::slabs_for(N);
            pin<N / 2>(sums);
            if constexpr (KIND == PROMOTING)
                multiply_promoting<T, N, SLABS>(sums, line, tile, me, ring);
            else if constexpr (!operand_kind<KIND>::DEQUANTIZES)
                multiply_in_place<T, KIND, N, SLABS>(sums, line, tile, me, ring);
            else if (line.has_even_groups<KIND>())
                multiply_dequantizing<T, KIND, N, SLABS, true>(sums, line, tile, me, ring, table);
            else
                multiply_dequantizing<T, KIND, N, SLABS, false>(sums, line, tile, me, ring, table);
            pin<N / 2>(sums);
        });
}

/* sums = W x, of which add_steps() adds all. */
template <typename T, int KIND, int SUMS, typename AddSteps>
DEVICE_INLINE void multiply_tile(float (&sums)[SUMS], const gemm_pipeline &line,
                                 const gemm_tile &tile, const consumer &me,
                                 float (&row_scales)[CONSUMER_THREADS], AddSteps add_steps)
{
    fp8_scales<T, KIND == PROMOTING> scales;
    if constexpr (operand_kind<KIND>::FP8_MMAS)
        scales.load(line, tile, me);
#pragma unroll
    for (float &sum : sums)
        sum = 0;
    add_steps();
    if constexpr (operand_kind<KIND>::FP8_MMAS)
        scales.apply(sums, row_scales);
}

/* A tile's rounded sums in shared memory, where they become fragments of eight outputs. Against
 * bank conflicts, some rows have fragments swapped, and some the pairs within each fragment. */
constexpr uint32_t ROW_FRAGMENTS = TILE_OUTPUTS / 8, HALF_FRAGMENTS = ROW_FRAGMENTS / 2;

template <typename T> struct staged_sums {
    char *memory; /* [half][row][fragment] */
    uint32_t half_bytes;

    template <int SUMS>
    DEVICE_INLINE void write(const float (&sums)[SUMS], uint32_t rows, const consumer &me) const
    {
        uint32_t output = HALF_OUTPUTS * me.half() + me.first_output(), row = 2 * lane_in_quad();
        uint32_t *even =
            reinterpret_cast<uint32_t *>(&at(row, output / 8)) + (output % 8 / 2 ^ row / 4);
        uint32_t *odd =
            reinterpret_cast<uint32_t *>(&at(row + 1, output / 8)) + (output % 8 / 2 ^ row / 4);
#pragma unroll
        for (uint32_t i = 0; i < SUMS / 2; i++) {
            if (i % 4 == 0 && 4 * i >= rows)
                break;
            (i % 2 ? odd : even)[i / 2 * 8 * HALF_FRAGMENTS * 4] =
                pack_pair<T>(sums[i / 2 * 4 + i % 2], sums[i / 2 * 4 + 2 + i % 2]);
        }
    }

    DEVICE_INLINE uint4 &at(uint32_t row, uint32_t index) const
    {
        auto *fragments = reinterpret_cast<uint4 *>(memory + index / HALF_FRAGMENTS * half_bytes);
        return fragments[row * HALF_FRAGMENTS + (index % HALF_FRAGMENTS ^ row % 4 * 2)];
    }

    static DEVICE_INLINE uint4 swapped_for(uint32_t row, uint4 pairs)
    {
        return row & 4 ? uint4{pairs.y, pairs.x, pairs.w, pairs.z} : pairs;
    }

    DEVICE_INLINE uint4 read(uint32_t row, uint32_t index) const
    {
        return swapped_for(row, at(row, index));
    }
};
#endif
