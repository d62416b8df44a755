/* The hub's client does the transfers and the retries, and libcurl signs them. */
#include "hub/s3/s3.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/digest.h"
#include "base/files/file.h"
#include "base/memory.h"
#include "base/size.h"
#include "base/text/cstring.h"
#include "hub/http/url.h"
#include "hub/names.h"
#include "hub/s3/key.h"

#define MAX_OBJECT_BYTES (64 * GIB)
#define NAME_LETTERS "abcdefghijklmnopqrstuvwxyz0123456789-"

struct s3 {
    struct hub_request request;
    struct aws_config config;
    struct aws_client client;
    struct aws_key key;
    char *region;
    char *url;     /* of the prefix, with no slash at its end */
    json_t *etags; /* of what was downloaded, by name */
};

bool s3_is_source(const char *text)
{
    return text_starts_with(text, S3_SCHEME);
}

/* ---- Set-up */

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
static char *prefix_url(const struct s3 *s3)
{
    const struct hub_source *source = &s3->request.source;
    const char *style = aws_setting(NULL, s3->config.profile, "s3.addressing_style");
    bool in_host = style && strcmp(style, "auto") != 0 ? strcmp(style, "virtual") == 0
                                                       : !aws_own_endpoint(&s3->config, AWS_S3);
    char *endpoint = aws_endpoint(&s3->config, AWS_S3, s3->region);
    const char *host = strstr(endpoint, "://");
    struct buffer url = {0};
    if (in_host && host && !strpbrk(source->repository, "._"))
        buffer_printf(&url, "%.*s://%s.%s", (int)(host - endpoint), endpoint, source->repository,
                      host + strlen("://"));
    else
        buffer_printf(&url, "%s/%s", endpoint, source->repository);
    char *prefix = url_escape(source->subfolder, true);
    buffer_printf(&url, "%s%s", *prefix ? "/" : "", prefix);
    free(prefix);
    free(endpoint);
    return buffer_take(&url);
}

/* explain_refusal says more, once the retries are over. */
static bool explain(const struct refusal *refusal, struct error *err)
{
    long status = refusal->status;
    if (status == 404)
        return fail(err, ERR_NOT_FOUND, "no such bucket or object");
    if (status == 401 || status == 403)
        return fail(err, ERR_FORBIDDEN, "%s denied access (HTTP %ld)", refusal->origin, status);
    return fail(err, ERR_NETWORK, "%s answered HTTP %ld%s", refusal->origin, status,
                refusal_is_passing(status) ? "; try again later"
                : status / 100 == 3        ? "; check that AWS_REGION is the bucket's"
                                           : "");
}

/* Takes `region`. */
static bool aim(struct s3 *s3, char *region, struct error *err)
{
    hub_client_close(&s3->client.http);
    free(s3->region);
    free(s3->url);
    s3->region = region;
    s3->url = prefix_url(s3);
    if (!aws_client_open(&s3->client, &s3->config, s3->url, "AWS_ENDPOINT_URL", &s3->request, err))
        return false;
    s3->client.http.explain = explain;
    return true;
}

struct s3 *s3_open(const char *source, struct hub_request watch, struct error *err)
{
    struct s3 *s3 = xcalloc(1, sizeof *s3);
    s3->request = watch;
    s3->etags = json_object();
    if (parse_source(source, &s3->request.source, err) && aws_config_read(&s3->config, err) &&
        aim(s3, xstrdup(s3->config.region), err))
        return s3;
    s3_close(s3);
    return NULL;
}

void s3_close(struct s3 *s3)
{
    if (!s3)
        return;
    hub_client_close(&s3->client.http);
    aws_config_free(&s3->config);
    json_decref(s3->etags);
    free(s3->region);
    free(s3->url);
    free(s3);
}

/* ---- Requests */

enum method {
    GET_STORED, /* Content-Encoding is only a label that the uploader chose, such as aws-chunked */
    GET_DECODED,
    HEAD,
};

static bool request_once(struct s3 *s3, enum method method, const char *name, struct hub_sink *sink,
                         struct error *err)
{
    struct hub_client *http = &s3->client.http;
    aws_client_sign(&s3->client, &s3->key, s3->region, "s3");
    /* S3 demands this header, and libcurl before 8.1 does not add it. */
    struct digest empty_body = digest_of("", 0);
    hub_client_add_header(http, "x-amz-content-sha256", digest_text(&empty_body).text);
    http->keeps_encoding = method != GET_DECODED;
    curl_easy_setopt(http->easy, CURLOPT_NOBODY, (long)(method == HEAD));
    char *url = path_join(s3->url, name);
    bool ok = hub_client_get(http, url, sink, err);
    free(url);
    return ok;
}

static bool calls_key_expired(const struct s3 *s3)
{
    char *code = aws_xml_text(buffer_text(&s3->client.http.refusal_body), "Code");
    bool expired = strcmp(code, "ExpiredToken") == 0 || strcmp(code, "TokenRefreshRequired") == 0;
    free(code);
    return expired;
}

/* The region that a refusal says the bucket is in, if that is another one. */
static char *other_region(const struct s3 *s3)
{
    char *region = hub_client_header(&s3->client.http, "x-amz-bucket-region", 0);
    if (!*region) {
        free(region);
        region = aws_xml_text(buffer_text(&s3->client.http.refusal_body), "Region");
    }
    if (aws_is_region(region) && strcmp(region, s3->region) != 0)
        return region;
    free(region);
    return NULL;
}

static bool explain_refusal(const struct s3 *s3, struct error *err)
{
    if (calls_key_expired(s3))
        return fail(err, ERR_UNAUTHORIZED, "the key from %s has expired; renew it", s3->key.origin);
    if (err->code == ERR_FORBIDDEN && *s3->key.id)
        error_set(err, err->code, "",
                  "%s; check the key from %s, and that it has s3:GetObject and s3:ListBucket",
                  err->message, s3->key.origin);
    else if (err->code == ERR_FORBIDDEN)
        error_set(err, err->code, "",
                  "%s, and lorad has no key; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
                  "AWS_PROFILE (an EC2 instance's role is not read)",
                  err->message);
    return aws_quote_error(buffer_text(&s3->client.http.refusal_body), s3->key.session_token, err);
}

/* An expired key and a wrong region each get one correction. */
static bool request(struct s3 *s3, enum method method, const char *name, struct hub_sink *sink,
                    struct error *err)
{
    for (bool renewed = false, moved = false;;) {
        if (!aws_key_get(&s3->config, &s3->request, &s3->key, err))
            return false;
        if (request_once(s3, method, name, sink, err))
            return true;
        if (err->code == ERR_CANCELLED)
            return false;
        char *region = moved || err->code == ERR_NOT_FOUND ? NULL : other_region(s3);
        if (region) {
            moved = true;
            if (!aim(s3, region, err))
                return false;
        } else if (!renewed && calls_key_expired(s3)) {
            renewed = true;
            aws_key_forget(&s3->key);
            aws_config_free(&s3->config);
            if (!aws_config_read(&s3->config, err))
                return false;
        } else {
            return explain_refusal(s3, err);
        }
    }
}

/* ---- Objects */

struct download {
    int fd;
    const char *path;
    s3_progress *progress;
    void *context;
    uint64_t file_bytes;
};

static bool append(void *context, const void *bytes, size_t size_bytes, struct error *err)
{
    struct download *download = context;
    download->file_bytes += size_bytes;
    return download->progress(download->context, download->file_bytes, err) &&
           file_write_all(download->fd, download->path, bytes, size_bytes, err);
}

static bool clear(void *context, struct error *err)
{
    struct download *download = context;
    download->file_bytes = 0;
    return ftruncate(download->fd, 0) == 0 || fail_errno(err, "empty %s", download->path);
}

/* The label alone proves nothing: some tools set it on plain files. */
static bool is_compressed(const struct s3 *s3, int fd)
{
    char *encoding = hub_client_header(&s3->client.http, "Content-Encoding", 0), start[2];
    bool compressed = strcasestr(encoding, "gzip") &&
                      pread(fd, start, sizeof start, 0) == sizeof start &&
                      memcmp(start, "\x1f\x8b", sizeof start) == 0;
    free(encoding);
    return compressed;
}

/* A broken transfer starts over, because the object may have been replaced meanwhile. */
bool s3_download(struct s3 *s3, const char *name, const char *path, s3_progress *progress,
                 void *context, struct error *err)
{
    int fd = open(path, O_RDWR | O_CREAT | O_EXCL | O_APPEND | O_CLOEXEC, 0600);
    if (fd < 0)
        return fail_errno(err, "create %s", path);
    struct download download = {fd, path, progress, context, 0};
    struct hub_sink sink = {append, clear, &download, .limit_bytes = MAX_OBJECT_BYTES};
    bool ok = request(s3, GET_STORED, name, &sink, err) &&
              (!is_compressed(s3, fd) || request(s3, GET_DECODED, name, &sink, err));
    close(fd);
    if (!ok) {
        unlink(path);
        return false;
    }
    char *etag = hub_client_header(&s3->client.http, "ETag", 0);
    json_object_set_new(s3->etags, name, json_text(etag));
    free(etag);
    return true;
}

bool s3_check_unchanged(struct s3 *s3, struct error *err)
{
    const char *name;
    json_t *before;
    json_object_foreach (s3->etags, name, before) {
        struct hub_sink no_body = {0};
        if (!request(s3, HEAD, name, &no_body, err) && err->code != ERR_NOT_FOUND)
            return false;
        char *etag = hub_client_header(&s3->client.http, "ETag", 0);
        bool same = strcmp(etag, json_string_value(before)) == 0;
        free(etag);
        if (!same)
            return fail(err, ERR_CONFLICT,
                        "%s was replaced during the import; try again once the upload is complete",
                        name);
    }
    return true;
}
