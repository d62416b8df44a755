/* store.h - finished responses and their conversations, in memory.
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

/* What an entry counts for beside its texts. */
#define RESPONSE_ENTRY_BYTES 512

/* An entry's texts, which are JSON. */
enum stored_text {
    STORED_CONVERSATION, /* all items up to the end of the output, with a comma after each */
    STORED_RESPONSE,     /* the response object, without its settings */
    STORED_SETTINGS,     /* an object of those */
    STORED_TEXTS,
};

struct response_store;

struct response_store *response_store_new(uint64_t size_bytes);

/* NULL is allowed. */
void response_store_free(struct response_store *store);

/* The id must be new. `now_us` is on a clock that does not go back. */
void response_store_put(struct response_store *store, const struct digest *owner, const char *id,
                        const struct buffer texts[STORED_TEXTS], int64_t now_us);

/* Appends that text, if the owner has an entry of that id. */
bool response_store_get(struct response_store *store, const struct digest *owner, const char *id,
                        enum stored_text which, struct buffer *text, int64_t now_us);

/* False if the owner has no entry of that id. */
bool response_store_delete(struct response_store *store, const struct digest *owner, const char *id,
                           int64_t now_us);
