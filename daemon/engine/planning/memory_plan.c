#include "engine/planning/memory_plan.h"

#include <string.h>

#include "adapters/pack/pack.h"
#include "base/os/jobs.h"
#include "base/size.h"
#include "engine/scheduler/memory/footprint.h"
#include "model/cache_need.h"
#include "model/gpu_support.h"
#include "model/shard.h"

/* Copies run at full speed from about 2 MiB. Larger pages waste more at the end of a sequence, and
 * make a prefix hit coarser. */
#define PAGE_TARGET_BYTES (5 * MIB / 2)
#define PAGE_TARGET_TOKENS 64
#define MAX_PAGE_BYTES GIB
#define MAX_POOL_PAGES (1U << 24)

#define GPU_RUNTIME_BYTES GIB
#define CPU_POOL_BYTES GIB
#define GPU_STEP_TOKENS 2048
#define CPU_STEP_TOKENS 256

/* An expert with fewer rows than this spends much of its time on reading its weights. */
#define EXPERT_STEP_TOKENS 512
#define MOST_MIXTURE_STEP_TOKENS 8192

/* A GPU's workspace has a band once for each active expert. This many still take 256 requests with
 * adapters of rank 256, and a step with more would hold fewer rows. */
#define MOST_ROUTED_BANDS 4096

/* Polling pays only on cores that nobody else wants. A CPU worker wants them all. */
#define CORES_TO_POLL 4

/* ---- Precision and pages */

static bool choose_dtypes(const struct model_config *model, enum dtype_setting setting,
                          struct device_config *config, struct error *err)
{
    static const enum dtype named[] = {
        [SETTING_F32] = DTYPE_F32, [SETTING_F16] = DTYPE_F16, [SETTING_BF16] = DTYPE_BF16};
    enum dtype stored = model->stored_dtype;
    enum dtype dtype = setting == SETTING_AUTO ? stored : named[setting];
    if (dtype == DTYPE_F32 && config->kind == DEVICE_CUDA) {
        if (setting == SETTING_F32)
            return fail(err, ERR_UNSUPPORTED,
                        "--dtype f32 is for the CPU; use bf16 or f16 on a GPU, or --device cpu");
        dtype = DTYPE_BF16;
    }
    config->page.dtype = dtype;
    /* Widening is exact, so in f32 the weights can stay as small as they are stored. */
    bool as_stored = dtype == DTYPE_F32 && !shard_unpacks_weights(model, config->shards);
    config->weight_dtype = as_stored ? stored : dtype;
    return true;
}

/* A CPU gains nothing by them, so there they only show what they cost. */
static bool choose_fp8_activations(const struct quantization *scheme, enum fp8_setting setting,
                                   struct device_config *config, struct error *err)
{
    bool possible = takes_fp8_activations(scheme->quant);
    if (setting == FP8_ON && !possible)
        return fail(err, ERR_INVALID,
                    "--fp8-activations on needs FP8 weights with one scale for a tensor, a row "
                    "or a multiple of %d columns, such as --quantize fp8 makes",
                    FP8_SCALED_COLUMNS);
    bool by_default = possible && scheme->fp8_activations && config->kind == DEVICE_CUDA;
    config->fp8_activations = setting == FP8_AUTO ? by_default : setting == FP8_ON;
    return true;
}

static void list_cache_needs(const struct model_config *model, const struct device_config *config,
                             struct cache_need *needs)
{
    for (uint32_t layer = 0; layer < model->shape.layers; layer++)
        needs[layer] = model_cache_need(model, config->shards, layer);
}

static bool choose_page(const struct model_config *model, uint32_t wanted_tokens,
                        struct device_config *config, struct error *err)
{
    struct cache_need needs[MAX_LAYERS];
    uint32_t layers = model->shape.layers;
    list_cache_needs(model, config, needs);
    uint64_t token_bytes = cache_token_bytes(needs, layers, config->page.dtype);
    uint64_t tile_bytes = (uint64_t)dtype_bytes(config->page.dtype) * TILE_ROWS * TILE_COLUMNS;
    uint64_t least_bytes = MAX(tile_bytes, cache_item_bytes(needs, layers));

    uint32_t tokens = wanted_tokens;
    if (tokens & (tokens - 1))
        return fail(err, ERR_INVALID, "--page-tokens must be a power of two, not %u", tokens);
    if (!wanted_tokens) {
        tokens = PAGE_TARGET_TOKENS;
        while (tokens > 1 && tokens * token_bytes > PAGE_TARGET_BYTES)
            tokens /= 2;
        while (token_bytes && tokens * token_bytes < least_bytes)
            tokens *= 2;
    }
    uint64_t bytes = round_up(MAX(tokens * token_bytes, least_bytes), DEVICE_ALIGNMENT);
    if (bytes > MAX_PAGE_BYTES)
        return fail(err, ERR_INVALID, "a page of %u tokens would take %s; lower --page-tokens",
                    tokens, size_text(bytes).text);
    config->page.slices = config->shards;
    config->page.tokens = tokens;
    config->page.bytes = (uint32_t)bytes;
    cache_lay_out(needs, layers, config->page, &config->cache);
    return true;
}

/* The page keeps its bytes, and so adapters stay packed as they are. */
static bool choose_kv_format(const struct model_config *model, enum kv_setting setting,
                             struct device_config *config, struct error *err)
{
    if (setting == KV_SETTING_AUTO)
        return true;
    if (setting != KV_SETTING_FP8) {
        enum dtype wanted = setting == KV_SETTING_F16 ? DTYPE_F16 : DTYPE_BF16;
        return wanted == config->page.dtype ||
               fail(err, ERR_INVALID,
                    "--kv-cache-dtype %s needs --dtype %s, and the model runs in %s",
                    dtype_name(wanted), dtype_name(wanted), dtype_name(config->page.dtype));
    }
    struct cache_need needs[MAX_LAYERS];
    list_cache_needs(model, config, needs);
    uint32_t tokens = cache_fp8_tokens(needs, model->shape.layers, config->page);
    if (!tokens)
        return fail(err, ERR_INVALID, "a page holds no token of KV in FP8; raise --page-tokens");
    config->page.tokens = tokens;
    cache_lay_out_fp8(needs, model->shape.layers, config->page, &config->cache);
    return true;
}

/* ---- The step */

static uint32_t usual_step_tokens(const struct plan_settings *settings, enum device_kind kind)
{
    uint32_t rows = kind == DEVICE_CUDA ? GPU_STEP_TOKENS : CPU_STEP_TOKENS;
    return settings->max_step_tokens ? settings->max_step_tokens
                                     : MAX(rows, settings->max_sequences);
}

static bool choose_limits(const struct plan_settings *settings, uint32_t rows, uint32_t context,
                          struct device_config *config, struct error *err)
{
    uint32_t sequences = settings->max_sequences;
    uint32_t vocab = round_up(config->shape.vocab + settings->max_added_tokens, 64);

    /* Every sequence at full length, and a generous share for the adapters' page lists. */
    const struct cache_shape *cache = &config->cache.shape;
    uint64_t for_spans = (uint64_t)MAX_SPANS * cache->block_pages[CACHE_STATE];
    uint64_t page_ids = sequences * (footprint_pages(cache, rows, context) + for_spans) + (1 << 18);
    if (page_ids > INT32_MAX)
        return fail(err, ERR_INVALID,
                    "%u sequences of %u tokens need too long a page table; lower --max-num-seqs "
                    "or --max-model-len",
                    sequences, context);
    config->limits = (struct step_limits){
        .short_context = config->limits.short_context,
        .rows = rows,
        .sequences = sequences,
        .terms = 4 * sequences + 16,
        .outputs = MAX(sequences, 64),
        .page_ids = (uint32_t)page_ids,
        .adjustments = vocab + 2048 * sequences,
        .bands = (band_count(rows) + sequences) * band_count(MAX_RANK),
        .context = context,
        .vocab = vocab,
    };
    if (config->kind == DEVICE_CUDA && config->shape.experts)
        config->limits.bands = MIN(config->limits.bands, MOST_ROUTED_BANDS);
    return true;
}

/* ---- The pool */

uint64_t memory_plan_tokens(const struct memory_plan *plan, uint64_t pages)
{
    const struct device_config *config = &plan->setup.device;
    uint32_t context = config->limits.context;
    return pages * round_up(context, config->page.tokens) /
           footprint_pages(&config->cache.shape, config->limits.rows, context);
}

static uint64_t fixed_bytes(const struct memory_plan *plan)
{
    return plan->weight_bytes + plan->workspace_bytes + plan->runtime_bytes;
}

/* CPU shards share their exchange, and each is charged a part of it. */
static uint64_t workspace_bytes(const struct device_config *config)
{
    bool shares = config->kind == DEVICE_CPU && config->shards > 1;
    return device_workspace_bytes(config) +
           (shares ? divide_up(device_exchange_bytes(config), config->shards) : 0);
}

/* Lengthens a mixture's steps for when nobody decodes, as far as its workspace stays small beside
 * the weights and beside what is left for the pool. */
static void lengthen_steps(const struct plan_settings *settings, struct memory_plan *plan)
{
    struct device_config *config = &plan->setup.device, longer = *config;
    const struct model_shape *shape = &config->shape;
    if (config->kind != DEVICE_CUDA || !shape->experts || settings->max_step_tokens)
        return;
    uint64_t taken = plan->weight_bytes + plan->runtime_bytes + settings->pool_bytes;
    uint64_t left = plan->budget_bytes - MIN(taken, plan->budget_bytes);
    uint64_t most_bytes = MIN(MAX(GIB, plan->weight_bytes / 32), left / 8);
    uint32_t most_rows =
        MIN(EXPERT_STEP_TOKENS * shape->experts / shape->active_experts, MOST_MIXTURE_STEP_TOKENS);
    struct error ignored = {0};
    while (2 * config->limits.rows <= most_rows &&
           choose_limits(settings, 2 * config->limits.rows, config->limits.context, &longer,
                         &ignored) &&
           workspace_bytes(&longer) <= most_bytes)
        config->limits = longer.limits;
}

static bool refuse_too_large(const struct memory_plan *plan, const struct device_choice *device,
                             const struct plan_settings *settings, uint64_t pool_bytes,
                             struct error *err)
{
    const char *for_weights = plan->setup.device.quantized
                                  ? "use a smaller model or a larger device"
                                  : "use --quantize, a smaller model or a larger device";
    const char *remedy = fixed_bytes(plan) < plan->budget_bytes && settings->pool_bytes
                             ? "lower --pool-size"
                         : plan->weight_bytes + plan->runtime_bytes < plan->budget_bytes
                             ? "lower --max-num-batched-tokens or --max-num-seqs"
                             : for_weights;
    bool on_gpu = device->kind == DEVICE_CUDA;
    return fail(err, ERR_MEMORY,
                "the plan needs %s (weights %s, workspace %s, runtime %s, pool %s), and %s of %s's "
                "%s may be used; %s%s",
                size_text(fixed_bytes(plan) + pool_bytes).text, size_text(plan->weight_bytes).text,
                size_text(plan->workspace_bytes).text, size_text(plan->runtime_bytes).text,
                size_text(pool_bytes).text, size_text(plan->budget_bytes).text, device->name,
                size_text(device->memory_bytes).text, remedy,
                on_gpu && fixed_bytes(plan) + pool_bytes <= device->memory_bytes
                    ? ", or raise --gpu-memory-utilization"
                    : "");
}

static bool size_pool(const struct device_choice *device, const struct plan_settings *settings,
                      struct memory_plan *plan, struct error *err)
{
    const struct page_layout *page = &plan->setup.device.page;
    plan->workspace_bytes = workspace_bytes(&plan->setup.device);
    uint64_t left = plan->budget_bytes - MIN(fixed_bytes(plan), plan->budget_bytes);
    uint64_t wanted = settings->pool_bytes;
    if (!wanted)
        wanted =
            MAX(device->kind == DEVICE_CUDA ? left : MIN(CPU_POOL_BYTES, left / 2), page->bytes);
    if (wanted < page->bytes)
        return fail(err, ERR_INVALID, "a pool of %s holds no page of %s; raise --pool-size",
                    size_text(wanted).text, size_text(page->bytes).text);
    if (wanted > left)
        return refuse_too_large(plan, device, settings, wanted, err);

    /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): choose_page makes a page at least a tile. */
    plan->pool_pages = MIN(wanted / page->bytes, MAX_POOL_PAGES);
    plan->pool_bytes = (uint64_t)plan->pool_pages * page->bytes;
    plan->pool_tokens = memory_plan_tokens(plan, plan->pool_pages);
    uint64_t ceiling_pages = (uint64_t)(settings->adapter_fraction * plan->pool_pages);
    plan->adapter_count = ceiling_pages * page->bytes / plan->adapter_bytes;

    plan->setup.pool_pages = plan->pool_pages;
    if (device->kind == DEVICE_CUDA && !settings->pool_bytes) {
        /* The worker sees what the runtime really took, and gives the pool the rest. */
        plan->setup.pool_pages = MIN((left + plan->runtime_bytes) / page->bytes, MAX_POOL_PAGES);
        plan->setup.budget_bytes = plan->budget_bytes;
    }
    return true;
}

/* A context that was asked for has to fit. The default shrinks until it does, with room beside it
 * for one adapter. */
static bool fit_context(const struct device_choice *device, const struct plan_settings *settings,
                        struct memory_plan *plan, struct error *err)
{
    struct device_config *config = &plan->setup.device;
    struct page_layout page = config->page;
    const struct cache_shape *cache = &config->cache.shape;
    uint32_t context = config->limits.context, rows = config->limits.rows;
    const char *option = plan->setup.budget_bytes ? "--gpu-memory-utilization" : "--pool-size";
    uint32_t fitting = footprint_longest(cache, rows, plan->pool_pages, context);
    if (fitting == 0)
        return fail(err, ERR_MEMORY, "a request needs at least %s, and the pool is %s; raise %s",
                    size_text(footprint_pages(cache, rows, 1) * page.bytes).text,
                    size_text(plan->pool_bytes).text, option);
    if (settings->max_model_len)
        return context <= fitting ||
               fail(err, ERR_MEMORY,
                    "a context of %u tokens needs %s, and the pool's %s hold %u; lower "
                    "--max-model-len or raise %s",
                    context, size_text(footprint_pages(cache, rows, context) * page.bytes).text,
                    size_text(plan->pool_bytes).text, fitting, option);

    uint64_t spare_pages = plan->adapter_count ? plan->adapter_bytes / page.bytes : 0;
    spare_pages = MIN(spare_pages,
                      (plan->pool_pages - footprint_group_pages(cache, CACHE_STATE, rows, 1)) / 2);
    fitting = MAX(footprint_longest(cache, rows, plan->pool_pages - spare_pages, context),
                  MIN(fitting, page.tokens));
    if (context <= fitting)
        return true;
    plan->context_lowered = true;
    /* A shorter page table frees a little workspace, so the pool can only grow. */
    return choose_limits(settings, config->limits.rows, fitting, config, err) &&
           size_pool(device, settings, plan, err);
}

bool memory_plan_make(const struct model_config *model, const struct device_choice *device,
                      const struct plan_settings *settings, struct memory_plan *out,
                      struct error *err)
{
    bool on_gpu = device->kind == DEVICE_CUDA;
    *out = (struct memory_plan){.setup.model = *model};
    struct device_config *config = &out->setup.device;
    config->kind = device->kind;
    config->ordinal = device->ordinal;
    config->shards = MAX(settings->shards, 1);
    uint32_t context = settings->max_model_len ? settings->max_model_len : model->max_positions;
    if ((on_gpu && !model_check_gpu(model, settings->kv_cache_dtype == KV_SETTING_FP8, err)) ||
        !shard_check(model, device->kind, config->shards, err))
        return false;
    uint32_t sharers = MAX(settings->sharers, 1), cores = jobs_core_count();
    config->threads = settings->threads ? settings->threads : MAX(cores / sharers, 1);
    out->setup.polls = on_gpu && config->threads >= CORES_TO_POLL * config->shards;
    config->shape = shard_shape(&model->shape, config->shards);
    config->widest = shard_row_widths(model, config->shards);
    config->quantized = model->quantization.quant.kind != QUANT_NONE;
    config->permutes_inputs = model->quantization.quant.permuted;
    config->limits.short_context = model->short_context;
    config->norm_epsilon = model->norm_epsilon;
    memcpy(config->ropes, model->ropes, sizeof config->ropes);

    if (context > model->max_positions)
        return fail(err, ERR_INVALID,
                    "--max-model-len %u is beyond the model's %u positions; lower it, or extend "
                    "the model with --rope-scaling",
                    context, model->max_positions);
    out->prompt_tokens = usual_step_tokens(settings, config->kind);
    if (!choose_dtypes(model, settings->dtype, config, err) ||
        !choose_fp8_activations(&model->quantization, settings->fp8_activations, config, err) ||
        !choose_page(model, settings->page_tokens, config, err) ||
        !choose_kv_format(model, settings->kv_cache_dtype, config, err) ||
        !choose_limits(settings, out->prompt_tokens, context, config, err))
        return false;

    out->budget_bytes =
        (uint64_t)((on_gpu ? settings->gpu_utilization : 1) * device->memory_bytes) / sharers;
    out->weight_bytes = shard_weight_bytes(model, config->shards, config->weight_dtype);
    out->runtime_bytes = on_gpu ? GPU_RUNTIME_BYTES : 0;
    uint64_t adapter_pages = pack_measure_plain(model, config->page, PLAN_RANK).pages;
    out->adapter_bytes = adapter_pages / config->shards * config->page.bytes;
    lengthen_steps(settings, out);
    return size_pool(device, settings, out, err) && fit_context(device, settings, out, err);
}
