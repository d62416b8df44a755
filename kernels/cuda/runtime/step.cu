/* step.cu - running a step: by replaying a graph when it only decodes, else kernel by kernel.
 *
 * Graphs are recorded at start for a ladder of row counts. Lengths, pages and adapters are data in
 * the metadata, so nothing is ever recorded again.
 */
#include <set>

#include "kernels/cuda/runtime/device.cuh"

static uint32_t next_bucket(uint32_t rows)
{
    return rows + (rows < 8     ? std::max(rows, 1U)
                   : rows < 64  ? 8
                   : rows < 128 ? 16
                   : rows < 256 ? 32
                                : 64);
}

struct pass whole_pass(const struct device *device, const launch_sizes &sizes)
{
    const step_metadata &metadata = device->space.metadata;
    struct batch batch = {device->config.shape, device->config.page, metadata.all.header,
                          metadata.all.rows,    metadata.terms,      metadata.page_ids};
    return {device, sizes, batch, device->space,
            activation_width(&device->config, ACTIVATION_ATTENDED)};
}

static void run_pass(struct device *device, const launch_sizes &sizes, forward_pass *forward,
                     const void *model)
{
    device->pass = whole_pass(device, sizes);
    forward(device, model);
}

static cudaGraph_t record(struct device *device, const launch_sizes &sizes, forward_pass *forward,
                          const void *model)
{
    cudaGraph_t graph = nullptr;
    CHECK(cudaStreamBeginCapture(device->stream, cudaStreamCaptureModeThreadLocal));
    run_pass(device, sizes, forward, model);
    CHECK(cudaStreamEndCapture(device->stream, &graph));
    return graph;
}

/* Idle blocks cost time, so each size has a graph for no adapters, for a few, for one band a row,
 * and for more: in a few rows, or in any. */
static void record_decode(struct device *device, uint32_t rows, forward_pass *forward,
                          const void *model)
{
    std::set<std::pair<uint32_t, uint32_t>> kinds = {
        {0, 0}, {rows / 4, 0}, {rows, 0}, {2 * rows, rows}};
    if (rows > MOST_DEEP_ROWS && graph_sizes(device, rows, rows, 0).rowwise)
        kinds.insert({2 * rows, MOST_DEEP_ROWS});
    for (auto [bands, deep_rows] : kinds) {
        cudaGraphExec_t replay = nullptr;
        launch_sizes sizes = graph_sizes(device, rows, bands, deep_rows);
        cudaGraph_t graph = record(device, sizes, forward, model);
        if (CHECK(cudaGraphInstantiate(&replay, graph, cudaGraphInstantiateFlagUseNodePriority))) {
            device->graphs.push_back({sizes, replay});
            CHECK(cudaGraphUpload(replay, device->stream));
        }
        CHECK(cudaGraphDestroy(graph));
    }
}

/* Kernels take device memory when first launched. Recording a prefill step of each size loads
 * them without running them, and the recording is thrown away. */
static void load_other_kernels(struct device *device, forward_pass *forward, const void *model)
{
    const step_limits &limits = device->config.limits;
    for (uint32_t rows = limits.rows; rows > 1; rows = rows * 2 / 3) {
        launch_sizes sizes = graph_sizes(device, rows, 1, 0);
        sizes.outputs = std::min(rows - 1, limits.outputs);
        device->kept_sizes = graph_sizes(device, sizes.outputs, 1, 0);
        sizes.prefill_parts = device->kept_sizes.output_blocks = 1;
        sizes.delta = {1, 1, 1};
        sizes.side_shrink = false; /* which needs no kernel of its own */
        CHECK(cudaGraphDestroy(record(device, sizes, forward, model)));
    }
    forward_pass *the_rest = [](struct device *recorded, const void *) {
        blas_load_kernels(recorded->pass);
        sample_outputs(recorded, 1);
    };
    CHECK(cudaGraphDestroy(record(device, {}, the_rest, nullptr)));
    metadata_load_kernels();
}

bool device_warm_up(struct device *device, forward_pass *forward, const void *model)
{
    const step_limits &limits = device->config.limits;
    uint32_t most = std::min({limits.sequences, limits.rows, limits.outputs, LARGEST_GRAPH_ROWS});
    for (uint32_t rows = 0; rows < most && !has_failed();) {
        rows = std::min(next_bucket(rows), most);
        record_decode(device, rows, forward, model);
    }
    load_other_kernels(device, forward, model);
    return CHECK(cudaDeviceSynchronize()) && !has_failed();
}

/* The smallest graph that can run the step, or NULL. A graph has no kernels for prefill or for the
 * head's adapters, and computes every row's logits. Its blocks take turns at the bands, so the
 * widest graph of a size takes any number, and a rowwise one as many as its rows can have. */
static const decode_graph *graph_for(const struct device *device, const launch_sizes &step)
{
    if (step.prefill_parts > 0 || step.outputs < step.rows || step.output_blocks > 0 ||
        step.row_bands > most_bands_inside(device->card))
        return nullptr;
    uint32_t bands = std::max<uint32_t>(step.row_bands, step.features != 0);
    for (const decode_graph &graph : device->graphs) {
        const launch_sizes &room = graph.sizes;
        bool has_bands = room.rowwise && room.row_bands > 0
                             ? room.deep_rows >= step.deep_rows
                             : room.row_bands >= bands || room.row_bands > room.rows;
        if (room.rows >= step.rows && room.row_blocks >= step.row_blocks && has_bands)
            return &graph;
    }
    return nullptr;
}

void device_forward(struct device *device, const step *step, forward_pass *forward,
                    const void *model)
{
    launch_sizes used = metadata_write(device, step);
    const decode_graph *graph = graph_for(device, used);

    metadata_send(device, step, used, graph ? graph->sizes : used);
    if (graph)
        CHECK(cudaGraphLaunch(graph->replay, device->stream));
    else
        run_pass(device, used, forward, model);
}

bool device_sample(struct device *device, const step *step)
{
    uint32_t outputs = step->counts->outputs;
    if (outputs > 0) {
        metadata_send_sampling(device, step);
        sample_outputs(device, outputs);
    }
    if (!CHECK(cudaStreamSynchronize(device->stream)) || has_failed())
        return false;
    std::copy_n(device->results, outputs, step->results);
    return true;
}
