#include "app/plan_command.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "app/model_source.h"
#include "app/plan_cache.h"
#include "base/json/json.h"
#include "base/memory.h"
#include "base/size.h"
#include "base/text/utf8.h"
#include "engine/planning/layout.h"
#include "formats/checkpoint.h"
#include "model/config/config.h"

static uint64_t parameter_count(const struct model_config *model)
{
    uint64_t count = 0;
    for (uint32_t module = 0; module < module_count(&model->shape); module++) {
        struct module_info info = model_module(model, module);
        if (info.kind != MODULE_ABSENT && !(module == MODULE_HEAD && model->tied_head))
            count += (uint64_t)info.outputs * (MAX(info.inputs, 1) + info.has_bias);
    }
    return count;
}

/* What the replicas hold together. A request has to fit the smallest. */
struct capacity {
    uint64_t tokens, adapters;
    uint32_t context;
};

static struct capacity capacity_of(const struct layout *layout)
{
    struct capacity sum = {.context = UINT32_MAX};
    for (uint32_t i = 0; i < layout->replica_count; i++) {
        const struct memory_plan *plan = &layout->replicas[i].memory;
        sum.tokens += plan->pool_tokens;
        sum.adapters += plan->adapter_count;
        sum.context = MIN(sum.context, plan->setup.device.limits.context);
    }
    return sum;
}

/* ---- JSON */

struct figure {
    const char *key;
    uint64_t value;
};

static void put_figures(json_t *object, const struct figure *figures, size_t count)
{
    for (size_t i = 0; i < count; i++)
        json_object_set_new(object, figures[i].key, json_integer((json_int_t)figures[i].value));
}

static json_t *device_json(const struct replica_plan *replica, uint32_t shard)
{
    const struct memory_plan *plan = &replica->memory;
    const struct figure figures[] = {
        {"shard", shard},
        {"device_memory", replica->devices[shard].memory_bytes},
        {"budget", plan->budget_bytes},
        {"weights", plan->weight_bytes},
        {"workspace", plan->workspace_bytes},
        {"runtime", plan->runtime_bytes},
        {"pool", plan->pool_bytes},
        {"pages", plan->pool_pages},
        {"tokens", plan->pool_tokens},
        {"adapters", plan->adapter_count},
    };
    json_t *device =
        json_pack("{s:s, s:s}", "device", replica->devices[shard].name, "replica", replica->name);
    put_figures(device, figures, COUNT_OF(figures));
    return device;
}

/* The first device's figures are at the top level too. */
static json_t *plan_json(const struct options *options, const struct model_config *model,
                         const struct layout *layout)
{
    const struct memory_plan *plan = &layout->replicas->memory;
    const struct device_config *config = &plan->setup.device;
    struct capacity total = capacity_of(layout);
    const struct figure figures[] = {
        {"parameters", parameter_count(model)},
        {"devices", layout_device_count(layout)},
        {"replicas", layout->replica_count},
        {"shards", layout->shard_count},
        {"page_bytes", config->page.bytes},
        {"page_tokens", config->page.tokens},
        {"total_tokens", total.tokens},
        {"adapter_rank", PLAN_RANK},
        {"adapter_bytes", plan->adapter_bytes},
        {"total_adapters", total.adapters},
        {"max_model_len", total.context},
        {"model_positions", model->max_positions},
        {"max_num_seqs", config->limits.sequences},
        {"max_num_batched_tokens", config->limits.rows},
    };
    json_t *report = json_pack(
        "{s:o, s:s, s:s, s:s, s:s, s:f}", "model", json_text(options->model), "family",
        model->family, "quantization", quant_type_name(model->quantization.quant.kind), "dtype",
        dtype_name(config->page.dtype), "weight_dtype", dtype_name(config->weight_dtype),
        "adapter_memory_fraction", options->plan.adapter_fraction);
    json_object_set_new(report, "fp8_activations", json_boolean(config->fp8_activations));
    json_object_update_new(report, device_json(layout->replicas, 0));
    json_object_del(report, "replica");
    json_object_del(report, "shard");
    put_figures(report, figures, COUNT_OF(figures));
    plan_cache_put_json(report, plan);
    json_t *devices = json_array();
    for (uint32_t i = 0; i < layout->replica_count; i++)
        for (uint32_t shard = 0; shard < layout->shard_count; shard++)
            json_array_append_new(devices, device_json(&layout->replicas[i], shard));
    json_object_set_new(report, "layout", devices);
    return report;
}

/* ---- Text */

static void write_header(struct buffer *out, const struct options *options,
                         const struct model_config *model, const struct layout *layout)
{
    uint64_t parameters = parameter_count(model);
    bool billions = parameters >= 1000000000;
    buffer_append_text(out, "Model   ");
    utf8_append_escaped(out, options->model, strlen(options->model));
    buffer_printf(out, " (%s, %.*f%s parameters)\n", model->family, billions ? 2 : 1,
                  (double)parameters / (billions ? 1e9 : 1e6), billions ? "B" : "M");
    if (*layout->reason)
        buffer_printf(out, "Layout  %s\n", layout->reason);
}

static void write_devices(struct buffer *out, const struct device_choice *devices, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++) {
        buffer_printf(out, "Device  %s (", devices[i].name);
        utf8_append_escaped(out, devices[i].description, strlen(devices[i].description));
        buffer_printf(out, "), %s\n", size_text(devices[i].memory_bytes).text);
    }
    buffer_append_text(out, count > 1 ? "\nOn each:\n" : "\n");
}

static void write_memory(struct buffer *out, const struct memory_plan *plan)
{
    const struct device_config *config = &plan->setup.device;
    enum quant_type quant = plan->setup.model.quantization.quant.kind;
    buffer_printf(out, "  weights    %10s  in ", size_text(plan->weight_bytes).text);
    if (quant != QUANT_NONE)
        buffer_printf(out, "%s and ", quant_type_name(quant));
    buffer_printf(out, "%s%s\n", dtype_name(config->weight_dtype),
                  config->fp8_activations ? ", with FP8 activations where the device takes them"
                                          : "");
    buffer_printf(out, "  workspace  %10s  for steps of %u tokens and %u sequences\n",
                  size_text(plan->workspace_bytes).text, config->limits.rows,
                  config->limits.sequences);
    if (plan->runtime_bytes)
        buffer_printf(out, "  runtime    %10s  allowed for CUDA; the pool gets what it leaves\n",
                      size_text(plan->runtime_bytes).text);
    buffer_printf(out, "  pool       %10s  %u pages of %s, ", size_text(plan->pool_bytes).text,
                  plan->pool_pages, size_text(config->page.bytes).text);
    const uint32_t *block_pages = config->cache.shape.block_pages;
    uint32_t together = block_pages[block_pages[CACHE_FULL] ? CACHE_FULL : CACHE_WINDOW];
    if (together > 1)
        buffer_printf(out, "%u of which hold ", together);
    else
        buffer_append_text(out, "each ");
    buffer_printf(out, "%u tokens of KV in %s\n", config->page.tokens,
                  cache_dtype_name(&config->cache, config->page));
    uint64_t total =
        plan->weight_bytes + plan->workspace_bytes + plan->runtime_bytes + plan->pool_bytes;
    buffer_printf(out, "  total      %10s  of %s allowed\n\n", size_text(total).text,
                  size_text(plan->budget_bytes).text);
}

static void write_capacity(struct buffer *out, const struct options *options,
                           const struct memory_plan *plan)
{
    struct page_layout page = plan->setup.device.page;
    uint64_t adapter_pages = plan->adapter_count * (plan->adapter_bytes / page.bytes);
    buffer_printf(out, "The pool holds %" PRIu64 " tokens with no adapter loaded,\n",
                  plan->pool_tokens);
    buffer_printf(
        out,
        "or %u rank-%d adapters of %s beside %" PRIu64 " tokens (--adapter-memory-fraction %g).\n",
        plan->adapter_count, PLAN_RANK, size_text(plan->adapter_bytes).text,
        memory_plan_tokens(plan, plan->pool_pages - adapter_pages), options->plan.adapter_fraction);
}

/* Neighbours with equal figures share a block. */
static void write_replicas(struct buffer *out, const struct options *options,
                           const struct layout *layout)
{
    for (uint32_t first = 0, end = 0; first < layout->replica_count; first = end) {
        const struct replica_plan *replica = &layout->replicas[first];
        while (end < layout->replica_count &&
               layout->replicas[end].memory.budget_bytes == replica->memory.budget_bytes)
            end++;
        buffer_append_text(out, first ? "\n" : "");
        write_devices(out, replica->devices, (end - first) * layout->shard_count);
        write_memory(out, &replica->memory);
        plan_cache_write(out, &replica->memory);
        write_capacity(out, options, &replica->memory);
    }
}

static void write_totals(struct buffer *out, const struct options *options,
                         const struct model_config *model, const struct layout *layout)
{
    struct capacity total = capacity_of(layout);
    if (layout->replica_count > 1)
        buffer_printf(out, "The %u replicas hold %" PRIu64 " tokens or %" PRIu64 " adapters.\n",
                      layout->replica_count, total.tokens, total.adapters);
    buffer_printf(out, "A request can have %u tokens", total.context);
    if (total.context < model->max_positions && !options->plan.max_model_len)
        buffer_printf(out, "; the model's %u don't fit the pool", model->max_positions);
    buffer_append_text(out, ".\n");
}

/* ---- The command */

/* Only the tensors say which projections a quantizer left out, so they are read if they are on this
 * machine. */
static bool read_model(const struct options *options, const char *folder,
                       struct model_config *model, struct error *err)
{
    if (!model_config_read(folder, options->rope_scaling, model, err) ||
        !model_config_quantize(model, options->quantize, err))
        return false;
    if (model->quantization.packing == PACKING_NONE || options->load_format == LOAD_DUMMY)
        return true;
    struct error problem;
    struct checkpoint *checkpoint = checkpoint_open(folder, model, &problem);
    if (!checkpoint && problem.code != ERR_NOT_FOUND)
        return fail(err, problem.code, "%s", problem.message);
    if (checkpoint)
        *model = *checkpoint_model(checkpoint);
    checkpoint_close(checkpoint);
    return true;
}

/* A plan for GPUs that are not here has as many as --devices says, or else as many as the layout's
 * options need. */
static bool list_devices(const struct options *options, struct device_list *devices,
                         struct error *err)
{
    uint64_t memory_bytes = options->device_memory_bytes;
    if (memory_bytes ? !devices_imagine(options->device, memory_bytes, devices, err)
                     : !devices_choose(options->device, devices, err))
        return false;
    if (options->devices)
        devices_repeat(devices, options->devices);
    else if (memory_bytes && devices->count == 1 && devices->items->kind == DEVICE_CUDA)
        devices_repeat(devices, MAX(options->layout.replicas, 1) * MAX(options->layout.shards, 1));
    return true;
}

static void print_plan(const struct options *options, const struct model_config *model,
                       const struct layout *layout)
{
    struct buffer out = {0};
    if (options->json) {
        json_t *report = plan_json(options, model, layout);
        json_append(&out, report);
        buffer_append_byte(&out, '\n');
        json_decref(report);
    } else {
        write_header(&out, options, model, layout);
        write_replicas(&out, options, layout);
        write_totals(&out, options, model, layout);
    }
    fputs(buffer_text(&out), stdout);
    buffer_free(&out);
}

bool plan_command_run(const struct options *options, struct error *err)
{
    struct model_source source = {.text = options->model, .select = hub_select_config};
    struct hub_snapshot snapshot;
    struct model_config model;
    struct device_list devices;
    struct layout layout = {0};
    bool ok = list_devices(options, &devices, err) && model_source_locate(source, &snapshot, err) &&
              read_model(options, snapshot.folder, &model, err) &&
              layout_choose(&model, &devices, options->layout, &options->plan, &layout, err);
    if (ok) {
        layout_log_warnings(&layout);
        print_plan(options, &model, &layout);
    }
    layout_free(&layout);
    free(devices.items);
    return ok;
}
