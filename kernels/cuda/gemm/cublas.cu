/* cublas.cu - out = x W^T through cuBLASLt.
 *
 * Each of its kernels takes device memory when first used, and steps come in every size. So its
 * choices are asked for on a ladder of sizes, all at start, and a step uses that of the rung above.
 */
#include <cublasLt.h>

#include <map>
#include <tuple>

#include "kernels/cuda/gemm/gemm.cuh"

struct known_shape {
    matrix weight;
    gemm_job job;
    std::map<uint32_t, cublasLtMatmulAlgo_t> choices; /* by rung */
};

struct blas {
    cublasLtHandle_t handle;
    std::map<std::tuple<uint32_t, uint32_t, cudaDataType, cudaDataType>, known_shape> shapes;
};

static uint32_t rung_above(uint32_t rows)
{
    return round_up(rows, rows <= 8      ? 1
                          : rows <= 128  ? 8
                          : rows <= 1024 ? 16
                          : rows <= 4096 ? 64
                                         : 256);
}

static bool check(cublasStatus_t status, const char *what)
{
    return status == CUBLAS_STATUS_SUCCESS ||
           report_failure("%s: %s", what, cublasLtGetStatusString(status));
}

struct blas *blas_open()
{
    auto *blas = new struct blas();
    CHECK(cublasLtCreate(&blas->handle));
    return blas;
}

void blas_close(struct blas *blas)
{
    if (blas)
        cublasLtDestroy(blas->handle);
    delete blas;
}

static cudaDataType data_type(enum dtype dtype)
{
    return dtype == DTYPE_F32 ? CUDA_R_32F : dtype == DTYPE_F16 ? CUDA_R_16F : CUDA_R_16BF;
}

struct arithmetic {
    cudaDataType operands, sums;
    float alpha;
};

/* A quantized W gets here only as the bare codes of cublas_fp8.cu. */
static arithmetic arithmetic_of(const struct pass &pass, const gemm_job &job)
{
    if (job.weight->quant.kind == QUANT_FP8)
        return {CUDA_R_8F_E4M3, CUDA_R_16F, 1 / fp8_sum_divisor(job.weight->columns)};
    cudaDataType plain = data_type(pass.config().weight_dtype);
    return {plain, job.is_f32() ? CUDA_R_32F : plain, 1};
}

/* cuBLAS is column-major, so it sees out^T = W x^T, with W stored transposed. */
struct description {
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t weight, x, out;

    description(const gemm_job &job, arithmetic in)
    {
        uint64_t width = job.weight->columns,
                 outputs = round_up(job.weight->rows, MATRIX_ROW_GROUP);
        cublasOperation_t transposed = CUBLAS_OP_T;
        CHECK(cublasLtMatmulDescInit(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
        CHECK(cublasLtMatmulDescSetAttribute(&operation, CUBLASLT_MATMUL_DESC_TRANSA, &transposed,
                                             sizeof transposed));
        CHECK(cublasLtMatrixLayoutInit(&weight, in.operands, width, outputs, width));
        CHECK(cublasLtMatrixLayoutInit(&x, in.operands, width, job.rows, width));
        CHECK(cublasLtMatrixLayoutInit(&out, in.sums, outputs, job.rows, job.stride));
    }
};

static cublasLtMatmulAlgo_t choose(struct blas *blas, description &gemm_output)
{
    /* Split-K must add its partial sums in f32: in 16 bits they would lose precision. */
    uint64_t workspace_bytes = CUBLAS_WORKSPACE_BYTES;
    uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
    cublasLtMatmulPreferenceOpaque_t preference;
    CHECK(cublasLtMatmulPreferenceInit(&preference));
    CHECK(cublasLtMatmulPreferenceSetAttribute(&preference,
                                               CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                               &workspace_bytes, sizeof workspace_bytes));
    CHECK(cublasLtMatmulPreferenceSetAttribute(
        &preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &reductions, sizeof reductions));

    cublasLtMatmulHeuristicResult_t best = {};
    int found = 0;
    if (CHECK(cublasLtMatmulAlgoGetHeuristic(blas->handle, &gemm_output.operation,
                                             &gemm_output.weight, &gemm_output.x, &gemm_output.out,
                                             &gemm_output.out, &preference, 1, &best, &found)) &&
        found == 0)
        report_failure("cuBLASLt has no kernel for one of this model's matrices");
    return best.algo;
}

static bool suits(struct blas *blas, description &gemm_output, const cublasLtMatmulAlgo_t &choice)
{
    cublasLtMatmulHeuristicResult_t needs = {};
    return cublasLtMatmulAlgoCheck(blas->handle, &gemm_output.operation, &gemm_output.weight,
                                   &gemm_output.x, &gemm_output.out, &gemm_output.out, &choice,
                                   &needs) == CUBLAS_STATUS_SUCCESS &&
           needs.workspaceSize <= CUBLAS_WORKSPACE_BYTES;
}

void cublas_gemm(const struct pass &pass, const gemm_job &job)
{
    struct blas *blas = pass.device->blas;
    arithmetic in = arithmetic_of(pass, job);
    std::tuple key = {job.weight->rows, job.weight->columns, in.operands, in.sums};
    known_shape &shape =
        blas->shapes.try_emplace(key, known_shape{*job.weight, job, {}}).first->second;
    gemm_job rung = job;
    rung.rows = rung_above(job.rows);
    auto [known, is_new] = shape.choices.try_emplace(rung.rows);
    if (is_new) {
        description larger(rung, in);
        known->second = choose(blas, larger);
    }
    description gemm_output(job, in);
    bool is_usable = rung.rows == job.rows || suits(blas, gemm_output, known->second);
    cublasLtMatmulAlgo_t choice = is_usable ? known->second : choose(blas, gemm_output);

    const float zero = 0;
    CHECK(cublasLtMatmul(blas->handle, &gemm_output.operation, &in.alpha, job.weight->data,
                         &gemm_output.weight, job.x, &gemm_output.x, &zero, job.out,
                         &gemm_output.out, job.out, &gemm_output.out, &choice, pass.space.cublas,
                         CUBLAS_WORKSPACE_BYTES, pass.device->stream));
}

void blas_load_kernels(const struct pass &pass)
{
    const step_limits &limits = pass.config().limits;
    for (auto &[key, shape] : pass.device->blas->shapes) {
        gemm_job job = shape.job;
        job.weight = &shape.weight;
        uint32_t most = job.module == MODULE_HEAD ? limits.outputs : limits.rows;
        job.rows = shape.weight.quant.kind == QUANT_FP8 ? MOST_MMA_ROWS
                   : pass.card().is_hopper              ? STREAMED_ROWS
                                                        : 0;
        while (job.rows < most && !has_failed()) {
            job.rows = std::min(job.rows + 1 + job.rows / 256, most);
            cublas_gemm(pass, job);
        }
    }
}
