/* inference.h - what the routes for clients work with, in every dialect.
 *
 * Start-up fills it and owns what it points to. It never changes afterwards, so any thread may read
 * it.
 */
#pragma once

#include <stdint.h>

#include "api/generation/input/defaults.h"
#include "api/generation/served_model.h"
#include "engine/planning/layout.h"

struct inference {
    struct models models;
    const struct layout *layout;

    /* For preparing a request. */
    struct request_defaults defaults;
    uint32_t tool_format;       /* an index into TOOL_FORMAT_NAMES */
    uint32_t thinking_format;   /* and one into THINKING_FORMAT_NAMES */
    json_t *template_variables; /* for chats that leave them unset; or NULL */
    struct grammar_cache *grammars;
    struct response_store *responses; /* for previous_response_id */

    /* Where a finished one is counted. */
    struct history *history;
    struct meter *meter;
    struct metrics *metrics;
};
