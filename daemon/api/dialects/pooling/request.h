/* request.h - reads the bodies of the routes in pooling.h.
 *
 * Unknown fields are ignored. A known one that would change the answer and that lorad can't honour
 * is refused by name.
 */
#pragma once

#include "api/generation/generation.h"

/* Over all of a request's inputs. */
#define MAX_REPLY_VALUES (1U << 23)

struct pooling_state {
    bool activates;
    const char *task;    /* that the request expects; or NULL */
    uint32_t dimensions; /* 0 for all */
    bool as_base64;
    enum dtype dtype; /* of base64's bytes */

    /* Owned arrays of strings, for pairs. There is one query, or one for each document. */
    json_t *queries;
    json_t *documents;
    uint32_t top_n; /* 0 for all */
    bool returns_documents;
};

bool pooling_parse_classify(const json_t *body, struct generation_request *request,
                            struct error *err);
bool pooling_parse_embeddings(const json_t *body, struct generation_request *request,
                              struct error *err);
bool pooling_parse_raw(const json_t *body, struct generation_request *request, struct error *err);
bool pooling_parse_score(const json_t *body, struct generation_request *request, struct error *err);
bool pooling_parse_rerank(const json_t *body, struct generation_request *request,
                          struct error *err);

/* A classifier reads each pair as one input. An embedding adapter reads the queries, and then the
 * documents. */
bool pooling_fit_model(struct generation *generation, const struct inference *inference,
                       struct error *err);

void pooling_free_state(void *context);
