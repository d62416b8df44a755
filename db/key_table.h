/* key_table.h - rows of API keys. Call these inside a transaction of database.h. */
#pragma once

#include <stdint.h>

#include "base/json/json.h"
#include "base/text/name.h"
#include "db/database.h"

struct key_row {
    char name[KEY_NAME_BYTES];
    struct digest secret_digest;
    char adapters[1024];        /* globs, one on each line */
    uint32_t max_concurrent;    /* 0 for no limit */
    uint32_t tokens_per_minute; /* likewise */
    int64_t added_ms;
};

void db_each_key(struct database *db, void (*visit)(void *context, const struct key_row *key),
                 void *context);

/* Adds the key, or replaces the one of its name. */
void db_put_key(struct database *db, const struct key_row *key);

/* Removes the key with this secret, if there is one, and remembers the secret for good. */
void db_revoke_key(struct database *db, const struct digest *secret_digest, int64_t now_ms);
bool db_key_is_revoked(struct database *db, const struct digest *secret_digest);

/* A new array of their digests, sorted. */
json_t *db_revoked_keys(struct database *db);
