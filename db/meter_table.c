#include "db/meter_table.h"

#define OR_ADD_TO_IT                                                      \
    "ON CONFLICT DO UPDATE SET requests = requests + excluded.requests, " \
    "prompt_tokens = prompt_tokens + excluded.prompt_tokens, "            \
    "cached_tokens = cached_tokens + excluded.cached_tokens, "            \
    "output_tokens = output_tokens + excluded.output_tokens"

#define SUMS "sum(requests), sum(prompt_tokens), sum(cached_tokens), sum(output_tokens)"

/* Naming every span lets SQLite search by the start. */
#define SUMS_BY(group)                                                                        \
    "SELECT start_s, key, adapter, " SUMS " FROM meter WHERE span_s IN (1, 3600, 86400) AND " \
    "start_s >= ?1 AND start_s < ?2 AND (?3 IS NULL OR key = ?3) GROUP BY " group

void db_add_metered(struct database *db, const struct meter_row *row)
{
    const struct metered *sums = &row->sums;
    database_run(db, "INSERT INTO meter VALUES (?, ?, ?, ?, ?, ?, ?, ?) " OR_ADD_TO_IT,
                 BIND(INTEGER(row->span_s), INTEGER(row->start_s), TEXT(row->key),
                      TEXT(row->adapter), INTEGER(sums->requests), INTEGER(sums->prompt_tokens),
                      INTEGER(sums->cached_tokens), INTEGER(sums->output_tokens)));
}

void db_fold_meter(struct database *db, int64_t span_s, int64_t kept, int64_t longer_s)
{
    int64_t end_s = database_integer(
        db, "SELECT start_s + 1 FROM meter WHERE span_s = ? ORDER BY start_s DESC LIMIT 1 OFFSET ?",
        BIND(INTEGER(span_s), INTEGER(kept)));
    database_run(db,
                 "INSERT INTO meter SELECT ?3, start_s / ?3 * ?3, key, adapter, " SUMS
                 " FROM meter WHERE span_s = ?1 AND start_s < ?2 GROUP BY 2, 3, 4 " OR_ADD_TO_IT,
                 BIND(INTEGER(span_s), INTEGER(end_s), INTEGER(longer_s)));
    database_run(db, "DELETE FROM meter WHERE span_s = ? AND start_s < ?",
                 BIND(INTEGER(span_s), INTEGER(end_s)));
}

void db_drop_metered_days(struct database *db, int64_t before_s)
{
    database_run(db, "DELETE FROM meter WHERE span_s = 86400 AND start_s < ?",
                 BIND(INTEGER(before_s)));
}

void db_each_metered(struct database *db, const struct meter_query *query,
                     void (*visit)(void *context, const struct meter_row *row), void *context)
{
    static const char *const statements[] = {
        [BY_KEY] = SUMS_BY("key"),
        [BY_ADAPTER] = SUMS_BY("adapter"),
        [BY_DAY] = SUMS_BY("start_s / 86400"),
    };
    sqlite3_stmt *row =
        database_query(db, statements[query->by],
                       BIND(INTEGER(query->since_s), INTEGER(query->until_s), TEXT(query->key)));
    while (database_next(db, row))
        visit(context, &(struct meter_row){
                           .start_s = sqlite3_column_int64(row, 0),
                           .key = column_text(row, 1),
                           .adapter = column_text(row, 2),
                           .sums = {sqlite3_column_int64(row, 3), sqlite3_column_int64(row, 4),
                                    sqlite3_column_int64(row, 5), sqlite3_column_int64(row, 6)},
                       });
}

int64_t db_metered_span_around(struct database *db, int64_t time_s)
{
    static const int64_t spans_s[] = {DAY_S, HOUR_S};
    for (size_t i = 0; i < sizeof spans_s / sizeof *spans_s; i++)
        if (database_integer(db, "SELECT 1 FROM meter WHERE span_s = ? AND start_s = ? LIMIT 1",
                             BIND(INTEGER(spans_s[i]), INTEGER(time_s - time_s % spans_s[i]))) &&
            time_s % spans_s[i])
            return spans_s[i];
    return SECOND_S;
}
