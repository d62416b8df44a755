/* traffic.c - each request in flight has a slot, and libcurl's multi interface moves them all.
 *
 * With a rate, a request's clock starts when it was due and not when it was sent, so falling
 * behind shows in the latencies and doesn't hide them.
 */
#include "tui/load/traffic.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/os/clock.h"
#include "base/text/cstring.h"
#include "tui/client/reply.h"

#define LONGEST_WAIT_US 100000 /* bounds the delay of Ctrl-C */
#define PROGRESS_EVERY_US 500000

/* The pause after a failed request. Without it, a fixed concurrency would flood a daemon that is
 * refusing requests. */
#define REST_AFTER_FAILURE_US 100000

struct slot {
    struct measurements *measurements;
    CURL *curl; /* NULL while the slot is free */
    int64_t rests_until_us;
    size_t name;
    int64_t started_us, first_token_us, last_token_us;
    int64_t tokens;
    struct buffer body, unread;
    json_t *ending; /* the frame with the usage or the error */
};

struct traffic {
    const struct client *client;
    const struct workload *workload;
    struct measurements *measurements;
    CURLM *multi;
    struct slot *slots;
    size_t slot_count;
    int64_t in_flight;
    int64_t started_us;
    int64_t next_due_us;      /* with a rate */
    int64_t next_progress_us; /* INT64_MAX without a terminal */
};

/* ---- One request */

static void note_token(struct slot *slot, int64_t now_us)
{
    struct measurements *measurements = slot->measurements;
    if (slot->tokens++ == 0) {
        slot->first_token_us = now_us;
        latencies_add(&measurements->first_token, now_us - slot->started_us);
    } else {
        latencies_add(&measurements->token_gap, now_us - slot->last_token_us);
    }
    slot->last_token_us = now_us;
    measurements->output_tokens++;
}

static void take_frame(struct slot *slot, const char *text, size_t length, int64_t now_us)
{
    struct error ignored;
    json_t *frame = json_parse(text, length, "a frame", &ignored);
    if (json_array_size(json_object_get(frame, "choices")) > 0)
        note_token(slot, now_us);
    else if (!slot->ending)
        slot->ending = json_incref(frame);
    json_decref(frame);
}

static long status_of(const struct slot *slot)
{
    long status = 0;
    curl_easy_getinfo(slot->curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

static size_t on_data(char *bytes, size_t size, size_t count, void *context)
{
    static const char prefix[] = "data: ";
    struct slot *slot = context;
    int64_t now_us = clock_now_us();
    buffer_append(&slot->unread, bytes, size * count);
    if (status_of(slot) != 200)
        return size * count;
    const char *line = buffer_text(&slot->unread);
    for (const char *end; (end = strchr(line, '\n')); line = end + 1)
        if (text_starts_with(line, prefix))
            take_frame(slot, line + strlen(prefix), end - line - strlen(prefix), now_us);
    buffer_drop_front(&slot->unread, line - buffer_text(&slot->unread));
    return size * count;
}

static void start(struct traffic *traffic, struct slot *slot, int64_t started_us)
{
    struct measurements *measurements = traffic->measurements;
    *slot = (struct slot){
        .measurements = measurements,
        .curl = client_new_handle(traffic->client, "/v1/completions"),
        .name = workload_name(traffic->workload, measurements->sent),
        .started_us = started_us,
    };
    workload_body(traffic->workload, measurements->sent, &slot->body);
    curl_easy_setopt(slot->curl, CURLOPT_POSTFIELDS, slot->body.data);
    curl_easy_setopt(slot->curl, CURLOPT_WRITEFUNCTION, on_data);
    curl_easy_setopt(slot->curl, CURLOPT_WRITEDATA, slot);
    curl_easy_setopt(slot->curl, CURLOPT_PRIVATE, slot);
    /* On a reused connection that died, libcurl would send the request again, uncounted. */
    curl_easy_setopt(slot->curl, CURLOPT_FORBID_REUSE, 1L);
    curl_multi_add_handle(traffic->multi, slot->curl);
    measurements->sent++;
    traffic->in_flight++;
    measurements->most_in_flight = MAX(measurements->most_in_flight, traffic->in_flight);
}

static void release(struct traffic *traffic, struct slot *slot)
{
    curl_multi_remove_handle(traffic->multi, slot->curl);
    curl_easy_cleanup(slot->curl);
    slot->curl = NULL;
    buffer_free(&slot->body);
    buffer_free(&slot->unread);
    json_decref(slot->ending);
    traffic->in_flight--;
}

static void count_one(json_t *object, const char *key)
{
    json_object_set_new(object, key, json_integer(integer_at(object, key) + 1));
}

static void note_success(const struct traffic *traffic, const struct slot *slot)
{
    struct measurements *measurements = traffic->measurements;
    measurements->completed++;
    measurements->prompt_tokens += integer_at(json_field(slot->ending, "usage"), "prompt_tokens");
    count_one(measurements->completed_by_name,
              json_string_value(json_array_get(traffic->workload->names, slot->name)));
    latencies_add(&measurements->whole_request, slot->last_token_us - slot->started_us);
    if (slot->tokens > 1)
        latencies_add(&measurements->per_token,
                      (slot->last_token_us - slot->first_token_us) / (slot->tokens - 1));
}

/* Failures are grouped by status, under the first one's message. Status 0 is a broken connection.
 */
static void note_failure(struct slot *slot, CURLcode result)
{
    if (!slot->ending)
        take_frame(slot, buffer_text(&slot->unread), slot->unread.length, clock_now_us());
    const json_t *error = json_object_get(slot->ending, "error");
    json_int_t status = status_of(slot) == 200 ? integer_at(error, "code") : status_of(slot);
    const char *message = text_at(error, "message");
    if (!*message)
        message = result == CURLE_OK ? "the reply was no whole answer" : curl_easy_strerror(result);

    char key[24];
    snprintf(key, sizeof key, "%lld", status);
    json_t *errors = slot->measurements->errors;
    if (!json_object_get(errors, key))
        json_object_set_new(errors, key,
                            json_pack("{s:I, s:s}", "status", status, "message", message));
    count_one(json_object_get(errors, key), "count");
    slot->measurements->failed++;
}

static void collect_finished(struct traffic *traffic)
{
    int remaining;
    for (CURLMsg *message; (message = curl_multi_info_read(traffic->multi, &remaining));) {
        char *owner;
        curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &owner);
        struct slot *slot = (struct slot *)owner;
        if (slot->tokens > 0 && json_field(slot->ending, "usage")) {
            note_success(traffic, slot);
        } else {
            note_failure(slot, message->data.result);
            if (traffic->workload->concurrency)
                slot->rests_until_us = clock_now_us() + REST_AFTER_FAILURE_US;
        }
        release(traffic, slot);
    }
}

/* ---- All of them */

static int64_t next_start_us(const struct traffic *traffic)
{
    return traffic->workload->concurrency ? clock_now_us() : traffic->next_due_us;
}

static bool has_more(const struct traffic *traffic)
{
    const struct workload *workload = traffic->workload;
    return (uint64_t)traffic->measurements->sent < workload->requests &&
           next_start_us(traffic) - traffic->started_us < workload->duration_us;
}

static void start_due(struct traffic *traffic)
{
    const struct workload *workload = traffic->workload;
    for (size_t i = 0; i < traffic->slot_count; i++) {
        struct slot *slot = &traffic->slots[i];
        if (slot->curl)
            continue;
        int64_t start_us = next_start_us(traffic);
        if (!has_more(traffic) || start_us > clock_now_us())
            return;
        if (start_us < slot->rests_until_us)
            continue;
        start(traffic, slot, start_us);
        if (!workload->concurrency)
            traffic->next_due_us += workload_pause_us(workload, traffic->measurements->sent);
    }
}

/* libcurl cuts the wait short when a request that was just added needs it. */
static void wait_for_work(const struct traffic *traffic)
{
    int64_t wait_us = LONGEST_WAIT_US;
    bool has_room = (size_t)traffic->in_flight < traffic->slot_count;
    if (!traffic->workload->concurrency && has_room && has_more(traffic))
        wait_us = MIN(wait_us, MAX(traffic->next_due_us - clock_now_us(), 0));
    curl_multi_poll(traffic->multi, NULL, 0, (int)((wait_us + 999) / 1000), NULL);
}

static void show_progress(struct traffic *traffic)
{
    const struct measurements *measurements = traffic->measurements;
    int64_t now_us = clock_now_us();
    if (now_us < traffic->next_progress_us)
        return;
    traffic->next_progress_us = now_us + PROGRESS_EVERY_US;
    double elapsed_s = (double)(now_us - traffic->started_us) / 1e6;
    fprintf(stderr,
            "\r%.0f s: %" PRId64 " completed, %" PRId64 " failed, %" PRId64
            " in flight, %.0f tokens/s\033[K",
            elapsed_s, measurements->completed, measurements->failed, traffic->in_flight,
            (double)measurements->output_tokens / elapsed_s);
}

/* Each request in flight is a connection, and the usual soft limit is 1,024 of them. */
static void allow_many_connections(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0)
        return;
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
}

static void drive(struct traffic *traffic, const atomic_bool *interrupted)
{
    while (!*interrupted) {
        int running;
        curl_multi_perform(traffic->multi, &running);
        collect_finished(traffic);
        start_due(traffic);
        if (traffic->in_flight == 0 && !has_more(traffic))
            return;
        show_progress(traffic);
        wait_for_work(traffic);
    }
    traffic->measurements->interrupted = true;
}

struct measurements *traffic_run(const struct client *client, const struct workload *workload,
                                 const atomic_bool *interrupted)
{
    allow_many_connections();
    struct measurements *measurements = xcalloc(1, sizeof *measurements);
    measurements->completed_by_name = json_object();
    measurements->errors = json_object();
    size_t slot_count = workload->concurrency ? workload->concurrency : MOST_IN_FLIGHT;
    bool on_terminal = isatty(STDERR_FILENO);
    int64_t now_us = clock_now_us();
    struct traffic traffic = {
        .client = client,
        .workload = workload,
        .measurements = measurements,
        .multi = curl_multi_init(),
        .slots = xcalloc(slot_count, sizeof *traffic.slots),
        .slot_count = slot_count,
        .started_us = now_us,
        .next_due_us = now_us,
        .next_progress_us = on_terminal ? now_us + PROGRESS_EVERY_US : INT64_MAX,
    };
    drive(&traffic, interrupted);
    measurements->elapsed_us = clock_now_us() - traffic.started_us;

    if (on_terminal)
        fputs("\r\033[K", stderr);
    for (size_t i = 0; i < slot_count; i++)
        if (traffic.slots[i].curl)
            release(&traffic, &traffic.slots[i]);
    curl_multi_cleanup(traffic.multi);
    free(traffic.slots);
    return measurements;
}

void measurements_free(struct measurements *measurements)
{
    json_decref(measurements->completed_by_name);
    json_decref(measurements->errors);
    free(measurements);
}
