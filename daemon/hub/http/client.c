#include "hub/http/client.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/os/clock.h"
#include "base/size.h"
#include "hub/http/refusal.h"
#include "hub/http/url.h"

enum {
    POLL_MS = 50, /* how soon a cancellation is noticed */
    REDIRECT_LIMIT = 20,
    BACKOFF_DOUBLINGS = 3,

    /* If the hub asks for a longer wait than these, the fetch fails and says so. The hub's rate
     * limits count in windows of five minutes. */
    LONGEST_WAIT_SECONDS = 900,
    LONGEST_URGENT_WAIT_SECONDS = 60,
};

#define JSON_LIMIT_BYTES (32 * MIB)
#define HEADERS_LIMIT_BYTES (256 * KIB)
#define REFUSAL_LIMIT_BYTES (64 * KIB)

/* One request and its response. */
struct exchange {
    struct hub_client *client;
    struct hub_sink *sink;
    struct error *err;
    char *origin;
    bool to_hub;
    int64_t heard_us;
    uint64_t header_bytes;
    bool body_started;
    bool stopped; /* by us, with `err` filled */

    /* After a failure. */
    bool may_retry;
    bool rejected_token;
    int64_t asked_wait_seconds;
};

bool hub_client_proceed(const struct hub_client *client, struct error *err)
{
    const atomic_bool *cancel = client->request->cancel;
    return !cancel || !atomic_load(cancel) || fail(err, ERR_CANCELLED, "the fetch was cancelled");
}

bool hub_client_wait(const struct hub_client *client, int64_t duration_ms, struct error *err)
{
    for (; duration_ms > 0 && hub_client_proceed(client, err); duration_ms -= POLL_MS)
        clock_sleep_us(1000 * MIN(duration_ms, POLL_MS));
    return hub_client_proceed(client, err);
}

/* ---- The response */

static long response_status(const struct hub_client *client)
{
    long status = 0;
    curl_easy_getinfo(client->easy, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

/* libcurl keeps every header, however many a server sends. */
static size_t on_header(const char *line, size_t size, size_t count, void *context)
{
    (void)line;
    struct exchange *exchange = context;
    exchange->header_bytes += size * count;
    return exchange->header_bytes <= HEADERS_LIMIT_BYTES ? size * count : 0;
}

char *hub_client_header(const struct hub_client *client, const char *name, size_t index)
{
    struct curl_header *header;
    bool found =
        curl_easy_header(client->easy, name, index, CURLH_HEADER, -1, &header) == CURLHE_OK;
    return xstrdup(found ? header->value : "");
}

static bool is_content(long status)
{
    return status == 200 || status == 206;
}

static bool clear_sink(struct hub_sink *sink, struct error *err)
{
    sink->held_bytes = 0;
    return sink->clear(sink->context, err);
}

/* A server may ignore the range and send everything, or send some other range. */
static bool start_body(struct exchange *exchange)
{
    exchange->body_started = true;
    if (response_status(exchange->client) == 200)
        return clear_sink(exchange->sink, exchange->err);

    char expected[40];
    snprintf(expected, sizeof expected, "bytes %" PRIu64 "-", exchange->sink->held_bytes);
    char *range = hub_client_header(exchange->client, "Content-Range", 0);
    bool continues = strncasecmp(range, expected, strlen(expected)) == 0;
    free(range);
    if (continues)
        return true;
    exchange->may_retry = clear_sink(exchange->sink, exchange->err);
    return exchange->may_retry &&
           fail(exchange->err, ERR_NETWORK, "%s sent the wrong part of the file", exchange->origin);
}

static bool store_body(struct exchange *exchange, const char *bytes, size_t size_bytes)
{
    struct hub_sink *sink = exchange->sink;
    if (!exchange->body_started && !start_body(exchange))
        return false;
    if (size_bytes > sink->limit_bytes - sink->held_bytes)
        return clear_sink(sink, exchange->err) &&
               fail(exchange->err, ERR_CORRUPT, "%s sent more than the expected %s",
                    exchange->origin, size_text(sink->limit_bytes).text);
    sink->held_bytes += size_bytes;
    return sink->append(sink->context, bytes, size_bytes, exchange->err);
}

static size_t on_body(char *bytes, size_t size, size_t count, void *context)
{
    struct exchange *exchange = context;
    size_t size_bytes = size * count;
    if (!is_content(response_status(exchange->client))) {
        /* Reading a short body to its end keeps the connection usable. */
        struct buffer *body = &exchange->client->refusal_body;
        buffer_append(body, bytes, size_bytes);
        return body->length <= REFUSAL_LIMIT_BYTES ? size_bytes : 0;
    }
    exchange->stopped = !store_body(exchange, bytes, size_bytes);
    exchange->heard_us = clock_now_us();
    return exchange->stopped ? 0 : size_bytes;
}

/* RateLimit reads "api";r=REMAINING;t=SECONDS, with the seconds rounded down. */
static int64_t asked_wait_seconds(const struct hub_client *client)
{
    char *limit = hub_client_header(client, "RateLimit", 0), digits[10];
    curl_off_t seconds = 0;
    if (sscanf(limit, "%*[^;]; r = 0 ; t = %9[0-9]", digits) == 1)
        seconds = 1 + strtol(digits, NULL, 10);
    else
        curl_easy_getinfo(client->easy, CURLINFO_RETRY_AFTER, &seconds);
    free(limit);
    return MAX(seconds, 0);
}

static bool fail_status(struct exchange *exchange, long status)
{
    const struct hub_client *client = exchange->client;
    if (status == 416 && !clear_sink(exchange->sink, exchange->err))
        return false;
    char *code = hub_client_header(client, "X-Error-Code", 0);
    char *message = hub_client_header(client, "X-Error-Message", 0);
    struct refusal refusal = {
        .origin = exchange->origin,
        .status = status,
        .code = code,
        .message = message,
        .body = buffer_text(&client->refusal_body),
        .token = exchange->to_hub ? client->token : NULL,
        .from_hub = exchange->to_hub,
    };
    client->explain(&refusal, exchange->err);
    exchange->may_retry =
        (status == 416 || refusal_is_passing(status)) && exchange->err->code != ERR_UNAVAILABLE;
    exchange->asked_wait_seconds = asked_wait_seconds(client);
    exchange->rejected_token = status == 401 && refusal.token;
    free(message);
    free(code);
    return false;
}

static bool fail_transport(struct exchange *exchange, CURLcode result)
{
    const struct hub_client *client = exchange->client;
    if (result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE)
        return fail(exchange->err, ERR_NETWORK,
                    "cannot verify the certificate of %s (%s); set %s to your CA bundle",
                    exchange->origin, curl_easy_strerror(result), client->ca_variable);
    if (result == CURLE_BAD_CONTENT_ENCODING)
        return fail(exchange->err, ERR_NETWORK, "%s sent a Content-Encoding that can't be decoded",
                    exchange->origin);
    exchange->may_retry = true;
    if (result == CURLE_OPERATION_TIMEDOUT)
        return fail(exchange->err, ERR_TIMEOUT,
                    "%s sent nothing for %g s; check the network, or raise %s", exchange->origin,
                    client->stall_ms / 1000.0, client->timeout_variable);
    return fail(exchange->err, ERR_NETWORK,
                "the connection to %s failed (%s); check the network, %s and any proxy",
                exchange->origin, curl_easy_strerror(result), client->endpoint_variable);
}

/* ---- Requests */

/* The multi interface lets us look at the clock and the cancel flag while nothing arrives. */
static CURLcode run_transfer(struct exchange *exchange)
{
    struct hub_client *client = exchange->client;
    CURLcode result = CURLE_FAILED_INIT;
    exchange->heard_us = clock_now_us();
    curl_multi_add_handle(client->multi, client->easy);
    for (int running = 0; curl_multi_perform(client->multi, &running) == CURLM_OK;) {
        if (!running) {
            const CURLMsg *message = curl_multi_info_read(client->multi, &running);
            result = message ? message->data.result : result;
            break;
        }
        if (!hub_client_proceed(client, exchange->err)) {
            exchange->stopped = true;
            break;
        }
        if (clock_now_us() - exchange->heard_us > 1000 * (int64_t)client->stall_ms) {
            result = CURLE_OPERATION_TIMEDOUT;
            break;
        }
        curl_multi_poll(client->multi, NULL, 0, POLL_MS, NULL);
    }
    curl_multi_remove_handle(client->multi, client->easy);
    return result;
}

/* On success either the body is whole, or *redirect says where to ask next. */
static bool request_once(struct exchange *exchange, const char *url, char **redirect)
{
    struct hub_client *client = exchange->client;
    struct hub_sink *sink = exchange->sink;
    char range[32];
    snprintf(range, sizeof range, "%" PRIu64 "-", sink->held_bytes);
    curl_easy_setopt(client->easy, CURLOPT_URL, url);
    curl_easy_setopt(client->easy, CURLOPT_HTTPHEADER, exchange->to_hub ? client->headers : NULL);
    curl_easy_setopt(client->easy, CURLOPT_RANGE, sink->is_file && sink->held_bytes ? range : NULL);
    curl_easy_setopt(client->easy, CURLOPT_ACCEPT_ENCODING,
                     client->keeps_encoding ? NULL
                     : sink->is_file        ? "identity"
                                            : "");
    curl_easy_setopt(client->easy, CURLOPT_WRITEDATA, exchange);
    curl_easy_setopt(client->easy, CURLOPT_HEADERDATA, exchange);
    buffer_free(&client->refusal_body);

    CURLcode result = run_transfer(exchange);
    if (exchange->stopped)
        return false;
    long status = response_status(client);
    char *location = hub_client_header(client, "Location", 0);
    bool moved = status / 100 == 3 && *location && !client->refuses_redirects;
    *redirect = moved ? url_follow(url, location) : NULL;
    free(location);
    if (moved)
        return *redirect ||
               fail(exchange->err, ERR_NETWORK,
                    "%s redirected to an invalid or less secure address", exchange->origin);
    if (status >= 200 && !is_content(status))
        return fail_status(exchange, status);
    if (sink->is_file && sink->held_bytes == sink->limit_bytes)
        return true;
    if (sink->is_file && result == CURLE_OK)
        result = CURLE_PARTIAL_FILE;
    return result == CURLE_OK || fail_transport(exchange, result);
}

/* Each attempt starts at the hub again, because the addresses it redirects to expire. */
static bool attempt(struct exchange *exchange, const char *first_url)
{
    const struct exchange fresh = *exchange;
    char *url = xstrdup(first_url);
    bool ok = true;
    for (int hops = 0; ok && url; hops++) {
        char *redirect = NULL;
        *exchange = fresh;
        exchange->origin = url_origin(url);
        exchange->to_hub =
            exchange->origin && strcasecmp(exchange->origin, fresh.client->origin) == 0;
        if (!exchange->origin)
            ok = fail(fresh.err, ERR_NETWORK, "the hub gave an invalid address");
        else if (hops > REDIRECT_LIMIT)
            ok = fail(fresh.err, ERR_NETWORK, "%s redirects without end", exchange->origin);
        else
            ok = request_once(exchange, url, &redirect);
        free(exchange->origin);
        exchange->origin = NULL;
        free(url);
        url = redirect;
    }
    free(url);
    return ok;
}

/* The hub turns an expired token away even from a public repository. A caller's own token is kept,
 * because what it fetches is recorded as needing that token. */
static bool go_on_without_token(const struct exchange *exchange)
{
    struct hub_client *client = exchange->client;
    if (!exchange->rejected_token || client->token != client->settings->token)
        return false;
    log_warning("%s: trying without a token: %s", client->request->source.repository,
                exchange->err->message);
    client->rejection = *exchange->err;
    hub_client_drop_headers(client);
    return true;
}

static bool wait_to_retry(const struct exchange *exchange, uint32_t failures)
{
    const struct hub_client *client = exchange->client;
    const struct hub_request *request = client->request;
    struct error *err = exchange->err;
    if (exchange->asked_wait_seconds > (request->cancel && !request->is_urgent
                                            ? LONGEST_WAIT_SECONDS
                                            : LONGEST_URGENT_WAIT_SECONDS))
        return fail(err, err->code, "%s (it asks for a wait of %" PRId64 " s)", err->message,
                    exchange->asked_wait_seconds);

    int64_t wait_ms = (int64_t)client->settings->backoff_ms << MIN(failures, BACKOFF_DOUBLINGS);
    wait_ms = MAX(wait_ms, 1000 * exchange->asked_wait_seconds);
    char *notice = xasprintf("retrying in %g s: %s", (double)wait_ms / 1000, err->message);
    log_warning("%s: %s", request->source.repository, notice);
    if (request->waiting)
        request->waiting(request->progress_context, notice);
    bool ok = hub_client_wait(client, wait_ms, err);
    if (request->waiting)
        request->waiting(request->progress_context, NULL);
    free(notice);
    return ok;
}

bool hub_client_get(struct hub_client *client, const char *url, struct hub_sink *sink,
                    struct error *err)
{
    uint64_t furthest_bytes = sink->held_bytes;
    for (uint32_t failures = 0; hub_client_proceed(client, err); failures++) {
        struct exchange exchange = {.client = client, .sink = sink, .err = err};
        const struct exchange fresh = exchange;
        if (attempt(&exchange, url))
            return true;
        if (go_on_without_token(&exchange)) {
            exchange = fresh;
            if (attempt(&exchange, url))
                return true;
        }

        /* A long download may break often, so long as it gets further each time. */
        if (sink->is_file && sink->held_bytes > furthest_bytes) {
            furthest_bytes = sink->held_bytes;
            failures = 0;
        }
        if (!exchange.may_retry || failures >= client->retries ||
            !wait_to_retry(&exchange, failures))
            return false;
    }
    return false;
}

/* ---- Text and JSON */

static bool append_text(void *context, const void *bytes, size_t size_bytes, struct error *err)
{
    (void)err;
    buffer_append(context, bytes, size_bytes);
    return true;
}

static bool clear_text(void *context, struct error *err)
{
    (void)err;
    buffer_free(context);
    return true;
}

bool hub_client_get_text(struct hub_client *client, const char *url, struct buffer *out,
                         struct error *err)
{
    struct hub_sink sink = {append_text, clear_text, out, .limit_bytes = JSON_LIMIT_BYTES};
    return hub_client_get(client, url, &sink, err);
}

static bool find_next_page(const struct hub_client *client, char **next_url, struct error *err)
{
    char *link = NULL;
    for (size_t i = 0, more = true; !link && more; i++) {
        char *header = hub_client_header(client, "Link", i);
        link = url_next_link(header);
        more = *header != '\0';
        free(header);
    }
    if (!link)
        return true;
    const char *page_url = NULL;
    curl_easy_getinfo(client->easy, CURLINFO_EFFECTIVE_URL, &page_url);
    *next_url = url_follow(page_url, link);
    free(link);
    return *next_url ||
           fail(err, ERR_NETWORK, "the file list continues at an invalid or less secure address");
}

json_t *hub_client_get_json(struct hub_client *client, const char *url, char **next_url,
                            struct error *err)
{
    struct buffer text = {0};
    json_t *value = NULL;
    if (next_url)
        *next_url = NULL;
    if (hub_client_get_text(client, url, &text, err)) {
        value = json_parse(buffer_text(&text), text.length, "the hub's answer", err);
        if (!value)
            error_set(err, ERR_NETWORK, "",
                      "%s did not answer with JSON; check HF_ENDPOINT and any proxy",
                      client->origin);
    }
    buffer_free(&text);
    if (value && next_url && !find_next_page(client, next_url, err)) {
        json_decref(value);
        return NULL;
    }
    return value;
}

/* ---- Set-up */

static void start_libcurl(void)
{
    curl_global_init(CURL_GLOBAL_DEFAULT);
}

void hub_client_add_header(struct hub_client *client, const char *name, const char *value)
{
    char *header = xasprintf("%s: %.*s", name, (int)strcspn(value, "\r\n"), value);
    client->headers = curl_slist_append(client->headers, header);
    free(header);
}

void hub_client_drop_headers(struct hub_client *client)
{
    curl_slist_free_all(client->headers);
    client->headers = NULL;
    client->token = NULL;
}

static bool set_token(struct hub_client *client, const char *token, struct error *err)
{
    if (!*token)
        return true;
    for (const char *at = token; *at; at++)
        if (*at <= ' ' || *at > '~')
            return fail(err, ERR_INVALID,
                        "the hub token holds a space, a line break or a character outside ASCII; "
                        "copy it again");
    char *value = xasprintf("Bearer %s", token);
    hub_client_add_header(client, "Authorization", value);
    free(value);
    client->token = token;
    return true;
}

bool hub_client_open(struct hub_client *client, const struct hub_settings *settings,
                     const struct hub_request *request, struct error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_libcurl);
    *client = (struct hub_client){
        .settings = settings,
        .request = request,
        .retries = settings->retries,
        .stall_ms = settings->stall_ms,
        .origin = url_origin(settings->endpoint),
        .easy = curl_easy_init(),
        .multi = curl_multi_init(),
        .explain = refusal_explain,
        .endpoint_variable = "HF_ENDPOINT",
        .ca_variable = "SSL_CERT_FILE",
        .timeout_variable = "HF_HUB_DOWNLOAD_TIMEOUT",
    };
    if (!client->easy || !client->multi)
        return fail(err, ERR_MEMORY, "libcurl cannot start");
    if (!client->origin)
        return fail(err, ERR_INVALID, "HF_ENDPOINT is not a valid address");

    CURL *easy = client->easy;
    curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(easy, CURLOPT_USERAGENT, "lorad");
    curl_easy_setopt(easy, CURLOPT_BUFFERSIZE, (long)(512 * KIB));
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(easy, CURLOPT_HEADERFUNCTION, on_header);
    /* Without this, abandoning a transfer would wait for a stuck DNS query. */
    curl_easy_setopt(easy, CURLOPT_QUICK_EXIT, 1L);
    if (*settings->ca_file) {
        curl_easy_setopt(easy, CURLOPT_CAINFO, settings->ca_file);
        curl_easy_setopt(easy, CURLOPT_PROXY_CAINFO, settings->ca_file);
    }
    if (*settings->ca_folder) {
        curl_easy_setopt(easy, CURLOPT_CAPATH, settings->ca_folder);
        curl_easy_setopt(easy, CURLOPT_PROXY_CAPATH, settings->ca_folder);
    }
    bool own_token = request->token && *request->token;
    return set_token(client, own_token ? request->token : settings->token, err);
}

void hub_client_close(struct hub_client *client)
{
    curl_easy_cleanup(client->easy);
    curl_multi_cleanup(client->multi);
    curl_slist_free_all(client->headers);
    buffer_free(&client->refusal_body);
    free(client->origin);
}
