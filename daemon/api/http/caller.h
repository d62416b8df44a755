/* caller.h - who sent a request, as access.h found. A zeroed struct is a client without limits. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/os/actor.h"
#include "db/key_table.h"

struct caller {
    bool is_admin;
    bool is_confined;   /* to key.adapters */
    struct key_row key; /* a tenant's; else its name is empty, and any other key gives its digest */
    char hub_token[256]; /* a bearer token that is the hub's rather than ours, or empty */
    char key_label[KEY_NAME_BYTES]; /* a tenant's name, "admin key", "api key 2", or empty */
    struct actor actor;
    uint64_t session; /* of its X-Session-ID, as in adapters/catalog/canary.h */
};

/* Whom the caller's work counts for where threads are shared: its tenant, or else `otherwise`. */
static inline const char *caller_owner(const struct caller *caller, const char *otherwise)
{
    return *caller->key.name ? caller->key.name : otherwise;
}

/* Globs of the names that exist for the caller, or NULL for all. */
static inline const char *caller_adapters(const struct caller *caller)
{
    return caller->is_confined ? caller->key.adapters : NULL;
}
