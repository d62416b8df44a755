/* heads.cu - the epilogue kernel for q, k and v of any kind, from a complete projection. */
#include "kernels/cuda/epilogue/heads.cuh"
#include "kernels/cuda/gemm/job.cuh"

/* The grid's x is the row. A block stands for `turns` of a row's blocks. */
template <typename T>
__global__ __launch_bounds__(HEAD_THREADS,
                             6) void place_heads(const __grid_constant__ epilogue_arguments<T> work,
                                                 const __grid_constant__ qkv_epilogue qkv,
                                                 uint32_t outputs)
{
    let_next_kernel_start();
    if (blockIdx.x >= work.batch.header->rows)
        return;
    head_run run(work.batch, qkv, blockIdx.x);
    const T *sums = work.gemm_output + uint64_t(blockIdx.x) * work.stride;
    uint32_t first_block = blockIdx.y * work.turns;
    uint32_t block_outputs = (HEAD_THREADS >> (__ffs(qkv.head_threads) - 1)) * qkv.head_dim;
#pragma unroll 1
    for (uint32_t turn = 0; turn < work.turns; turn++) {
        head_place place(qkv, work.widths, outputs, first_block + turn);
        head_fragment<T> out(work.batch, run, place);
        bool exists = place.exists();
        if (turn == 0) {
            await_inputs();
            uint32_t first = (first_block + 1) * block_outputs,
                     end = min((first_block + work.turns) * block_outputs, outputs);
            if (threadIdx.x == 0 && first < end)
                prefetch(sums + first, (end - first) * sizeof(T));
        }
        const T *own = sums + place.part.first_column + place.column;
        octet values = unpack<T>(load_if(exists, own));
        add_partials<2>(values, own, 1, exists ? work.partials : 0, work.partial_stride);
        out.finish(values, exists);
    }
}

void qkv_epilogue_of_sums(const struct pass &pass, const queued_gemm &gemm)
{
    const gemm_job &job = gemm.job;
    uint32_t blocks = blocks_for_heads(job.qkv, job.weight->rows);
    uint32_t across = job.rows > LARGEST_GRAPH_ROWS ? divide_up(blocks, 8) : blocks;
    with_dtype(pass.device, [&](auto element) {
        using T = decltype(element);
        launch(pass.device, place_heads<T>, {dim3(job.rows, across), HEAD_THREADS},
               epilogue_arguments_for<T>(pass, gemm, divide_up(blocks, across)), job.qkv,
               job.weight->rows);
    });
}

qkv_epilogue qkv_epilogue_for(const struct pass &pass, const struct attention &attention)
{
    const attention_params &params = attention.params;
    qkv_epilogue qkv = {};
    qkv.kv = kv_of_layer(pass.config(), attention.layer);
    qkv.q_norm = attention.q_norm;
    qkv.k_norm = attention.k_norm;
    qkv.epsilon = pass.config().norm_epsilon;
    if (params.rope != NO_ROPE) {
        qkv.pairs = pass.config().ropes[params.rope].pairs;
        qkv.rotations = pass.space.rotations[params.rope];
    }
    qkv.queries_RHD = pass.space.queries;
    qkv.heads = params.heads;
    qkv.head_dim = params.head_dim;
    qkv.head_threads = threads_for_head(params.head_dim);
    qkv.gates_RHD = params.gated ? pass.space.attended : nullptr;
    qkv.growth = params.growth;
    qkv.keys_as_values = params.keys_as_values;
    qkv.norms_values = params.norms_values;
    return qkv;
}
