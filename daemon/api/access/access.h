/* access.h - who a client is, and what it may do.
 *
 * On the Unix socket the file's mode decides who may connect, and the peer's credentials who is an
 * administrator. On TCP, bearer keys decide both. A tenant's key confines its bearer on either.
 */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "api/http/http.h"
#include "base/error.h"

enum right {
    RIGHT_NONE, /* anyone who can connect */
    RIGHT_INFERENCE,
    RIGHT_ADMIN,
};

struct access_rules {
    char *const *api_keys;    /* end with NULL; NULL lets TCP clients in, until there is a tenant */
    const char *admin_key;    /* NULL leaves TCP without admin routes */
    gid_t admin_group;        /* or NO_GROUP */
    bool no_auth;             /* TCP clients need no key, even when there are tenants */
    const char *plain_listen; /* --listen, or NULL under TLS, whose certificate ties it to a name */
    const char *metrics_key;  /* or NULL */
    bool public_metrics;
    struct keys *keys; /* NULL until start-up is done */
};

/* By name or by number. */
bool access_find_group(const char *name, gid_t *out, struct error *err);

/* Fills the exchange's caller. ERR_UNAUTHORIZED without a known key, ERR_FORBIDDEN for a known
 * caller without the right. */
bool access_check(const struct access_rules *rules, struct exchange *exchange, enum right needed,
                  struct error *err);
