/* details.c - one adapter with its versions, and the whole catalog as a manifest. */
#include <stdlib.h>
#include <string.h>

#include "adapters/catalog/retention.h"
#include "api/access/keys.h"
#include "api/admin/answers.h"
#include "base/memory.h"
#include "control/canaries/watch.h"
#include "control/reports/traffic.h"
#include "control/tiers/placement.h"
#include "formats/head/folder.h"

#define MANIFEST_FORMAT 2

/* ---- One adapter */

static json_t *mean_ms(uint64_t total_us, uint64_t count)
{
    return json_milliseconds(count ? (int64_t)(total_us / count) : -1);
}

static void put_usage(json_t *object, struct usage usage)
{
    json_put_count(object, "requests", usage.requests);
    json_put_count(object, "errors", usage.errors);
    json_put_count(object, "prompt_tokens", usage.prompt_tokens);
    json_put_count(object, "output_tokens", usage.output_tokens);
    json_put(object, "mean_first_token_ms",
             mean_ms(usage.first_token_us, usage.requests - usage.errors));
    json_put(object, "mean_duration_ms", mean_ms(usage.duration_us, usage.requests - usage.errors));
    json_put(object, "last_used_ms",
             usage.last_used_ms ? json_integer(usage.last_used_ms) : json_null());
}

static void put_placement(json_t *object, const struct survey *survey,
                          const struct adapter_row *row)
{
    struct placement placement = survey_place(survey, row);
    json_put(object, "digest", json_string(digest_text(&row->content->digest).text));
    json_put(object, "task", json_string(task_names[row->content->head.task]));
    json_put_count(object, "rank", row->content->rank);
    json_put_count(object, "bytes", row->content->size_bytes);
    json_put(object, "tier", json_string(tier_names[placement.tier]));
    json_put(object, "replicas", replica_names_json(survey->tiers, placement_holders(&placement)));
    json_put(object, "state", placement_state_json(&placement));
    json_put_count(object, "running", placement.running);
    json_put_count(object, "waiting", placement.waiting);
    json_put(object, "last_read_ms", json_milliseconds(placement.last_read_us));
    json_put(object, "last_swap_ms", json_milliseconds(placement.last_swap_us));
}

static void add_present(const struct call *call, const struct adapter_list *rows, json_t *shown)
{
    struct history *history = call->admin->tiers.history;
    struct survey survey = survey_take(&call->admin->tiers);
    const char *name = rows->rows->name;
    const struct adapter_row *live = adapter_list_find(rows, rows->rows->live);
    put_placement(shown, &survey, live ? live : &rows->rows[rows->count - 1]);
    put_usage(shown, history_usage(history, name, 0));
    json_put(shown, "rate", json_real(traffic_rate(control_traffic(call->admin->control), name)));
    json_put(shown, "comparison", watch_comparison(control_watch(call->admin->control), name));

    size_t i;
    json_t *version;
    json_array_foreach (json_object_get(shown, "versions"), i, version) {
        uint32_t number = json_integer_value(json_object_get(version, "version"));
        const struct adapter_row *row = adapter_list_find(rows, number);
        if (row)
            put_placement(version, &survey, row);
        put_usage(version, history_usage(history, name, number));
    }
    survey_free(&survey);
}

json_t *answer_adapter(const struct call *call, struct error *err)
{
    const char *text = required_text(call, "name", err);
    if (!text)
        return NULL;
    char *name = xmemdup(text, strcspn(text, "@"));
    struct adapter_list rows = {0};
    json_t *shown = catalog_show(call->admin->catalog, name, err);
    if (shown && catalog_versions(call->admin->catalog, name, &rows, err)) {
        add_present(call, &rows, shown);
    } else {
        json_decref(shown);
        shown = NULL;
    }
    adapter_list_free(&rows);
    free(name);
    return shown;
}

/* ---- The manifest. It holds nothing that depends on time or on where things are loaded, so that
 * equal catalogs export equal text. */

static json_t *manifest_entry(json_t *shown)
{
    static const char *const kept[] = {"version",      "digest",   "source",     "commit",
                                       "ignored_keys", "defaults", "restricted", "files_digest"};
    json_t *versions = json_array(), *version;
    size_t i;
    json_array_foreach (json_object_get(shown, "versions"), i, version) {
        json_t *entry = json_object();
        for (size_t key = 0; key < COUNT_OF(kept); key++)
            json_object_set(entry, kept[key], json_object_get(version, kept[key]));
        if (json_field(version, "head")) {
            json_object_set(entry, "task", json_object_get(version, "task"));
            json_object_update_new(entry, head_options(json_field(version, "head")));
        }
        json_array_append_new(versions, entry);
    }
    json_put(shown, "versions", versions);
    json_object_del(shown, "ended_by_guard");
    return shown;
}

json_t *answer_export(const struct call *call, struct error *err)
{
    const struct admin *admin = call->admin;
    struct adapter_list list = catalog_list(admin->catalog, NULL);
    json_t *adapters = json_array();
    bool ok = true;
    for (size_t i = 0; ok && i < list.count; i++) {
        json_t *shown = catalog_show(admin->catalog, list.rows[i].name, err);
        if (shown)
            json_array_append_new(adapters, manifest_entry(shown));
        ok = shown || err->code == ERR_NOT_FOUND; /* It was removed meanwhile. */
    }
    adapter_list_free(&list);
    if (!ok) {
        json_decref(adapters);
        return NULL;
    }
    struct engine_status status;
    replicas_status(admin->tiers.replicas, &status);
    json_t *manifest =
        json_pack("{s:i, s:o, s:s, s:f, s:o}", "format", MANIFEST_FORMAT, "model",
                  json_text(admin->models->base->served_name), "fingerprint",
                  digest_text(&admin->models->base->fingerprint).text, "adapter_memory_fraction",
                  status.adapter_fraction, "adapters", adapters);
    json_t *rules = catalog_retention(admin->catalog);
    if (json_object_size(rules))
        json_object_set(manifest, "retention", rules);
    json_decref(rules);
    if (keys_export(admin->keys, manifest, err))
        return manifest;
    json_decref(manifest);
    return NULL;
}
