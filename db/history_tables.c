#include "db/history_tables.h"

void db_add_event(struct database *db, const struct event_row *event)
{
    database_run(db,
                 "INSERT INTO events (time_ms, kind, residency, subject, name, content, device, "
                 "actor, message) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                 BIND(INTEGER(event->time_ms), TEXT(event->kind), INTEGER(event->residency),
                      TEXT(event->subject), TEXT(event->name), DIGEST(&event->content),
                      TEXT(event->device), TEXT(event->actor), TEXT(event->message)));
}

void db_add_swap(struct database *db, const struct swap_row *swap)
{
    database_run(db,
                 "INSERT INTO swaps (time_ms, stage, subject, content, device, size_bytes, "
                 "duration_us) VALUES (?, ?, ?, ?, ?, ?, ?)",
                 BIND(INTEGER(swap->time_ms), TEXT(swap->stage), TEXT(swap->subject),
                      DIGEST(&swap->content), TEXT(swap->device), INTEGER(swap->size_bytes),
                      INTEGER(swap->duration_us)));
    if (!swap->passing)
        database_run(db, "REPLACE INTO last_swaps VALUES (?, ?, ?)",
                     BIND(DIGEST(&swap->content), TEXT(swap->stage), INTEGER(swap->duration_us)));
}

void db_add_memory_sample(struct database *db, const struct memory_row *sample)
{
    database_run(db,
                 "INSERT INTO memory_samples (time_ms, device, adapters, kv, cached, free) "
                 "VALUES (?, ?, ?, ?, ?, ?)",
                 BIND(INTEGER(sample->time_ms), TEXT(sample->device), INTEGER(sample->adapters),
                      INTEGER(sample->kv), INTEGER(sample->cached), INTEGER(sample->free)));
}

void db_add_usage(struct database *db, const struct usage_row *usage)
{
    database_run(db,
                 "INSERT INTO usage VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9) "
                 "ON CONFLICT (name, number) DO UPDATE SET requests = requests + ?3, "
                 "errors = errors + ?4, prompt_tokens = prompt_tokens + ?5, "
                 "output_tokens = output_tokens + ?6, first_token_us = first_token_us + ?7, "
                 "duration_us = duration_us + ?8, last_used_ms = max(last_used_ms, ?9)",
                 BIND(TEXT(usage->name), INTEGER(usage->number), INTEGER(usage->requests),
                      INTEGER(usage->errors), INTEGER(usage->prompt_tokens),
                      INTEGER(usage->output_tokens), INTEGER(usage->first_token_us),
                      INTEGER(usage->duration_us), INTEGER(usage->last_used_ms)));
}

#define TRIM_EVENTS(condition)                                                                 \
    "DELETE FROM events WHERE " condition " AND id <= (SELECT id FROM events WHERE " condition \
    " ORDER BY id DESC LIMIT 1 OFFSET ?)"

/* Changes are bounded apart, so that the failures that clients cause can't push them out. */
void db_trim_history(struct database *db, int64_t rows)
{
    database_run(db, TRIM_EVENTS("residency = 1"), BIND(INTEGER(rows)));
    database_run(db, TRIM_EVENTS("residency = 0 AND actor IS NULL"), BIND(INTEGER(rows)));
    database_run(db, TRIM_EVENTS("residency = 0 AND actor IS NOT NULL"), BIND(INTEGER(rows)));
    database_run(db, "DELETE FROM swaps WHERE id <= (SELECT max(id) FROM swaps) - ?",
                 BIND(INTEGER(rows)));
    database_run(db,
                 "DELETE FROM memory_samples WHERE id <= (SELECT max(id) FROM memory_samples) - ?",
                 BIND(INTEGER(rows)));
}

void db_each_usage(struct database *db, usage_visitor *visit, void *context)
{
    sqlite3_stmt *row =
        database_query(db,
                       "SELECT name, coalesce(versions.number, 0), requests, errors, "
                       "prompt_tokens, output_tokens, first_token_us, duration_us, last_used_ms "
                       "FROM usage LEFT JOIN versions USING (name, number)",
                       NULL);
    while (database_next(db, row))
        visit(context, &(struct usage_row){
                           .name = column_text(row, 0),
                           .number = sqlite3_column_int64(row, 1),
                           .requests = sqlite3_column_int64(row, 2),
                           .errors = sqlite3_column_int64(row, 3),
                           .prompt_tokens = sqlite3_column_int64(row, 4),
                           .output_tokens = sqlite3_column_int64(row, 5),
                           .first_token_us = sqlite3_column_int64(row, 6),
                           .duration_us = sqlite3_column_int64(row, 7),
                           .last_used_ms = sqlite3_column_int64(row, 8),
                       });
}

void db_each_last_swap(struct database *db, swap_visitor *visit, void *context)
{
    sqlite3_stmt *row =
        database_query(db, "SELECT content, stage, duration_us FROM last_swaps", NULL);
    while (database_next(db, row))
        visit(context, &(struct swap_row){
                           .content = column_digest(row, 0),
                           .stage = column_text(row, 1),
                           .duration_us = sqlite3_column_int64(row, 2),
                       });
}

void db_each_swap(struct database *db, const char *stage, const struct digest *content,
                  int64_t since_ms, swap_visitor *visit, void *context)
{
    sqlite3_stmt *row =
        database_query(db,
                       "SELECT time_ms, subject, device, size_bytes, duration_us FROM swaps "
                       "WHERE stage = ?1 AND time_ms >= ?2 AND (?3 IS NULL OR content = ?3) "
                       "ORDER BY time_ms",
                       BIND(TEXT(stage), INTEGER(since_ms), DIGEST(content)));
    while (database_next(db, row))
        visit(context, &(struct swap_row){
                           .time_ms = sqlite3_column_int64(row, 0),
                           .stage = stage,
                           .subject = column_text(row, 1),
                           .device = column_text(row, 2),
                           .size_bytes = sqlite3_column_int64(row, 3),
                           .duration_us = sqlite3_column_int64(row, 4),
                       });
}

/* An array with an object for each row, keyed by the columns' names. */
static json_t *rows_as_json(struct database *db, sqlite3_stmt *row)
{
    json_t *rows = json_array();
    while (database_next(db, row)) {
        json_t *object = json_object();
        for (int i = 0; i < sqlite3_column_count(row); i++)
            json_object_set_new(object, sqlite3_column_name(row, i),
                                sqlite3_column_type(row, i) == SQLITE_INTEGER
                                    ? json_integer(sqlite3_column_int64(row, i))
                                    : json_text(column_text(row, i)));
        json_array_append_new(rows, object);
    }
    return rows;
}

/* The rows that meet a condition, counted from one end and given oldest first. */
#define EVENTS(condition, direction)                                                               \
    "SELECT * FROM (SELECT id, time_ms, kind, subject, content AS digest, device, actor, message " \
    "FROM events WHERE id > ?1 AND " condition " ORDER BY id " direction " LIMIT ?2) ORDER BY id"
#define OF_SUBJECT "(name = ?3 OR content = ?4)"

json_t *db_events(struct database *db, int64_t after_id, const char *name,
                  const struct digest *content, uint32_t limit)
{
    if (!name && !content)
        return rows_as_json(db,
                            database_query(db, after_id ? EVENTS("1", "ASC") : EVENTS("1", "DESC"),
                                           BIND(INTEGER(after_id), INTEGER(limit))));
    return rows_as_json(
        db, database_query(db, after_id ? EVENTS(OF_SUBJECT, "ASC") : EVENTS(OF_SUBJECT, "DESC"),
                           BIND(INTEGER(after_id), INTEGER(limit), TEXT(name), DIGEST(content))));
}

json_t *db_memory_samples(struct database *db, int64_t since_ms, int64_t step_ms)
{
    return rows_as_json(
        db, database_query(db,
                           "SELECT time_ms, device, adapters, kv, cached, free FROM memory_samples "
                           "WHERE id IN (SELECT max(id) FROM memory_samples WHERE time_ms >= ? "
                           "GROUP BY device, time_ms / ?) ORDER BY id",
                           BIND(INTEGER(since_ms), INTEGER(step_ms))));
}
