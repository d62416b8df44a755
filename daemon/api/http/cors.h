/* cors.h - the headers that let a page of another origin call lorad from a browser.
 *
 * They only tell the browser what the page may send and read. A request needs its key all the same.
 */
#pragma once

#include <stdbool.h>

#include "base/buffer.h"

struct http_reader;

/* A zeroed struct allows no origin. */
struct cors_rules {
    char *const *origins;    /* end with NULL; "*" stands for all */
    bool allows_credentials; /* for the origins that are named, and never through "*" */
};

/* Whether a browser asks if it may send a request. */
bool cors_is_preflight(const struct http_reader *request);

bool cors_allows(const struct cors_rules *rules, const struct http_reader *request);

/* Whether a page of an origin that is not allowed has posted this, in a form for which browsers
 * send no preflight. */
bool cors_is_unasked_post(const struct cors_rules *rules, const struct http_reader *request);

/* Appends the header lines for any reply to this request, which may be unfinished. `others` are the
 * reply's other lines, which the page may then read. */
void cors_append_headers(struct buffer *out, const struct cors_rules *rules,
                         const struct http_reader *request, const struct buffer *others);
