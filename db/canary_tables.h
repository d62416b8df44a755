/* canary_tables.h - a running canary's evidence, and the guard's verdicts on those that it ended.
 *
 * Call these inside a transaction of database.h. db_put_adapter drops the evidence when the canary
 * ends, and a verdict when its version serves again.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/json/json.h"
#include "db/database.h"

/* It does nothing unless the canary that started then is still running. */
void db_put_evidence(struct database *db, const char *name, int64_t since_ms, const void *bytes,
                     size_t size_bytes);

void db_each_evidence(struct database *db,
                      void (*visit)(void *context, const char *name, int64_t since_ms,
                                    const void *bytes, size_t size_bytes),
                      void *context);

/* A verdict belongs to the number, so it outlives the version and the name. */
void db_put_guard_verdict(struct database *db, const char *name, uint32_t number,
                          const char *reason);

/* The caller frees it. NULL without a verdict. */
char *db_guard_reason(struct database *db, const char *name, uint32_t number);

/* New JSON, oldest first: [{"version", "time_ms", "reason"}] */
json_t *db_guard_verdicts(struct database *db, const char *name);
