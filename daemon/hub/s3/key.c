#include "hub/s3/key.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/digest.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/os/clock.h"
#include "base/os/environment.h"
#include "hub/s3/issuers.h"

enum {
    RENEW_AHEAD_MS = 5 * 60 * 1000,
    ROLE_CHAIN_LIMIT = 8,
};

/* Each source below leaves the key's id empty if it is not set up, and the next source is then
 * tried. */
struct search {
    const struct aws_config *config;
    const struct hub_request *request;
    struct aws_key *key;
    struct error *err;
};

static bool found(const struct search *search)
{
    return *search->key->id;
}

static bool from_variables(const struct search *search)
{
    const char *id = variable("AWS_ACCESS_KEY_ID"), *secret = variable("AWS_SECRET_ACCESS_KEY");
    if (!id || !secret)
        return (!id && !secret) || fail(search->err, ERR_INVALID,
                                        "set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY");
    return aws_key_set(search->key, "AWS_ACCESS_KEY_ID", id, secret,
                       variable_or("AWS_SECURITY_TOKEN", variable("AWS_SESSION_TOKEN")),
                       variable("AWS_CREDENTIAL_EXPIRATION"), search->err);
}

static bool from_container(const struct search *search)
{
    return !aws_has_container() ||
           aws_key_for_container(search->config, search->request, search->key, search->err);
}

/* ---- Profiles */

static bool has_key(const json_t *section)
{
    return aws_setting(NULL, section, "aws_access_key_id") != NULL;
}

static bool from_section(const struct search *search, const char *name, const json_t *section)
{
    char origin[sizeof search->key->origin];
    snprintf(origin, sizeof origin, "the profile '%s'", name);
    const char *session = aws_setting(NULL, section, "aws_security_token");
    return aws_key_set(search->key, origin, aws_setting(NULL, section, "aws_access_key_id"),
                       aws_setting(NULL, section, "aws_secret_access_key"),
                       session ? session : aws_setting(NULL, section, "aws_session_token"), NULL,
                       search->err);
}

static bool lacks(const struct search *search, const char *name, const char *key)
{
    return !aws_setting(NULL, json_object_get(search->config->profiles, name), key) ||
           fail(search->err, ERR_UNSUPPORTED,
                "the profile '%s' uses %s, which is not supported; write the key that `aws "
                "configure export-credentials` prints into a profile of the credentials file",
                name, key);
}

/* A profile without regard to its role_arn, unless that is for a web identity. The variables of a
 * web identity count only for the profile that was chosen. */
static bool from_profile(const struct search *search, const char *name, bool is_chosen)
{
    const json_t *profile = json_object_get(search->config->profiles, name);
    const char *token_path = aws_setting(is_chosen ? "AWS_WEB_IDENTITY_TOKEN_FILE" : NULL, profile,
                                         "web_identity_token_file");
    struct aws_role role = {
        .arn = aws_setting(is_chosen ? "AWS_ROLE_ARN" : NULL, profile, "role_arn"),
        .session_name =
            aws_setting(is_chosen ? "AWS_ROLE_SESSION_NAME" : NULL, profile, "role_session_name"),
    };
    if (token_path && !role.arn)
        return fail(search->err, ERR_INVALID,
                    "a web identity token needs AWS_ROLE_ARN, or role_arn in the profile");
    if (token_path)
        return aws_key_for_web_identity(search->config, search->request, role, token_path,
                                        search->key, search->err);

    if (!lacks(search, name, "sso_account_id") || !lacks(search, name, "sso_role_name"))
        return false;
    const json_t *stored = json_object_get(search->config->credentials, name);
    if (has_key(stored))
        return from_section(search, name, stored);
    return lacks(search, name, "login_session") && lacks(search, name, "credential_process") &&
           (!has_key(profile) || from_section(search, name, profile));
}

static bool assumes_role(const json_t *profile)
{
    return aws_setting(NULL, profile, "role_arn") &&
           !aws_setting(NULL, profile, "web_identity_token_file");
}

static bool from_named_source(const struct search *search, const char *source)
{
    if (strcasecmp(source, "Environment") == 0)
        return from_variables(search);
    if (strcasecmp(source, "EcsContainer") == 0)
        return from_container(search);
    return fail(search->err, ERR_UNSUPPORTED,
                "credential_source = %s is not supported; Environment and EcsContainer are",
                source);
}

/* A source profile's own key goes before its role, which lets a profile be its own source. */
/* NOLINTNEXTLINE(misc-no-recursion): ROLE_CHAIN_LIMIT bounds it. */
static bool from_role(const struct search *search, const char *name, int depth)
{
    const json_t *profile = json_object_get(search->config->profiles, name);
    const char *source_name = aws_setting(NULL, profile, "source_profile");
    const char *named_source = aws_setting(NULL, profile, "credential_source");
    const json_t *source = json_object_get(search->config->profiles, source_name);
    if (!lacks(search, name, "mfa_serial"))
        return false;
    if (!source_name == !named_source)
        return fail(search->err, ERR_INVALID,
                    "the profile '%s' has a role_arn, so it needs one of source_profile and "
                    "credential_source",
                    name);
    if (depth == ROLE_CHAIN_LIMIT)
        return fail(search->err, ERR_INVALID,
                    "source_profile leads in a circle, or through more than %d profiles",
                    ROLE_CHAIN_LIMIT);

    bool ok = named_source                               ? from_named_source(search, named_source)
              : assumes_role(source) && !has_key(source) ? from_role(search, source_name, depth + 1)
                                                         : from_profile(search, source_name, false);
    if (ok && !found(search))
        return fail(search->err, ERR_INVALID, "'%s', the source of the profile '%s', has no key",
                    named_source ? named_source : source_name, name);
    struct aws_role role = {
        aws_setting(NULL, profile, "role_arn"),
        aws_setting(NULL, profile, "role_session_name"),
        aws_setting(NULL, profile, "external_id"),
        aws_setting(NULL, profile, "duration_seconds"),
    };
    return ok && aws_key_for_role(search->config, search->request, role, search->key, search->err);
}

static bool find_key(const struct search *search)
{
    const struct aws_config *config = search->config;
    *search->key = (struct aws_key){0};
    bool ok = from_variables(search);
    if (ok && !found(search))
        ok = assumes_role(config->profile) ? from_role(search, config->profile_name, 0)
                                           : from_profile(search, config->profile_name, true);
    return ok && (found(search) || from_container(search));
}

/* ---- Keeping a temporary key */

/* The lock is never held across a request, so a silent issuer holds up only who needs it. */
static struct {
    pthread_mutex_t lock;
    struct digest profiles; /* an edit of the files may mean another identity */
    struct aws_key key;
} kept = {.lock = PTHREAD_MUTEX_INITIALIZER};

static struct digest digest_of_profiles(const struct aws_config *config)
{
    struct buffer text = {0};
    json_append(&text, config->profiles);
    struct digest digest = digest_of(text.data, text.length);
    buffer_free(&text);
    return digest;
}

/* How long the kept key has left. It is copied to *out if that is more than nothing. */
static int64_t recall(const struct digest *profiles, struct aws_key *out)
{
    pthread_mutex_lock(&kept.lock);
    int64_t left_ms =
        digest_equal(profiles, &kept.profiles) ? kept.key.expires_ms - clock_wall_ms() : 0;
    if (left_ms > 0)
        *out = kept.key;
    pthread_mutex_unlock(&kept.lock);
    return left_ms;
}

bool aws_key_get(const struct aws_config *config, const struct hub_request *request,
                 struct aws_key *out, struct error *err)
{
    struct digest profiles = digest_of_profiles(config);
    if (recall(&profiles, out) > RENEW_AHEAD_MS)
        return true;
    if (!find_key(&(struct search){config, request, out, err})) {
        /* S3's callers read ERR_NOT_FOUND as a missing object, so a missing key must not use it. */
        err->code = err->code == ERR_NOT_FOUND ? ERR_INVALID : err->code;
        if (err->code == ERR_CANCELLED || recall(&profiles, out) <= 0)
            return false;
        log_warning("cannot renew the S3 key, which expires soon: %s", err->message);
        return true;
    }
    if (out->expires_ms && out->expires_ms <= clock_wall_ms())
        return fail(err, ERR_UNAUTHORIZED, "the key from %s has expired; renew it", out->origin);
    pthread_mutex_lock(&kept.lock);
    kept.profiles = profiles;
    kept.key = *out;
    pthread_mutex_unlock(&kept.lock);
    return true;
}

void aws_key_forget(const struct aws_key *key)
{
    pthread_mutex_lock(&kept.lock);
    if (strcmp(kept.key.id, key->id) == 0)
        kept.key.expires_ms = 0;
    pthread_mutex_unlock(&kept.lock);
}
