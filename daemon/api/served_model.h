/* served_model.h - from what a request calls its model to the versions that serve it.
 *
 * It can read files, so call it off the event loop. An import, a question to the hub or a new blend
 * can take seconds, and is done only for a query that may wait.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "adapters/blend.h"
#include "adapters/registry.h"
#include "api/caller.h"
#include "api/service.h"

/* Where to look for a name that is not in the catalog. */
enum adapter_source {
    SOURCE_HUB, /* or S3, for a name that starts with s3:// */
    SOURCE_S3,
    SOURCE_LOCAL,
};

/* Everything is borrowed. A zeroed struct asks for the base, even beside a default adapter. */
struct model_query {
    const struct caller *caller; /* needed for an adapter */
    const char *name;            /* NULL and "" name the base too */
    enum adapter_source source;
    const char *token; /* the caller's own for the hub, or NULL */

    uint32_t part_count; /* of a blend, which takes the place of the name */
    const char *part_names[MAX_MIX_TERMS];
    float part_weights[MAX_MIX_TERMS];
    struct blend_recipe recipe;

    bool may_wait;
};

/* Reads LoRAX's adapter_source and api_token. */
bool model_query_read_source(const json_t *object, struct model_query *query, struct error *err);

/* The base, or the versions that a name stood for when the request came. */
struct served_model {
    struct selection selection;
    struct version
        *blend; /* held; it runs in place of the selection's terms, which are its parts */
    struct model_text text;
    uint32_t vocab;
    bool must_wait; /* after a failure: a query that may wait would get further */
};

/* Whether a request's name for its model, which may be NULL, names no adapter. */
bool served_model_is_base(const struct service *service, const char *name);

/* Free `out` after a failure as well. */
bool served_model_resolve(const struct service *service, const struct model_query *query,
                          struct served_model *out, struct error *err);
void served_model_free(struct served_model *model);
