/* store.h - the conversations that `previous_response_id` goes on from, in memory.
 *
 * Each belongs to an owner, and does not exist for any other. When the store is full, the owner who
 * holds the most loses its oldest, so that a busy key can't push out a quiet one's. Any thread may
 * call in.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/buffer.h"
#include "base/digest.h"
#include "base/size.h"

#define RESPONSE_STORE_BYTES (128 * MIB)
#define RESPONSE_STORE_HOURS 24

/* What an entry counts for beside its text. */
#define RESPONSE_ENTRY_BYTES 512

struct response_store;

struct response_store *response_store_new(uint64_t size_bytes);

/* NULL is allowed. */
void response_store_free(struct response_store *store);

/* The id must be new. `now_us` is on a clock that does not go back. */
void response_store_put(struct response_store *store, const struct digest *owner, const char *id,
                        const struct buffer *text, int64_t now_us);

/* Appends the text, if the owner has an entry of that id. */
bool response_store_get(struct response_store *store, const struct digest *owner, const char *id,
                        struct buffer *text, int64_t now_us);
