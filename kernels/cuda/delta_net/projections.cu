/* projections.cu - a DeltaNet layer's six projections: their GEMMs, and one epilogue for all.
 *
 * The modules of z, b and a are consecutive, so z's GEMM does A x for the three.
 */
#include "kernels/cuda/delta_net/delta_net.cuh"
#include "kernels/cuda/delta_net/gates.cuh"
#include "kernels/cuda/gemm/job.cuh"

/* Each row block reads the weights of b and a. With more of them, a GEMM is faster. */
constexpr uint32_t MOST_MULTIPLYING_BLOCKS = 32;

constexpr uint32_t MOST_TURNS = 16;

/* q, k, v and z. */
constexpr uint32_t WIDE_PARTS = 4;

template <typename T> struct wide_arguments {
    epilogue_arguments<T> qkv;
    epilogue_arguments<T> z;
    uint32_t warp_ends[WIDE_PARTS]; /* a part that lacks nothing has no warps */
};

/* Leaves whole sums in the first partial sum. */
template <typename T, int GROUPS>
DEVICE_INLINE void complete_wide(const wide_arguments<T> &wide, const row_block &block,
                                 uint32_t warp)
{
    uint32_t index = 0;
    while (index < WIDE_PARTS && warp >= wide.warp_ends[index])
        index++;
    if (index == WIDE_PARTS)
        return;
    const epilogue_arguments<T> &work = index < MAX_STACKED ? wide.qkv : wide.z;
    stacked_part part = work.widths.part(index % MAX_STACKED);
    uint32_t column = (warp - (index ? wide.warp_ends[index - 1] : 0)) * work.turns * TILE_COLUMNS;
    block_fragment<T, GROUPS> out(work, block, part, column, TILE_COLUMNS);

    await_inputs();
    out.complete_in_place();
}

/* The grid's y is the row block. Along x, the gates have the first blocks. */
template <typename T, int GROUPS>
__global__ __launch_bounds__(32 * EPILOGUE_WARPS,
                             4) void delta_epilogue(const __grid_constant__ wide_arguments<T> wide,
                                                    const __grid_constant__ gate_arguments gates,
                                                    uint32_t gate_blocks)
{
    let_next_kernel_start();
    row_block block = wide.qkv.lists.blocks[blockIdx.y];
    if (block.rows == 0)
        return;
    if (blockIdx.x < gate_blocks)
        gate_fragment<T, GROUPS>{wide.z, gates, block}.run();
    else
        complete_wide<T, GROUPS>(wide, block, epilogue_warp() - gate_blocks * EPILOGUE_WARPS);
}

struct delta_gemms {
    queued_gemm qkv;
    queued_gemm z;
    gate_source gates;
};

/* A pass whose GEMM leaves its results beside those of q, k and v. */
static struct pass pass_for_z(const struct pass &pass)
{
    struct pass beside = pass;
    beside.space.gemm_output = pass.space.delta.z;
    beside.space.low = pass.space.delta.low;
    return beside;
}

static gate_source queue_gates(const struct pass &pass, const delta_net &net)
{
    const launch_sizes &sizes = pass.sizes;
    if (sizes.rows <= STREAMED_ROWS ||
        (sizes.block_rows == 8 && sizes.row_blocks <= MOST_MULTIPLYING_BLOCKS))
        return GATES_MULTIPLIED;
    gemm_job job = job_for(pass, ROLE_HEAD, net.ba, pass.space.normed); /* for its f32 sums */
    job.bands = 0;
    job.out = pass.space.delta.raw_gates;
    queue_gemm(pass, job);
    return GATES_IN_F32;
}

/* Whether two plain matrices can be read as one. */
static bool follows(const struct pass &pass, const matrix &first, const matrix &second)
{
    uint64_t first_bytes =
        uint64_t(first.rows) * first.columns * dtype_bytes(pass.config().weight_dtype);
    return first.quant.kind == QUANT_NONE && second.quant.kind == QUANT_NONE &&
           static_cast<char *>(first.data) + first_bytes == second.data &&
           first.rows % MATRIX_ROW_GROUP == 0;
}

/* In a step of few rows, each GEMM leaves memory idle while it starts and ends. So there `whole`
 * takes the three matrices as one, if it can. */
static bool can_join(const struct pass &pass, const gemm_job &whole, const delta_net &net)
{
    gemm_problem problem = problem_of(pass, whole);
    gemm_kernel kernel = choose_gemm(&problem, pass.card()).kernel;
    return follows(pass, net.qkv.weight, net.z.weight) &&
           follows(pass, net.z.weight, net.ba.weight) &&
           (kernel == GEMM_STREAM_K || kernel == GEMM_SPLIT_K) &&
           whole.bands <= whole.rows && /* a graph with more takes up to most_bands_inside */
           uint64_t(whole.rows) * whole.stride <= uint64_t(STREAMED_ROWS) * SPLIT_OUTPUTS;
}

static delta_gemms queue_gemms(const struct pass &pass, const delta_net &net)
{
    uint32_t keys = net.params.key_heads * net.params.key_dim;
    struct pass beside = pass_for_z(pass);
    gemm_job qkv =
        job_for(pass, ROLE_QKV, net.qkv, pass.space.normed, {keys, keys, net.z.weight.rows});
    gemm_job z = job_for(beside, ROLE_QKV, net.z, pass.space.normed);
    qkv.stacked = z.stacked = MAX_STACKED;
    qkv.keeps_sums = z.keeps_sums = true;

    matrix joined = net.qkv.weight;
    joined.rows += net.z.weight.rows + net.ba.weight.rows;
    gemm_job whole = qkv;
    whole.weight = &joined;
    whole.stride = output_stride(joined.rows);
    whole.stacked = 2 * MAX_STACKED;
    whole.further = {z.module, beside.space.low};
    if (!can_join(pass, whole, net)) {
        gate_source gates = queue_gates(pass, net);
        queued_gemm first = queue_gemm(beside, z);
        return {queue_gemm(pass, qkv), first, gates};
    }
    uint32_t partials = queue_gemm(pass, whole).partials;
    qkv.stride = z.stride = whole.stride;
    z.out =
        static_cast<char *>(whole.out) + qkv.weight->rows * dtype_bytes(pass.config().weight_dtype);
    return {{qkv, partials, false}, {z, partials, false}, GATES_JOINED};
}

/* Gives each warp as many turns as let all run at once, so that none has to find its tiles of B
 * after the wait. */
template <typename T>
static wide_arguments<T> wide_arguments_for(const struct pass &pass, const delta_gemms &gemms)
{
    uint32_t keys = gemms.qkv.job.widths.first_width, values = gemms.z.job.widths.first_width;
    uint32_t widths[WIDE_PARTS] = {keys, keys, values, values}, warps = 0, turns = 1;
    uint32_t room = 4 * pass.card().multiprocessors;
    auto blocks = [&] {
        uint32_t half = divide_up(tile_count(keys), turns) + divide_up(tile_count(values), turns);
        return pass.sizes.row_blocks * (1 + divide_up(2 * half, EPILOGUE_WARPS));
    };
    while (turns < MOST_TURNS && blocks() > room)
        turns++;
    wide_arguments<T> wide = {epilogue_arguments_for<T>(pass, gemms.qkv, turns),
                              epilogue_arguments_for<T>(pass_for_z(pass), gemms.z, turns),
                              {}};
    wide.qkv.uneven = wide.z.uneven = false;
    for (uint32_t i = 0; i < WIDE_PARTS; i++) {
        const queued_gemm &gemm = i < MAX_STACKED ? gemms.qkv : gemms.z;
        if (!lacks_nothing(pass, gemm) || gemm.partials > 1)
            warps += divide_up(tile_count(widths[i]), turns);
        wide.warp_ends[i] = warps;
    }
    return wide;
}

delta_projections project_delta_inputs(const struct pass &pass, const delta_net &net)
{
    delta_gemms gemms = queue_gemms(pass, net);
    uint32_t outputs = net.ba.weight.rows;
    gate_arguments gates = {gemms.gates,
                            pass.space.delta.raw_gates,
                            net.ba.weight.data,
                            pass.space.normed,
                            output_stride(outputs),
                            net.params.value_heads,
                            gemms.z.fused ? pass.space.metadata.all.segment_bands : nullptr,
                            segment_lists_for(pass, gemms.z.job).low_stride,
                            net.a_log,
                            net.dt_bias,
                            pass.space.delta.gates};
    uint32_t gate_blocks = gemms.gates == GATES_MULTIPLIED
                               ? divide_up(outputs, GATE_OUTPUTS)
                               : divide_up(pass.sizes.block_rows * outputs, 32 * EPILOGUE_WARPS);
    with_row_groups(pass, [&](auto element, auto groups) {
        using T = decltype(element);
        wide_arguments<T> wide = wide_arguments_for<T>(pass, gemms);
        uint32_t warps = gate_blocks * EPILOGUE_WARPS + wide.warp_ends[WIDE_PARTS - 1];
        launch(pass.device, delta_epilogue<T, groups()>,
               epilogue_shape(warps, pass.sizes.row_blocks), wide, gates, gate_blocks);
    });
    return {{gemms.qkv.job.out, gemms.qkv.job.stride}, {gemms.z.job.out, gemms.z.job.stride}};
}
