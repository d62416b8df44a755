/* show.c - one name with all that the database has on its versions, as JSON. */
#include <stdlib.h>

#include "adapters/catalog/state.h"
#include "db/canary_tables.h"
#include "db/evaluation_table.h"

static json_t *show_version(struct database *db, const char *name, const struct version *version)
{
    const struct content *content = version->content;
    json_t *shown =
        json_pack("{s:I, s:s, s:I, s:I, s:o, s:I, s:b, s:b, s:[]}", "version",
                  (json_int_t)version->number, "digest", digest_text(&content->digest).text, "rank",
                  (json_int_t)content->rank, "bytes", (json_int_t)content->size_bytes, "source",
                  json_text(version->source), "added_ms", (json_int_t)version->added_ms,
                  "needs_rebase", !content->pages, "restricted", version->restricted, "files");
    struct file_list files = {0};
    json_put(shown, "task", json_string(task_names[content->head.task]));
    json_object_set_new(shown, "defaults", sampling_defaults_json(&version->defaults));
    json_object_set_new(shown, "evaluations", db_evaluations(db, name, version->number));
    json_object_update_new(shown, db_version_notes(db, name, version->number));
    json_object_update_new(shown, db_content(db, &content->digest, &files));
    for (size_t i = 0; i < files.count; i++)
        json_array_append_new(json_object_get(shown, "files"),
                              json_pack("{s:s, s:s, s:I}", "name", files.items[i].name, "digest",
                                        digest_text(&files.items[i].blob).text, "bytes",
                                        (json_int_t)files.items[i].size_bytes));
    if (json_object_del(shown, "saves_weights") == 0) {
        struct digest of_files = file_list_digest(&files);
        json_object_set_new(shown, "files_digest", json_string(digest_text(&of_files).text));
    }
    free(files.items);
    return shown;
}

static json_t *number_or_null(uint32_t number)
{
    return number ? json_integer(number) : json_null();
}

static json_t *show_adapter(struct database *db, const struct adapter *adapter, struct error *err)
{
    json_t *versions = json_array();
    database_begin_read(db);
    for (size_t i = 0; i < adapter->count; i++)
        json_array_append_new(versions, show_version(db, adapter->name, &adapter->versions[i]));
    json_t *verdicts = db_guard_verdicts(db, adapter->name);
    if (!database_finish(db, err)) {
        json_decref(versions);
        json_decref(verdicts);
        return NULL;
    }
    const struct adapter_state *state = &adapter->state;
    json_t *canary = state->canary ? json_pack("{s:I, s:f}", "version", (json_int_t)state->canary,
                                               "share", state->canary_share)
                                   : json_null();
    if (state->canary_guarded)
        json_put(canary, "guard", json_true());
    return json_pack("{s:o, s:o, s:o, s:o, s:b, s:b, s:o, s:o}", "name", json_text(adapter->name),
                     "version", number_or_null(state->live), "previous",
                     number_or_null(state->previous), "canary", canary, "pinned", state->pinned,
                     "disabled", state->disabled, "ended_by_guard", verdicts, "versions", versions);
}

json_t *catalog_show(struct catalog *catalog, const char *name, struct error *err)
{
    pthread_mutex_lock(&catalog->changing);
    const struct adapter *adapter = catalog_adapter(catalog, name);
    json_t *shown = adapter ? show_adapter(catalog->db, adapter, err) : NULL;
    if (!adapter)
        catalog_fail_unknown(catalog, name, NULL, err);
    pthread_mutex_unlock(&catalog->changing);
    return shown;
}
