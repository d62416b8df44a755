#include "history/history.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/files/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/os/actor.h"
#include "base/os/clock.h"
#include "base/os/jobs.h"
#include "base/size.h"
#include "base/table.h"
#include "db/history_tables.h"
#include "history/swap_summary.h"

#define QUEUE_LIMIT 16384
#define KEPT_ROWS 50000
#define ROWS_BETWEEN_TRIMS 2000
#define BATCH_DELAY_US 100000

static const char *const event_names[] = {
    [EVENT_LOAD] = "load",       [EVENT_EVICT] = "evict",   [EVENT_IMPORT] = "import",
    [EVENT_PROMOTE] = "promote", [EVENT_REMOVE] = "remove", [EVENT_CHANGE] = "change",
    [EVENT_WORKER] = "worker",   [EVENT_DAEMON] = "daemon", [EVENT_FAILURE] = "failure",
};

struct record {
    enum {
        RECORD_EVENT,
        RECORD_SWAP,
        RECORD_MEMORY,
    } type;
    char *strings[5]; /* own what the row points to */
    union {
        struct event_row event;
        struct swap_row swap;
        struct memory_row memory;
    };
};

/* The usage of NAME@NUMBER, or with number 0 that of the whole name. */
struct tally {
    char *key;
    char *name;
    uint32_t number;
    struct usage usage;
};

struct last_swaps {
    struct digest content;
    int64_t duration_us[SWAP_STAGE_COUNT];
};

struct history {
    struct database *db;
    struct jobs *writer;
    pthread_mutex_t writing; /* keeps batches in order; taken before `lock` */
    size_t rows_since_trim;

    pthread_mutex_t lock; /* for the rest; never held across a read or a write */
    struct record *queue;
    size_t queued, capacity, dropped;
    struct table unsaved; /* tallies of what has been added since the last batch */
    bool write_due;
    struct table tallies;
    struct table last_swaps;
};

const char *swap_stage_name(enum swap_stage stage)
{
    return stage == SWAP_DISK_TO_HOST ? "disk_to_host" : "host_to_device";
}

static const char *keep(struct record *record, const char *text)
{
    size_t slot = 0;
    while (record->strings[slot])
        slot++;
    return record->strings[slot] = text ? xstrdup(text) : NULL;
}

static void free_record(struct record *record)
{
    for (size_t i = 0; i < COUNT_OF(record->strings); i++)
        free(record->strings[i]);
}

static void free_tally(struct tally *tally)
{
    free(tally->key);
    free(tally->name);
    free(tally);
}

static void free_tallies(struct table *tallies)
{
    size_t cursor = 0;
    for (struct tally *tally; (tally = table_next(tallies, &cursor));)
        free_tally(tally);
    table_free(tallies);
}

/* ---- Writing */

/* What was taken from the queue for one transaction. */
struct batch {
    struct record *records;
    size_t record_count, dropped;
    struct table tallies;
};

static struct batch take_batch(struct history *history)
{
    pthread_mutex_lock(&history->lock);
    struct batch batch = {history->queue, history->queued, history->dropped, history->unsaved};
    history->queue = NULL;
    history->queued = history->capacity = history->dropped = 0;
    history->unsaved = (struct table){0};
    pthread_mutex_unlock(&history->lock);
    return batch;
}

static void write_batch(struct history *history, const struct batch *batch)
{
    struct database *db = history->db;
    database_begin_write(db);
    for (size_t i = 0; i < batch->record_count; i++) {
        const struct record *record = &batch->records[i];
        if (record->type == RECORD_EVENT)
            db_add_event(db, &record->event);
        else if (record->type == RECORD_SWAP)
            db_add_swap(db, &record->swap);
        else
            db_add_memory_sample(db, &record->memory);
    }
    size_t cursor = 0;
    for (const struct tally *tally; (tally = table_next(&batch->tallies, &cursor));) {
        const struct usage *usage = &tally->usage;
        db_add_usage(db, &(struct usage_row){tally->name, tally->number, usage->requests,
                                             usage->errors, usage->prompt_tokens,
                                             usage->output_tokens, usage->first_token_us,
                                             usage->duration_us, usage->last_used_ms});
    }

    history->rows_since_trim += batch->record_count;
    if (history->rows_since_trim >= ROWS_BETWEEN_TRIMS) {
        db_trim_history(db, KEPT_ROWS);
        history->rows_since_trim = 0;
    }
    struct error err;
    if (!database_finish(db, &err))
        log_warning("lost %zu records of history: %s", batch->record_count, err.message);
}

static void flush(struct history *history)
{
    pthread_mutex_lock(&history->writing);
    struct batch batch = take_batch(history);
    if (batch.record_count || batch.tallies.count)
        write_batch(history, &batch);
    pthread_mutex_unlock(&history->writing);

    if (batch.dropped)
        log_warning("dropped %zu records of history, which came faster than the disk took them",
                    batch.dropped);
    for (size_t i = 0; i < batch.record_count; i++)
        free_record(&batch.records[i]);
    free(batch.records);
    free_tallies(&batch.tallies);
}

static void write_soon(void *context)
{
    struct history *history = context;
    clock_sleep_us(BATCH_DELAY_US); /* What comes meanwhile shares the transaction. */
    pthread_mutex_lock(&history->lock);
    history->write_due = false;
    pthread_mutex_unlock(&history->lock);
    flush(history);
}

static void schedule_write(struct history *history)
{
    if (!history->write_due)
        jobs_add(history->writer, write_soon, history);
    history->write_due = true;
}

static void enqueue(struct history *history, struct record *record)
{
    bool is_change = record->type == RECORD_EVENT && record->event.actor;
    pthread_mutex_lock(&history->lock);
    if (history->queued < QUEUE_LIMIT || is_change) {
        history->queue =
            array_reserve(history->queue, &history->capacity, history->queued + 1, sizeof *record);
        history->queue[history->queued++] = *record;
        if (!is_change)
            schedule_write(history);
    } else {
        history->dropped++;
        free_record(record);
    }
    pthread_mutex_unlock(&history->lock);
    if (is_change)
        flush(history);
}

/* ---- Events and memory */

static __attribute__((format(printf, 6, 0))) void
add_event(struct history *history, enum event_kind kind, const struct content *content,
          const char *name, const char *device, const char *format, va_list arguments)
{
    if (!history)
        return;
    char message[1024];
    vsnprintf(message, sizeof message, format, arguments);
    const char *label = content ? content->label : NULL;
    char *label_name = label ? xmemdup(label, strcspn(label, "@")) : NULL;

    struct record record = {.type = RECORD_EVENT};
    record.event.time_ms = clock_wall_ms();
    record.event.kind = event_names[kind];
    record.event.residency = kind == EVENT_LOAD || kind == EVENT_EVICT;
    record.event.content = content ? content->digest : (struct digest){0};
    record.event.subject = keep(&record, label ? label : name);
    record.event.name = keep(&record, content ? label_name : name);
    record.event.device = keep(&record, device);
    record.event.message = keep(&record, message);
    free(label_name);
    if (kind >= EVENT_IMPORT && kind <= EVENT_CHANGE) {
        char *actor = actor_text(actor_current());
        log_info("change by %s: %s", actor, message);
        record.event.actor = keep(&record, actor);
        free(actor);
    }
    enqueue(history, &record);
}

void history_event(struct history *history, enum event_kind kind, const struct content *content,
                   const char *device, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    add_event(history, kind, content, NULL, device, format, arguments);
    va_end(arguments);
}

void history_name_event(struct history *history, enum event_kind kind, const char *name,
                        const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    add_event(history, kind, NULL, name, NULL, format, arguments);
    va_end(arguments);
}

void history_memory(struct history *history, const char *device, struct memory_sample sample)
{
    if (!history)
        return;
    struct record record = {
        .type = RECORD_MEMORY,
        .memory = {clock_wall_ms(), NULL, sample.adapters, sample.kv, sample.cached, sample.free},
    };
    record.memory.device = keep(&record, device);
    enqueue(history, &record);
}

/* ---- Swaps */

static void note_last_swap(void *context, const struct swap_row *swap)
{
    struct history *history = context;
    struct last_swaps *last = table_get(&history->last_swaps, &swap->content, sizeof swap->content);
    if (!last) {
        last = xmemdup(&(struct last_swaps){swap->content, {-1, -1}}, sizeof *last);
        table_put(&history->last_swaps, &last->content, sizeof last->content, last);
    }
    for (enum swap_stage stage = 0; stage < SWAP_STAGE_COUNT; stage++)
        if (strcmp(swap->stage, swap_stage_name(stage)) == 0)
            last->duration_us[stage] = swap->duration_us;
}

void history_swap(struct history *history, enum swap_stage stage, const struct content *content,
                  const char *device, int64_t duration_us)
{
    if (!history)
        return;
    struct record record = {
        .type = RECORD_SWAP,
        .swap = {.time_ms = clock_wall_ms(),
                 .stage = swap_stage_name(stage),
                 .content = content->digest,
                 .size_bytes = content->size_bytes,
                 .duration_us = duration_us},
    };
    record.swap.subject = keep(&record, content->label);
    record.swap.device = keep(&record, device);
    record.swap.passing = content->merged;
    pthread_mutex_lock(&history->lock);
    if (!record.swap.passing)
        note_last_swap(history, &record.swap);
    pthread_mutex_unlock(&history->lock);
    enqueue(history, &record);
}

int64_t history_last_swap_us(struct history *history, const struct content *content,
                             enum swap_stage stage)
{
    pthread_mutex_lock(&history->lock);
    const struct last_swaps *last =
        table_get(&history->last_swaps, &content->digest, sizeof content->digest);
    int64_t duration_us = last ? last->duration_us[stage] : -1;
    pthread_mutex_unlock(&history->lock);
    return duration_us;
}

void history_forget_content(struct history *history, const struct digest *content)
{
    if (!history)
        return;
    pthread_mutex_lock(&history->lock);
    free(table_remove(&history->last_swaps, content, sizeof *content));
    pthread_mutex_unlock(&history->lock);
}

/* ---- Usage */

static struct tally *find_tally(struct table *tallies, const char *name, uint32_t number,
                                bool create)
{
    char *key = xasprintf("%s@%u", name, number);
    struct tally *tally = table_get(tallies, key, strlen(key));
    if (tally || !create) {
        free(key);
        return tally;
    }
    tally = xmalloc(sizeof *tally);
    *tally = (struct tally){.key = key, .name = xstrdup(name), .number = number};
    table_put(tallies, key, strlen(key), tally);
    return tally;
}

static void add_usage(struct usage *sum, const struct usage *more)
{
    sum->requests += more->requests;
    sum->errors += more->errors;
    sum->prompt_tokens += more->prompt_tokens;
    sum->output_tokens += more->output_tokens;
    sum->first_token_us += more->first_token_us;
    sum->duration_us += more->duration_us;
    sum->last_used_ms = MAX(sum->last_used_ms, more->last_used_ms);
}

static void count_usage(struct history *history, const char *name, uint32_t number,
                        const struct usage *usage)
{
    add_usage(&find_tally(&history->tallies, name, 0, true)->usage, usage);
    if (number)
        add_usage(&find_tally(&history->tallies, name, number, true)->usage, usage);
}

static void restore_usage(void *history, const struct usage_row *row)
{
    count_usage(history, row->name, row->number,
                &(struct usage){row->requests, row->errors, row->prompt_tokens, row->output_tokens,
                                row->first_token_us, row->duration_us, row->last_used_ms});
}

void history_request(struct history *history, const char *name, uint32_t number, struct usage usage)
{
    if (!history)
        return;
    usage.last_used_ms = clock_wall_ms();
    pthread_mutex_lock(&history->lock);
    count_usage(history, name, number, &usage);
    add_usage(&find_tally(&history->unsaved, name, number, true)->usage, &usage);
    schedule_write(history);
    pthread_mutex_unlock(&history->lock);
}

struct usage history_usage(struct history *history, const char *name, uint32_t number)
{
    pthread_mutex_lock(&history->lock);
    const struct tally *tally = find_tally(&history->tallies, name, number, false);
    struct usage usage = tally ? tally->usage : (struct usage){0};
    pthread_mutex_unlock(&history->lock);
    return usage;
}

void history_forget_version(struct history *history, const char *name, uint32_t number)
{
    if (!history)
        return;
    pthread_mutex_lock(&history->lock);
    const struct tally *tally = find_tally(&history->tallies, name, number, false);
    if (tally)
        free_tally(table_remove(&history->tallies, tally->key, strlen(tally->key)));
    pthread_mutex_unlock(&history->lock);
}

/* ---- Queries that read the database */

static struct database *begin_query(struct history *history)
{
    flush(history);
    database_begin_read(history->db);
    return history->db;
}

static json_t *finish_query(struct history *history, json_t *result, struct error *err)
{
    if (database_finish(history->db, err))
        return result;
    json_decref(result);
    return NULL;
}

json_t *history_events(struct history *history, struct event_filter filter, struct error *err)
{
    struct database *db = begin_query(history);
    return finish_query(
        history, db_events(db, filter.after_id, filter.name, filter.digest, filter.limit), err);
}

json_t *history_swaps(struct history *history, enum swap_stage stage, const struct content *content,
                      int64_t window_ms, uint32_t slices, struct error *err)
{
    struct database *db = begin_query(history);
    const struct digest *digest = content ? &content->digest : NULL;
    return finish_query(history,
                        swap_summary(db, swap_stage_name(stage), digest, window_ms, slices), err);
}

json_t *history_memory_samples(struct history *history, int64_t window_ms, int64_t step_ms,
                               struct error *err)
{
    struct database *db = begin_query(history);
    int64_t since_ms = window_ms ? clock_wall_ms() - window_ms : 0;
    return finish_query(history, db_memory_samples(db, since_ms, MAX(step_ms, 1)), err);
}

/* ---- Opening */

bool history_open(struct store *store, struct history **out, struct error *err)
{
    struct history *history = xcalloc(1, sizeof *history);
    pthread_mutex_init(&history->writing, NULL);
    pthread_mutex_init(&history->lock, NULL);
    history->rows_since_trim =
        ROWS_BETWEEN_TRIMS; /* Trim at the first write, in case runs are short. */
    history->writer = jobs_start("history", 1);

    char *path = path_join(store_folder(store), STORE_CATALOG);
    bool ok = database_open(path, DURABLE_LATER, &history->db, err);
    free(path);
    if (ok) {
        database_begin_read(history->db);
        db_each_usage(history->db, restore_usage, history);
        db_each_last_swap(history->db, note_last_swap, history);
        ok = database_finish(history->db, err);
    }
    if (ok)
        *out = history;
    else
        history_close(history);
    return ok;
}

void history_close(struct history *history)
{
    if (!history)
        return;
    jobs_stop(history->writer); /* This runs the write that is due for any queued rows. */
    database_close(history->db);

    size_t cursor = 0;
    for (void *last; (last = table_next(&history->last_swaps, &cursor));)
        free(last);
    free_tallies(&history->tallies);
    table_free(&history->last_swaps);
    pthread_mutex_destroy(&history->writing);
    pthread_mutex_destroy(&history->lock);
    free(history);
}
