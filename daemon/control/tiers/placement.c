#include "control/tiers/placement.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MOST_NAMED_REPLICAS 4

const char *const tier_names[] = {"disk", "host", "device"};

const char *const state_names[] = {
    [STATE_FAILED] = "failed",
    [STATE_LOADING] = "loading",
    [STATE_WAITING] = "waiting",
    [STATE_EVICTING] = "evicting",
    [STATE_NEEDS_REBASE] = "needs-rebase",
    [STATE_DISABLED] = "disabled",
    [STATE_NOT_LIVE] = "not-live",
    [STATE_CANARY] = "canary",
    [STATE_PINNED] = "pinned",
};

static void mark(struct placement *placement, enum adapter_state_bit state, bool holds)
{
    placement->states |= (unsigned)holds << state;
}

enum adapter_state_bit placement_state(const struct placement *placement)
{
    return __builtin_ctz(placement->states | 1u << STATE_COUNT);
}

json_t *placement_state_json(const struct placement *placement)
{
    return placement->states ? json_string(state_names[placement_state(placement)]) : json_null();
}

struct replica_names replica_names(const struct tiers *tiers, uint64_t which)
{
    struct buffer list = {0};
    int count = __builtin_popcountll(which);
    int named = count > MOST_NAMED_REPLICAS ? MOST_NAMED_REPLICAS - 1 : count;
    for (int i = 0; i < named; i++, which &= which - 1) {
        if (i > 0)
            buffer_append_text(&list, i + 1 == count ? " and " : ", ");
        buffer_append_text(&list, tiers->layout->replicas[__builtin_ctzll(which)].name);
    }
    if (named < count)
        buffer_printf(&list, " and %d more", count - named);
    struct replica_names names;
    snprintf(names.text, sizeof names.text, "%s", buffer_text(&list));
    buffer_free(&list);
    return names;
}

json_t *replica_names_json(const struct tiers *tiers, uint64_t which)
{
    json_t *names = json_array();
    for (; which; which &= which - 1)
        json_array_append_new(names,
                              json_string(tiers->layout->replicas[__builtin_ctzll(which)].name));
    return names;
}

static void add_devices(struct placement *placement, const struct resident_status *resident)
{
    const uint64_t *in = resident->replicas;
    memcpy(placement->replicas, in, sizeof placement->replicas);
    if (resident_is_on_device(resident))
        placement->tier = TIER_DEVICE;
    if (in[RESIDENT_COPYING])
        placement->stage = SWAP_HOST_TO_DEVICE;
    mark(placement, STATE_LOADING, in[RESIDENT_READING] || in[RESIDENT_COPYING]);
    mark(placement, STATE_WAITING, in[RESIDENT_WANTED]);
    mark(placement, STATE_EVICTING, resident->state == RESIDENT_DRAINING);
    placement->running = resident->leases;
    placement->waiting = resident->waiting;
    placement->idle_us = resident->idle_us;
}

/* `resident` is NULL when no engine knows the version. */
static struct placement place(const struct content *content, struct host_status host,
                              const struct resident_status *resident)
{
    struct placement placement = {
        .tier = host.state == HOST_RESIDENT ? TIER_HOST : TIER_DISK,
        .stage = SWAP_DISK_TO_HOST,
        .progress = -1,
        .last_read_us = -1,
        .last_swap_us = -1,
    };
    if (host.state == HOST_WAITING || host.state == HOST_LOADING) {
        mark(&placement, STATE_LOADING, true);
        placement.progress = (double)host.loaded_bytes / (double)content->size_bytes;
    }
    mark(&placement, STATE_FAILED, host.failed);
    if (resident)
        add_devices(&placement, resident);
    return placement;
}

static void add_times(struct placement *placement, struct history *history,
                      const struct content *content)
{
    placement->last_read_us = history_last_swap_us(history, content, SWAP_DISK_TO_HOST);
    placement->last_swap_us = history_last_swap_us(history, content, SWAP_HOST_TO_DEVICE);
}

struct placement placement_of(const struct tiers *tiers, const struct content *content)
{
    struct resident_status resident;
    bool known = replicas_find_resident(tiers->replicas, &content->digest, &resident);
    struct placement placement =
        place(content, host_cache_status(tiers->host_cache, content), known ? &resident : NULL);
    add_times(&placement, tiers->history, content);
    return placement;
}

bool version_has_room(const struct tiers *tiers, const struct content *content,
                      const struct memory_status *memory)
{
    struct resident_status resident;
    return memory->pinned_bytes + content->size_bytes <= memory->ceiling_bytes ||
           (memory->pinned_bytes >= content->size_bytes &&
            replicas_find_resident(tiers->replicas, &content->digest, &resident) &&
            resident.pinned);
}

struct survey survey_take(const struct tiers *tiers)
{
    struct survey survey = {.tiers = tiers};
    survey.residents = replicas_list_residents(tiers->replicas, &survey.count);
    for (size_t i = 0; i < survey.count; i++)
        table_put(&survey.by_digest, &survey.residents[i].digest, sizeof(struct digest),
                  &survey.residents[i]);
    size_t count;
    survey.cached = host_cache_list(tiers->host_cache, &count);
    for (size_t i = 0; i < count; i++)
        table_put(&survey.cached_by_digest, &survey.cached[i].digest, sizeof(struct digest),
                  &survey.cached[i].status);
    return survey;
}

void survey_free(struct survey *survey)
{
    table_free(&survey->by_digest);
    free(survey->residents);
    table_free(&survey->cached_by_digest);
    free(survey->cached);
}

struct placement survey_glance(const struct survey *survey, const struct adapter_row *row)
{
    struct placement placement = {.progress = -1, .last_read_us = -1, .last_swap_us = -1};
    if (!row->needs_rebase) {
        const struct digest *digest = &row->content->digest;
        const struct host_status *host =
            table_get(&survey->cached_by_digest, digest, sizeof *digest);
        placement = place(row->content, host ? *host : (struct host_status){.state = HOST_ABSENT},
                          table_get(&survey->by_digest, digest, sizeof *digest));
    }
    bool is_live = row->number == row->live;
    mark(&placement, STATE_NEEDS_REBASE, row->needs_rebase);
    mark(&placement, STATE_DISABLED, row->disabled);
    mark(&placement, STATE_NOT_LIVE, !row->live);
    mark(&placement, STATE_CANARY, row->canary && (is_live || row->number == row->canary));
    mark(&placement, STATE_PINNED, row->pinned && is_live);
    return placement;
}

struct placement survey_place(const struct survey *survey, const struct adapter_row *row)
{
    struct placement placement = survey_glance(survey, row);
    if (!row->needs_rebase)
        add_times(&placement, survey->tiers->history, row->content);
    return placement;
}
