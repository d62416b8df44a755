/* evaluation.h - runs a data set through versions, and compares each of the others with the first.
 *
 * The daemon scores a few rows at a time, and only sums and the worst rows are kept here.
 */
#pragma once

#include "tui/client/client.h"

#define MOST_ROWS_AT_ONCE 256

struct evaluation_order {
    const char *path;
    const json_t *names; /* versions, mixes or the base */
    bool generates;
    json_t *max_tokens; /* or NULL */
    size_t rows_at_once;
    double margin; /* by which a version may be worse, and still be "within_margin" */
};

/* Returns the report that docs/loractl.md describes, and has the daemon keep each
 * version's summary. */
json_t *evaluate(struct client *client, const struct evaluation_order *order, struct error *err);
