/* settings.c - the settings that outlive a restart. */
#include <stdlib.h>
#include <string.h>

#include "adapters/catalog/state.h"
#include "base/log.h"

char *catalog_setting(struct catalog *catalog, const char *key)
{
    struct error err;
    database_begin_read(catalog->db);
    char *value = db_setting(catalog->db, key);
    if (!database_finish(catalog->db, &err))
        log_warning("could not read the setting %s: %s", key, err.message);
    return value;
}

bool catalog_set_setting(struct catalog *catalog, const char *key, const char *value,
                         struct error *err)
{
    database_begin_write(catalog->db);
    char *before = db_setting(catalog->db, key);
    db_put_setting(catalog->db, key, value);
    bool ok = database_finish(catalog->db, err);
    if (ok && (!before || strcmp(before, value) != 0))
        history_name_event(catalog->history, EVENT_CHANGE, NULL, "Set %s to %s", key, value);
    free(before);
    return ok;
}
