/* keys.h - tenants' API keys. Only a secret's SHA-256 is kept, which is enough for random ones.
 *
 * Any thread may call in. Adding and removing block until they are durable; nothing else waits.
 */
#pragma once

#include <stdbool.h>

#include "adapters/store/store.h"
#include "base/json/json.h"
#include "db/key_table.h"

/* Every secret starts with this, so a revoked one is not mistaken for a token of someone else's. */
#define KEY_PREFIX "lorad_"

struct keys;

bool keys_open(struct store *store, struct keys **out, struct error *err);

/* NULL is allowed. */
void keys_close(struct keys *keys);

/* `globs` is an array of strings. Returns the key as keys_list has it, with its secret as "key". */
json_t *keys_add(struct keys *keys, const char *name, const json_t *globs, uint32_t max_concurrent,
                 struct error *err);

/* Its running requests finish. */
bool keys_remove(struct keys *keys, const char *name, struct error *err);

/* By name: [{"name", "adapters", "max_concurrent", "added_ms", "in_flight", "requests"}] */
json_t *keys_list(struct keys *keys);

/* Whether the state folder has ever had a key. Removing the last must not let everyone in over TCP.
 */
bool keys_ever(struct keys *keys);

bool keys_find(struct keys *keys, const char *secret, struct key_row *out);

/* Around a request. Entering is ERR_OVERLOADED at the key's limit. A zeroed row has none. */
bool keys_enter(struct keys *keys, const struct key_row *key, struct error *err);
void keys_leave(struct keys *keys, const struct key_row *key);
