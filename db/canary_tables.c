#include "db/canary_tables.h"

#include "base/memory.h"
#include "base/os/clock.h"

void db_put_evidence(struct database *db, const char *name, int64_t since_ms, const void *bytes,
                     size_t size_bytes)
{
    database_run(db,
                 "UPDATE adapters SET canary_evidence = ? WHERE name = ? AND canary_since_ms = ? "
                 "AND canary NOT NULL",
                 BIND(BLOB(bytes, size_bytes), TEXT(name), INTEGER(since_ms)));
}

void db_each_evidence(struct database *db,
                      void (*visit)(void *context, const char *name, int64_t since_ms,
                                    const void *bytes, size_t size_bytes),
                      void *context)
{
    sqlite3_stmt *row = database_query(db,
                                       "SELECT name, canary_since_ms, canary_evidence FROM "
                                       "adapters WHERE canary_evidence NOT NULL",
                                       NULL);
    while (database_next(db, row)) {
        const void *bytes = sqlite3_column_blob(row, 2);
        visit(context, column_text(row, 0), sqlite3_column_int64(row, 1), bytes,
              sqlite3_column_bytes(row, 2));
    }
}

void db_put_guard_verdict(struct database *db, const char *name, uint32_t number,
                          const char *reason)
{
    database_run(
        db, "UPDATE numbers SET guard_ended_ms = ?, guard_reason = ? WHERE name = ? AND number = ?",
        BIND(INTEGER(clock_wall_ms()), TEXT(reason), TEXT(name), INTEGER(number)));
}

char *db_guard_reason(struct database *db, const char *name, uint32_t number)
{
    sqlite3_stmt *row = database_query(
        db,
        "SELECT guard_reason FROM numbers WHERE name = ? AND number = ? AND guard_reason NOT NULL",
        BIND(TEXT(name), INTEGER(number)));
    return database_next(db, row) ? xstrdup(column_text(row, 0)) : NULL;
}

json_t *db_guard_verdicts(struct database *db, const char *name)
{
    json_t *verdicts = json_array();
    sqlite3_stmt *row = database_query(db,
                                       "SELECT number, guard_ended_ms, guard_reason FROM numbers "
                                       "WHERE name = ? AND guard_reason NOT NULL ORDER BY 2",
                                       BIND(TEXT(name)));
    while (database_next(db, row))
        json_array_append_new(verdicts,
                              json_pack("{s:I, s:I, s:o}", "version",
                                        (json_int_t)sqlite3_column_int64(row, 0), "time_ms",
                                        (json_int_t)sqlite3_column_int64(row, 1), "reason",
                                        json_text(column_text(row, 2))));
    return verdicts;
}
