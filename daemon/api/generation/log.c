#include "api/generation/log.h"

#include <inttypes.h>

#include "api/admin/admin.h"
#include "api/metrics/metrics.h"
#include "base/log.h"
#include "base/os/clock.h"

void request_times_add(struct request_times *times, const struct request_end *end)
{
    times->queue_us = MAX(times->queue_us, end->queue_us);
    times->load_us = MAX(times->load_us, end->load_us);
    times->prefill_us = MAX(times->prefill_us, end->prefill_us);
    times->decode_us = MAX(times->decode_us, end->decode_us);
    for (uint32_t i = 0; i < times->replica_count; i++)
        if (times->replicas[i] == end->replica)
            return;
    times->replicas[times->replica_count++] = end->replica;
}

static void append_quoted(struct buffer *line, const char *key, const char *text)
{
    json_t *value = json_text(text);
    buffer_printf(line, " %s=", key);
    json_append(line, value);
    json_decref(value);
}

static void append_time(struct buffer *line, const char *key, int64_t duration_us)
{
    buffer_printf(line, " %s_ms=%.1f", key, (double)duration_us / 1000);
}

static void record_usage(struct history *history, const struct generation *generation,
                         const struct request_times *times, int64_t total_us, bool failed)
{
    const struct selection *selection = &generation->model.selection;
    struct usage usage = {
        .requests = 1,
        .errors = failed,
        .prompt_tokens = generation->usage.prompt_tokens,
        .output_tokens = generation->usage.generated_tokens,
        /* A version that fails at once must not look fast. */
        .first_token_us = failed ? 0 : times->first_token_us,
        .duration_us = failed ? 0 : total_us,
    };
    for (uint32_t i = 0; i < selection->count; i++)
        history_request(history, selection->terms[i].name, selection->terms[i].number, usage);
}

void request_log(const struct service *service, const struct exchange *exchange,
                 const struct generation *generation, const struct request_times *times,
                 const struct error *err)
{
    const struct selection *selection = &generation->model.selection;
    const struct generation_usage *usage = &generation->usage;
    int status = err ? http_status_of(err->code) : 200;
    int64_t total_us = clock_now_us() - exchange->arrived_us;
    bool over_ceiling = admin_was_over_ceiling(service->admin, selection, err);
    bool bad_request = (status == 400 || status == 404) && !over_ceiling;
    bool failed = status >= 500 || over_ceiling; /* A client's mistake is not the version's. */
    if (!bad_request)
        record_usage(service->history, generation, times, total_us, failed);
    metrics_note_request(service->metrics, generation, times, total_us, status);
    admin_note_request(service->admin, exchange, generation, times, err);

    struct buffer line = {0};
    buffer_printf(&line, "request id=%s route=%s status=%d", exchange->id, exchange->path, status);
    if (*exchange->caller.key.name)
        buffer_printf(&line, " key=%s", exchange->caller.key.name);
    if (selection->count > 0) {
        append_quoted(&line, "adapter", selection->label);
        buffer_printf(&line, " digest=%.12s", digest_text(&selection->digest).text);
    }
    for (uint32_t i = 0; i < times->replica_count; i++)
        buffer_printf(&line, "%s%s", i ? "," : " replica=", times->replicas[i]);
    if (!bad_request) {
        buffer_printf(&line,
                      " prompt_tokens=%" PRIu64 " cached_tokens=%" PRIu64 " output_tokens=%" PRIu64,
                      usage->prompt_tokens, usage->cached_tokens, usage->generated_tokens);
        append_time(&line, "queue", times->queue_us);
        append_time(&line, "load", times->load_us);
        append_time(&line, "prefill", times->prefill_us);
        append_time(&line, "decode", times->decode_us);
        append_time(&line, "first_token", times->first_token_us);
        append_time(&line, "total", total_us);
    }
    /* The message for a bad request may quote it. */
    if (err)
        append_quoted(&line, bad_request ? "field" : "error",
                      bad_request ? err->field : err->message);
    log_write(failed ? LEVEL_WARNING : LEVEL_INFO, "%s", buffer_text(&line));
    buffer_free(&line);
}
