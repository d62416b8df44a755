#include "history/meter.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/files/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/os/clock.h"
#include "base/os/jobs.h"
#include "base/size.h"
#include "base/table.h"

#define COMMIT_DELAY_US 500000
#define ROWS_BETWEEN_FOLDS 2000

/* While the disk takes nothing, counts beyond this many rows are kept by the hour. */
#define UNSAVED_SECONDS_LIMIT 50000

/* A row that is not on disk yet. */
struct unsaved {
    struct meter_row row;
    char id[]; /* its span and start, then the key and the adapter that the row points to */
};

struct meter {
    struct database *db, *reader;
    struct jobs *writer;
    pthread_mutex_t writing; /* while it is held, every count is on disk or in `unsaved` */
    size_t rows_since_fold;
    bool failing;

    pthread_mutex_t lock; /* for the rest; taken after `writing`, and never held across a write */
    pthread_cond_t closed;
    struct table unsaved;
    bool write_due, closing;
};

/* ---- Counting. The first two need the lock. */

static void add_unsaved(struct meter *meter, struct meter_row row)
{
    if (meter->unsaved.count >= UNSAVED_SECONDS_LIMIT)
        row.span_s = HOUR_S;
    row.start_s -= row.start_s % row.span_s;
    const int64_t times[] = {row.span_s, row.start_s};
    size_t key_bytes = strlen(row.key) + 1, adapter_bytes = strlen(row.adapter) + 1;
    size_t id_bytes = sizeof times + key_bytes + adapter_bytes;
    struct unsaved *entry = xmalloc(sizeof *entry + id_bytes);
    entry->row = row;
    memcpy(entry->id, times, sizeof times);
    entry->row.key = memcpy(entry->id + sizeof times, row.key, key_bytes);
    entry->row.adapter = memcpy(entry->id + sizeof times + key_bytes, row.adapter, adapter_bytes);

    struct unsaved *known = table_get(&meter->unsaved, entry->id, id_bytes);
    if (!known) {
        table_put(&meter->unsaved, entry->id, id_bytes, entry);
        return;
    }
    known->row.sums.requests += row.sums.requests;
    known->row.sums.prompt_tokens += row.sums.prompt_tokens;
    known->row.sums.cached_tokens += row.sums.cached_tokens;
    known->row.sums.output_tokens += row.sums.output_tokens;
    free(entry);
}

static void write_soon(void *context);

static void schedule_write(struct meter *meter)
{
    if (meter->write_due || meter->closing)
        return;
    meter->write_due = true;
    jobs_add(meter->writer, write_soon, meter);
}

void meter_add(struct meter *meter, int64_t time_s, const char *key, const char *adapter,
               struct metered request)
{
    pthread_mutex_lock(&meter->lock);
    add_unsaved(meter, (struct meter_row){SECOND_S, time_s, key, adapter, request});
    schedule_write(meter);
    pthread_mutex_unlock(&meter->lock);
}

/* ---- Writing */

static void free_rows(struct table *rows)
{
    size_t cursor = 0;
    for (struct unsaved *entry; (entry = table_next(rows, &cursor));)
        free(entry);
    table_free(rows);
}

static bool commit(struct meter *meter, const struct table *rows, struct error *err)
{
    struct database *db = meter->db;
    database_begin_write(db);
    size_t cursor = 0;
    for (const struct unsaved *entry; (entry = table_next(rows, &cursor));)
        db_add_metered(db, &entry->row);
    meter->rows_since_fold += rows->count;
    if (meter->rows_since_fold >= ROWS_BETWEEN_FOLDS) {
        db_fold_meter(db, SECOND_S, METER_KEPT_ROWS, HOUR_S);
        db_fold_meter(db, HOUR_S, METER_KEPT_ROWS, DAY_S);
        db_drop_metered_days(db, clock_wall_ms() / 1000 - (METER_KEPT_DAYS + 1) * (int64_t)DAY_S);
        meter->rows_since_fold = 0;
    }
    return database_finish(db, err);
}

/* Returns rows that could not be written to those that have come since, which are fewer. */
static void take_back(struct meter *meter, struct table *rows)
{
    pthread_mutex_lock(&meter->lock);
    struct table newer = meter->unsaved;
    meter->unsaved = *rows;
    size_t cursor = 0;
    for (const struct unsaved *entry; (entry = table_next(&newer, &cursor));)
        add_unsaved(meter, entry->row);
    schedule_write(meter);
    pthread_mutex_unlock(&meter->lock);
    *rows = newer;
}

bool meter_flush(struct meter *meter, struct error *err)
{
    pthread_mutex_lock(&meter->writing);
    pthread_mutex_lock(&meter->lock);
    struct table rows = meter->unsaved;
    meter->unsaved = (struct table){0};
    pthread_mutex_unlock(&meter->lock);

    bool ok = rows.count == 0 || commit(meter, &rows, err);
    if (!ok)
        take_back(meter, &rows);
    if (!ok && !meter->failing)
        log_warning("usage is kept in memory until it can be written: %s", err->message);
    meter->failing = !ok;
    pthread_mutex_unlock(&meter->writing);
    free_rows(&rows);
    return ok;
}

static void write_soon(void *context)
{
    struct meter *meter = context;
    int64_t due_us = clock_now_us() + COMMIT_DELAY_US;
    struct timespec due = {due_us / 1000000, due_us % 1000000 * 1000};
    pthread_mutex_lock(&meter->lock);
    while (!meter->closing &&
           pthread_cond_clockwait(&meter->closed, &meter->lock, CLOCK_MONOTONIC, &due) == 0)
        continue;
    meter->write_due = false;
    pthread_mutex_unlock(&meter->lock);
    struct error logged;
    meter_flush(meter, &logged);
}

/* ---- Reports */

struct report {
    const struct meter_query *query;
    const char *base_name;
    json_t *rows; /* by their label */
};

const char *meter_group_name(enum meter_group group)
{
    return group == BY_KEY ? "key" : group == BY_ADAPTER ? "adapter" : "day";
}

static void add_count(json_t *object, const char *key, uint64_t count)
{
    json_put_count(object, key, json_integer_value(json_object_get(object, key)) + count);
}

static void report_row(void *context, const struct meter_row *row)
{
    const struct report *report = context;
    enum meter_group by = report->query->by;
    char day[32];
    strftime(day, sizeof day, "%F", gmtime_r(&(time_t){row->start_s}, &(struct tm){0}));
    const char *adapter = *row->adapter ? row->adapter : report->base_name;
    const char *label = by == BY_KEY ? row->key : by == BY_ADAPTER ? adapter : day;

    json_t *sums = json_object_get(report->rows, label);
    if (!sums) {
        sums = json_pack("{s:o}", meter_group_name(by), json_text(*label ? label : NULL));
        json_put(report->rows, label, sums);
    }
    add_count(sums, "requests", row->sums.requests);
    add_count(sums, "prompt_tokens", row->sums.prompt_tokens);
    add_count(sums, "cached_tokens", row->sums.cached_tokens);
    add_count(sums, "output_tokens", row->sums.output_tokens);
}

static void report_unsaved(struct meter *meter, struct report *report)
{
    const struct meter_query *query = report->query;
    pthread_mutex_lock(&meter->lock);
    size_t cursor = 0;
    for (const struct unsaved *entry; (entry = table_next(&meter->unsaved, &cursor));)
        if (entry->row.start_s >= query->since_s && entry->row.start_s < query->until_s &&
            (!query->key || strcmp(query->key, entry->row.key) == 0))
            report_row(report, &entry->row);
    pthread_mutex_unlock(&meter->lock);
}

static int by_text(const void *left, const void *right)
{
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

static json_t *sorted_values(json_t *object)
{
    const char **labels = xcalloc(json_object_size(object) + 1, sizeof *labels);
    size_t count = 0;
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at))
        labels[count++] = json_object_iter_key(at);
    qsort(labels, count, sizeof *labels, by_text);
    json_t *values = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append(values, json_object_get(object, labels[i]));
    free(labels);
    return values;
}

json_t *meter_report(struct meter *meter, const struct meter_query *query, const char *base_name,
                     struct error *err)
{
    struct report report = {query, base_name, json_object()};

    /* A reader sees the table as it was at its first statement. So writing may go on from there,
     * and a long report never widens what a crash can lose. */
    database_begin_read(meter->reader);
    pthread_mutex_lock(&meter->writing);
    int64_t since_span_s = db_metered_span_around(meter->reader, query->since_s);
    int64_t until_span_s = db_metered_span_around(meter->reader, query->until_s);
    report_unsaved(meter, &report);
    pthread_mutex_unlock(&meter->writing);
    db_each_metered(meter->reader, query, report_row, &report);

    json_t *reply = NULL;
    if (database_finish(meter->reader, err))
        reply = json_pack("{s:s, s:I, s:o}", "by", meter_group_name(query->by), "precision_s",
                          (json_int_t)MAX(since_span_s, until_span_s), "rows",
                          sorted_values(report.rows));
    json_decref(report.rows);
    return reply;
}

/* ---- Opening */

bool meter_open(struct store *store, struct meter **out, struct error *err)
{
    struct meter *meter = xcalloc(1, sizeof *meter);
    pthread_mutex_init(&meter->writing, NULL);
    pthread_mutex_init(&meter->lock, NULL);
    pthread_cond_init(&meter->closed, NULL);
    meter->rows_since_fold = ROWS_BETWEEN_FOLDS; /* Fold at the first write: runs may be short. */
    meter->writer = jobs_start("meter", 1);

    char *path = path_join(store_folder(store), STORE_CATALOG);
    bool ok = database_open(path, DURABLE_AT_COMMIT, &meter->db, err) &&
              database_open(path, DURABLE_LATER, &meter->reader, err);
    free(path);
    if (ok)
        *out = meter;
    else
        meter_close(meter);
    return ok;
}

void meter_close(struct meter *meter)
{
    if (!meter)
        return;
    pthread_mutex_lock(&meter->lock);
    meter->closing = true;
    pthread_cond_signal(&meter->closed);
    pthread_mutex_unlock(&meter->lock);
    jobs_stop(meter->writer);

    struct error err;
    if (!meter_flush(meter, &err))
        log_error("lost the usage that could not be written: %s", err.message);
    database_close(meter->reader);
    database_close(meter->db);
    free_rows(&meter->unsaved);
    pthread_cond_destroy(&meter->closed);
    pthread_mutex_destroy(&meter->writing);
    pthread_mutex_destroy(&meter->lock);
    free(meter);
}
