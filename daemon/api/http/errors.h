/* errors.h - the daemon's own form of an error reply, which is OpenAI's.
 *
 * Every route uses it unless its dialect has another.
 */
#pragma once

#include "api/http/http.h"

/* Ends the exchange with an error, in one dialect's form. */
typedef void error_replier(struct exchange *exchange, const struct error *err);

error_replier http_refuse;

/* The body of such a reply, as new JSON. */
typedef json_t *error_writer(const struct error *err, int status);

error_writer http_error_json;

/* 405 for a path that takes other methods, or with NULL, 404. */
void http_refuse_unrouted(struct exchange *exchange, const char *allowed_methods);
