/* device.cuh - the host's side of the CUDA back end: its state, errors, and launching a kernel. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "kernels/cuda/gemm/choice.h"
#include "kernels/cuda/workspace.h"
#include "kernels/kernels.h"

/* Beyond this a step takes long enough to hide its launches. */
constexpr uint32_t LARGEST_GRAPH_ROWS = 512;

/* A token and the longest draft. */
constexpr uint32_t MOST_DECODED_ROWS = 17;

/* What by_row.cu takes. A thread goes through a row's bands one after the other, so a row with
 * more of them is deep, and gets a kernel of its own. */
constexpr uint32_t MOST_ROWWISE_ROWS = 128;
constexpr uint32_t MOST_ROWWISE_BANDS = 2;
constexpr uint32_t MOST_DEEP_ROWS = 4;
constexpr uint32_t MOST_ROWWISE_HIDDEN = 8192;

/* The sizes of a step's launches. For a graph they are its bucket's, and the lists are padded. */
struct launch_sizes {
    uint32_t rows;
    uint32_t block_rows; /* the most rows in a row block: 8 or 16 */
    uint32_t row_blocks;
    uint32_t row_bands;
    uint32_t segment_bands; /* 0 in a graph, whose kernels need no more than the header */
    uint32_t deep_rows;
    bool rowwise;     /* by_row.cu has the epilogues */
    bool side_shrink; /* a fused GEMM does its own, and the pieces are listed for that */
    delta_counts delta;
    uint32_t outputs;
    uint32_t output_blocks;
    uint32_t output_bands;
    uint32_t decode_rows;
    uint32_t prefill_parts;
    uint32_t features; /* of all terms together */
};

/* What every kernel may need to find its rows, pages and adapters. Passed by value. */
struct batch {
    model_shape shape;
    page_layout page;
    const cuda_header *header;
    const cuda_row *rows;
    const step_term *terms;
    const uint32_t *page_ids;
};

/* The state of a forward pass: its rows, their metadata and its buffers. Functions take it as a
 * constant, and one that works on other rows makes a changed copy. */
struct pass {
    const struct device *device;
    launch_sizes sizes;
    struct batch batch;
    cuda_workspace space;
    uint32_t attended_width; /* of the last mixer's result */

    const device_config &config() const;
    const struct card &card() const;
};

struct decode_graph {
    launch_sizes sizes;
    cudaGraphExec_t replay;
};

/* Consecutive prefill parts that are launched together. */
struct prefill_round {
    uint32_t first_part;
    uint32_t parts;
    uint32_t pages[KV_GROUPS]; /* widened ones */
};

struct device {
    device_config config;
    struct card card;

    uint32_t shared_bytes; /* the most that a block can have */
    uint64_t memory_bytes;
    uint64_t free_at_start;
    carver weights;
    void *workspace_block;
    cuda_workspace space;
    char *pool;
    uint32_t pool_pages;

    void *staging_block; /* page-locked; holds the two below */
    step_metadata staged;
    step_result *results;

    struct pass pass;        /* the one that the kernel_ functions now work on */
    launch_sizes kept_sizes; /* for after kernel_keep_outputs */
    std::vector<prefill_round> prefill_rounds;

    cudaStream_t stream;
    cudaStream_t branch; /* for A x, beside W x */
    cudaEvent_t forked;
    cudaEvent_t joined;

    std::vector<decode_graph> graphs; /* smallest first */
    mutable uint32_t fused_gemms;     /* queued so far; they take turns at the shrink's counters */

    struct blas *blas;
    struct uploader *uploader;
    struct swapper *swapper;
    struct communicator *group; /* NULL without shards */
};

inline const device_config &pass::config() const
{
    return device->config;
}

inline const struct card &pass::card() const
{
    return device->card;
}

/* ---- Errors. The first one is kept, since a CUDA fault spoils all that follows it. */

bool report_failure(const char *format, ...) __attribute__((format(printf, 1, 2)));
bool has_failed();

inline bool check(cudaError_t status, const char *what)
{
    return status == cudaSuccess || report_failure("%s: %s", what, cudaGetErrorString(status));
}
#define CHECK(call) check(call, #call)

/* ---- Launching */

/* Calls work(T()) with T the type of the weights. */
template <typename Work> void with_dtype(const struct device *device, Work work)
{
    if (device->config.weight_dtype == DTYPE_BF16)
        work(__nv_bfloat16());
    else
        work(__half());
}

template <int N> using constant = std::integral_constant<int, N>;

/* Calls work(T(), constant<N>()) with N the groups of 8 rows in the step's row blocks. */
template <typename Work> void with_row_groups(const struct pass &pass, Work work)
{
    with_dtype(pass.device, [&](auto element) {
        if (pass.sizes.block_rows == 8)
            work(element, constant<1>());
        else
            work(element, constant<2>());
    });
}

struct launch_shape {
    dim3 grid;
    uint32_t threads;
    uint32_t shared_bytes = 0;

    cudaStream_t stream = nullptr; /* the device's main one unless set */
    bool overlaps = true; /* programmatic dependent launch: the kernel calls await_inputs() */
    uint32_t cluster_blocks = 0; /* along x; Hopper only */

    /* On Hopper, the percentage of its largest shared memory that a multiprocessor should keep.
     * The rest is L1. With 0 the driver chooses. */
    uint32_t carveout = 0;
};

/* On an idle multiprocessor a kernel makes the shared memory that it doesn't need into L1, which
 * keeps the next GEMM from starting beside it. */
constexpr uint32_t GEMM_CARVEOUT = cudaSharedmemCarveoutMaxShared;

/* Lets a kernel have more than 48 KiB. */
void allow_shared_memory(const void *kernel, uint32_t size_bytes);

template <typename... Parameters, typename... Arguments>
void launch(const struct device *device, void (*kernel)(Parameters...), launch_shape shape,
            Arguments... arguments)
{
    cudaLaunchAttribute attributes[3] = {};
    uint32_t count = 1;
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed =
        shape.overlaps && device->card.is_hopper;
    if (shape.cluster_blocks) {
        attributes[count].id = cudaLaunchAttributeClusterDimension;
        attributes[count++].val.clusterDim = {shape.cluster_blocks, 1, 1};
    }
    if (shape.carveout && device->card.is_hopper) {
        attributes[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
        attributes[count++].val.sharedMemCarveout = shape.carveout;
    }

    cudaLaunchConfig_t config = {};
    config.gridDim = shape.grid;
    config.blockDim = shape.threads;
    config.dynamicSmemBytes = shape.shared_bytes;
    config.stream = shape.stream ? shape.stream : device->stream;
    config.attrs = attributes;
    config.numAttrs = count;
    if (shape.shared_bytes > 0)
        allow_shared_memory(reinterpret_cast<const void *>(kernel), shape.shared_bytes);
    CHECK(cudaLaunchKernelEx(&config, kernel, Parameters(arguments)...));
}

/* ---- Between the files of this folder */

/* Tall blocks read each tile for more rows; short ones need fewer registers. */
inline uint32_t block_rows_for(uint32_t rows)
{
    return rows > LARGEST_GRAPH_ROWS ? 16 : 8;
}

/* step.cu: a pass over all rows of the metadata. */
struct pass whole_pass(const struct device *device, const launch_sizes &sizes);

/* inspect.cu */
void *address_of(const struct pass &pass, enum activation which);

/* Between the rows of space.gemm_output. */
inline uint32_t output_stride(uint32_t outputs)
{
    return round_up(outputs, MATRIX_ROW_GROUP);
}

/* cublas.cu */
struct blas *blas_open();
void blas_close(struct blas *blas);

void blas_load_kernels(
    const struct pass &pass); /* multiplies each shape so far, on and between all rungs */

/* mma.cu */
constexpr uint32_t TALL_TILE_ROWS = 64;

inline uint32_t tile_rows_for(uint32_t step_rows)
{
    return step_rows <= SHORT_TILE_ROWS ? SHORT_TILE_ROWS : TALL_TILE_ROWS;
}

/* fp8.cu: fills space.fp8. The norms do that themselves, where fp8_output is not NULL. */
void quantize_rows(const struct pass &pass, const void *x, uint32_t rows, uint32_t width);

inline fp8_rows fp8_output(const struct pass &pass)
{
    bool wanted = step_is_in_fp8(pass.config().fp8_activations, pass.sizes.rows, pass.card());
    return wanted ? pass.space.fp8 : fp8_rows{};
}

/* The most that routing can make of the step's rows: slots, and tiles of `each` of them. */
inline uint32_t routed_slots(const struct pass &pass)
{
    return pass.sizes.rows * pass.config().shape.active_experts;
}

inline uint32_t routed_tiles(const struct pass &pass, uint32_t each)
{
    uint32_t slots = routed_slots(pass), experts = pass.config().shape.experts;
    return std::min(slots, experts + (pass.sizes.rows > each ? slots / each : 0));
}

/* gather.cu: copies the listed rows of an activation. */
void gather_rows(const struct pass &pass, const uint32_t *rows, uint32_t count,
                 enum activation from, void *to, bool overlaps);
void gather_rows(const struct pass &pass, const uint32_t *rows, uint32_t count, const void *from,
                 uint32_t width, void *to, bool overlaps);

/* shards.cu: replaces the values with their sums over all shards. */
void sum_shards(const struct pass &pass, void *values, uint64_t count);

/* norm.cu: residual += the partial sums of `addend`, over all shards; normed = norm(residual). With
 * several shards there is at most one partial sum. */
struct addend {
    void *values;
    uint32_t stride;
    uint32_t partials;
};
void add_and_norm(const struct pass &pass, struct addend addend, struct norm norm);

/* prefill.cu: stages the step's prefill parts. */
void list_prefill(struct device *device, const step *step, launch_sizes &sizes);

/* sample.cu: results from logits. */
void sample_outputs(struct device *device, uint32_t outputs);

/* metadata.cu: metadata_write writes the staged metadata for a step. metadata_send brings it to the
 * device, with its lists padded to the sizes that will be launched. */
launch_sizes metadata_write(struct device *device, const step *step);
void metadata_send(struct device *device, const step *step, const launch_sizes &used,
                   const launch_sizes &launched);
launch_sizes graph_sizes(const struct device *device, uint32_t rows, uint32_t bands,
                         uint32_t deep_rows);
void metadata_send_sampling(struct device *device, const step *step);
void metadata_load_kernels();
kv_lists kv_lists_of(const struct device *device, const step_sequence &sequence);

/* Whether decode attention takes the sequence, and not prefill attention. */
bool decodes(const struct device *device, const step *step, const step_sequence &sequence);

/* delta_net.cu: stages the lists for recurrent layers, if the model has any. */
delta_counts list_delta_sequences(const struct device *device, const step *step);

/* weights.cu and swap.cu */
struct uploader *uploader_open();
void uploader_close(struct uploader *uploader);
bool upload(struct device *device, void *target, const void *bytes, size_t size_bytes);
void swapper_close(struct swapper *swapper);
