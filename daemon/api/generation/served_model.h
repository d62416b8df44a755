/* served_model.h - from what a request calls its model to the versions that serve it.
 *
 * It takes two steps, both off the event loop. Selecting finds the versions, and can wait for the
 * hub. Loading makes a blend and reads a version's own tokenizer and template.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "adapters/catalog/catalog.h"
#include "adapters/merge/blend.h"
#include "api/http/caller.h"

/* The models that a request can name. All of it is borrowed, and none of it changes. */
struct models {
    const struct base_model *base;
    uint32_t context;   /* the most tokens in a prompt and its output */
    int64_t started_ms; /* since when the base is served */
    struct catalog *catalog;
    struct blends *blends;
    const char *default_adapter; /* takes the place of the base in requests; or NULL */

    /* For names that are not in the catalog yet, or that need a token. */
    const char *auto_import; /* a glob, or NULL */
    struct control *control;
    struct grants *grants;
};

/* Where to look for a name that is not in the catalog. */
enum adapter_source {
    SOURCE_HUB, /* or S3, for a name that starts with s3:// */
    SOURCE_S3,
    SOURCE_LOCAL,
};

/* Everything is borrowed. A zeroed struct asks for the base, even with a default adapter. */
struct model_query {
    const struct caller *caller; /* needed for an adapter */
    const char *name;            /* NULL and "" name the base too */
    enum adapter_source source;
    const char *token; /* the caller's own for the hub, or NULL */
    uint64_t session;  /* see model_query_read_session */

    uint32_t part_count; /* of a blend, which takes the place of the name */
    const char *part_names[MAX_MIX_TERMS];
    float part_weights[MAX_MIX_TERMS];
    struct blend_recipe recipe;
};

/* Reads LoRAX's adapter_source and api_token. */
bool model_query_read_source(const json_t *object, struct model_query *query, struct error *err);

/* Reads the id that keeps a request on one side of a canary, in any dialect's spelling. Without one
 * in the body it takes the caller's. */
void model_query_read_session(const json_t *body, struct model_query *query);

/* The base, or the versions that a name stood for when the request came. */
struct served_model {
    struct selection selection;
    struct content *blend; /* held; it runs in place of the terms that it was made of */
    struct model_text text;
    uint32_t vocab;
    bool has_tower;  /* other servers would show this base images */
    bool is_unnamed; /* it is the default adapter, whose name the caller may not use */
};

/* Whether a request's name for its model, which may be NULL, names no adapter. */
bool served_model_is_base(const struct models *models, const char *name);

enum selection_outcome {
    MODEL_SELECTED,
    MODEL_REFUSED,
    MODEL_NEEDS_HUB, /* for an import, or to check a token; `err` says that it is unknown */
};

/* Never waits. Free `out` whatever the outcome. */
enum selection_outcome served_model_select(const struct models *models,
                                           const struct model_query *query,
                                           struct served_model *out, struct error *err);

/* The same, but it waits for the hub, until `given_up` is set. */
bool served_model_fetch(const struct models *models, const struct model_query *query,
                        const atomic_bool *given_up, struct served_model *out, struct error *err);

/* Whether the model needs a blend made, or has its own tokenizer or template, which may be slow. */
bool served_model_may_be_slow(const struct model_query *query, const struct served_model *model);

/* Completes a selected model. */
bool served_model_load(const struct models *models, const struct model_query *query,
                       struct served_model *model, struct error *err);

/* Selects and loads, without the hub. Free `out` after a failure as well. */
bool served_model_resolve(const struct models *models, const struct model_query *query,
                          struct served_model *out, struct error *err);

/* The versions as the caller may see them named. NULL for the base and what stands in for it. */
const char *served_model_label(const struct served_model *model);

void served_model_free(struct served_model *model);
