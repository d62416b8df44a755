/* by_row.cu - the epilogue kernels for a step of few rows, or whose rows mostly have adapters of
 * their own.
 *
 * There expand.cuh's tensor cores would have one row in eight to work on. Here a thread takes eight
 * columns of one row, and has their 16 ranks of B in registers before the GEMM ends. Hopper
 * only.
 *
 * A LEAN kernel is for steps of many blocks. It loads nothing else until it has used B, which costs
 * each block one more wait, but lets more of them run beside the kernels before and after it.
 */
#include <cooperative_groups.h>

#include "kernels/cuda/epilogue/heads.cuh"
#include "kernels/cuda/epilogue/norm.cuh"
#include "kernels/cuda/gemm/knob.cuh"
#include "kernels/cuda/lora/expand.cuh"

constexpr uint32_t ROW_THREADS = 128;
constexpr uint32_t ROW_COLUMNS = 8 * ROW_THREADS; /* of one block */

/* Eight columns of one band's B. */
template <typename T> struct band_of_b {
    uint4 ranks[TILE_ROWS];
    uint32_t height;
    const T *low;

    /* Needs nothing from earlier kernels. */
    DEVICE_INLINE void load(const epilogue_arguments<T> &work, const cuda_row &about, uint32_t band,
                            stacked_part part, uint32_t column, bool wanted)
    {
        const T *tile = nullptr;
        height = 0;
        if (wanted && band < about.bands)
            height =
                find_tile_of_b(work.batch, work.lists.bands[about.first_band + band],
                               work.module + part.index, part.width, column / TILE_COLUMNS, tile);
#pragma unroll
        for (uint32_t rank = 0; rank < TILE_ROWS; rank++)
            ranks[rank] =
                load_once_if(rank < height, tile + rank * TILE_COLUMNS + column % TILE_COLUMNS);
        low = work.low + low_index<1>(about.first_band + band, part.index) +
              about.row_in_block * TILE_ROWS;
    }

    /* sum += B low. What `meanwhile` loads is on its way together with low. */
    template <typename Meanwhile> DEVICE_INLINE void add_to(octet &sum, Meanwhile meanwhile) const
    {
        uint4 packed[2] = {load_if(height > 0, low), load_if(height > 0, low + 8)};
        meanwhile();
#pragma unroll
        for (uint32_t rank = 0; rank < TILE_ROWS && height > 0; rank++)
            add_scaled(sum, unpack<T>(ranks[rank]), unpack<T>(packed[rank / 8]).at[rank % 8]);
    }
};

/* The grid's y is the row. Constructing it needs nothing from earlier kernels. */
template <typename T> struct row_fragment {
    const epilogue_arguments<T> &work;
    cuda_row about;
    stacked_part part;
    uint32_t column; /* within the part */
    bool active;
    band_of_b<T> b;

    DEVICE_INLINE row_fragment(const epilogue_arguments<T> &work, stacked_part part,
                               uint32_t column)
        : work(work), about(work.batch.rows[blockIdx.y]), part(part), column(column),
          active(column < part.width && blockIdx.y < work.batch.header->rows)
    {
        if (about.bands > MOST_ROWWISE_BANDS)
            about.bands = 0; /* they are in the GEMM's output already */
        b.load(work, about, 0, part, column, active);
    }

    /* gain * (W x + B low) + biases, after await_inputs(). If LEAN, it calls `then` once B is used.
     */
    template <int PARTIALS_AT_ONCE, bool LEAN, typename Then>
    DEVICE_INLINE octet epilogue(Then then)
    {
        octet values[1] = {};
        auto add_sums = [&] {
            add_partials<PARTIALS_AT_ONCE>(
                values[0], work.gemm_output + blockIdx.y * work.stride + part.first_column + column,
                0, active ? work.partials : 0, work.partial_stride);
        };
        b.add_to(values[0], [&] {
            if (!LEAN)
                add_sums();
        });
        for (uint32_t band = 1; band < about.bands; band++) {
            b.load(work, about, band, part, column, active);
            b.add_to(values[0], [] {});
        }
        if (LEAN) {
            then();
            add_sums();
        }
        if (active)
            work.vectors.apply(work.batch, about.terms, work.module + part.index, part, column,
                               values);
        return values[0];
    }
};

/* The row that is deep and has `skipped` such rows before it, or NO_ROW if there is none. */
constexpr uint32_t NO_ROW = UINT32_MAX;

DEVICE_INLINE uint32_t find_deep_row(const batch &batch, uint32_t skipped)
{
    uint32_t found = NO_ROW;
#pragma unroll
    for (uint32_t first = 0; first < MOST_ROWWISE_ROWS; first += 32) {
        uint32_t row = first + lane_id();
        bool is_deep = row < batch.header->rows && batch.rows[row].bands > MOST_ROWWISE_BANDS;
        uint32_t deep = __ballot_sync(ALL_LANES, is_deep);
        if (found == NO_ROW && skipped < __popc(deep))
            found = first + __fns(deep, 0, skipped + 1);
        skipped -= __popc(deep);
    }
    return found;
}

/* Adds B low of the deep rows to their first partial sum. A block has one tile's columns, and 16
 * bands at a time. The grid's y is the projection and its z the deep row. */
template <typename T>
__global__
__launch_bounds__(ROW_THREADS,
                  4) void add_deep_rows(const __grid_constant__ epilogue_arguments<T> work)
{
    let_next_kernel_start();
    stacked_part part = work.widths.part(blockIdx.y);
    uint32_t row = find_deep_row(work.batch, blockIdx.z);
    uint32_t column = blockIdx.x * TILE_COLUMNS + threadIdx.x % 8 * 8;
    if (row == NO_ROW || blockIdx.x >= tile_count(part.width)) {
        if (blockIdx.x == 0)
            await_inputs(); /* the next kernel waits only for this one */
        return;
    }

    cuda_row about = work.batch.rows[row];
    T *gemm_output = work.gemm_output + row * work.stride + part.first_column + column;
    bool owns = threadIdx.x < 8 && column < part.width;
    octet sum = {};
    for (uint32_t first = 0; first < about.bands; first += ROW_THREADS / 8) {
        band_of_b<T> b;
        b.load(work, about, first + threadIdx.x / 8, part, column, column < part.width);
        await_inputs();
        b.add_to(sum,
                 [&] { add_scaled(sum, unpack<T>(load_if(owns && first == 0, gemm_output))); });
    }

    __shared__ octet sums[ROW_THREADS / 8][8];
    sums[threadIdx.x / 8][threadIdx.x % 8] = sum;
    __syncthreads();
    if (!owns)
        return;
    for (uint32_t i = 1; i < ROW_THREADS / 8; i++)
        add_scaled(sum, sums[i][threadIdx.x]);
    store_octet(gemm_output, sum);
}

DEVICE_INLINE uint32_t thread_in_row()
{
    return blockIdx.x * ROW_THREADS + threadIdx.x;
}

template <typename T, bool LEAN>
__global__ __launch_bounds__(HEAD_THREADS, LEAN ? 5 : 3) void qkv_by_row(
    const __grid_constant__ epilogue_arguments<T> work, const __grid_constant__ qkv_epilogue qkv,
    uint32_t outputs, uint64_t *stamps)
{
    stamp(stamps, 0);
    let_next_kernel_start();
    head_place place(qkv, work.widths, outputs, blockIdx.x);
    row_fragment<T> out(work, place.part, place.column);
    octet values;
    if constexpr (LEAN) {
        await_inputs();
        stamp(stamps, 2);
        values = out.template epilogue<4, true>([] {});
    }
    head_run run(work.batch, qkv, blockIdx.y);
    head_fragment<T> head(work.batch, run, place);
    if constexpr (!LEAN) {
        await_inputs();
        stamp(stamps, 2);
        values = out.template epilogue<4, false>([] {});
    }
    head.finish(values, out.active);
    stamp(stamps, 7);
}

/* Half of a warp has gates, and the other half what they multiply. */
template <typename T>
__global__ __launch_bounds__(ROW_THREADS,
                             5) void glu_by_row(const __grid_constant__ epilogue_arguments<T> work,
                                                glu_epilogue glu, T *activated_RI, uint64_t *stamps)
{
    stamp(stamps, 0);
    let_next_kernel_start();
    uint32_t width = work.widths.first_width, side = lane_id() / 16;
    row_fragment<T> out(work, {side, side * width, width},
                        8 * (thread_in_row() / 32 * 16 + lane_id() % 16));
    stamp(stamps, 1);
    await_inputs();
    stamp(stamps, 2);
    octet values = out.template epilogue<2, false>([] {});
    glu.apply(values, octet_of_lane_xor(values, 16));
    if (out.active && side == 1)
        store_octet(activated_RI + blockIdx.y * width + out.column, values);
    stamp(stamps, 7);
}

#if __CUDA_ARCH__ >= 900
/* As block_sum_and_max, over the blocks of a cluster, which write their warps' to each other. */
template <int USE> DEVICE_INLINE float2 cluster_sum_and_max(float2 own)
{
    constexpr uint32_t WARPS = ROW_THREADS / 32;
    __shared__ float2 of_warp[MOST_ROWWISE_HIDDEN / ROW_COLUMNS * WARPS];
    auto cluster = cooperative_groups::this_cluster();
    own = {lanes_sum<1, 16>(own.x), lanes_max<1, 16>(own.y)};
    if (lane_id() < gridDim.x)
        cluster.map_shared_rank(of_warp, lane_id())[thread_in_row() / 32] = own;
    cluster.sync();
    own = lane_id() < gridDim.x * WARPS ? of_warp[lane_id()] : float2{};
    return {lanes_sum<1, 16>(own.x), lanes_max<1, 16>(own.y)};
}
#endif

/* The blocks of a row are a cluster. */
template <typename T, bool LEAN>
__global__ __launch_bounds__(ROW_THREADS, LEAN ? 5 : 3) void norm_by_row(
    const __grid_constant__ epilogue_arguments<T> work,
    const __grid_constant__ end_arguments<T> ending, uint64_t *stamps)
{
#if __CUDA_ARCH__ >= 900
    stamp(stamps, 0);
    let_next_kernel_start();
    cooperative_groups::this_cluster().sync();
    uint32_t width = work.batch.shape.hidden, at = blockIdx.y * width + 8 * thread_in_row();
    row_fragment<T> out(work, {0, 0, width}, 8 * thread_in_row());
    row_norm<true> output_norm(work.batch, out.about.terms, ending.end.output_norm, UINT32_MAX);
    row_norm<true> next_norm(work.batch, out.about.terms, ending.end.next_norm, UINT32_MAX);
    float factor = ending.end.factor, scale;
    uint4 before;
    auto load_weights = [&] {
        output_norm.load(out.column);
        next_norm.load(out.column);
        scale = ending.scale();
    };
    if (!LEAN)
        load_weights();

    await_inputs();
    stamp(stamps, 2);
    if (!LEAN)
        before = load_if(out.active, ending.residual_RH + at);
    octet y = out.template epilogue<6, LEAN>([&] {
        before = load_if(out.active, ending.residual_RH + at);
        load_weights();
    });
    octet values = unpack<T>(before);
    if (output_norm.norm.weight)
        factor *= ending.inverse_size(cluster_sum_and_max<0>({sum_of_squares(y), 0}).x, width);
    add_scaled(values, output_norm.weighted(y, out.column, true), factor);
    scale_by(values, scale);
    if (out.active)
        store_octet(ending.residual_RH + at, values);
    if (!next_norm.norm.weight)
        return;

    stamp(stamps, 3);
    octet weighted = next_norm.weighted(values, out.column, true);
    float2 both = cluster_sum_and_max<1>({sum_of_squares(values), largest_size(weighted)});
    if (out.active)
        normed_writer<T>(ending.normed_RH, ending.fp8, blockIdx.y, width,
                         ending.inverse_size(both.x, width), both.y)
            .store(out.column, weighted);
    stamp(stamps, 7);
#else
    (void)stamps, (void)work, (void)ending;
    __trap();
#endif
}

template <typename T, typename Kernel, typename... Arguments>
static void launch_epilogue(const struct pass &pass, const queued_gemm &gemm, launch_shape shape,
                            Kernel kernel, Arguments... arguments)
{
    const gemm_job &job = gemm.job;
    uint32_t deep_rows = pass.sizes.deep_rows;
    epilogue_arguments<T> work = epilogue_arguments_for<T>(pass, gemm, 1);
    if (deep_rows > 0)
        launch(pass.device, add_deep_rows<T>,
               {dim3(tile_count(std::max(job.widths.first_width, job.widths.part(2).width)),
                     job.stacked, deep_rows),
                ROW_THREADS},
               work);
    launch(pass.device, kernel, shape, work, arguments..., stamps_for(job, 1));
}

static launch_shape shape_for(const gemm_job &job)
{
    return {dim3(divide_up(job.weight->rows, ROW_COLUMNS), job.rows), ROW_THREADS};
}

void qkv_epilogue_by_row(const struct pass &pass, const queued_gemm &qkv)
{
    const gemm_job &job = qkv.job;
    uint32_t blocks = blocks_for_heads(job.qkv, job.weight->rows);
    with_dtype(pass.device, [&](auto element) {
        using T = decltype(element);
        launch_epilogue<T>(pass, qkv, {dim3(blocks, job.rows), HEAD_THREADS},
                           blocks * job.rows > pass.card().multiprocessors ? qkv_by_row<T, true>
                                                                           : qkv_by_row<T, false>,
                           job.qkv, job.weight->rows);
    });
}

void glu_epilogue_by_row(const struct pass &pass, const queued_gemm &gate_up)
{
    with_dtype(pass.device, [&](auto element) {
        using T = decltype(element);
        launch_epilogue<T>(pass, gate_up, shape_for(gate_up.job), glu_by_row<T>, gate_up.job.glu,
                           pass.space.activated);
    });
}

void end_block_by_row(const struct pass &pass, const queued_gemm &gemm, const block_end &end)
{
    launch_shape shape = shape_for(gemm.job);
    shape.cluster_blocks = shape.grid.x;

    /* Beside a GEMM, a multiprocessor has room for one or two blocks of the other kind. */
    bool is_lean = 2 * shape.grid.x * shape.grid.y > 3 * pass.card().multiprocessors;
    with_dtype(pass.device, [&](auto element) {
        using T = decltype(element);
        launch_epilogue<T>(pass, gemm, shape,
                           is_lean ? norm_by_row<T, true> : norm_by_row<T, false>,
                           end_arguments_for<T>(pass, end));
    });
}
