/* keys.h - tenants' API keys. Only a secret's SHA-256 is kept, which is enough for random ones.
 *
 * Any thread may call in. Changes block until they are durable, and record their events. Nothing
 * that a request calls waits.
 */
#pragma once

#include <stdbool.h>

#include "adapters/store/store.h"
#include "base/json/json.h"
#include "db/key_table.h"
#include "history/history.h"

/* Every secret starts with this, so a revoked one is not mistaken for a token of someone else's. */
#define KEY_PREFIX "lorad_"

struct keys;

bool keys_open(struct store *store, struct history *history, struct keys **out, struct error *err);

/* NULL is allowed. */
void keys_close(struct keys *keys);

/* ---- For the operator */

#define LIMIT_UNSET UINT32_MAX

/* What is unset stays as it is, or in a new key is no limit. A limit of 0 is none. */
struct key_order {
    const char *name;
    const json_t *globs; /* an array of strings; empty when unset */
    uint32_t max_concurrent, tokens_per_minute;
};

/* Each returns the key as keys_list has it. Without `secret_digest` a secret is made, and returned
 * as "key". A digest that was revoked is ERR_CONFLICT. */
json_t *keys_add(struct keys *keys, const struct key_order *order,
                 const struct digest *secret_digest, struct error *err);
json_t *keys_change(struct keys *keys, const struct key_order *order, struct error *err);

/* For good; its running requests finish. A digest need not be of a key that is here. */
bool keys_revoke(struct keys *keys, const char *name, struct error *err);
bool keys_revoke_digest(struct keys *keys, const struct digest *secret_digest, struct error *err);

/* By name: [{"name", "adapters", "max_concurrent", "tokens_per_minute", "added_ms", "in_flight",
 * "requests", "refused", "tokens_left"}] */
json_t *keys_list(struct keys *keys);

/* Sets a manifest's "keys" and "revoked_keys", each only if there are any. */
bool keys_export(struct keys *keys, json_t *manifest, struct error *err);

/* ---- For requests. A zeroed row has no limits. */

/* Whether the state folder has ever had a key. Removing the last must not let everyone in over TCP.
 */
bool keys_ever(struct keys *keys);

bool keys_find(struct keys *keys, const char *secret, struct key_row *out);

/* Around a request. Entering is ERR_OVERLOADED at the key's --max-concurrent. */
bool keys_enter(struct keys *keys, const struct key_row *key, struct error *err);
void keys_leave(struct keys *keys, const struct key_row *key);

/* Spends a prompt's tokens if the key has them, or is ERR_OVERLOADED with the wait for them. */
bool keys_spend_prompt(struct keys *keys, const struct key_row *key, uint64_t tokens,
                       uint32_t *wait_s, struct error *err);

/* Spends tokens whether it has them or not. A negative count gives them back. */
void keys_spend(struct keys *keys, const struct key_row *key, int64_t tokens);
