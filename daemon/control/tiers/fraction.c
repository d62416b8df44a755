#include "control/tiers/fraction.h"

#include <stdio.h>
#include <stdlib.h>

#include "api/admin/answers.h"
#include "base/log.h"
#include "control/tiers/placement.h"
#include "control/waiting.h"
#include "engine/scheduler/orders.h"

#define MOST_NAMED_UNFIT 5

/* No adapter's name holds '@'. */
#define SETTING_CLAIM "@" SETTING_ADAPTER_MEMORY_FRACTION

/* Under a claim, so that of two changes at once the later is also the one recorded. */
bool fraction_save(struct admin *admin, struct error *err)
{
    if (!name_claim(admin, SETTING_CLAIM, DEFAULT_TIMEOUT_US, err))
        return false;
    struct engine_status status;
    replicas_status(admin->service->replicas, &status);
    char text[32];
    snprintf(text, sizeof text, "%.15g", status.adapter_fraction);
    bool ok =
        catalog_set_setting(admin->service->catalog, SETTING_ADAPTER_MEMORY_FRACTION, text, err);
    name_give_up(admin, SETTING_CLAIM);
    return ok;
}

bool fraction_restore(struct admin *admin, struct error *err)
{
    char *text = catalog_setting(admin->service->catalog, SETTING_ADAPTER_MEMORY_FRACTION);
    if (!text)
        return true;
    struct engine_command command = {ENGINE_SET_FRACTION, .fraction = strtod(text, NULL)};
    log_info("the adapter memory fraction is %s, as it was last set", text);
    free(text);
    return command_run(admin, command, err);
}

/* ---- The preview */

static int longest_idle_first(const void *left, const void *right)
{
    const struct resident_status *a = left, *b = right;
    return (a->idle_us < b->idle_us) - (a->idle_us > b->idle_us);
}

/* Summed over the replicas. */
struct preview {
    bool refused;
    uint64_t ceiling_bytes, in_use_bytes;
    uint64_t evicted, evicted_busy, evicted_bytes;
};

static uint64_t ceiling_of(const struct service *service, const struct memory_status *memory,
                           double fraction)
{
    uint64_t page_bytes = page_group_bytes(service->base.page);
    return page_bytes * ceiling_pages(fraction, memory->pool_bytes / page_bytes);
}

/* The evictions are an estimate: the engine also weighs how often each was used. */
static void add_replica(const struct service *service, struct engine *engine, double fraction,
                        struct preview *preview)
{
    struct memory_status memory = engine_memory(engine);
    uint64_t ceiling_bytes = ceiling_of(service, &memory, fraction);
    preview->refused |= ceiling_bytes < memory.pinned_bytes;
    preview->ceiling_bytes += ceiling_bytes;

    size_t count;
    struct resident_status *residents = engine_list_residents(engine, &count);
    qsort(residents, count, sizeof *residents, longest_idle_first);
    uint64_t evicted_bytes = 0;
    for (const struct resident_status *resident = residents; resident < residents + count;
         resident++) {
        if (resident->pinned || resident->state == RESIDENT_WANTED)
            continue;
        preview->in_use_bytes += resident->leases ? resident->size_bytes : 0;
        if (memory.adapter_bytes > ceiling_bytes + evicted_bytes) {
            preview->evicted++;
            preview->evicted_busy += resident->leases > 0;
            evicted_bytes += resident->size_bytes;
        }
    }
    free(residents);
    preview->evicted_bytes += evicted_bytes;
}

static void note_unfit(const struct service *service, const struct adapter_row *row,
                       const struct memory_status *memory, json_t *unfit)
{
    if (!row || row->needs_rebase || version_has_room(service, row->content, memory))
        return;
    json_t *names = json_object_get(unfit, "first");
    if (json_array_size(names) < MOST_NAMED_UNFIT)
        json_array_append_new(names, json_sprintf("%s@%u", row->name, row->number));
    put_count(unfit, "versions", json_integer_value(json_object_get(unfit, "versions")) + 1);
}

/* The live versions and canaries whose requests would be refused, as they don't fit beside pins. */
static json_t *find_unfit(const struct service *service, double fraction)
{
    struct memory_status memory = replicas_largest_pool(service->replicas);
    memory.ceiling_bytes = ceiling_of(service, &memory, fraction);
    json_t *unfit = json_pack("{s:i, s:[]}", "versions", 0, "first");
    struct adapter_list list = catalog_list(service->catalog, NULL);
    for (const struct adapter_row *row = list.rows; row < list.rows + list.count; row++) {
        if (!row->live || row->disabled)
            continue;
        note_unfit(service, row, &memory, unfit);
        struct adapter_list versions = {0};
        if (row->canary && catalog_versions(service->catalog, row->name, &versions, NULL))
            note_unfit(service, adapter_list_find(&versions, row->canary), &memory, unfit);
        adapter_list_free(&versions);
    }
    adapter_list_free(&list);
    return unfit;
}

json_t *answer_fraction(const struct call *call, struct error *err)
{
    struct replicas *replicas = call->service->replicas;
    struct engine_status status;
    replicas_status(replicas, &status);
    double fraction = status.adapter_fraction;
    if (!json_read_number(call->arguments, "value", 0, 1, &fraction, err))
        return NULL;
    struct preview preview = {0};
    for (uint32_t i = 0; i < replicas_count(replicas); i++)
        add_replica(call->service, replicas_engine(replicas, i), fraction, &preview);

    json_t *reply = json_pack("{s:f, s:f, s:b}", "value", fraction, "current",
                              status.adapter_fraction, "allowed", !preview.refused);
    put_count(reply, "pool", status.memory.pool_bytes);
    put_count(reply, "ceiling", preview.ceiling_bytes);
    put_count(reply, "adapters", status.memory.adapter_bytes);
    put_count(reply, "pinned", status.memory.pinned_bytes);
    put_count(reply, "in_use", preview.in_use_bytes);
    put(reply, "evicts",
        json_pack("{s:I, s:I, s:I}", "adapters", (json_int_t)preview.evicted, "in_use",
                  (json_int_t)preview.evicted_busy, "bytes", (json_int_t)preview.evicted_bytes));
    put(reply, "unfit", find_unfit(call->service, fraction));
    return reply;
}

/* ---- The change */

/* Pools can differ, so one replica may refuse what the others have taken. They then go back. */
static bool set_everywhere(struct admin *admin, struct engine_command command, struct error *err)
{
    struct engine_status before;
    replicas_status(admin->service->replicas, &before);
    if (command_run(admin, command, err))
        return true;
    struct error ignored;
    command.fraction = before.adapter_fraction;
    if (err->code == ERR_CONFLICT && admin->service->layout.replica_count > 1)
        command_run(admin, command, &ignored);
    return false;
}

json_t *answer_set_fraction(const struct call *call, struct error *err)
{
    struct engine_command command = {ENGINE_SET_FRACTION, .fraction = -1,
                                     .timeout_us = call->timeout_us};
    if (!json_read_number(call->arguments, "value", 0, 1, &command.fraction, err))
        return NULL;
    if (command.fraction < 0) {
        error_set(err, ERR_INVALID, "value", "value is required: a number from 0 to 1");
        return NULL;
    }
    /* After a timeout the fraction is in force all the same. */
    bool done = set_everywhere(call->admin, command, err);
    bool saved = (done || err->code == ERR_TIMEOUT) && fraction_save(call->admin, err);
    return done && saved ? answer_fraction(call, err) : NULL;
}
