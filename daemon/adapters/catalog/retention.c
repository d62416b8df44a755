#include "adapters/catalog/retention.h"

#include <stdlib.h>
#include <string.h>

#include "adapters/catalog/state.h"
#include "base/text/retention.h"

#define SETTING "retention"

/* Rules that can't be read stop the start: --keep-versions would remove what they protect. */
bool catalog_load_retention(struct catalog *catalog, struct error *err)
{
    database_begin_read(catalog->db);
    char *text = db_setting(catalog->db, SETTING);
    if (database_finish(catalog->db, err))
        catalog->retention = text ? json_parse(text, strlen(text), SETTING, err) : json_object();
    free(text);
    return (catalog->retention && retention_check(catalog->retention, false, err)) ||
           fail_context(err, "the catalog's rules of retention");
}

json_t *catalog_retention(struct catalog *catalog)
{
    pthread_mutex_lock(&catalog->changing);
    json_t *rules = json_deep_copy(catalog->retention);
    pthread_mutex_unlock(&catalog->changing);
    return rules;
}

static void note_change(struct catalog *catalog, const char *glob, const json_t *count)
{
    if (!count)
        history_name_event(catalog->history, EVENT_CHANGE, NULL, "Removed the retention of %s",
                           glob);
    else if (json_integer_value(count))
        history_name_event(catalog->history, EVENT_CHANGE, NULL,
                           "Set the retention of %s to the newest %lld", glob,
                           json_integer_value(count));
    else
        history_name_event(catalog->history, EVENT_CHANGE, NULL,
                           "Set the retention of %s to all versions", glob);
}

static bool store_rules(struct catalog *catalog, const json_t *rules, const json_t *change,
                        struct error *err)
{
    if (json_equal(rules, catalog->retention))
        return true;
    struct buffer text = {0};
    json_append(&text, rules);
    database_begin_write(catalog->db);
    db_put_setting(catalog->db, SETTING, buffer_text(&text));
    bool ok = database_finish(catalog->db, err);
    buffer_free(&text);
    if (!ok)
        return false;
    const char *glob;
    json_t *value;
    json_object_foreach ((json_t *)change, glob, value) {
        const json_t *before = json_object_get(catalog->retention, glob),
                     *after = json_object_get(rules, glob);
        if ((before || after) && !json_equal(before, after))
            note_change(catalog, glob, after);
    }
    json_decref(catalog->retention);
    catalog->retention = json_deep_copy(rules);
    return true;
}

static json_t *surplus_under(struct catalog *catalog, const json_t *rules)
{
    json_t *surplus = json_object();
    size_t cursor = 0;
    for (const struct adapter *adapter; (adapter = table_next(&catalog->adapters, &cursor));) {
        json_t *numbers = adapter->count > 1 ? adapter_surplus(catalog, adapter, rules) : NULL;
        if (json_array_size(numbers))
            json_object_set(surplus, adapter->name, numbers);
        json_decref(numbers);
    }
    return surplus;
}

json_t *catalog_change_retention(struct catalog *catalog, const json_t *change, bool dry_run,
                                 struct error *err)
{
    pthread_mutex_lock(&catalog->changing);
    json_t *rules = retention_changed(catalog->retention, change), *report = NULL;
    if (retention_check(rules, false, err) && (dry_run || store_rules(catalog, rules, change, err)))
        report = json_pack("{s:O, s:o}", "rules", rules, "surplus", surplus_under(catalog, rules));
    pthread_mutex_unlock(&catalog->changing);
    json_decref(rules);
    return report;
}

void catalog_prune_name(struct catalog *catalog, const char *name)
{
    pthread_mutex_lock(&catalog->changing);
    struct adapter *adapter = catalog_adapter(catalog, name);
    if (adapter)
        catalog_prune(catalog, adapter, 0);
    pthread_mutex_unlock(&catalog->changing);
}
