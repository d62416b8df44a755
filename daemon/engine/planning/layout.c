#include "engine/planning/layout.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/os/jobs.h"
#include "base/size.h"
#include "base/text/cstring.h"
#include "model/shard.h"

/* A plan lowers the context until it fits. Below this many tokens, more shards are better. */
#define USEFUL_CONTEXT 4096

struct search {
    const struct model_config *model;
    const struct device_list *devices;
    struct layout_settings wanted;
    struct plan_settings settings;
    uint32_t least_context;
};

/* ---- One device */

static bool check_division(const struct search *search, uint32_t shards, struct error *err)
{
    return shard_check(search->model, search->devices->items->kind, shards, err);
}

static uint64_t share_bytes(const struct device_choice *device)
{
    return device->memory_bytes / device->sharers;
}

static bool plan_slice(const struct search *search, const struct device_choice *device,
                       uint32_t shards, struct memory_plan *plan, struct error *err)
{
    struct plan_settings settings = search->settings;
    settings.shards = shards;
    settings.sharers = device->sharers;
    if (!memory_plan_make(search->model, device, &settings, plan, err))
        return false;
    uint32_t context = plan->setup.device.limits.context;
    return !plan->context_lowered || context >= search->least_context ||
           fail(err, ERR_MEMORY, "%s has room for only %u tokens", device->name, context);
}

/* Copies the devices that hold a slice to `out`, if given. `why_not` is of the largest other. */
static uint32_t find_fitting(const struct search *search, uint32_t shards,
                             struct device_choice *out, struct error *why_not)
{
    uint32_t count = 0;
    uint64_t largest_bytes = 0;
    for (uint32_t i = 0; i < search->devices->count; i++) {
        const struct device_choice *device = &search->devices->items[i];
        struct memory_plan plan;
        struct error problem;
        if (plan_slice(search, device, shards, &plan, &problem)) {
            if (out)
                out[count] = *device;
            count++;
        } else if (share_bytes(device) >= largest_bytes) {
            largest_bytes = share_bytes(device);
            *why_not = problem;
        }
    }
    return count;
}

/* ---- The number of shards */

static uint32_t devices_needed(const struct search *search, uint32_t shards)
{
    return shards * MAX(search->wanted.replicas, 1);
}

static bool shards_fit(const struct search *search, uint32_t shards, struct error *err)
{
    return find_fitting(search, shards, NULL, err) >= devices_needed(search, shards);
}

/* 0 when no number fits. The error is then that of the most that were tried. */
static uint32_t fewest_shards(const struct search *search, struct error *err)
{
    for (uint32_t shards = 1;
         shards <= MAX_SHARDS && devices_needed(search, shards) <= search->devices->count;
         shards++) {
        struct error indivisible, problem;
        if (!check_division(search, shards, &indivisible))
            continue;
        if (shards_fit(search, shards, &problem))
            return shards;
        if (shards == 1)
            *err = problem;
        else if (problem.code == ERR_MEMORY)
            error_set(err, ERR_MEMORY, "", "even as one of %u shards, %s", shards, problem.message);
    }
    return 0;
}

/* Sets `enough` to the fewest shards that leave a useful context, or to 0 if no number does. */
static bool choose_shards(struct search *search, uint32_t *shards, uint32_t *enough,
                          struct error *err)
{
    struct layout_settings wanted = search->wanted;
    uint32_t needed = devices_needed(search, MAX(wanted.shards, 1)), count = search->devices->count;
    if (needed > count)
        return fail(err, ERR_INVALID,
                    "--replicas %u with --num-shard %u takes %u devices, and there %s %u; lower "
                    "one of them, or see --device and CUDA_VISIBLE_DEVICES",
                    MAX(wanted.replicas, 1), MAX(wanted.shards, 1), needed,
                    count == 1 ? "is" : "are", count);

    search->least_context = USEFUL_CONTEXT;
    *shards = *enough = fewest_shards(search, err);
    if (*shards && !wanted.shards)
        return true;
    search->least_context = 0;
    *shards = wanted.shards ? wanted.shards : fewest_shards(search, err);
    return *shards && check_division(search, *shards, err) && shards_fit(search, *shards, err);
}

/* Adds to a refusal how many GPUs like the largest would do, if that is several. */
static bool suggest_shards(struct search search, struct error *err)
{
    const struct device_choice *largest = search.devices->items;
    for (uint32_t i = 1; i < search.devices->count; i++)
        if (share_bytes(&search.devices->items[i]) > share_bytes(largest))
            largest = &search.devices->items[i];
    if (err->code != ERR_MEMORY || largest->kind != DEVICE_CUDA)
        return false;

    search.least_context = USEFUL_CONTEXT;
    struct memory_plan plan;
    struct error ignored, refusal = *err;
    uint32_t shards = 1;
    while (shards <= MAX_SHARDS && !plan_slice(&search, largest, shards, &plan, &ignored))
        shards++;
    if (shards > 1 && shards <= MAX_SHARDS)
        error_set(err, ERR_MEMORY, "", "%s; a replica would fit %u GPUs of %s, as shards",
                  refusal.message, shards, size_text(share_bytes(largest)).text);
    return false;
}

/* ---- The replicas */

/* Its shards have equal pools, so the smallest device sets the size. */
static bool plan_replica(const struct search *search, uint32_t shards, struct replica_plan *replica,
                         struct error *err)
{
    const struct device_choice *devices = replica->devices;
    const struct device_choice *smallest = devices;
    bool shares = devices->sharers > 1;
    struct buffer name = {0};
    buffer_append_text(&name, devices[0].name);
    for (uint32_t shard = 1; shard < shards; shard++) {
        buffer_printf(&name, "+%s", strchr(devices[shard].name, ':') + 1);
        smallest =
            share_bytes(&devices[shard]) < share_bytes(smallest) ? &devices[shard] : smallest;
        shares |= devices[shard].sharers > 1;
    }
    snprintf(replica->name, sizeof replica->name, "%s", buffer_text(&name));
    buffer_free(&name);

    struct memory_plan *plan = &replica->memory;
    if (!plan_slice(search, smallest, shards, plan, err))
        return false;
    plan->setup.device.ordinal = devices->ordinal;
    if (shares) {
        /* A worker that measured the card would count the other workers' memory as its own. */
        plan->setup.pool_pages = plan->pool_pages;
        plan->setup.budget_bytes = 0;
    }
    return true;
}

static void explain(const struct search *search, uint32_t fitting, struct layout *layout)
{
    uint32_t count = search->devices->count, used = layout_device_count(layout);
    uint32_t replicas = layout->replica_count, shards = layout->shard_count;
    if (count == 1)
        return;
    struct buffer text = {0};
    buffer_printf(&text, "%u replica%s", replicas, plural(replicas));
    if (shards > 1)
        buffer_printf(&text, " of %u shards", shards);
    if (search->wanted.shards || search->wanted.replicas)
        buffer_append_text(&text, ", as asked");
    if (!search->wanted.shards)
        buffer_append_text(&text, shards == 1 ? "; the model fits one device"
                                              : "; the model does not fit fewer devices");
    if (fitting < count)
        buffer_printf(&text, "; %u of the %u devices %s too small", count - fitting, count,
                      count - fitting == 1 ? "is" : "are");
    if (used < fitting)
        buffer_printf(&text, "; %u device%s left over", fitting - used, plural(fitting - used));
    snprintf(layout->reason, sizeof layout->reason, "%s", buffer_text(&text));
    buffer_free(&text);
}

static void warn(uint32_t enough, struct layout *layout)
{
    if (enough && enough < layout->shard_count)
        snprintf(layout->warnings[0], sizeof layout->warnings[0],
                 "--num-shard %u splits a model that would fit %u device%s; shards wait for each "
                 "other in every layer, so replicas usually serve more",
                 layout->shard_count, enough, plural(enough));
    for (uint32_t i = 0; i < layout_device_count(layout); i++)
        if (layout->devices[i].sharers > 1 && layout->devices[i].kind == DEVICE_CUDA)
            snprintf(layout->warnings[1], sizeof layout->warnings[1],
                     "--device names cuda:%u more than once, so workers divide its memory and take "
                     "turns on it; this is for testing",
                     layout->devices[i].ordinal);
}

bool layout_choose(const struct model_config *model, struct device_list *devices,
                   struct layout_settings wanted, const struct plan_settings *settings,
                   struct layout *out, struct error *err)
{
    *out = (struct layout){0};
    struct search search = {model, devices, wanted, *settings, .least_context = 0};
    uint32_t workers = devices_needed(&search, MAX(wanted.shards, 1));
    if (devices->items->kind == DEVICE_CPU && devices->count == 1 && workers > 1) {
        if (workers > MAX_DEVICES)
            return fail(err, ERR_INVALID,
                        "--replicas and --num-shard ask for %u workers, and the most is %d",
                        workers, MAX_DEVICES);
        devices_divide_cpu(devices, workers);
    }

    uint32_t shards, enough;
    if (!choose_shards(&search, &shards, &enough, err))
        return suggest_shards(search, err);
    out->devices = xcalloc(devices->count, sizeof *out->devices);
    uint32_t fitting = find_fitting(&search, shards, out->devices, err);
    out->shard_count = shards;
    out->replica_count = wanted.replicas ? wanted.replicas : fitting / shards;
    if (!settings->threads && devices->items->kind == DEVICE_CUDA)
        search.settings.threads = MAX(jobs_core_count() / MAX(out->replica_count, 1), 1);
    out->replicas = xcalloc(out->replica_count, sizeof *out->replicas);
    for (uint32_t i = 0; i < out->replica_count; i++) {
        out->replicas[i].devices = out->devices + (size_t)i * shards;
        if (!plan_replica(&search, shards, &out->replicas[i], err))
            return false;
    }
    explain(&search, fitting, out);
    warn(enough, out);
    return true;
}

void layout_log_warnings(const struct layout *layout)
{
    for (size_t i = 0; i < COUNT_OF(layout->warnings); i++)
        if (*layout->warnings[i])
            log_warning("%s", layout->warnings[i]);
}

void layout_free(struct layout *layout)
{
    free(layout->replicas);
    free(layout->devices);
}
