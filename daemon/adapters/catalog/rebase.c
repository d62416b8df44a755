/* rebase.c - checks versions against another base model, and accepts those that fit. */
#include "adapters/catalog/state.h"
#include "adapters/pack/copy.h"

/* The first version above `after` that this base does not serve, as a held stand-in, or NULL. */
static struct content *next_to_rebase(struct catalog *catalog, const char *name, uint32_t *after)
{
    struct content *content = NULL;
    pthread_rwlock_rdlock(&catalog->view);
    const struct adapter *adapter = catalog_adapter(catalog, name);
    for (size_t i = 0; adapter && !content && i < adapter->count; i++)
        if (adapter->versions[i].number > *after && !adapter->versions[i].content->pages) {
            content = content_hold(adapter->versions[i].content);
            *after = adapter->versions[i].number;
        }
    pthread_rwlock_unlock(&catalog->view);
    return content;
}

static bool accept_for_base(struct catalog *catalog, struct adapter *adapter, uint32_t number,
                            const struct binding *binding, struct error *err)
{
    struct content_table *contents = &catalog->contents;
    struct version *version = adapter_require_version(adapter, number, err);
    if (!version)
        return false;
    database_begin_write(catalog->db);
    db_update_content(catalog->db, &binding->row);
    db_rebase_version(catalog->db, adapter->name, number, &contents->base.fingerprint,
                      binding->warnings);
    if (!database_finish(catalog->db, err))
        return false;

    struct content *stand_in = version->content;
    struct content *content = content_table_get(contents, &binding->row, adapter->name, number);
    pthread_rwlock_wrlock(&catalog->view);
    version_set_role(version, ROLE_NONE);
    version->content = content;
    adapter_assign_roles(catalog, adapter);
    version->other_base = false;
    catalog_end_write(catalog);
    content_release(stand_in);
    history_name_event(catalog->history, EVENT_CHANGE, adapter->name,
                       "Accepted %s@%u for this base model", adapter->name, number);
    return true;
}

static bool rebase_version(struct catalog *catalog, const char *name, uint32_t number,
                           struct content *stand_in, struct error *err)
{
    struct content_table *contents = &catalog->contents;
    struct binding binding;
    bool ok = binding_open_stored(contents, &stand_in->digest, VERIFY_ALL, &binding, err) &&
              binding_pack(contents, &binding, err);
    if (ok) {
        binding.row.text = internals_of(stand_in)->own;
        copy_replace(contents, &binding);
        struct adapter *adapter = catalog_begin_change(catalog, name, ANY_VERSION, err);
        ok = catalog_end_change(
            catalog, adapter && accept_for_base(catalog, adapter, number, &binding, err));
    }
    binding_close(&binding);
    return ok;
}

json_t *catalog_rebase(struct catalog *catalog, const char *glob, struct error *err)
{
    struct adapter_list list = catalog_list(catalog, glob);
    if (!list.count) {
        error_set(err, ERR_NOT_FOUND, "", "no adapter matches '%s'", glob ? glob : "*");
        adapter_list_free(&list);
        return NULL;
    }
    json_t *rebased = json_array(), *failed = json_array();
    for (size_t i = 0; i < list.count; i++) {
        const char *name = list.rows[i].name;
        uint32_t number = 0;
        for (struct content *stand_in; (stand_in = next_to_rebase(catalog, name, &number));) {
            struct error problem;
            json_t *label = json_sprintf("%s@%u", name, number);
            if (rebase_version(catalog, name, number, stand_in, &problem))
                json_array_append_new(rebased, label);
            else
                json_array_append_new(failed, json_pack("{s:o, s:o}", "adapter", label, "error",
                                                        json_text(problem.message)));
            content_release(stand_in);
        }
    }
    adapter_list_free(&list);
    return json_pack("{s:o, s:o}", "rebased", rebased, "failed", failed);
}
