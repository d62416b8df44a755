#include "api/access/access.h"

#include <grp.h>
#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "adapters/catalog/canary.h"
#include "api/access/keys.h"
#include "api/access/rebinding.h"
#include "api/http/sockets.h"
#include "base/digest.h"
#include "base/memory.h"
#include "base/text/cstring.h"

/* Clients send all kinds of keys as bearer tokens, and only the hub's own may go to the hub. */
#define HUB_TOKEN_PREFIX "hf_"

bool access_find_group(const char *name, gid_t *out, struct error *err)
{
    const struct group *group = getgrnam(name);
    char *end;
    unsigned long number = group ? group->gr_gid : strtoul(name, &end, 10);
    if (!group && (*end || number >= NO_GROUP))
        return fail(err, ERR_NOT_FOUND, "there is no group '%s'", name);
    *out = (gid_t)number;
    return true;
}

/* ---- The Unix socket */

static bool is_unix(int socket)
{
    int domain;
    socklen_t length = sizeof domain;
    return getsockopt(socket, SOL_SOCKET, SO_DOMAIN, &domain, &length) == 0 && domain == AF_UNIX;
}

static bool peer_has_supplementary_group(int socket, gid_t group)
{
    socklen_t length = 0; /* A call with an empty buffer returns the size. */
    getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, NULL, &length);
    gid_t *groups = xmalloc(length + sizeof *groups);
    bool found = false;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, groups, &length) == 0)
        for (size_t i = 0; i < length / sizeof *groups; i++)
            found = found || groups[i] == group;
    free(groups);
    return found;
}

static bool check_peer_is_admin(int socket, gid_t group, struct actor *actor, struct error *err)
{
    struct ucred peer;
    socklen_t length = sizeof peer;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0)
        return fail_errno(err, "read the caller's credentials");
    *actor = (struct actor){.is_user = true, .user = peer.uid};
    if (peer.uid == 0 || peer.uid == geteuid())
        return true;
    if (group != NO_GROUP && (peer.gid == group || peer_has_supplementary_group(socket, group)))
        return true;
    return fail(err, ERR_FORBIDDEN,
                "admin routes are for root, the daemon's user and --admin-group, not user %u",
                peer.uid);
}

/* ---- Keys */

static const char *credentials_of(const struct exchange *exchange, const char *scheme)
{
    const char *header = exchange_header(exchange, "Authorization");
    return header && strncasecmp(header, scheme, strlen(scheme)) == 0 ? header + strlen(scheme)
                                                                      : NULL;
}

/* Of USER:PASSWORD in base64. The caller frees it. */
static char *password_in(const char *encoded)
{
    size_t length = strlen(encoded);
    char *pair = xcalloc(length + 3, 1);
    bool ok =
        EVP_DecodeBlock((unsigned char *)pair, (const unsigned char *)encoded, (int)length) > 0;
    const char *colon = ok ? strchr(pair, ':') : NULL;
    char *password = xstrdup(colon ? colon + 1 : "");
    free(pair);
    return password;
}

/* The bearer token, or else the header that Anthropic's clients send, or else the password of
 * http://USER:KEY@HOST, which is the only way that TRL has to send a key. Empty without any. The
 * caller frees it. */
static char *given_key(const struct exchange *exchange)
{
    const char *key = credentials_of(exchange, "Bearer ");
    const char *basic = credentials_of(exchange, "Basic ");
    if (!key)
        key = exchange_header(exchange, "X-Api-Key");
    return key ? xstrdup(key) : password_in(basic ? basic : "");
}

/* Compares digests, so that the time taken tells nothing about the key, not even its length. */
static bool is_key(const char *token, const char *key)
{
    if (!key)
        return false;
    struct digest given = digest_of(token, strlen(token)), wanted = digest_of(key, strlen(key));
    return CRYPTO_memcmp(&given, &wanted, sizeof given) == 0;
}

/* Counts from 1, and is 0 for none of them. */
static size_t place_among(const char *token, char *const *keys)
{
    size_t found = 0;
    for (size_t i = 0; keys && keys[i]; i++)
        if (is_key(token, keys[i]))
            found = i + 1;
    return found;
}

static void blame_key(struct error *err)
{
    error_set(err, ERR_UNAUTHORIZED, "",
              "the key is missing or wrong; send the header 'Authorization: Bearer KEY'");
}

/* ---- Callers. Each function returns the highest right, and in `why_not` what the next needs. */

static enum right identify_tenant(const struct access_rules *rules, const char *token,
                                  struct caller *caller, struct error *why_not)
{
    if (!rules->keys) {
        error_set(why_not, ERR_UNAVAILABLE, "", "lorad is starting, and knows no keys yet");
        return RIGHT_NONE;
    }
    if (!keys_find(rules->keys, token, &caller->key)) {
        blame_key(why_not);
        return RIGHT_NONE;
    }
    memcpy(caller->key_label, caller->key.name, sizeof caller->key_label);
    caller->actor = actor_named("key %s", caller->key.name);
    error_set(why_not, ERR_FORBIDDEN, "", "a tenant's key has no admin rights");
    return RIGHT_INFERENCE;
}

/* Where no key is needed, any web page could otherwise run requests, and with --auto-import start
 * downloads. */
static bool check_no_foreign_page(const struct access_rules *rules, const struct exchange *exchange,
                                  struct error *err)
{
    if (exchange_is_unasked_post(exchange))
        return fail(err, ERR_FORBIDDEN, "the request's origin is not in --allowed-origins");
    const char *host = exchange_header(exchange, "Host");
    if (rules->no_auth || !rules->plain_listen || !host || exchange_has_allowed_origin(exchange) ||
        !host_may_be_rebound(host, exchange_socket(exchange), rules->plain_listen))
        return true;
    return fail(err, ERR_FORBIDDEN,
                "the Host header's name could be a web page's; call lorad as localhost or by its "
                "address, or start it with --api-key or --no-auth");
}

static enum right identify(const struct access_rules *rules, struct exchange *exchange,
                           const char *token, struct error *why_not)
{
    struct caller *caller = &exchange->caller;
    bool has_admin_key = is_key(token, rules->admin_key);
    size_t api_key = place_among(token, rules->api_keys);
    bool has_api_key = api_key > 0;
    bool is_ours = has_admin_key || has_api_key || is_key(token, rules->metrics_key);
    if (is_ours) /* so that it shares no cached prefix or stored response with another key */
        caller->key.secret_digest = digest_of(token, strlen(token));
    if (!is_ours && text_starts_with(token, KEY_PREFIX))
        return identify_tenant(rules, token, caller, why_not);
    if (!is_ours && text_starts_with(token, HUB_TOKEN_PREFIX))
        snprintf(caller->hub_token, sizeof caller->hub_token, "%s", token);

    if (has_admin_key)
        snprintf(caller->key_label, sizeof caller->key_label, "admin key");
    else if (has_api_key)
        snprintf(caller->key_label, sizeof caller->key_label, "api key %zu", api_key);

    int socket = exchange_socket(exchange);
    if (is_unix(socket))
        return check_peer_is_admin(socket, rules->admin_group, &caller->actor, why_not)
                   ? RIGHT_ADMIN
                   : RIGHT_INFERENCE;
    caller->actor = actor_named("%s", *caller->key_label ? caller->key_label : "anonymous");
    if (has_admin_key)
        return RIGHT_ADMIN;
    blame_key(why_not);
    if (has_api_key)
        error_set(why_not, ERR_FORBIDDEN, "", "admin routes need the admin key, not the API key");
    bool is_open = rules->no_auth || !(rules->api_keys || (rules->keys && keys_ever(rules->keys)));
    if (is_open && !has_api_key && !check_no_foreign_page(rules, exchange, why_not))
        return RIGHT_NONE;
    return has_api_key || is_open ? RIGHT_INFERENCE : RIGHT_NONE;
}

bool access_check(const struct access_rules *rules, struct exchange *exchange, enum right needed,
                  struct error *err)
{
    struct caller *caller = &exchange->caller;
    char *token = given_key(exchange);
    enum right right = identify(rules, exchange, token, err);
    caller->is_admin = right == RIGHT_ADMIN;
    const char *session = exchange_header(exchange, "X-Session-ID");
    caller->session = session ? session_of(session, strlen(session)) : NO_SESSION;

    /* A caller without a key is confined to no adapters, so /metrics shows it no names. */
    bool monitors = rules->public_metrics || is_key(token, rules->metrics_key);
    free(token);
    caller->is_confined = *caller->key.name || (right == RIGHT_NONE && !monitors);
    if (right >= needed)
        return true;
    if (needed == RIGHT_ADMIN && !rules->admin_key && !is_unix(exchange_socket(exchange)))
        return fail(err, ERR_FORBIDDEN,
                    "admin routes are on the Unix socket only, unless lorad has an --admin-key");
    return false;
}
