/* fleet.h - one manifest applied to one daemon or several.
 *
 * The daemons move in step, name by name: all import, then all promote. So a version gets requests
 * only once every daemon that answers has the same content under its number. One that doesn't
 * answer holds nobody back, and catches up at the next run.
 */
#pragma once

#include "tui/client/client.h"

struct member {
    struct client *client;
    struct error absence; /* why it can't be reached; ERR_NONE while it can */
    json_t *catalog;      /* its manifest as last read, with "commit" and "keep_versions" */
    json_t *changes;      /* the actions taken */
    json_t *failed;       /* {"action", "error"} */
    json_t *withheld;     /* {"action", "reason"} */
};

struct fleet {
    struct member *members;
    size_t count;
    bool named; /* lines say which daemon they are about */
    bool dry_run;
    bool prune;
    bool force; /* prune even where the base is another */
    bool quiet;
    bool shares_keys; /* the file has keys, so the daemons' are compared */
};

static inline bool member_answers(const struct member *member)
{
    return member->absence.code == ERR_NONE;
}

/* Reads each catalog, again if it has been read. */
void fleet_survey(struct fleet *fleet);

/* Warns of each daemon that serves another base than the manifest's, or refuses to prune there. */
bool fleet_check_bases(const struct fleet *fleet, const json_t *wanted, struct error *err);

/* Takes the steps from the surveyed catalogs to `wanted`, and prints them. The digests that
 * `wanted` leaves open are filled in from the first daemon to have the version. */
void fleet_apply(struct fleet *fleet, json_t *wanted);

/* ---- differences.c */

/* How the catalogs of those that answer differ from each other, as a new array of
 *   {"adapter" (null for the base or a key), "what", "values": [{"value", "daemons": [...]}]} */
json_t *fleet_differences(const struct fleet *fleet);

void print_difference(const json_t *difference);
