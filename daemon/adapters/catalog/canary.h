/* canary.h - which requests a canary gets, and what the catalog keeps about how it fared.
 *
 * A trial is one canary from its start to its end, whatever its share becomes meanwhile. It is
 * known by the adapter's name and the time of that start.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"
#include "base/text/name.h"

struct catalog;

/* A session is the requests that carry one id, such as a user's. It is known by a hash of the id,
 * which is the same on every machine. An empty id gives NO_SESSION. */
#define NO_SESSION 0
uint64_t session_of(const char *id, size_t length);

/* How a request for a bare name was split between the live version and the canary. */
struct draw {
    char name[MAX_NAME_BYTES + 1]; /* empty if nothing was drawn */
    int64_t since_ms;              /* of the trial */
    uint64_t session;
    double share;
    bool to_canary;
    bool guarded;
    bool texts_differ; /* the two versions have different tokenizers or templates */
};

struct trial {
    uint32_t live, canary;
    int64_t since_ms; /* 0 for a canary that schema 1 stored */
    bool guarded;
    bool guard_came_last; /* it ended the canary, and the roles have not changed since */
};

/* False if there is no such name, or it has no canary. It never waits. */
bool catalog_trial(struct catalog *catalog, const char *name, struct trial *out);

/* ---- These block. */

/* Ends the name's canary, and records the reason until that version is promoted again. */
bool catalog_end_by_guard(struct catalog *catalog, const char *name, const char *reason,
                          struct error *err);

/* ERR_CONFLICT with the field "unless_ended" if there is such a record of the version. */
bool catalog_check_not_ended(struct catalog *catalog, const char *name, uint32_t number,
                             struct error *err);

/* A trial's evidence is bytes that the catalog keeps until the trial ends. */
bool catalog_save_evidence(struct catalog *catalog, const char *name, int64_t since_ms,
                           const void *bytes, size_t size_bytes, struct error *err);

typedef void evidence_visitor(void *context, const char *name, int64_t since_ms, const void *bytes,
                              size_t size_bytes);
bool catalog_each_evidence(struct catalog *catalog, evidence_visitor *visit, void *context,
                           struct error *err);
