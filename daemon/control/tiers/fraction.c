#include "control/tiers/fraction.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"
#include "control/state.h"
#include "control/tiers/placement.h"
#include "control/waiting.h"
#include "engine/scheduler/orders.h"

/* No adapter's name has an '@', so this claim is never an adapter's. */
#define SETTING_CLAIM "@" SETTING_ADAPTER_MEMORY_FRACTION

/* Under a claim, so that of two changes at once the later is also the one recorded. */
bool fraction_save(struct control *control, struct error *err)
{
    if (!name_claim(control, SETTING_CLAIM, DEFAULT_TIMEOUT_US, err))
        return false;
    struct engine_status status;
    replicas_status(control->tiers.replicas, &status);
    char text[32];
    snprintf(text, sizeof text, "%.15g", status.adapter_fraction);
    bool ok = catalog_set_setting(control->catalog, SETTING_ADAPTER_MEMORY_FRACTION, text, err);
    name_give_up(control, SETTING_CLAIM);
    return ok;
}

bool fraction_restore(struct control *control, struct error *err)
{
    char *text = catalog_setting(control->catalog, SETTING_ADAPTER_MEMORY_FRACTION);
    if (!text)
        return true;
    struct engine_command command = {ENGINE_SET_FRACTION, .fraction = strtod(text, NULL)};
    log_info("the adapter memory fraction is %s, as it was last set", text);
    free(text);
    return command_run(control, command, err);
}

/* ---- The preview */

static int longest_idle_first(const void *left, const void *right)
{
    const struct resident_status *a = left, *b = right;
    return (a->idle_us < b->idle_us) - (a->idle_us > b->idle_us);
}

static uint64_t ceiling_of(const struct control *control, const struct memory_status *memory,
                           double fraction)
{
    uint64_t page_bytes =
        page_group_bytes(control->tiers.layout->replicas->memory.setup.device.page);
    return page_bytes * ceiling_pages(fraction, memory->pool_bytes / page_bytes);
}

/* The evictions are an estimate: the engine also weighs how often each was used. */
static void add_replica(const struct control *control, struct engine *engine, double fraction,
                        struct fraction_preview *preview)
{
    struct memory_status memory = engine_memory(engine);
    uint64_t ceiling_bytes = ceiling_of(control, &memory, fraction);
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

static void note_unfit(const struct control *control, const struct adapter_row *row,
                       const struct memory_status *memory, struct fraction_preview *preview)
{
    if (!row || row->needs_rebase || version_has_room(&control->tiers, row->content, memory))
        return;
    if (preview->unfit_count < MOST_NAMED_UNFIT)
        snprintf(preview->unfit[preview->unfit_count], sizeof *preview->unfit, "%s@%u", row->name,
                 row->number);
    preview->unfit_count++;
}

static void find_unfit(const struct control *control, double fraction,
                       struct fraction_preview *preview)
{
    struct memory_status memory = replicas_largest_pool(control->tiers.replicas);
    memory.ceiling_bytes = ceiling_of(control, &memory, fraction);
    struct adapter_list list = catalog_list(control->catalog, NULL);
    for (const struct adapter_row *row = list.rows; row < list.rows + list.count; row++) {
        if (!row->live || row->disabled)
            continue;
        note_unfit(control, row, &memory, preview);
        struct adapter_list versions = {0};
        if (row->canary && catalog_versions(control->catalog, row->name, &versions, NULL))
            note_unfit(control, adapter_list_find(&versions, row->canary), &memory, preview);
        adapter_list_free(&versions);
    }
    adapter_list_free(&list);
}

struct fraction_preview fraction_preview(const struct control *control, double fraction)
{
    struct replicas *replicas = control->tiers.replicas;
    struct fraction_preview preview = {0};
    for (uint32_t i = 0; i < replicas_count(replicas); i++)
        add_replica(control, replicas_engine(replicas, i), fraction, &preview);
    find_unfit(control, fraction, &preview);
    return preview;
}

/* ---- The change */

/* Pools can differ, so one replica may refuse what the others have taken. They then go back. */
static bool set_everywhere(struct control *control, struct engine_command command,
                           struct error *err)
{
    struct engine_status before;
    replicas_status(control->tiers.replicas, &before);
    if (command_run(control, command, err))
        return true;
    struct error ignored;
    command.fraction = before.adapter_fraction;
    if (err->code == ERR_CONFLICT && control->tiers.layout->replica_count > 1)
        command_run(control, command, &ignored);
    return false;
}

bool fraction_set(struct control *control, double fraction, int64_t timeout_us, struct error *err)
{
    struct engine_command command = {ENGINE_SET_FRACTION, .fraction = fraction,
                                     .timeout_us = timeout_us};
    bool done = set_everywhere(control, command, err);
    bool saved = (done || err->code == ERR_TIMEOUT) && fraction_save(control, err);
    return done && saved;
}
