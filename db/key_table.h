/* key_table.h - rows of API keys. Call these inside a transaction of database.h. */
#pragma once

#include <stdint.h>

#include "db/database.h"

struct key_row {
    char name[64];
    struct digest secret_digest;
    char adapters[1024];     /* globs, one on each line */
    uint32_t max_concurrent; /* 0 for no limit */
    int64_t added_ms;
};

void db_each_key(struct database *db, void (*visit)(void *context, const struct key_row *key),
                 void *context);
void db_add_key(struct database *db, const struct key_row *key);
void db_remove_key(struct database *db, const char *name);
