/* meter.h - the requests and tokens of each key and adapter over time, to bill by.
 *
 * Counting never waits for the disk. A thread commits the counts twice a second, durably, and keeps
 * them for the next try if that fails. The table stays bounded without losing a count: its oldest
 * seconds are folded into hours, and its oldest hours into days. Days are UTC's.
 * Any thread may call in.
 */
#pragma once

#include "adapters/store/store.h"
#include "base/json/json.h"
#include "db/meter_table.h"

#define METER_KEPT_ROWS 100000 /* of seconds, and as many of hours */
#define METER_KEPT_DAYS 800

struct meter;

bool meter_open(struct store *store, struct meter **out, struct error *err);

/* Writes what is left. NULL is allowed. */
void meter_close(struct meter *meter);

/* A request that ended at `time_s`. `key` is empty for none, and `adapter` for the base. */
void meter_add(struct meter *meter, int64_t time_s, const char *key, const char *adapter,
               struct metered request);

/* The rest block, and cover all that was added before the call. */

bool meter_flush(struct meter *meter, struct error *err);

/* New JSON, or NULL with `err`. The rows are sorted by their first member, which is named as `by`
 * is. The key of callers without one is null.
 *   {"by", "precision_s", "rows": [{"key", "requests", "prompt_tokens", "cached_tokens",
 *                                   "output_tokens"}]}
 * "precision_s" is 1, or the hour or day that was folded around an end of the period. */
json_t *meter_report(struct meter *meter, const struct meter_query *query, const char *base_name,
                     struct error *err);

/* "key", "adapter" or "day". */
const char *meter_group_name(enum meter_group group);
