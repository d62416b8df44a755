#include "hub/s3/issuers.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/files/file.h"
#include "base/memory.h"
#include "base/os/clock.h"
#include "base/os/environment.h"
#include "base/size.h"
#include "hub/http/url.h"

#define RELATIVE_URI "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"
#define FULL_URI "AWS_CONTAINER_CREDENTIALS_FULL_URI"
#define ECS_HOST "169.254.170.2"

enum {
    CONTAINER_RETRIES = 2
};

static bool parse_time(const char *text, int64_t *out_ms)
{
    struct tm parts = {0};
    const char *rest = strptime(text, "%Y-%m-%dT%H:%M:%S", &parts);
    if (rest && *rest == '.')
        rest += 1 + strspn(rest + 1, "0123456789");
    if (rest && *rest && strcmp(rest, "UTC") != 0)
        rest = strptime(rest, "%z", &parts);
    long offset_seconds = parts.tm_gmtoff;
    *out_ms = 1000 * ((int64_t)timegm(&parts) - offset_seconds);
    return rest != NULL;
}

static bool copy_part(char *out, size_t capacity, const char *text)
{
    return (size_t)snprintf(out, capacity, "%s", text ? text : "") < capacity;
}

bool aws_key_set(struct aws_key *key, const char *origin, const char *id, const char *secret,
                 const char *session_token, const char *expiry, struct error *err)
{
    key->expires_ms = 0;
    copy_part(key->origin, sizeof key->origin, origin);
    if (!id || !*id || !secret || !*secret)
        return fail(err, ERR_INVALID, "the key from %s lacks its id or its secret", origin);
    if (!copy_part(key->id, sizeof key->id, id) ||
        !copy_part(key->secret, sizeof key->secret, secret) ||
        !copy_part(key->session_token, sizeof key->session_token, session_token))
        return fail(err, ERR_INVALID, "the key from %s is too long", origin);
    return !expiry || parse_time(expiry, &key->expires_ms) ||
           fail(err, ERR_INVALID,
                "the key from %s has an expiry that is not like 2026-01-31T12:00:00Z", origin);
}

/* Without the line break that may end the file. */
static bool read_token(const char *path, struct buffer *token, struct error *err)
{
    if (!file_read(path, 64 * KIB, token, err))
        return false;
    while (token->length > 0 && strchr(" \t\r\n", token->data[token->length - 1]))
        buffer_truncate(token, token->length - 1);
    return token->length > 0 || fail(err, ERR_INVALID, "%s is empty", path);
}

/* The caller adds what the server said, because only it knows the secrets to leave out. */
static bool explain(const struct refusal *refusal, struct error *err)
{
    return fail(err, refusal_is_passing(refusal->status) ? ERR_NETWORK : ERR_FORBIDDEN,
                "%s gave no key (HTTP %ld)", refusal->origin, refusal->status);
}

/* ---- STS */

static void add_field(struct buffer *form, const char *name, const char *value)
{
    if (!value)
        return;
    char *escaped = url_escape(value, false);
    buffer_printf(form, "&%s=%s", name, escaped);
    free(escaped);
}

static struct buffer form_for(struct aws_role role, const char *web_token)
{
    struct buffer form = {0};
    char own_name[32];
    snprintf(own_name, sizeof own_name, "lorad-%lld", (long long)clock_wall_ms() / 1000);
    buffer_printf(&form, "Action=AssumeRole%s&Version=2011-06-15",
                  web_token ? "WithWebIdentity" : "");
    add_field(&form, "RoleArn", role.arn);
    add_field(&form, "RoleSessionName", role.session_name ? role.session_name : own_name);
    add_field(&form, "ExternalId", role.external_id);
    add_field(&form, "DurationSeconds", role.duration_seconds);
    add_field(&form, "WebIdentityToken", web_token);
    return form;
}

static bool read_sts_answer(const char *xml, struct aws_key *out, struct error *err)
{
    char *id = aws_xml_text(xml, "AccessKeyId"), *secret = aws_xml_text(xml, "SecretAccessKey");
    char *session = aws_xml_text(xml, "SessionToken"), *expiry = aws_xml_text(xml, "Expiration");
    bool ok = aws_key_set(out, "STS", id, secret, session, expiry, err);
    free(expiry);
    free(session);
    free(secret);
    free(id);
    return ok;
}

/* With a web token the request is not signed. Without one, *key signs it. */
static bool ask_sts(const struct aws_config *config, const struct hub_request *request,
                    struct aws_role role, const char *web_token, struct aws_key *key,
                    struct error *err)
{
    char *endpoint = aws_endpoint(config, AWS_STS, config->region),
         *url = xasprintf("%s/", endpoint);
    struct buffer form = form_for(role, web_token), answer = {0};
    struct aws_client client;
    bool ok = aws_client_open(&client, config, url, "AWS_ENDPOINT_URL_STS", request, err);
    if (ok) {
        client.http.explain = explain;
        if (!web_token)
            aws_client_sign(&client, key, config->region, "sts");
        curl_easy_setopt(client.http.easy, CURLOPT_POSTFIELDS, form.data);
        ok = hub_client_get_text(&client.http, url, &answer, err)
                 ? read_sts_answer(buffer_text(&answer), key, err)
                 : aws_quote_error(buffer_text(&client.http.refusal_body),
                                   web_token ? web_token : key->session_token, err);
    }
    hub_client_close(&client.http);
    buffer_free(&answer);
    buffer_free(&form);
    free(url);
    free(endpoint);
    return ok || fail_context(err, "the role %s", role.arn);
}

bool aws_key_for_web_identity(const struct aws_config *config, const struct hub_request *request,
                              struct aws_role role, const char *token_path, struct aws_key *out,
                              struct error *err)
{
    struct buffer token = {0};
    bool ok =
        (read_token(token_path, &token, err) || fail_context(err, "the web identity token")) &&
        ask_sts(config, request, role, token.data, out, err);
    buffer_free(&token);
    return ok;
}

bool aws_key_for_role(const struct aws_config *config, const struct hub_request *request,
                      struct aws_role role, struct aws_key *key, struct error *err)
{
    return ask_sts(config, request, role, NULL, key, err);
}

/* ---- A container's endpoint */

bool aws_has_container(void)
{
    return variable(RELATIVE_URI) || variable(FULL_URI);
}

/* Without TLS the token and the key must not leave the machine. The others are ECS's and EKS's
 * agents. `origin` is "scheme://host:port". */
static bool is_safe_for_keys(const char *origin)
{
    static const char *const hosts[] = {"localhost", "[::1]", ECS_HOST, "169.254.170.23",
                                        "[fd00:ec2::23]"};
    const char *start = strstr(origin, "://") + strlen("://");
    char *host = xmemdup(start, strrchr(start, ':') - start);
    struct in_addr address;
    bool safe =
        strncasecmp(origin, "https:", strlen("https:")) == 0 ||
        (inet_pton(AF_INET, host, &address) == 1 && ntohl(address.s_addr) >> 24 == IN_LOOPBACKNET);
    for (size_t i = 0; i < COUNT_OF(hosts); i++)
        safe |= strcasecmp(host, hosts[i]) == 0;
    free(host);
    return safe;
}

static bool ask_container(struct hub_client *http, const char *url, struct aws_key *out,
                          struct error *err)
{
    if (!is_safe_for_keys(http->origin))
        return fail(err, ERR_INVALID, "%s must use HTTPS, loopback, or the agent of ECS or EKS",
                    http->endpoint_variable);
    const char *token_path = variable("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE");
    struct buffer token = {0}, answer = {0};
    if (!token_path)
        buffer_append_text(&token, variable_or("AWS_CONTAINER_AUTHORIZATION_TOKEN", ""));
    bool ok = !token_path || read_token(token_path, &token, err);
    if (token.length > 0)
        hub_client_add_header(http, "Authorization", token.data);
    curl_easy_setopt(http->easy, CURLOPT_NOPROXY, "*");
    http->explain = explain;
    http->retries = CONTAINER_RETRIES;
    ok = ok && hub_client_get_text(http, url, &answer, err);

    /* The parser's message would quote the text, which holds the secret. */
    struct error ignored;
    json_t *key = ok ? json_parse(buffer_text(&answer), answer.length, "the key", &ignored) : NULL;
    const char *expiry = aws_setting(NULL, key, "Expiration");
    ok = ok && aws_key_set(out, "the container's endpoint", aws_setting(NULL, key, "AccessKeyId"),
                           aws_setting(NULL, key, "SecretAccessKey"),
                           aws_setting(NULL, key, "Token"), expiry, err);
    json_decref(key);
    buffer_free(&answer);
    buffer_free(&token);
    return ok;
}

bool aws_key_for_container(const struct aws_config *config, const struct hub_request *request,
                           struct aws_key *out, struct error *err)
{
    const char *relative = variable(RELATIVE_URI);
    char *url = relative ? xasprintf("http://" ECS_HOST "%s", relative)
                         : xstrdup(variable_or(FULL_URI, ""));
    struct aws_client client;
    bool ok =
        aws_client_open(&client, config, url, relative ? RELATIVE_URI : FULL_URI, request, err) &&
        ask_container(&client.http, url, out, err);
    hub_client_close(&client.http);
    free(url);
    return ok || fail_context(err, "the container's credentials");
}
