#include "db/key_table.h"

#include <stdio.h>

void db_each_key(struct database *db, void (*visit)(void *context, const struct key_row *key),
                 void *context)
{
    sqlite3_stmt *row = database_query(db,
                                       "SELECT name, secret_digest, adapters, max_concurrent, "
                                       "added_ms, tokens_per_minute FROM api_keys",
                                       NULL);
    while (database_next(db, row)) {
        struct key_row key = {
            .secret_digest = column_digest(row, 1),
            .max_concurrent = (uint32_t)sqlite3_column_int64(row, 3),
            .tokens_per_minute = (uint32_t)sqlite3_column_int64(row, 5),
            .added_ms = sqlite3_column_int64(row, 4),
        };
        snprintf(key.name, sizeof key.name, "%s", column_text(row, 0));
        snprintf(key.adapters, sizeof key.adapters, "%s", column_text(row, 2));
        visit(context, &key);
    }
}

void db_put_key(struct database *db, const struct key_row *key)
{
    database_run(db, "REPLACE INTO api_keys VALUES (?, ?, ?, ?, ?, ?)",
                 BIND(TEXT(key->name), DIGEST(&key->secret_digest), TEXT(key->adapters),
                      INTEGER(key->max_concurrent), INTEGER(key->added_ms),
                      INTEGER(key->tokens_per_minute)));
}

void db_revoke_key(struct database *db, const struct digest *secret_digest, int64_t now_ms)
{
    database_run(db, "DELETE FROM api_keys WHERE secret_digest = ?", BIND(DIGEST(secret_digest)));
    database_run(db, "INSERT INTO revoked_keys VALUES (?, ?)",
                 BIND(DIGEST(secret_digest), INTEGER(now_ms)));
}

bool db_key_is_revoked(struct database *db, const struct digest *secret_digest)
{
    return database_integer(db, "SELECT 1 FROM revoked_keys WHERE secret_digest = ?",
                            BIND(DIGEST(secret_digest)));
}

json_t *db_revoked_keys(struct database *db)
{
    json_t *digests = json_array();
    sqlite3_stmt *row =
        database_query(db, "SELECT secret_digest FROM revoked_keys ORDER BY 1", NULL);
    while (database_next(db, row))
        json_array_append_new(digests, json_text(column_text(row, 0)));
    return digests;
}
