#include "app/plan_cache.h"

#include "base/size.h"
#include "base/text/cstring.h"
#include "engine/scheduler/memory/footprint.h"
#include "engine/status.h"
#include "model/cache_need.h"

struct request_cost {
    uint32_t layers[CACHE_GROUPS];
    uint64_t bytes[CACHE_GROUPS];
    uint64_t total_bytes;
    uint64_t full_kv_bytes; /* if every layer with KV kept all of it */
};

static struct request_cost cost_of(const struct memory_plan *plan)
{
    const struct device_config *config = &plan->setup.device;
    struct request_cost cost = {0};
    uint64_t blocks = divide_up(config->limits.context, config->page.tokens);
    for (uint32_t i = 0; i < config->shape.layers; i++) {
        const struct cache_layer *layer = &config->cache.layers[i];
        cost.layers[layer->group]++;
        cost.full_kv_bytes += blocks * cache_layer_bytes(layer);
    }
    for (int group = 0; group < CACHE_GROUPS; group++) {
        cost.bytes[group] =
            config->page.bytes * footprint_group_pages(&config->cache.shape, group,
                                                       config->limits.rows, config->limits.context);
        cost.total_bytes += cost.bytes[group];
    }
    return cost;
}

void plan_cache_put_json(json_t *report, const struct memory_plan *plan)
{
    const struct device_config *config = &plan->setup.device;
    const struct cache_shape *shape = &config->cache.shape;
    struct request_cost cost = cost_of(plan);
    json_t *groups = json_array();
    for (int group = 0; group < CACHE_GROUPS; group++) {
        if (!cost.layers[group])
            continue;
        json_t *entry = json_pack("{s:s}", "group", cache_group_name(group));
        json_put_count(entry, "layers", cost.layers[group]);
        if (group == CACHE_WINDOW)
            json_put_count(entry, "window", shape->window);
        json_put_count(entry, "block_bytes",
                       (uint64_t)shape->block_pages[group] * config->page.bytes);
        json_put_count(entry, "request_bytes", cost.bytes[group]);
        json_array_append_new(groups, entry);
    }
    json_put(report, "kv_cache_dtype", json_string(cache_dtype_name(&config->cache, config->page)));
    json_put(report, "cache_groups", groups);
    json_put_count(report, "request_bytes", cost.total_bytes);
    json_put_count(report, "full_kv_bytes", cost.full_kv_bytes);
}

void plan_cache_write(struct buffer *out, const struct memory_plan *plan)
{
    static const char *const names[] = {
        [CACHE_FULL] = "full KV", [CACHE_WINDOW] = "window", [CACHE_STATE] = "state"};
    const struct device_config *config = &plan->setup.device;
    struct request_cost cost = cost_of(plan);
    if (cost.layers[CACHE_FULL] == config->shape.layers)
        return;
    buffer_printf(out, "A request of %u tokens takes at most %s", config->limits.context,
                  size_text(cost.total_bytes).text);
    if (cost.layers[CACHE_WINDOW] && cost.total_bytes < cost.full_kv_bytes)
        buffer_printf(out, ", %u%% of the %s that full KV would",
                      (unsigned)divide_up(100 * cost.total_bytes, cost.full_kv_bytes),
                      size_text(cost.full_kv_bytes).text);
    buffer_append_text(out, ":\n");
    for (int group = 0; group < CACHE_GROUPS; group++) {
        if (!cost.layers[group])
            continue;
        buffer_printf(out, "  %-9s  %10s  %u layer%s", names[group],
                      size_text(cost.bytes[group]).text, cost.layers[group],
                      plural(cost.layers[group]));
        if (group == CACHE_WINDOW)
            buffer_printf(out, ", for the last %u tokens and a step", config->cache.shape.window);
        if (group == CACHE_STATE)
            buffer_printf(out, ", in %d states of %s; most of the time it holds one", MOST_STATES,
                          size_text(cost.bytes[group] / MOST_STATES).text);
        buffer_append_byte(out, '\n');
    }
    buffer_append_byte(out, '\n');
}
