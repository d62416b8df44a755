/* by_row.cu - the epilogue kernels for a step of few rows, or whose rows mostly have adapters of
 * their own.
 *
 * There expand.cuh's tensor cores would have one row in eight to work on. Here a thread takes eight
 * columns of one row, and has their 16 ranks of B in registers before the GEMM ends. Hopper
 * only.
 *
 * A LEAN kernel is for steps of many blocks. It loads nothing else until it has used B, which costs
 * each block one more wait, but lets more of them run beside the kernels before and after it. Where
 * a GLU's still don't all fit, a block takes several rows in turn.
 */
#include "kernels/cuda/epilogue/heads.cuh"
#include "kernels/cuda/epilogue/norm.cuh"
#include "kernels/cuda/lora/expand.cuh"
#include "kernels/cuda/runtime/sm90.cuh"

constexpr uint32_t ROW_THREADS = 128;
constexpr uint32_t ROW_COLUMNS = 8 * ROW_THREADS; /* of one block */

/* A block takes up to this many rows in turn. */
constexpr uint32_t MOST_ROW_TURNS = TILE_COLUMNS / 8;

/* Where one row's band has its tile of B and its `low`. */
template <typename T> struct band_place {
    const T *tile = nullptr;
    uint32_t height = 0;
    uint32_t low = 0;

    /* Needs nothing from earlier kernels. */
    DEVICE_INLINE void find(const epilogue_arguments<T> &work, const cuda_row &about, uint32_t band,
                            stacked_part part, uint32_t column)
    {
        if (band < about.bands && column / TILE_COLUMNS < tile_count(part.width))
            height =
                find_tile_of_b(work.batch, work.lists.bands[about.first_band + band],
                               work.module + part.index, part.width, column / TILE_COLUMNS, tile);
        low = low_index<1>(about.first_band + band, part.index) + about.row_in_block * TILE_ROWS;
    }
};

/* Eight columns of one band's B. */
template <typename T> struct band_of_b {
    uint4 ranks[TILE_ROWS];
    band_place<T> place;

    DEVICE_INLINE void load(uint32_t column)
    {
#pragma unroll
        for (uint32_t rank = 0; rank < TILE_ROWS; rank++)
            ranks[rank] = load_once_if(rank < place.height,
                                       place.tile + rank * TILE_COLUMNS + column % TILE_COLUMNS);
    }

    /* sum += B low. What `meanwhile` loads is on its way together with low. */
    template <typename Meanwhile>
    DEVICE_INLINE void add_to(octet &sum, const T *lows, Meanwhile meanwhile) const
    {
        const T *low = lows + place.low;
        uint4 packed[2] = {load_if(place.height > 0, low), load_if(place.height > 0, low + 8)};
        meanwhile();
#pragma unroll
        for (uint32_t rank = 0; rank < TILE_ROWS && place.height > 0; rank++)
            add_scaled(sum, unpack<T>(ranks[rank]), unpack<T>(packed[rank / 8]).at[rank % 8]);
    }
};

/* The grid's y is a run of `turns` rows. With more than one, each eight lanes must lie on one tile:
 * they look up a row each, and keep B while the adapter stays the same. Constructing it needs
 * nothing from earlier kernels. */
template <typename T> struct row_fragment {
    const epilogue_arguments<T> &work;
    stacked_part part;
    uint32_t column; /* within the part */
    uint32_t row;
    uint32_t end_row;
    band_place<T> found;
    uint32_t rare_rows; /* a bit for each turn whose row has more bands, gains or biases */
    band_of_b<T> b;

    DEVICE_INLINE row_fragment(const epilogue_arguments<T> &work, stacked_part part,
                               uint32_t column)
        : work(work), part(part), column(column), row(blockIdx.y * work.turns),
          end_row(min(row + work.turns, work.batch.header->rows))
    {
        uint32_t turn = work.turns > 1 ? lane_id() % MOST_ROW_TURNS : 0;
        cuda_row about = {};
        if (turn == 0 || row + turn < end_row)
            about = shallow(row + turn);
        found.find(work, about, 0, part, column);
        rare_rows = __ballot_sync(ALL_LANES,
                                  about.bands > 1 || about.terms.features & work.vectors.features);
        start_turn();
    }

    /* The bands of a deep row are in the GEMM's output already. */
    DEVICE_INLINE cuda_row shallow(uint32_t index) const
    {
        cuda_row about = work.batch.rows[index];
        if (about.bands > MOST_ROWWISE_BANDS)
            about.bands = 0;
        return about;
    }

    DEVICE_INLINE bool active() const
    {
        return column < part.width && row < end_row;
    }

    DEVICE_INLINE uint32_t turn() const
    {
        return row - blockIdx.y * work.turns;
    }

    DEVICE_INLINE void start_turn()
    {
        uint32_t finder = work.turns > 1 ? lane_id() / 8 * 8 + turn() : lane_id();
        const T *held = b.place.tile;
        b.place = {pointer_of_lane(found.tile, finder),
                   __shfl_sync(ALL_LANES, found.height, finder),
                   __shfl_sync(ALL_LANES, found.low, finder)};
        if (turn() == 0 || b.place.tile != held)
            b.load(column);
    }

    DEVICE_INLINE bool next_row()
    {
        if (++row >= end_row)
            return false;
        start_turn();
        return true;
    }

    /* gain * (W x + B low) + biases, after await_inputs(). If LEAN, it calls `then` once B is used.
     */
    template <int PARTIALS_AT_ONCE, bool LEAN, typename Then>
    DEVICE_INLINE octet epilogue(Then then)
    {
        octet values[1] = {};
        auto add_sums = [&] {
            add_partials<PARTIALS_AT_ONCE>(
                values[0], work.gemm_output + row * work.stride + part.first_column + column, 0,
                active() ? work.partials : 0, work.partial_stride);
        };
        b.add_to(values[0], work.low, [&] {
            if (!LEAN)
                add_sums();
        });
        term_list terms = {};
        if (__builtin_expect(rare_rows >> turn() & 1, 0)) {
            cuda_row about = shallow(row);
            terms = about.terms;
            static_assert(MOST_ROWWISE_BANDS == 2);
            if (about.bands > 1) {
                b.place = {};
                b.place.find(work, about, 1, part, column);
                b.load(column);
                b.add_to(values[0], work.low, [] {});
            }
        }
        if (LEAN) {
            then();
            add_sums();
        }
        if (active())
            work.vectors.apply(work.batch, terms, work.module + part.index, part, column, values);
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
        b.place.find(work, about, first + threadIdx.x / 8, part, column);
        b.load(column);
        await_inputs();
        b.add_to(sum, work.low,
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
    uint32_t outputs)
{
    let_next_kernel_start();
    head_place place(qkv, work.widths, outputs, blockIdx.x);
    row_fragment<T> out(work, place.part, place.column);
    octet values;
    if constexpr (LEAN) {
        await_inputs();
        values = out.template epilogue<4, true>([] {});
    }
    head_run run(work.batch, qkv, out.row);
    head_fragment<T> head(work.batch, run, place);
    if constexpr (!LEAN) {
        await_inputs();
        values = out.template epilogue<6, false>([] {});
    }
    head.finish(values, out.active());
}

/* A multiprocessor holds this many blocks of the lean kernel, and one beside any GEMM. */
constexpr uint32_t LEAN_GLU_BLOCKS = 4, LEAN_GLU_REGISTERS = 120;

/* Half of a warp has gates, and the other half what they multiply. */
template <typename T, bool LEAN>
__global__ __maxnreg__(LEAN ? LEAN_GLU_REGISTERS : 168) void glu_by_row(
    const __grid_constant__ epilogue_arguments<T> work, glu_epilogue glu, T *activated_RI)
{
    constexpr int PARTIALS_AT_ONCE = LEAN ? 2 : 6;
    let_next_kernel_start();
    uint32_t width = work.widths.first_width, side = lane_id() / 16;
    row_fragment<T> out(work, {side, side * width, width},
                        8 * (thread_in_row() / 32 * 16 + lane_id() % 16));
    await_inputs();
    do {
        octet values = out.template epilogue<PARTIALS_AT_ONCE, false>([] {});
        glu.apply(values, octet_of_lane_xor(values, 16));
        if (out.active() && side == 1)
            store_octet(activated_RI + out.row * width + out.column, values);
    } while (LEAN && out.next_row());
}

#if __CUDA_ARCH__ >= 900
/* As block_sum_and_max, over the blocks of a cluster, which send their warps' to each other. The
 * cluster's own barrier would wait for all stores, and empty L1. */
struct cluster_reducer {
    static constexpr uint32_t WARPS = ROW_THREADS / 32;
    struct inbox {
        float2 of_warp[MOST_ROWWISE_HIDDEN / ROW_COLUMNS * WARPS];
        mbarrier filled;
    };
    inbox (&inboxes)[2]; /* in turn, since a block can be one call ahead of another */
    uint32_t calls = 0;

    DEVICE_INLINE cluster_reducer(inbox (&inboxes)[2]) : inboxes(inboxes)
    {
        if (threadIdx.x < 2)
            inboxes[threadIdx.x].filled.start(1);
        sync_cluster();
    }

    static DEVICE_INLINE void exchange(float2 own, inbox &box, uint32_t phase)
    {
        if (threadIdx.x == 0)
            box.filled.arrive_expecting(gridDim.x * WARPS * sizeof(float2));
        if (lane_id() < gridDim.x)
            asm volatile("{ .reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %2;\n"
                         "mapa.shared::cluster.u32 done, %1, %2;\n"
                         "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32"
                         " [to], {%3, %4}, [done]; }" ::"r"(
                             shared_address(&box.of_warp[thread_in_row() / 32])),
                         "r"(shared_address(&box.filled)), "r"(lane_id()), "f"(own.x), "f"(own.y)
                         : "memory");
        box.filled.await(phase);
    }

    DEVICE_INLINE float2 sum_and_max(float2 own)
    {
        inbox &box = inboxes[calls % 2];
        own = {lanes_sum<1, 16>(own.x), lanes_max<1, 16>(own.y)};
        if (gridDim.x > 1) { /* which st.async needs */
            exchange(own, box, calls / 2);
        } else {
            if (lane_id() == 0)
                box.of_warp[warp_id()] = own;
            __syncthreads();
        }
        calls++;
        own = lane_id() < gridDim.x * WARPS ? box.of_warp[lane_id()] : float2{};
        return {lanes_sum<1, 16>(own.x), lanes_max<1, 16>(own.y)};
    }
};
#endif

/* The blocks of a row are a cluster. */
template <typename T, bool LEAN>
__global__
__launch_bounds__(ROW_THREADS,
                  LEAN ? 5 : 3) void norm_by_row(const __grid_constant__ epilogue_arguments<T> work,
                                                 const __grid_constant__ end_arguments<T> ending)
{
#if __CUDA_ARCH__ >= 900
    let_next_kernel_start();
    __shared__ cluster_reducer::inbox inboxes[2];
    cluster_reducer cluster(inboxes);
    uint32_t width = work.batch.shape.hidden;
    row_fragment<T> out(work, {0, 0, width}, 8 * thread_in_row());
    T *residual = ending.residual_RH + out.row * width + out.column;
    term_list terms = work.batch.rows[out.row].terms;
    row_norm<true> output_norm(work.batch, terms, ending.end.output_norm, UINT32_MAX);
    row_norm<true> next_norm(work.batch, terms, ending.end.next_norm, UINT32_MAX);
    float scale;
    auto load_weights = [&] {
        output_norm.load(out.column);
        next_norm.load(out.column);
        scale = ending.scale();
    };
    if (!LEAN)
        load_weights();

    await_inputs();
    uint4 before = load_if(!LEAN && out.active(), residual);
    octet y = out.template epilogue<6, LEAN>([&] {
        before = load_if(out.active(), residual);
        load_weights();
    });
    octet values = unpack<T>(before);
    float factor = ending.end.factor;
    if (output_norm.norm.weight)
        factor *= ending.inverse_size(cluster.sum_and_max({sum_of_squares(y), 0}).x, width);
    add_scaled(values, output_norm.weighted(y, out.column, true), factor);
    scale_by(values, scale);
    if (out.active())
        store_octet(residual, values);
    if (!next_norm.norm.weight)
        return;

    octet weighted = next_norm.weighted(values, out.column, true);
    float2 both = cluster.sum_and_max({sum_of_squares(values), largest_size(weighted)});
    if (out.active())
        normed_writer<T>(ending.normed_RH, ending.fp8, out.row, width,
                         ending.inverse_size(both.x, width), both.y)
            .store(out.column, weighted);
#else
    (void)work, (void)ending;
    __trap();
#endif
}

/* The grid's y is the rows. If `room` is not 0, they take turns to fit in that many blocks on each
 * multiprocessor. */
template <typename T, typename Kernel, typename... Arguments>
static void launch_epilogue(const struct pass &pass, const queued_gemm &gemm, launch_shape shape,
                            uint32_t room, Kernel kernel, Arguments... arguments)
{
    const gemm_job &job = gemm.job;
    uint32_t deep_rows = pass.sizes.deep_rows;
    uint32_t runs = std::max(room * pass.card().multiprocessors / shape.grid.x, 1U);
    uint32_t turns = room ? std::min<uint32_t>(divide_up(job.rows, runs), MOST_ROW_TURNS) : 1;
    shape.grid.y = divide_up(job.rows, turns);
    epilogue_arguments<T> work = epilogue_arguments_for<T>(pass, gemm, turns);
    if (deep_rows > 0)
        launch(pass.device, add_deep_rows<T>,
               {dim3(tile_count(std::max(job.widths.first_width, job.widths.part(2).width)),
                     job.stacked, deep_rows),
                ROW_THREADS},
               work);
    if (shape.grid.x * shape.grid.y < pass.card().multiprocessors)
        shape.carveout = GEMM_CARVEOUT;
    launch(pass.device, kernel, shape, work, arguments...);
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
        bool is_lean = blocks * job.rows > pass.card().multiprocessors;
        launch_epilogue<T>(pass, qkv, {dim3(blocks, job.rows), HEAD_THREADS}, 0,
                           is_lean ? qkv_by_row<T, true> : qkv_by_row<T, false>, job.qkv,
                           job.weight->rows);
    });
}

void glu_epilogue_by_row(const struct pass &pass, const queued_gemm &gate_up)
{
    with_dtype(pass.device, [&](auto element) {
        using T = decltype(element);
        launch_shape shape = shape_for(gate_up.job);
        bool is_lean = shape.grid.x * shape.grid.y > pass.card().multiprocessors;
        launch_epilogue<T>(pass, gate_up, shape, LEAN_GLU_BLOCKS,
                           is_lean ? glu_by_row<T, true> : glu_by_row<T, false>, gate_up.job.glu,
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
        launch_epilogue<T>(pass, gemm, shape, 0,
                           is_lean ? norm_by_row<T, true> : norm_by_row<T, false>,
                           end_arguments_for<T>(pass, end));
    });
}
