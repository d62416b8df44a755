/* meter_table.h - rows of metered usage. Call these inside a transaction of database.h. */
#pragma once

#include <stdint.h>

#include "db/database.h"

#define SECOND_S 1
#define HOUR_S 3600
#define DAY_S 86400

struct metered {
    uint64_t requests, prompt_tokens, cached_tokens, output_tokens;
};

/* The requests of one key and adapter that ended in one second, hour or day. */
struct meter_row {
    int64_t span_s, start_s;
    const char *key;     /* empty for none */
    const char *adapter; /* empty for the base */
    struct metered sums;
};

enum meter_group {
    BY_KEY,
    BY_ADAPTER,
    BY_DAY,
};

/* Takes the rows that start at `since_s` or later, and before `until_s`. */
struct meter_query {
    enum meter_group by;
    int64_t since_s, until_s;
    const char *key; /* or NULL for all */
};

/* Adds to the sums of the row. */
void db_add_metered(struct database *db, const struct meter_row *row);

/* Adds all but about the newest `kept` rows of one span to those of a longer one. */
void db_fold_meter(struct database *db, int64_t span_s, int64_t kept, int64_t longer_s);

void db_drop_metered_days(struct database *db, int64_t before_s);

/* One row for each group. Beside its sums, only what it is grouped by means anything. */
void db_each_metered(struct database *db, const struct meter_query *query,
                     void (*visit)(void *context, const struct meter_row *row), void *context);

/* The longest span of a row that has `time_s` inside it, and not at its start; or a second. It
 * always reads the table. */
int64_t db_metered_span_around(struct database *db, int64_t time_s);
