/* rowwise.cu - finishing projections in a small step whose rows mostly have adapters of their own.
 *
 * There finish.cuh's tensor cores would have one row in eight to work on. Here a thread takes eight
 * columns of one row, and has their 16 ranks of B in registers before the product ends. Hopper
 * only.
 */
#include <cooperative_groups.h>

#include "kernels/cuda/finish.cuh"

constexpr uint32_t ROW_THREADS = 128;
constexpr uint32_t ROW_COLUMNS = 8 * ROW_THREADS; /* of one block */

/* The grid's y is the row. Constructing it needs nothing from earlier kernels. */
template <typename T> struct row_finisher {
    const unfinished<T> &work;
    const cuda_row about;
    stacked_part part;
    uint32_t column; /* within the part */
    bool active;
    uint4 b[TILE_ROWS];
    uint32_t height; /* of the band in b */

    DEVICE_INLINE row_finisher(const unfinished<T> &work, stacked_part part, uint32_t column)
        : work(work), about(work.batch.rows[blockIdx.y]), part(part), column(column),
          active(column < part.width && blockIdx.y < work.batch.header->rows)
    {
        load_band(0);
    }

    DEVICE_INLINE void load_band(uint32_t band)
    {
        const T *tile = nullptr;
        height = 0;
        if (active && band < about.bands)
            height =
                find_tile_of_b(work.batch, work.lists.bands[about.first_band + band],
                               work.module + part.index, part.width, column / TILE_COLUMNS, tile);
#pragma unroll
        for (uint32_t rank = 0; rank < TILE_ROWS; rank++)
            b[rank] =
                load_once_if(rank < height, tile + rank * TILE_COLUMNS + column % TILE_COLUMNS);
    }

    /* gain * (W x + B low) + biases, after await_inputs(). */
    template <int PLANES_AT_ONCE> DEVICE_INLINE octet finish()
    {
        octet values[1] = {};
        for (uint32_t band = 0; band == 0 || band < about.bands; band++) {
            if (band > 0)
                load_band(band);
            const T *low = work.low + low_index<1>(about.first_band + band, part.index) +
                           about.row_in_block * TILE_ROWS;
            uint4 packed[2] = {load_if(height > 0, low), load_if(height > 0, low + 8)};
            if (band == 0 && active)
                add_planes<PLANES_AT_ONCE>(
                    values[0], work.product + blockIdx.y * work.stride + part.first_column + column,
                    0, work.planes, work.plane_stride);
#pragma unroll
            for (uint32_t rank = 0; rank < TILE_ROWS && height > 0; rank++)
                add_scaled(values[0], unpack<T>(b[rank]), unpack<T>(packed[rank / 8]).at[rank % 8]);
        }
        if (active && (about.terms.features & work.vector_features))
            apply_vectors(work.batch, about.terms, work.module + part.index, column, values);
        if (active && work.bias)
            add_scaled(values[0], load_octet(work.bias + part.first_column + column));
        return values[0];
    }
};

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
                             3) void rowwise_qkv(const __grid_constant__ unfinished<T> work,
                                                 rope_arguments rope, T *queries_RHD)
{
    let_next_kernel_start();
    const model_shape &shape = work.batch.shape;
    uint32_t dim = shape.head_dim, half = dim / 2, within = 8 * thread_in_row() % dim;
    stacked_part part = qkv_part(shape, 8 * thread_in_row() / dim);
    row_finisher<T> out(work, part, 8 * thread_in_row() - part.first_column);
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
__global__ __launch_bounds__(ROW_THREADS,
                             5) void rowwise_swiglu(const __grid_constant__ unfinished<T> work,
                                                    T *activated_RI)
{
    let_next_kernel_start();
    uint32_t width = work.batch.shape.intermediate, side = lane_id() / 16;
    row_finisher<T> out(work, {side, side * width, width},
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
                             3) void rowwise_norm(const __grid_constant__ unfinished<T> work,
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
    row_finisher<T> out(work, {0, 0, width}, 8 * thread_in_row());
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

template <typename KernelFor, typename... Arguments>
static void finish(struct device *device, const started &product, uint32_t columns, bool clustered,
                   KernelFor kernel_for, Arguments... arguments)
{
    launch_shape shape = {dim3(divide_up(columns, ROW_COLUMNS), product.job.rows), ROW_THREADS};
    shape.cluster_blocks = clustered ? shape.grid.x : 0;
    with_dtype(device, [&](auto element) {
        launch(device, kernel_for(element), shape,
               unfinished_for<decltype(element)>(device, product, 1), arguments...);
    });
}

void finish_qkv_by_row(struct device *device, const started &qkv, const rope_arguments &rope)
{
    finish(
        device, qkv, qkv.job.weight->rows, false,
        [](auto element) { return rowwise_qkv<decltype(element)>; }, rope, device->space.queries);
}

void finish_swiglu_by_row(struct device *device, const started &gate_up)
{
    finish(
        device, gate_up, gate_up.job.weight->rows, false,
        [](auto element) { return rowwise_swiglu<decltype(element)>; }, device->space.activated);
}

void add_and_norm_by_row(struct device *device, const started &product, struct norm norm)
{
    finish(
        device, product, product.job.weight->rows, true,
        [](auto element) { return rowwise_norm<decltype(element)>; }, norm,
        device->config.norm_epsilon, device->space.residual, device->space.normed);
}
