/* history_tables.h - rows of events, swaps, memory samples and usage.
 *
 * Call these inside a transaction of database.h. Strings in a visited row last for that visit.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/json/json.h"
#include "db/database.h"

struct event_row {
    int64_t time_ms;
    const char *kind;
    bool residency; /* bounded apart from the rest, which a storm of swaps must not push out */
    const char *subject, *name, *device, *actor, *message; /* all but the last may be NULL */
    struct digest content;
};

struct swap_row {
    int64_t time_ms;
    const char *stage, *subject, *device;
    struct digest content;
    uint64_t size_bytes;
    int64_t duration_us;
    bool passing; /* the content is in no catalog, so its last swap is not kept */
};

struct memory_row {
    int64_t time_ms;
    const char *device;
    uint64_t adapters, kv, cached, free;
};

struct usage_row {
    const char *name;
    uint32_t number;
    uint64_t requests, errors, prompt_tokens, output_tokens, first_token_us, duration_us;
    int64_t last_used_ms;
};

void db_add_event(struct database *db, const struct event_row *event);
void db_add_swap(struct database *db, const struct swap_row *swap);
void db_add_memory_sample(struct database *db, const struct memory_row *sample);

/* Adds to the sums of the row. */
void db_add_usage(struct database *db, const struct usage_row *usage);

/* Keeps about the newest `rows` of each kind. */
void db_trim_history(struct database *db, int64_t rows);

typedef void usage_visitor(void *context, const struct usage_row *usage);
typedef void swap_visitor(void *context, const struct swap_row *swap);

/* A version that has been removed is given with number 0. */
void db_each_usage(struct database *db, usage_visitor *visit, void *context);

/* Only the stage, content and duration are set. */
void db_each_last_swap(struct database *db, swap_visitor *visit, void *context);

/* `content` may be NULL. The rows' own is not set. */
void db_each_swap(struct database *db, const char *stage, const struct digest *content,
                  int64_t since_ms, swap_visitor *visit, void *context);

/* As history_events and history_memory_samples describe them. */
json_t *db_events(struct database *db, int64_t after_id, const char *name,
                  const struct digest *content, uint32_t limit);
json_t *db_memory_samples(struct database *db, int64_t since_ms, int64_t step_ms);
