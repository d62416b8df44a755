/* by_row.cu - finishing projections in a small step whose rows mostly have adapters of their own.
 *
 * There expand.cuh's tensor cores would have one row in eight to work on. Here a thread takes eight
 * columns of one row, and has their 16 ranks of B in registers before the product ends. Hopper
 * only.
 */
#include <cooperative_groups.h>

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
            about.bands = 0; /* they are in the product already */
        b.load(work, about, 0, part, column, active);
    }

    /* gain * (W x + B low) + biases, after await_inputs(). */
    template <int PARTIALS_AT_ONCE> DEVICE_INLINE octet finish()
    {
        octet values[1] = {};
        const T *product = work.product + blockIdx.y * work.stride + part.first_column + column;
        b.add_to(values[0], [&] {
            add_partials<PARTIALS_AT_ONCE>(values[0], product, 0, active ? work.partials : 0,
                                           work.partial_stride);
        });
        for (uint32_t band = 1; band < about.bands; band++) {
            b.load(work, about, band, part, column, active);
            b.add_to(values[0], [] {});
        }
        if (active && (about.terms.features & work.vector_features))
            apply_vectors(work.batch, about.terms, work.module + part.index, column, values);
        if (active && work.bias)
            add_scaled(values[0], load_octet(work.bias + part.first_column + column));
        return values[0];
    }
};

/* The row that is deep and has `skipped` such rows before it, or STREAMED_ROWS if there is none. */
DEVICE_INLINE uint32_t find_deep_row(const batch &batch, uint32_t skipped)
{
    uint64_t deep = 0;
    for (uint32_t row = lane_id(); row < STREAMED_ROWS; row += 32) {
        bool is_deep = row < batch.header->rows && batch.rows[row].bands > MOST_ROWWISE_BANDS;
        deep |= uint64_t(__ballot_sync(ALL_LANES, is_deep)) << (row - lane_id());
    }
    for (; skipped > 0; skipped--)
        deep &= deep - 1;
    return deep ? __ffsll(deep) - 1 : STREAMED_ROWS;
}

/* Adds B low of the deep rows to their first partial sum. A block has one tile's columns, and 16
 * bands at a time. The grid's y is the projection and its z the deep row. */
template <typename T>
__global__ __launch_bounds__(ROW_THREADS, 4) void add_deep_rows(
    const __grid_constant__ epilogue_arguments<T> work, uint32_t first_width, uint32_t other_width)
{
    let_next_kernel_start();
    stacked_part part = {0, 0, first_width};
    if (blockIdx.y > 0)
        part = {blockIdx.y, first_width + (blockIdx.y - 1) * other_width, other_width};
    uint32_t row = find_deep_row(work.batch, blockIdx.z);
    uint32_t column = blockIdx.x * TILE_COLUMNS + threadIdx.x % 8 * 8;
    if (row == STREAMED_ROWS || blockIdx.x >= tile_count(part.width)) {
        if (blockIdx.x == 0)
            await_inputs(); /* the next kernel waits only for this one */
        return;
    }

    cuda_row about = work.batch.rows[row];
    T *product = work.product + row * work.stride + part.first_column + column;
    bool owns = threadIdx.x < 8 && column < part.width;
    octet sum = {};
    for (uint32_t first = 0; first < about.bands; first += ROW_THREADS / 8) {
        band_of_b<T> b;
        b.load(work, about, first + threadIdx.x / 8, part, column, column < part.width);
        await_inputs();
        b.add_to(sum, [&] { add_scaled(sum, unpack<T>(load_if(owns && first == 0, product))); });
    }

    __shared__ octet sums[ROW_THREADS / 8][8];
    sums[threadIdx.x / 8][threadIdx.x % 8] = sum;
    __syncthreads();
    if (!owns)
        return;
    for (uint32_t i = 1; i < ROW_THREADS / 8; i++)
        add_scaled(sum, sums[i][threadIdx.x]);
    store_octet(product, sum);
}

DEVICE_INLINE uint32_t thread_in_row()
{
    return blockIdx.x * ROW_THREADS + threadIdx.x;
}

DEVICE_INLINE octet octet_of_lane_xor(const octet &values, uint32_t bits)
{
    octet theirs;
#pragma unroll
    for (int i = 0; i < 8; i++)
        theirs.at[i] = __shfl_xor_sync(ALL_LANES, values.at[i], bits);
    return theirs;
}

/* A head lies in 4, 8 or 16 lanes of a warp. */
template <typename T>
__global__ __launch_bounds__(ROW_THREADS,
                             3) void qkv_by_row(const __grid_constant__ epilogue_arguments<T> work,
                                                rope_arguments rope, T *queries_RHD)
{
    let_next_kernel_start();
    const model_shape &shape = work.batch.shape;
    uint32_t dim = shape.head_dim, half = dim / 2, within = 8 * thread_in_row() % dim;
    stacked_part part = qkv_part(shape, 8 * thread_in_row() / dim);
    row_fragment<T> out(work, part, 8 * thread_in_row() - part.first_column);
    T *target = head_target(work.batch, out.about, blockIdx.y, rope.layer, part.index,
                            out.column / dim, queries_RHD);
    const float *rotation = rope.rotations + blockIdx.y * dim + within % half;
    octet cosines = load_octet(rotation), sines = load_octet(rotation + half);

    await_inputs();
    octet values = out.template finish<4>();
    if (rope.q_norm.weight) {
        float squares = sum_of_squares(values);
        for (uint32_t bit = 1; bit < dim / 8; bit *= 2)
            squares += __shfl_xor_sync(ALL_LANES, squares, bit);
        if (part.index != SITE_V)
            multiply_by(values,
                        norm_weights(work.batch, out.about.terms,
                                     part.index == SITE_Q ? rope.q_norm : rope.k_norm, within),
                        rsqrtf(squares / dim + rope.epsilon));
    }
    octet paired = octet_of_lane_xor(values, half / 8);
    if (part.index != SITE_V) {
        multiply_by(values, cosines);
        multiply_by(paired, sines);
        add_scaled(values, paired, within < half ? -1 : 1);
    }
    if (out.active)
        store_octet(target + within, values);
}

/* Half of a warp has gates, and the other half what they multiply. */
template <typename T>
__global__ __launch_bounds__(ROW_THREADS, 5) void swiglu_by_row(
    const __grid_constant__ epilogue_arguments<T> work, T *activated_RI)
{
    let_next_kernel_start();
    uint32_t width = work.batch.shape.intermediate, side = lane_id() / 16;
    row_fragment<T> out(work, {side, side * width, width},
                        8 * (thread_in_row() / 32 * 16 + lane_id() % 16));
    await_inputs();
    octet values = out.template finish<2>();
    apply_gates(values, octet_of_lane_xor(values, 16));
    if (out.active && side == 1)
        store_octet(activated_RI + blockIdx.y * width + out.column, values);
}

/* The blocks of a row are a cluster, and write their sums of squares to each other. */
template <typename T>
__global__ __launch_bounds__(ROW_THREADS,
                             3) void norm_by_row(const __grid_constant__ epilogue_arguments<T> work,
                                                 struct norm norm, float epsilon, T *residual_RH,
                                                 T *normed_RH)
{
#if __CUDA_ARCH__ >= 900
    constexpr uint32_t WARPS = ROW_THREADS / 32;
    __shared__ float of_warp[MOST_ROWWISE_HIDDEN / ROW_COLUMNS * WARPS];
    auto cluster = cooperative_groups::this_cluster();
    let_next_kernel_start();
    cluster.sync();
    uint32_t width = work.batch.shape.hidden, at = blockIdx.y * width + 8 * thread_in_row();
    row_fragment<T> out(work, {0, 0, width}, 8 * thread_in_row());
    octet weights =
        out.active ? norm_weights(work.batch, out.about.terms, norm, out.column) : octet{};

    await_inputs();
    uint4 before = load_if(out.active, residual_RH + at);
    octet values = out.template finish<6>();
    add_scaled(values, unpack<T>(before));
    float squares = lanes_sum<1, 16>(sum_of_squares(values));
    if (lane_id() < gridDim.x)
        cluster.map_shared_rank(of_warp, lane_id())[thread_in_row() / 32] = squares;
    cluster.sync();
    squares = lanes_sum<1, 16>(lane_id() < gridDim.x * WARPS ? of_warp[lane_id()] : 0);
    if (!out.active)
        return;
    store_octet(residual_RH + at, values);
    multiply_by(values, weights, rsqrtf(squares / width + epsilon));
    store_octet(normed_RH + at, values);
#else
    (void)work, (void)norm, (void)epsilon, (void)residual_RH, (void)normed_RH;
    __trap();
#endif
}

/* The first of the stacked projections has `first_width` outputs, and the others share the rest. */
template <typename KernelFor, typename... Arguments>
static void finish(const struct pass &pass, const queued_gemm &product, uint32_t first_width,
                   bool clustered, KernelFor kernel_for, Arguments... arguments)
{
    const gemm_job &job = product.job;
    uint32_t outputs = job.weight->rows, deep_rows = pass.sizes.deep_rows;
    launch_shape shape = {dim3(divide_up(outputs, ROW_COLUMNS), job.rows), ROW_THREADS};
    shape.cluster_blocks = clustered ? shape.grid.x : 0;
    with_dtype(pass.device, [&](auto element) {
        using T = decltype(element);
        epilogue_arguments<T> work = epilogue_arguments_for<T>(pass, product, 1);
        if (deep_rows > 0)
            launch(pass.device, add_deep_rows<T>,
                   {dim3(tile_count(first_width), job.stacked, deep_rows), ROW_THREADS}, work,
                   first_width, (outputs - first_width) / std::max(job.stacked - 1, 1U));
        launch(pass.device, kernel_for(element), shape, work, arguments...);
    });
}

void finish_qkv_by_row(const struct pass &pass, const queued_gemm &qkv, const rope_arguments &rope)
{
    finish(
        pass, qkv, activation_width(&pass.config(), ACTIVATION_QUERIES), false,
        [](auto element) { return qkv_by_row<decltype(element)>; }, rope, pass.space.queries);
}

void finish_swiglu_by_row(const struct pass &pass, const queued_gemm &gate_up)
{
    finish(
        pass, gate_up, pass.config().shape.intermediate, false,
        [](auto element) { return swiglu_by_row<decltype(element)>; }, pass.space.activated);
}

void add_and_norm_by_row(const struct pass &pass, const queued_gemm &product, struct norm norm)
{
    finish(
        pass, product, pass.config().shape.hidden, true,
        [](auto element) { return norm_by_row<decltype(element)>; }, norm,
        pass.config().norm_epsilon, pass.space.residual, pass.space.normed);
}
