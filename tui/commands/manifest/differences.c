/* differences.c - how several daemons' catalogs differ from each other. Sources and the adapter
 * memory fraction are left out, since they don't decide what a request gets. */
#include <stdlib.h>

#include "base/memory.h"
#include "tui/cli/output.h"
#include "tui/client/reply.h"
#include "tui/commands/manifest/fleet.h"
#include "tui/commands/manifest/keys.h"
#include "tui/commands/manifest/manifest.h"

struct comparison {
    const struct fleet *fleet;
    const char *name; /* of the adapter, or NULL */
    json_t **facts;   /* for each member, from what to its value; NULL leaves the member out */
    json_t *found;
};

static void put_fact(json_t *facts, const char *what, json_t *value)
{
    json_object_set_new(facts, what, value);
}

static json_t *base_facts(const json_t *catalog)
{
    const char *commit = text_at(catalog, "commit");
    json_t *facts =
        json_pack("{s:o, s:s}", "base model",
                  json_sprintf("%s%s%s", text_at(catalog, "model"), *commit ? "@" : "", commit),
                  "base weights' fingerprint", text_at(catalog, "fingerprint"));
    const char *glob;
    json_t *count;
    json_object_foreach (json_object_get(catalog, "retention"), glob, count) {
        char *what = xasprintf("retention of %s", glob);
        put_fact(facts, what,
                 json_integer_value(count) ? json_sprintf("%lld", json_integer_value(count))
                                           : json_string("all"));
        free(what);
    }
    return facts;
}

/* What is absent reads as "none". */
static json_t *adapter_facts(const json_t *adapter)
{
    json_t *facts = json_object(), *version, *canary = json_field(adapter, "canary");
    size_t i;
    if (json_field(adapter, "version"))
        put_fact(facts, "live version", json_sprintf("%lld", integer_at(adapter, "version")));
    if (json_field(adapter, "previous"))
        put_fact(facts, "previous version", json_sprintf("%lld", integer_at(adapter, "previous")));
    if (canary)
        put_fact(facts, "canary",
                 json_sprintf("%lld at %.10g%%%s", integer_at(canary, "version"),
                              100 * number_at(canary, "share"),
                              true_at(canary, "guard") ? ", guarded" : ""));
    put_fact(facts, "pinned", json_string(true_at(adapter, "pinned") ? "yes" : "no"));
    put_fact(facts, "disabled", json_string(true_at(adapter, "disabled") ? "yes" : "no"));
    put_fact(facts, "awaits a rebase",
             json_string(true_at(adapter, "needs_rebase") ? "yes" : "no"));
    json_array_foreach (json_object_get(adapter, "versions"), i, version) {
        char *what = xasprintf("version %lld", integer_at(version, "version"));
        char *defaults = defaults_text(version);
        put_fact(facts, what,
                 json_sprintf("sha256:%s%s%s%s", text_at(version, "digest"),
                              defaults ? " with " : "", defaults ? defaults : "",
                              true_at(version, "restricted") ? ", restricted" : ""));
        free(defaults);
        free(what);
    }
    return facts;
}

static void compare_fact(const struct comparison *comparison, const char *what)
{
    json_t *by_value = json_object(), *values = json_array();
    for (size_t i = 0; i < comparison->fleet->count; i++) {
        if (!comparison->facts[i])
            continue;
        const char *value = text_at(comparison->facts[i], what);
        if (!json_object_get(by_value, value)) {
            json_object_set_new(by_value, value, json_array());
            json_array_append_new(values, json_pack("{s:s, s:O}", "value", *value ? value : "none",
                                                    "daemons", json_object_get(by_value, value)));
        }
        json_array_append_new(json_object_get(by_value, value),
                              json_text(client_target(comparison->fleet->members[i].client)));
    }
    if (json_array_size(values) > 1)
        json_array_append_new(comparison->found,
                              json_pack("{s:s?, s:s, s:O}", "adapter", comparison->name, "what",
                                        what, "values", values));
    json_decref(values);
    json_decref(by_value);
}

/* Frees the facts. */
static void compare(const struct comparison *comparison)
{
    json_t *all = json_object(), *value;
    const char *what;
    for (size_t i = 0; i < comparison->fleet->count; i++)
        json_object_update(all, comparison->facts[i]);
    json_object_foreach (all, what, value)
        compare_fact(comparison, what);
    for (size_t i = 0; i < comparison->fleet->count; i++) {
        json_decref(comparison->facts[i]);
        comparison->facts[i] = NULL;
    }
    json_decref(all);
}

/* A daemon without the name gets one line for that, not one for each fact. */
static void compare_name(const struct comparison *comparison, const json_t *catalogs)
{
    size_t i;
    const json_t *catalog;
    json_array_foreach (catalogs, i, catalog)
        if (json_is_object(catalog))
            comparison->facts[i] =
                json_pack("{s:s}", "in the catalog",
                          json_object_get(catalog, comparison->name) ? "yes" : "no");
    compare(comparison);
    json_array_foreach (catalogs, i, catalog)
        if (json_object_get(catalog, comparison->name))
            comparison->facts[i] = adapter_facts(json_object_get(catalog, comparison->name));
    compare(comparison);
}

json_t *fleet_differences(const struct fleet *fleet)
{
    struct comparison comparison = {fleet, NULL, xcalloc(fleet->count, sizeof(json_t *)),
                                    json_array()};
    json_t *catalogs = json_array(), *names = json_object(), *adapter;
    for (size_t i = 0; i < fleet->count; i++) {
        const struct member *member = &fleet->members[i];
        json_t *catalog = member_answers(member) ? manifest_by_name(member->catalog) : json_null();
        json_object_update(names, catalog);
        json_array_append_new(catalogs, catalog);
        comparison.facts[i] = member_answers(member) ? base_facts(member->catalog) : NULL;
    }
    compare(&comparison);
    for (size_t i = 0; fleet->shares_keys && i < fleet->count; i++)
        if (member_answers(&fleet->members[i]))
            comparison.facts[i] = manifest_key_facts(fleet->members[i].catalog);
    compare(&comparison);
    json_object_foreach (names, comparison.name, adapter)
        compare_name(&comparison, catalogs);
    json_decref(names);
    json_decref(catalogs);
    free(comparison.facts);
    return comparison.found;
}

void print_difference(const json_t *difference)
{
    const json_t *group, *daemon;
    size_t i, j;
    bool of_adapter = json_field(difference, "adapter");
    print_line("%s%s%s", text_at(difference, "adapter"), of_adapter ? ", " : "",
               text_at(difference, "what"));
    json_array_foreach (json_object_get(difference, "values"), i, group) {
        struct buffer daemons = {0};
        json_array_foreach (json_object_get(group, "daemons"), j, daemon)
            buffer_printf(&daemons, " %s", json_string_value(daemon));
        print_line("  %s on%s", text_at(group, "value"), buffer_text(&daemons));
        buffer_free(&daemons);
    }
}
