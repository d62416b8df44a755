/* service.h - all that a started daemon has, as the routes see it. Start-up fills and owns it. */
#pragma once

#include <stdint.h>

#include "adapters/content.h"
#include "api/generation/input/defaults.h"
#include "base/json/json.h"
#include "engine/planning/layout.h"
#include "model/config/config.h"

/* Once the API has it, only `replicas` changes, so any thread may read the rest. */
struct service {
    struct base_model base;
    struct request_defaults defaults;
    struct layout layout;
    uint32_t context; /* the most tokens in a prompt and its output */
    int64_t started_ms;
    char *const *lora_modules;   /* each NAME=SOURCE; ends with NULL, or is NULL */
    const char *auto_import;     /* a glob, or NULL */
    const char *default_adapter; /* takes the place of the base in requests; or NULL */

    uint32_t tool_format;       /* counts in TOOL_FORMAT_NAMES */
    json_t *template_variables; /* for chats that leave them unset; or NULL */

    struct grammar_cache *grammars;
    struct store *store;
    struct history *history;
    struct catalog *catalog;
    struct host_cache *host_cache;
    struct admin *admin;
    struct metrics *metrics;
    struct keys *keys;
    struct grants *grants;
    struct blends *blends;
    struct replicas *replicas; /* for the event loop; NULL once shutdown has stopped them */
};
