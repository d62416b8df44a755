#include "adapters/catalog/evaluations.h"

#include "adapters/catalog/state.h"

bool catalog_keep_evaluation(struct catalog *catalog, const char *name, uint32_t number,
                             const struct evaluation_row *evaluation, struct error *err)
{
    const struct adapter *adapter = catalog_begin_change(catalog, name, ANY_VERSION, err);
    if (!adapter || !adapter_require_version(adapter, number, err))
        return catalog_end_change(catalog, false);
    database_begin_write(catalog->db);
    db_put_evaluation(catalog->db, name, number, evaluation);
    bool ok = database_finish(catalog->db, err);
    if (ok)
        history_name_event(catalog->history, EVENT_CHANGE, name,
                           "Evaluated %s@%u on %lld rows of %s", name, number,
                           (long long)evaluation->rows, evaluation->file);
    return catalog_end_change(catalog, ok);
}
