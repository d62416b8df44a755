/* fused_sm90.cu - a whole projection of many rows in one kernel: W x, B t, and the epilogue.
 *
 * For a GLU, one half of a tile has gates and the other what they multiply. For q, k and v, a tile
 * has whole heads, which must be plain.
 *
 * Besides the consumers and the producer, a block has three helper warps. They run a tile's
 * epilogue from shared memory while the consumers are in the next tile, and two of them bring B.
 * In most steps of a wide model they supply the shrink during the first tile. In others t comes
 * from a kernel before.
 */
#include "kernels/cuda/lora/ring_expand_sm90.cuh"
#include "kernels/cuda/lora/side_shrink_sm90.cuh"

constexpr uint32_t ARENA_BYTES = 224 << 10;
constexpr uint32_t EARLY_BYTES = 64 << 10; /* of W; more would delay the kernel that still runs */
constexpr uint32_t EPILOGUE_THREADS = CONSUMER_THREADS + HELPER_THREADS;
constexpr uint32_t THREADS = EPILOGUE_THREADS + 32;

/* Up to here, much of W comes from memory just as it is needed, and not from L2. */
constexpr uint32_t MOST_MEMORY_BOUND_ROWS = 768;

struct fused_memory {
    char arena[ARENA_BYTES];
    float row_scales[CONSUMER_THREADS];
    /* These two have a phase for each tile. */
    mbarrier staged;
    mbarrier finished;
    ring_barriers barriers;
    ring_expand_memory expand[2];
    side_shrink_memory shrink;
};
static_assert(sizeof(fused_memory) <= 227 << 10);

template <typename T> struct fused_arguments {
    side_shrink<T> shrink;
    ring_expand<T> expand;
    staging_layout staging;
    uint32_t ring_offset; /* in the arena, after that */
    enum gemm_role role;  /* whose epilogue runs */
    output_vectors vectors;
    qkv_epilogue qkv;
    glu_epilogue glu;
    T *out; /* the activated rows, the residual, or the partial sums */
    uint32_t stride;
    bool adds; /* to the residual */

    const uint32_t *slot_rows; /* for experts, and else NULL */
    int64_t bias_stride;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/* Without a branch, which would let a dry run skip what makes the values. */
DEVICE_INLINE void store_if(bool wanted, void *address, uint4 values)
{
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0;\n"
                 "@p st.global.v4.u32 [%0], {%1, %2, %3, %4}; }" ::"l"(address),
                 "r"(values.x), "r"(values.y), "r"(values.z), "r"(values.w), "r"(uint32_t(wanted))
                 : "memory");
}

/* Each value gets one addition, so its result is always the same. L2 does it, and nobody waits. */
template <typename T> DEVICE_INLINE void add_in_place(T *sums, uint4 terms)
{
#define REDUCE(type)                                                                     \
    asm volatile("red.global.add.noftz.v4." type " [%0], {%1, %2, %3, %4};" ::"l"(sums), \
                 "r"(terms.x), "r"(terms.y), "r"(terms.z), "r"(terms.w)                  \
                 : "memory")
    if constexpr (is_bf16<T>)
        REDUCE("bf16x2");
    else
        REDUCE("f16x2");
#undef REDUCE
}

/* A tile's epilogue, by `threads` threads. HAS_VECTORS says that there may be gains, biases or
 * norms of adapters. */
template <typename T, bool HAS_VECTORS> struct tile_epilogue {
    const fused_arguments<T> &work;
    staged_sums<T> staged;
    const gemm_tile &tile;
    uint32_t thread;
    uint32_t threads;
    bool is_dry = false; /* it neither reads the sums nor writes */

    static constexpr uint32_t AT_ONCE = HAS_VECTORS ? 1 : 2;

    DEVICE_INLINE term_list terms_of(uint32_t row) const
    {
        if (!HAS_VECTORS)
            return {};
        row += tile.first_row;
        return work.expand.batch.rows[work.slot_rows ? work.slot_rows[row] : row].terms;
    }

    DEVICE_INLINE uint4 read(uint32_t row, uint32_t index) const
    {
        return staged.swapped_for(row, load_if(!is_dry, &staged.at(row, index)));
    }

    /* A staged fragment with its gains and biases. `column` is within the part. */
    DEVICE_INLINE octet fragment(uint32_t row, uint32_t index, stacked_part part,
                                 uint32_t column) const
    {
        octet values[] = {unpack<T>(read(row, index))};
        output_vectors vectors = work.vectors;
        vectors.bias += tile.expert * work.bias_stride;
        if (column < part.width)
            vectors.apply(work.expand.batch, terms_of(row),
                          work.expand.module + tile.expert * EXPERT_SITES + part.index, part,
                          column, values, tile.split == 0);
        return values[0];
    }

    DEVICE_INLINE void glu() const
    {
        const stacking &widths = work.expand.widths;
        uint32_t index = thread % HALF_FRAGMENTS, column = tile.index * HALF_OUTPUTS + 8 * index;
        if (column >= widths.first_width)
            return;
#pragma unroll AT_ONCE
        for (uint32_t row = thread / HALF_FRAGMENTS; row < tile.rows;
             row += threads / HALF_FRAGMENTS) {
            octet values = fragment(row, HALF_FRAGMENTS + index, widths.part(1), column);
            work.glu.apply(values, fragment(row, index, widths.part(0), column));
            store_if(!is_dry, work.out + uint64_t(tile.first_row + row) * work.stride + column,
                     pack<T>(values));
        }
    }

    /* A thread takes the two fragments that RoPE pairs. */
    DEVICE_INLINE void qkv() const
    {
        const batch &batch = work.expand.batch;
        uint32_t half = work.qkv.head_dim / 2, apart = half / 8, place = thread % HALF_FRAGMENTS;
        uint32_t index = 2 * place - (place & (apart - 1)),
                 output = tile.index * TILE_OUTPUTS + 8 * index;
        stacked_part part = work.expand.widths.part_at(output);
        uint32_t column = output - part.first_column, head = column / (2 * half),
                 within = column & (half - 1);
        uint32_t step = threads / HALF_FRAGMENTS,
                 step_rows = batch.header->rows; /* without a graph's padding */
#pragma unroll 1
        for (uint32_t first = 0; first < tile.rows; first += AT_ONCE * step) {
            qkv_epilogue::rotation rotations[AT_ONCE];
            char *targets[AT_ONCE];
#pragma unroll
            for (uint32_t i = 0; i < AT_ONCE; i++) {
                uint32_t row =
                    tile.first_row + min(first + i * step + thread / HALF_FRAGMENTS, tile.rows - 1);
                rotations[i] = work.qkv.rotation_at(row, within);
                targets[i] = work.qkv.template target<T>(batch, row, part.index, head);
            }
#pragma unroll
            for (uint32_t i = 0; i < AT_ONCE; i++) {
                uint32_t own = first + i * step + thread / HALF_FRAGMENTS,
                         row = min(own, tile.rows - 1);
                octet values[] = {fragment(row, index, part, column),
                                  fragment(row, index + apart, part, column + half)};
                work.qkv.template apply<T, false>(
                    batch, terms_of(row), tile.first_row + row, part.index, head, targets[i],
                    within, rotations[i], values,
                    !is_dry && own < tile.rows && tile.first_row + own < step_rows &&
                        column < part.width);
            }
        }
    }

    DEVICE_INLINE void sum(uint32_t step_rows) const
    {
        uint32_t index = thread % ROW_FRAGMENTS, column = tile.index * TILE_OUTPUTS + 8 * index;
        T *out =
            work.out + (uint64_t(tile.split) * step_rows + tile.first_row) * work.stride + column;
        if (column >= work.stride)
            return;
        stacked_part part = work.expand.widths.part_at(min(column, work.expand.outputs - 1));
#pragma unroll AT_ONCE
        for (uint32_t row = thread / ROW_FRAGMENTS; row < tile.rows;
             row += threads / ROW_FRAGMENTS) {
            uint4 values = HAS_VECTORS || work.vectors.bias
                               ? pack<T>(fragment(row, index, part, column - part.first_column))
                               : read(row, index);
            if (is_dry)
                continue;
            if (work.adds)
                add_in_place(out + row * work.stride, values);
            else
                *reinterpret_cast<uint4 *>(out + row * work.stride) = values;
        }
    }

    DEVICE_INLINE void run(uint32_t step_rows) const
    {
        if (work.role == ROLE_GATE_UP)
            glu();
        else if (work.role == ROLE_QKV)
            qkv();
        else
            sum(step_rows);
    }
};

template <typename T>
DEVICE_INLINE staged_sums<T> staged_in(const fused_arguments<T> &work, fused_memory &memory)
{
    return {memory.arena, work.staging.half_bytes};
}

/* Such steps are rare, so only the helpers have the code for them. */
DEVICE_INLINE bool has_vectors(const batch &batch)
{
    return batch.header->features & (FEATURE_VECTORS | FEATURE_NORMS);
}

template <int KIND> DEVICE_INLINE void produce(const gemm_pipeline &line, ring_cursor &ring)
{
    const tile_schedule &schedule = line.schedule;
    uint32_t tiles = schedule.count();
    gemm_tile next = schedule.any_at(min(schedule.first(), tiles - 1));
    for (uint32_t number = schedule.first(); number < tiles; number += schedule.workers) {
        gemm_tile tile =
            next; /* looked up a tile ahead, which also brings it into L1 for the consumers */
        next = schedule.any_at(min(number + schedule.workers, tiles - 1));
        load_tile<KIND, 1>(line, tile, number < schedule.workers, ring);
    }
    await_releases(line, ring);
}

/* Only the helpers with a half of the tile bring B. Its lookups come first and its copies last,
 * since they take long and it is needed late. */
template <typename T>
DEVICE_INLINE void help(const gemm_pipeline &line, const fused_arguments<T> &work, uint32_t half,
                        fused_memory &memory)
{
    const tile_schedule &schedule = line.schedule;
    const ring_expand<T> &expand = work.expand;
    bool is_rare = has_vectors(expand.batch), brings_b = expand.wanted && half < 2;
    uint32_t thread = threadIdx.x - CONSUMER_THREADS, tiles = schedule.count();
    band_cursor cursor(work.staging, memory.arena, memory.expand[half % 2], half);
    for (uint32_t number = schedule.first(), done = 0;; number += schedule.workers, done++) {
        bool is_over = number >= tiles;
        gemm_tile tile = schedule.any_at(min(number, tiles - 1));
        band_range range =
            brings_b && !is_over ? expand.range_of(tile, schedule.splits) : band_range{};
        typename ring_expand<T>::found_band found[] = {
            expand.find(line, tile, half, range),
            expand.find(line, tile, half, {range.first + 32, range.end})};
        bool ends_tile = done > 0 && (is_rare || !is_over);
        if (ends_tile)
            memory.staged.await(done - 1);
        found[0].fetch(line);
        found[1].fetch(line);
        bool shrinks = done == 0 && work.shrink.readers > 0;
        if (shrinks)
            work.shrink.supply(half, memory.arena, memory.shrink);
        await_inputs();

        if (ends_tile) {
            gemm_tile before = schedule.any_at(number - schedule.workers);
            if (is_rare)
                tile_epilogue<T, true>{work, staged_in(work, memory), before, thread,
                                       HELPER_THREADS}
                    .run(schedule.rows);
            else
                tile_epilogue<T, false>{work, staged_in(work, memory), before, thread,
                                        HELPER_THREADS}
                    .run(schedule.rows);
            memory.finished.arrive();
        }
        if (is_over)
            return;

        for (uint32_t i = thread; work.adds && i < 2 * tile.rows; i += HELPER_THREADS)
            prefetch_line(work.out + uint64_t(tile.first_row + i / 2) * work.stride +
                          min(tile.index * TILE_OUTPUTS + i % 2 * 64, work.stride - 1));
        if (!brings_b)
            continue;
        if (shrinks)
            work.shrink.await_all();
        memory.finished.await(done - 1);
        expand.load(line, tile, range, found, cursor);
    }
}

template <typename T, int KIND>
DEVICE_INLINE void consume(const gemm_pipeline &line, const fused_arguments<T> &work,
                           const consumer &me, ring_cursor &ring, fused_memory &memory)
{
    const tile_schedule &schedule = line.schedule;
    const auto &table = *reinterpret_cast<nf4_table *>(memory.arena + line.table_offset);
    uint32_t number = schedule.first(), tiles = schedule.count(), done = 0;
    band_cursor cursor(work.staging, memory.arena, memory.expand[me.half()], me.half());
    bool shrinks = work.shrink.readers > 0;
    await_inputs();

    /* A block that is there only for the shrink then goes through a tile's end dry. That brings the
     * code into L2, for which all others would wait together. The promoting loop would spill. */
    bool is_spare = shrinks && number >= tiles,
         is_dry = is_spare && line.is_memory_bound && KIND != PROMOTING;
    if (is_spare) {
        typename side_shrink<T>::multiplier shrink = {true};
        float kept[STACKED_RANKS / 2] = {};
        work.shrink.multiply(shrink, kept, me, true, memory.arena, memory.shrink);
    }
    for (; number < tiles || is_dry; number += schedule.workers, done++) {
        gemm_tile tile = schedule.any_at(is_dry ? 0 : number);
        float sums[MOST_FUSED_ROWS / 2] = {};
        staged_bands list;
        if (is_dry) {
            list = work.expand.blank_list(cursor);
        } else {
            multiply_tile<T, KIND>(sums, line, tile, me, memory.row_scales, [&] {
                typename side_shrink<T>::multiplier shrink = {shrinks && done == 0};

                /* The loops with scales have no registers to spare. */
                std::conditional_t<operand_kind<KIND>::HAS_SCALES, volatile float, float>
                    kept[STACKED_RANKS / 2];
#pragma unroll
                for (uint32_t i = 0; i < STACKED_RANKS / 2; i++)
                    if (shrink.is_busy || !operand_kind<KIND>::HAS_SCALES)
                        kept[i] = 0;
                gemm_tile run = tile;
#pragma unroll 1
                for (uint32_t left = tile.steps; left > 0; run.first_step += run.steps) {
                    run.steps = shrink.is_busy ? min(left, STEPS_BETWEEN_LOOKS) : left;
                    left -= run.steps;
                    multiply_steps<T, KIND, true>(sums, line, run, me, ring, table);
                    if (shrink.is_busy)
                        work.shrink.multiply(shrink, kept, me, left == 0, memory.arena,
                                             memory.shrink);
                }
            });
            list = work.expand.template add_bands<KIND>(sums, tile, me, cursor);
            memory.finished.await(done - 1);
        }
        staged_in(work, memory).write(sums, tile.rows, me);
        work.expand.add_lists(staged_in(work, memory), line, tile, list, me, cursor);
        if (is_dry)
            return;
        memory.staged.arrive();
    }
}

/* Nothing hides the epilogue of a block's last tile, so consumers and helpers run it together. Its
 * code would take microseconds to fetch then, so the helper that has nothing else to do first goes
 * through it dry. */
template <typename T>
DEVICE_INLINE void end_last_tile(const tile_schedule &schedule, const fused_arguments<T> &work,
                                 uint32_t warp, fused_memory &memory)
{
    uint32_t first = schedule.first(), tiles = schedule.count();
    if (first >= tiles || has_vectors(work.expand.batch))
        return;
    uint32_t before = schedule.by_workers.into(tiles - 1 - first);
    gemm_tile last = schedule.any_at(first + before * schedule.workers);
#pragma unroll 1
    for (int32_t dry = warp + 1 == EPILOGUE_THREADS / 32; dry >= 0; dry--) {
        if (!dry)
            memory.staged.await(before);
        tile_epilogue<T, false>{
            work,   staged_in(work, memory), last, dry ? lane_id() : threadIdx.x, EPILOGUE_THREADS,
            dry > 0}
            .run(schedule.rows);
    }
}
#endif

template <typename T, int KIND>
__global__ __launch_bounds__(THREADS,
                             1) void fused_kernel(const __grid_constant__ gemm_pipeline line,
                                                  const __grid_constant__ fused_arguments<T> work)
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(1024) char shared_memory[];
    auto &memory = *reinterpret_cast<fused_memory *>(shared_memory);
    if (threadIdx.x < 2 * MOST_STAGES)
        memory.expand[threadIdx.x % 2].start(threadIdx.x / 2);
    if (threadIdx.x == CONSUMER_THREADS) {
        memory.shrink.start();
        memory.staged.start(CONSUMER_THREADS);
        memory.finished.start(HELPER_THREADS);
    }
    start_pipeline<KIND>(line, memory.barriers,
                         *reinterpret_cast<nf4_table *>(memory.arena + line.table_offset));
    ring_cursor ring = {memory.barriers, shared_memory + work.ring_offset, line.stages,
                        line.stage_bytes};
    consumer me = {uniform_warp_id(), line.schedule.blocks};

    /* The last warp group gives some of its registers to the consumers. */
    if (me.warp < CONSUMER_WARPS) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 192;");
        consume<T, KIND>(line, work, me, ring, memory);
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 120;");
        if (me.warp == EPILOGUE_THREADS / 32)
            produce<KIND>(line, ring);
        else
            help(line, work, me.warp - CONSUMER_WARPS, memory);
    }
    if (me.warp < EPILOGUE_THREADS / 32)
        end_last_tile(line.schedule, work, me.warp, memory);
    end_pipeline(line);
#else
    (void)line, (void)work;
    __trap();
#endif
}

void fused_gemm(const struct pass &pass, const gemm_job &job, const void *x, gemm_choice choice)
{
    bool activates = job.role == ROLE_GATE_UP, adds = choice.adds_residual;
    void *out = activates ? pass.space.activated : adds ? pass.space.residual : job.out;
    bool shrinks = job.bands > 0 && !job.grouped && pass.sizes.side_shrink;
    segment_lists lists = segment_lists_for(pass, job);
    uint32_t staged_bytes = choice.tile_rows * TILE_OUTPUTS * 2 + (job.bands ? 2 * LIST_BYTES : 0);
    uint32_t kept_bytes = std::max(staged_bytes, shrinks ? HELPER_WARPS * LEAST_SLOT_BYTES : 0);
    with_operand_kind<true>(pass, job, choice, [&](auto element, auto kind) {
        using T = decltype(element);
        gemm_pipeline line =
            pipeline_for<kind()>(pass, job, x, choice, 1, {ARENA_BYTES, kept_bytes, 0});
        line.is_memory_bound = job.rows <= MOST_MEMORY_BOUND_ROWS;
        line.early_stages =
            std::min(EARLY_BYTES / (line.scale_offset - line.weight_offset), line.stages);
        uint32_t ring_offset = line.table_offset - line.stages * line.stage_bytes;
        uint32_t blocks = line.schedule.workers * line.schedule.blocks;
        ring_expand<T> expand = {pass.batch,       lists.bands,  static_cast<const T *>(lists.low),
                                 lists.low_stride, job.module,   job.weight->rows,
                                 job.widths,       job.bands > 0};
        fused_arguments<T> work = {
            side_shrink_for<T>(pass, job, shrinks ? 2 * blocks : 0, ring_offset),
            expand,
            staging_for(ring_offset, choice.tile_rows, job.bands > 0),
            ring_offset,
            job.keeps_sums ? ROLE_RESIDUAL : job.role,
            job.vectors(),
            job.qkv,
            job.glu,
            static_cast<T *>(out),
            activates || adds ? job.widths.first_width : job.stride,
            adds,
            job.grouped ? pass.space.routing.slot_rows : nullptr,
            job.bias_stride};
        launch_shape shape = {shrinks ? grid_blocks(choice, pass.card()) : blocks, THREADS,
                              sizeof(fused_memory)};
        shape.cluster_blocks = choice.paired ? 2 : 0;
        launch(pass.device, fused_kernel<T, kind()>, shape, line, work);
    });
}
