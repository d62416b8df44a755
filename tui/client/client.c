#include "tui/client/client.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/files/file.h"
#include "base/memory.h"
#include "base/os/environment.h"
#include "base/text/cstring.h"

#define SYSTEM_SOCKET "/run/lorad/lorad.sock"
#define CONNECT_TIMEOUT_MS 10000L

struct client {
    CURL *curl;
    struct curl_slist *headers;
    char *socket;                 /* NULL over TCP */
    char *url;                    /* with no slash at its end */
    char *ca_file;                /* or NULL */
    char detail[CURL_ERROR_SIZE]; /* libcurl's words for the last failure */
    int64_t timeout_ms;
    const atomic_bool *cancel;
};

/* ---- Life */

/* A daemon that was killed leaves its socket file behind, so this connects to find out. */
static bool is_listening(const char *path)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, path, sizeof address.sun_path - 1);
    int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (probe < 0)
        return false;
    bool listening =
        connect(probe, (struct sockaddr *)&address, sizeof address) == 0 || errno == EAGAIN;
    close(probe);
    return listening;
}

static char *default_socket(void)
{
    const char *folder = variable("XDG_RUNTIME_DIR");
    if (!folder)
        return xstrdup(SYSTEM_SOCKET);
    char *own = path_join(folder, "lorad.sock");
    if (is_listening(own) || access(SYSTEM_SOCKET, F_OK) != 0)
        return own;
    free(own);
    return xstrdup(SYSTEM_SOCKET);
}

struct client *client_open(const struct address *address)
{
    struct client *client = xcalloc(1, sizeof *client);
    client->curl = curl_easy_init();
    client->url = xstrdup(address->url ? address->url : "http://localhost");
    for (size_t length = strlen(client->url); length > 0 && client->url[length - 1] == '/';)
        client->url[--length] = '\0';
    if (!address->url)
        client->socket = address->socket ? xstrdup(address->socket) : default_socket();
    client->ca_file = address->ca_file ? xstrdup(address->ca_file) : NULL;

    client->headers = curl_slist_append(NULL, "Content-Type: application/json");
    client->headers = curl_slist_append(client->headers, "Expect:");
    if (address->url && address->key) {
        char *header = xasprintf("Authorization: Bearer %.*s", (int)strcspn(address->key, "\r\n"),
                                 address->key);
        client->headers = curl_slist_append(client->headers, header);
        free(header);
    }
    return client;
}

void client_close(struct client *client)
{
    curl_easy_cleanup(client->curl);
    curl_slist_free_all(client->headers);
    free(client->socket);
    free(client->url);
    free(client->ca_file);
    free(client);
}

const char *client_target(const struct client *client)
{
    return client->socket ? client->socket : client->url;
}

void client_set_timeout(struct client *client, int64_t timeout_ms)
{
    client->timeout_ms = timeout_ms;
}

void client_set_cancel(struct client *client, const atomic_bool *cancel)
{
    client->cancel = cancel;
}

static void aim(const struct client *client, CURL *curl, const char *url)
{
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
    curl_easy_setopt(curl, CURLOPT_UNIX_SOCKET_PATH, client->socket);
    if (client->socket)
        curl_easy_setopt(curl, CURLOPT_NOPROXY, "*");
    if (client->ca_file) { /* libcurl verifies the chain and the host's name in any case. */
        curl_easy_setopt(curl, CURLOPT_CAINFO, client->ca_file);
        curl_easy_setopt(curl, CURLOPT_CAPATH, NULL);
    }
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, client->headers);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT_MS, CONNECT_TIMEOUT_MS);
}

CURL *client_new_handle(const struct client *client, const char *path)
{
    CURL *curl = curl_easy_init();
    char *url = xasprintf("%s%s", client->url, path);
    aim(client, curl, url);
    free(url);
    return curl;
}

/* ---- One call */

struct transfer {
    struct client *client;
    const char *method;
    const char *path;
    json_t *query; /* owned */
    const void *body;
    size_t body_bytes;
    frame_listener *listener; /* for a stream */
    void *context;
    struct buffer reply;
};

static char *make_url(const struct transfer *transfer)
{
    struct buffer url = {0};
    buffer_printf(&url, "%s%s", transfer->client->url, transfer->path);
    const char *key, *separator = "?";
    json_t *value;
    json_object_foreach (transfer->query, key, value) {
        struct buffer text = {0};
        if (json_is_string(value))
            buffer_append_text(&text, json_string_value(value));
        else
            json_append(&text, value);
        char *escaped = curl_easy_escape(transfer->client->curl, buffer_text(&text), 0);
        buffer_printf(&url, "%s%s=%s", separator, key, escaped);
        curl_free(escaped);
        buffer_free(&text);
        separator = "&";
    }
    return buffer_take(&url);
}

static long status_of(const struct client *client)
{
    long status = 0;
    curl_easy_getinfo(client->curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

static void deliver_frames(struct transfer *transfer)
{
    static const char prefix[] = "data: {";
    struct buffer *reply = &transfer->reply;
    for (char *end; (end = memchr(reply->data, '\n', reply->length));) {
        if (text_starts_with(reply->data, prefix)) {
            const char *start = reply->data + strlen(prefix) - 1;
            struct error ignored;
            json_t *frame = json_parse(start, end - start, "a frame", &ignored);
            if (frame)
                transfer->listener(transfer->context, frame);
            json_decref(frame);
        }
        buffer_drop_front(reply, end + 1 - reply->data);
    }
}

static size_t on_data(char *bytes, size_t size, size_t count, void *context)
{
    struct transfer *transfer = context;
    buffer_append(&transfer->reply, bytes, size * count);
    if (transfer->listener && status_of(transfer->client) == 200)
        deliver_frames(transfer);
    return size * count;
}

static int on_tick(void *context, curl_off_t a, curl_off_t b, curl_off_t c, curl_off_t d)
{
    (void)a, (void)b, (void)c, (void)d;
    const struct client *client = context;
    return client->cancel && *client->cancel;
}

static void configure(struct transfer *transfer, const char *url)
{
    struct client *client = transfer->client;
    CURL *curl = client->curl;
    curl_easy_reset(curl);
    aim(client, curl, url);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, client->detail);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS, (long)client->timeout_ms);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_data);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, transfer);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_tick);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, client);
    if (!transfer->body)
        return;
    curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, transfer->method);
    curl_easy_setopt(curl, CURLOPT_POSTFIELDS, transfer->body);
    curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)transfer->body_bytes);

    /* libcurl repeats a request when a connection that it reused turns out to be dead. */
    long once = strcmp(transfer->method, "POST") == 0;
    curl_easy_setopt(curl, CURLOPT_FRESH_CONNECT, once);
    curl_easy_setopt(curl, CURLOPT_FORBID_REUSE, once);
}

/* A port with TLS hangs up on plain HTTP. */
static bool may_want_tls(const struct client *client, CURLcode result)
{
    return !client->socket && !text_starts_with(client->url, "https:") && status_of(client) == 0 &&
           (result == CURLE_GOT_NOTHING || result == CURLE_RECV_ERROR);
}

static bool fail_transport(const struct transfer *transfer, CURLcode result, struct error *err)
{
    const struct client *client = transfer->client;
    const char *target = client_target(client);
    long sent_bytes = 0;
    curl_easy_getinfo(client->curl, CURLINFO_REQUEST_SIZE, &sent_bytes);
    if (result == CURLE_ABORTED_BY_CALLBACK)
        return fail(err, ERR_CANCELLED, "interrupted");
    if (result == CURLE_PEER_FAILED_VERIFICATION)
        return fail(err, ERR_FORBIDDEN,
                    "the certificate of %s can't be trusted (%s); use a host name that it lists, "
                    "and name a private CA with --cacert",
                    target, client->detail);
    if (result == CURLE_SSL_CACERT_BADFILE)
        return fail(err, ERR_INVALID, "--cacert: %s is not a readable file of certificates in PEM",
                    client->ca_file ? client->ca_file : "the system's bundle");
    if (result == CURLE_SSL_CONNECT_ERROR)
        return fail(err, ERR_NETWORK,
                    "no daemon answers with TLS at %s (%s); without --ssl-certfile, use http://",
                    target, client->detail);
    if (sent_bytes > 0 && result != CURLE_COULDNT_CONNECT)
        return fail(err, ERR_NETWORK, "lost the daemon at %s (%s)%s%s", target,
                    curl_easy_strerror(result),
                    transfer->body ? "; the outcome is unknown, so look before trying again" : "",
                    may_want_tls(client, result) ? "; if it has --ssl-certfile, use https://" : "");
    if (client->socket && access(client->socket, W_OK) != 0 && errno == EACCES)
        return fail(err, ERR_FORBIDDEN,
                    "no permission to use %s; run as the daemon's user or join its --admin-group",
                    target);
    if (client->socket)
        return fail(err, ERR_NETWORK,
                    "no daemon answers at %s; start lorad, or name its socket with --socket",
                    target);
    return fail(err, ERR_NETWORK,
                "no daemon answers at %s (%s); check the URL and lorad's --listen", target,
                curl_easy_strerror(result));
}

static enum error_code code_of(long status)
{
    static const struct {
        long status;
        enum error_code code;
    } codes[] = {
        {400, ERR_INVALID},  {401, ERR_UNAUTHORIZED}, {403, ERR_FORBIDDEN},   {404, ERR_NOT_FOUND},
        {409, ERR_CONFLICT}, {429, ERR_OVERLOADED},   {503, ERR_UNAVAILABLE}, {504, ERR_TIMEOUT},
    };
    for (size_t i = 0; i < COUNT_OF(codes); i++)
        if (codes[i].status == status)
            return codes[i].code;
    return ERR_INTERNAL;
}

static bool fail_refused(const struct transfer *transfer, long status, struct error *err)
{
    json_t *reply = json_parse(buffer_text(&transfer->reply), transfer->reply.length, "", err);
    const char *message =
        json_string_value(json_object_get(json_object_get(reply, "error"), "message"));
    const char *field =
        json_string_value(json_object_get(json_object_get(reply, "error"), "param"));
    if (status == 401)
        error_set(err, ERR_UNAUTHORIZED, "",
                  "the admin key is missing or wrong; give --admin-key or set LORAD_ADMIN_KEY");
    else if (message)
        error_set(err, code_of(status), field ? field : "", "%s", message);
    else
        error_set(err, code_of(status), "", "%s answered %s with status %ld; is it lorad?",
                  client_target(transfer->client), transfer->path, status);
    json_decref(reply);
    return false;
}

static void prepare(struct transfer *transfer)
{
    char *url = make_url(transfer);
    json_decref(transfer->query);
    configure(transfer, url);
    free(url);
}

static bool succeeded(const struct transfer *transfer, CURLcode result, struct error *err)
{
    if (result != CURLE_OK)
        return fail_transport(transfer, result, err);
    long status = status_of(transfer->client);
    return status == 200 || fail_refused(transfer, status, err);
}

static json_t *conclude(struct transfer *transfer, CURLcode result, struct error *err)
{
    struct buffer *text = &transfer->reply;
    json_t *reply = NULL;
    if (succeeded(transfer, result, err))
        reply = transfer->listener
                    ? json_null()
                    : json_parse(buffer_text(text), text->length, "the daemon's reply", err);
    buffer_free(text);
    return reply;
}

static json_t *ask(struct transfer *transfer, struct error *err)
{
    prepare(transfer);
    return conclude(transfer, curl_easy_perform(transfer->client->curl), err);
}

static json_t *post(struct transfer transfer, json_t *body, struct error *err)
{
    struct buffer text = {0};
    if (body)
        json_append(&text, body);
    json_decref(body);
    transfer.method = "POST";
    transfer.body = buffer_text(&text);
    transfer.body_bytes = text.length;
    json_t *reply = ask(&transfer, err);
    buffer_free(&text);
    return reply;
}

json_t *client_get(struct client *client, const char *path, json_t *query, struct error *err)
{
    return ask(&(struct transfer){client, "GET", path, .query = query}, err);
}

bool client_get_text(struct client *client, const char *path, json_t *query, struct buffer *out,
                     struct error *err)
{
    struct transfer transfer = {client, "GET", path, .query = query};
    prepare(&transfer);
    bool ok = succeeded(&transfer, curl_easy_perform(client->curl), err);
    if (ok)
        buffer_append(out, buffer_text(&transfer.reply), transfer.reply.length);
    buffer_free(&transfer.reply);
    return ok;
}

struct transfer *client_begin_get(struct client *client, CURLM *multi, const char *path,
                                  json_t *query)
{
    struct transfer *transfer = xmalloc(sizeof *transfer);
    *transfer = (struct transfer){client, "GET", path, .query = query};
    prepare(transfer);
    curl_easy_setopt(client->curl, CURLOPT_PRIVATE, transfer);
    curl_multi_add_handle(multi, client->curl);
    return transfer;
}

json_t *client_end_get(struct transfer *transfer, CURLM *multi, CURLcode result, struct error *err)
{
    curl_multi_remove_handle(multi, transfer->client->curl);
    json_t *reply = conclude(transfer, result, err);
    free(transfer);
    return reply;
}

json_t *client_post(struct client *client, const char *path, json_t *body, struct error *err)
{
    return post((struct transfer){client, .path = path}, body, err);
}

json_t *client_put(struct client *client, const char *path, json_t *query, const void *bytes,
                   size_t size_bytes, struct error *err)
{
    return ask(&(struct transfer){client, "PUT", path, query, bytes, .body_bytes = size_bytes},
               err);
}

bool client_stream(struct client *client, const char *path, json_t *body, frame_listener *listener,
                   void *context, struct error *err)
{
    return post((struct transfer){client, .path = path, .listener = listener, .context = context},
                body, err);
}
