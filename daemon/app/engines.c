#include "app/engines.h"

#include <string.h>

#include "adapters/host_cache/host_cache.h"
#include "base/log.h"
#include "base/os/clock.h"
#include "base/size.h"
#include "engine/replicas/replicas.h"
#include "formats/fingerprint.h"

#define READY_POLL_US 2000
#define GPU_STEP_TIMEOUT_S 30
#define CPU_STEP_TIMEOUT_S 600

static void log_layout(const char *model, const struct layout *layout)
{
    for (uint32_t i = 0; i < layout_device_count(layout); i++)
        log_info("using %s (%s)", layout->devices[i].name, layout->devices[i].description);
    if (*layout->reason)
        log_info("%s", layout->reason);
    layout_log_warnings(layout);
    for (uint32_t i = 0; i < layout->replica_count; i++) {
        const struct memory_plan *plan = &layout->replicas[i].memory;
        log_info("loading %s in %s on %s: weights %s, workspace %s, pool %s%s", model,
                 dtype_name(plan->setup.device.page.dtype), layout->replicas[i].name,
                 size_text(plan->weight_bytes).text, size_text(plan->workspace_bytes).text,
                 size_text(plan->pool_bytes).text, layout->shard_count > 1 ? " on each" : "");
    }
}

static bool lay_out(struct startup *startup, struct error *err)
{
    const struct options *options = startup->options;
    if (!layout_choose(&startup->model, &startup->devices, options->layout, &options->plan,
                       &startup->layout, err))
        return false;
    startup->base.page = startup->layout.replicas->memory.setup.device.page;
    startup->base.max_vocab = startup->model.shape.vocab + options->plan.max_added_tokens;
    log_layout(options->model, &startup->layout);
    return true;
}

static uint64_t ram_of_workers(const struct layout *layout)
{
    const struct memory_plan *plan = &layout->replicas->memory;
    if (layout->devices->kind != DEVICE_CPU)
        return 0;
    return layout_device_count(layout) *
           (plan->weight_bytes + plan->workspace_bytes + plan->pool_bytes);
}

static bool open_host_cache(struct startup *startup, struct error *err)
{
    uint64_t size_bytes = startup->options->host_cache_bytes;
    if (!size_bytes)
        size_bytes = host_cache_default_bytes(ram_of_workers(&startup->layout));
    return host_cache_new(size_bytes, startup->base.page.bytes, startup->history,
                          &startup->host_cache, err) ||
           fail_context(err, "--host-cache");
}

static double step_timeout_s(const struct options *options, enum device_kind kind)
{
    if (options->step_timeout_s > 0)
        return options->step_timeout_s;
    return kind == DEVICE_CPU ? CPU_STEP_TIMEOUT_S : GPU_STEP_TIMEOUT_S;
}

static struct engine_config configure(const struct startup *startup,
                                      const struct replica_plan *replica)
{
    const struct options *options = startup->options;
    struct engine_config config = {
        .device_name = replica->name,
        .worker_path = replica->devices->worker_path,
        .setup = replica->memory.setup,
        .context_adjustable = !options_given(options, &options->plan.max_model_len),
        .host_cache = startup->host_cache,
        .history = startup->history,
        .adapter_fraction = options->plan.adapter_fraction,
        .prompt_tokens = replica->memory.prompt_tokens,
        .step_timeout_us = (int64_t)(step_timeout_s(options, replica->devices->kind) * 1e6),
        .max_waiting = options->max_waiting,
        .max_queue_us = (int64_t)(options->max_queue_time_s * 1e6),
        .draft_tokens = options->speculative_ngram,
    };
    for (uint32_t shard = 0; shard < startup->layout.shard_count; shard++)
        config.ordinals[shard] = replica->devices[shard].ordinal;
    memcpy(config.setup.folder, startup->snapshot.folder, sizeof config.setup.folder);
    config.setup.checksum = startup->base.checksum;
    config.setup.dummy_weights = options->load_format == LOAD_DUMMY;
    return config;
}

bool startup_launch_engines(struct startup *startup, struct error *err)
{
    const struct layout *layout = &startup->layout;
    if (!lay_out(startup, err) || !open_host_cache(startup, err))
        return false;

    /* After the memory plan, so that a model that doesn't fit is refused before it is read. */
    if (startup->checkpoint)
        startup->base.checksum = checkpoint_checksum(startup->checkpoint, &startup->cancel);
    if (startup->cancel)
        return fail(err, ERR_CANCELLED, "start-up was interrupted");
    startup->replicas = replicas_new(layout->replica_count, startup->mailbox);
    for (uint32_t i = 0; i < layout->replica_count; i++)
        if (!replicas_start_next(startup->replicas, configure(startup, &layout->replicas[i]), err))
            return false;
    return true;
}

static bool await_engine(struct startup *startup, uint32_t index, struct error *err)
{
    const struct layout *layout = &startup->layout;
    struct engine *engine = replicas_engine(startup->replicas, index);

    /* A first start has no time limit, and GPUs that can't reach each other hang silently. */
    bool may_hang = layout->shard_count > 1 && layout->devices->kind == DEVICE_CUDA;
    double patience_s = step_timeout_s(startup->options, DEVICE_CUDA);
    int64_t started_us = clock_now_us();
    while (engine_state(engine, NULL) == ENGINE_STARTING) {
        if (may_hang && (double)(clock_now_us() - started_us) > patience_s * 1e6) {
            may_hang = false;
            log_info("%s is still starting; if no weights are being read, its shards may be stuck "
                     "in NCCL: NCCL_DEBUG=INFO shows where, and NCCL_P2P_DISABLE=1 may help",
                     layout->replicas[index].name);
        }
        if (startup->cancel)
            return fail(err, ERR_CANCELLED, "start-up was interrupted");
        clock_sleep_us(READY_POLL_US);
    }
    if (engine_wait_ready(engine, err))
        return true;
    if (layout->replica_count > 1)
        error_prefix(err, "the replica on %s did not start (--device chooses the devices)",
                     layout->replicas[index].name);
    return false;
}

bool startup_await_engines(struct startup *startup, struct error *err)
{
    startup->context = UINT32_MAX;
    for (uint32_t i = 0; i < startup->layout.replica_count; i++) {
        if (!await_engine(startup, i, err))
            return false;
        uint32_t context = engine_context_length(replicas_engine(startup->replicas, i));
        startup->context = MIN(startup->context, context);
    }
    if (startup->context < startup->model.max_positions && !startup->options->plan.max_model_len)
        log_warning("requests can have %u tokens, not the model's %u, because the pool holds no "
                    "more; `lorad plan` shows the numbers",
                    startup->context, startup->model.max_positions);
    return true;
}
