/* The hub's client does the transfers and the retries, and libcurl signs them. */
#include "hub/s3.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/cstring.h"
#include "base/digest.h"
#include "base/environment.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/size.h"
#include "hub/client.h"
#include "hub/names.h"
#include "hub/url.h"

#define MAX_OBJECT_BYTES (64 * GIB)
#define NAME_LETTERS "abcdefghijklmnopqrstuvwxyz0123456789-"

struct s3 {
    struct hub_settings settings;
    struct hub_request request;
    struct hub_client client;
    char *url; /* of the prefix, with no slash at its end */
};

bool s3_is_source(const char *text)
{
    return text_starts_with(text, S3_SCHEME);
}

/* ---- Set-up */

/* The first of the variables, which end with NULL, that is set and not empty. */
static const char *first_variable(const char *const *names, const char *otherwise)
{
    for (; *names; names++)
        if (variable(*names))
            return variable(*names);
    return otherwise;
}

#define VARIABLE(otherwise, ...) first_variable((const char *[]){__VA_ARGS__, NULL}, otherwise)

static bool parse_source(const char *text, struct hub_source *out, struct error *err)
{
    const char *bucket = text + strlen(S3_SCHEME);
    size_t length = strspn(bucket, NAME_LETTERS "._");
    const char *prefix = bucket + length + (bucket[length] == '/');
    size_t prefix_length = strlen(prefix);
    while (prefix_length > 0 && prefix[prefix_length - 1] == '/')
        prefix_length--;
    snprintf(out->repository, sizeof out->repository, "%.*s", (int)length, bucket);
    snprintf(out->subfolder, sizeof out->subfolder, "%.*s", (int)prefix_length, prefix);
    return (length >= 3 && length < 64 && (!bucket[length] || bucket[length] == '/') &&
            prefix_length < sizeof out->subfolder &&
            (prefix_length == 0 || hub_is_inner_path(out->subfolder))) ||
           fail(err, ERR_INVALID,
                "it is not s3://BUCKET/PREFIX, with no '.' or '..' in the prefix");
}

/* Amazon wants the bucket in the host's name, where its certificate allows that. */
static bool locate(struct s3 *s3, const char *region, struct error *err)
{
    const struct hub_source *source = &s3->request.source;
    const char *own = VARIABLE(NULL, "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "S3_ENDPOINT_URL");
    bool in_host = !own && !strpbrk(source->repository, "._");
    char *endpoint = s3->settings.endpoint;
    size_t room = sizeof s3->settings.endpoint;
    if (own)
        snprintf(endpoint, room, "%.*s", (int)strlen(own) - (own[strlen(own) - 1] == '/'), own);
    else
        snprintf(endpoint, room, "https://%s%ss3.%s.amazonaws.com",
                 in_host ? source->repository : "", in_host ? "." : "", region);
    char *prefix = url_escape(source->subfolder, true), *origin = url_origin(endpoint);
    s3->url = xasprintf("%s%s%s%s%s", endpoint, in_host ? "" : "/",
                        in_host ? "" : source->repository, *prefix ? "/" : "", prefix);
    bool valid = origin && strncasecmp(endpoint, "http", strlen("http")) == 0;
    free(prefix);
    free(origin);
    return valid ||
           fail(err, ERR_INVALID, "AWS_ENDPOINT_URL must be an https:// or http:// address");
}

static void add_header(struct hub_client *client, const char *name, const char *value)
{
    char *header = xasprintf("%s: %.*s", name, (int)strcspn(value, "\r\n"), value);
    client->authorization = curl_slist_append(client->authorization, header);
    free(header);
}

/* Without a key the requests are anonymous, which a public bucket allows. */
static bool sign_requests(struct hub_client *client, const char *region, struct error *err)
{
    const char *key = variable("AWS_ACCESS_KEY_ID");
    const char *secret = variable("AWS_SECRET_ACCESS_KEY");
    const char *session = variable("AWS_SESSION_TOKEN");
    if (!key || !secret)
        return (!key && !secret) ||
               fail(err, ERR_INVALID, "set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY");
    char *scope = xasprintf("aws:amz:%s:s3", region);
    CURLcode result = curl_easy_setopt(client->easy, CURLOPT_AWS_SIGV4, scope);
    free(scope);
    curl_easy_setopt(client->easy, CURLOPT_USERNAME, key);
    curl_easy_setopt(client->easy, CURLOPT_PASSWORD, secret);

    /* S3 demands this header, and libcurl before 8.1 does not add it. */
    struct digest empty_body = digest_of("", 0);
    add_header(client, "x-amz-content-sha256", digest_text(&empty_body).text);
    if (session)
        add_header(client, "x-amz-security-token", session);
    return result == CURLE_OK || fail(err, ERR_UNSUPPORTED, "this libcurl can't sign S3 requests");
}

static bool explain(const struct refusal *refusal, struct error *err)
{
    long status = refusal->status;
    if (status == 404)
        return fail(err, ERR_NOT_FOUND, "no such bucket or object");
    if (status == 401 || status == 403)
        return fail(err, ERR_FORBIDDEN, "%s denied access (HTTP %ld); %s", refusal->origin, status,
                    refusal->sent_token
                        ? "check the key, and that it has s3:GetObject and s3:ListBucket"
                        : "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY");
    return fail(err, ERR_NETWORK, "%s answered HTTP %ld; %s", refusal->origin, status,
                refusal_is_passing(status) ? "try again later"
                                           : "check that AWS_REGION is the bucket's");
}

static bool set_up(struct s3 *s3, const char *source, struct error *err)
{
    const char *region = VARIABLE("us-east-1", "AWS_REGION", "AWS_DEFAULT_REGION");
    if (region[strspn(region, NAME_LETTERS)])
        return fail(err, ERR_INVALID, "AWS_REGION is not a region's name, such as us-east-1");
    if (!parse_source(source, &s3->request.source, err) ||
        !hub_settings_from_environment(&s3->settings, err) || !locate(s3, region, err))
        return false;
    *s3->settings.token = '\0';
    if (!hub_client_open(&s3->client, &s3->settings, &s3->request, err))
        return false;
    s3->client.explain = explain;
    s3->client.endpoint_variable = "AWS_ENDPOINT_URL";
    s3->client.refuses_redirects = true;
    return sign_requests(&s3->client, region, err);
}

struct s3 *s3_open(const char *source, const atomic_bool *cancel, struct error *err)
{
    struct s3 *s3 = xcalloc(1, sizeof *s3);
    s3->request.cancel = cancel;
    if (set_up(s3, source, err))
        return s3;
    s3_close(s3);
    return NULL;
}

void s3_close(struct s3 *s3)
{
    if (!s3)
        return;
    hub_client_close(&s3->client);
    free(s3->url);
    free(s3);
}

/* ---- Objects */

struct download {
    int fd;
    const char *path;
    void (*progress)(void *context, uint64_t size_bytes);
    void *context;
};

static bool append(void *context, const void *bytes, size_t size_bytes, struct error *err)
{
    const struct download *download = context;
    download->progress(download->context, size_bytes);
    return file_write_all(download->fd, download->path, bytes, size_bytes, err);
}

static bool clear(void *context, struct error *err)
{
    const struct download *download = context;
    return ftruncate(download->fd, 0) == 0 || fail_errno(err, "empty %s", download->path);
}

/* A broken transfer starts over, because the object may have been replaced meanwhile. */
bool s3_download(struct s3 *s3, const char *name, const char *path,
                 void (*progress)(void *context, uint64_t size_bytes), void *context,
                 struct error *err)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_APPEND | O_CLOEXEC, 0600);
    if (fd < 0)
        return fail_errno(err, "create %s", path);
    struct download download = {fd, path, progress, context};
    struct hub_sink sink = {append, clear, &download, .limit_bytes = MAX_OBJECT_BYTES};
    char *url = path_join(s3->url, name);
    bool ok = hub_client_get(&s3->client, url, &sink, err);
    free(url);
    close(fd);
    if (!ok)
        unlink(path);
    return ok;
}
