/* stored.h - what a client can do with a response that is in the store. */
#pragma once

#include "api/dialects/responses/store.h"
#include "api/http/http.h"

#define RESPONSE_PATH "/v1/responses/"

/* GET and DELETE of RESPONSE_PATH and an id. Each ends the exchange. */
void stored_response_fetch(struct response_store *store, struct exchange *exchange);
void stored_response_delete(struct response_store *store, struct exchange *exchange);

/* A new array, with the stored output item in place of each `item_reference`; or NULL. */
json_t *stored_resolve_references(struct response_store *store, const struct caller *caller,
                                  const json_t *items, struct error *err);
