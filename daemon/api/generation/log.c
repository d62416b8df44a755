#include "api/generation/log.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "api/metrics/metrics.h"
#include "base/log.h"
#include "base/os/clock.h"

void request_times_add(struct request_times *times, const struct request_end *end)
{
    times->queue_us = MAX(times->queue_us, end->queue_us);
    times->load_us = MAX(times->load_us, end->load_us);
    times->load_failed |= end->load_failed;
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

static struct finished_request summarize(const struct control *control,
                                         const struct exchange *exchange,
                                         const struct generation *generation,
                                         const struct request_times *times, const struct error *err)
{
    const struct selection *selection = &generation->model.selection;
    int64_t now_us = clock_now_us();
    struct finished_request request = {
        .status = err ? http_status_of(err->code) : 200,
        .overloaded = err && err->code == ERR_OVERLOADED && !exchange->retry_after_s,
        .out_of_tokens = exchange->retry_after_s > 0,
        .over_ceiling = control_was_over_ceiling(control, selection, err),
        .ended_us = now_us,
        .total_us = now_us - exchange->arrived_us,
        .times = *times,
        .usage = generation->usage,
    };
    snprintf(request.id, sizeof request.id, "%s", exchange->id);
    if (selection->count > 0)
        snprintf(request.adapter, sizeof request.adapter, "%s", selection->label);
    /* The message of any other 400 may quote the prompt. */
    if (err && (request.status != 400 || request.over_ceiling))
        snprintf(request.error, sizeof request.error, "%s", err->message);
    return request;
}

static void record_usage(struct history *history, const struct selection *selection,
                         const struct finished_request *request, bool failed)
{
    struct usage usage = {
        .requests = 1,
        .errors = failed,
        .prompt_tokens = request->usage.prompt_tokens,
        .output_tokens = request->usage.generated_tokens,
        /* A version that fails at once must not look fast. */
        .first_token_us = failed ? 0 : request->times.first_token_us,
        .duration_us = failed ? 0 : request->total_us,
    };
    for (uint32_t i = 0; i < selection->count; i++)
        history_request(history, selection->terms[i].name, selection->terms[i].number, usage);
}

static void record_samples(struct metrics *metrics, const struct choice *first)
{
    uint32_t samples = first->request->samples, longest = 0;
    for (uint32_t i = 0; i < samples; i++)
        longest = MAX(longest, choice_generated_tokens(&first[i]));
    metrics_note_samples(metrics, samples, longest);
}

static void record_metrics(struct metrics *metrics, const struct generation *generation,
                           const struct finished_request *request)
{
    metrics_note_status(metrics, request->status);
    if (generation->choice_count == 0 || request->status == 400 || request->out_of_tokens)
        return;
    metrics_note_request(metrics, request, &generation->model.selection);
    for (size_t i = 0; i < generation->choice_count; i++) {
        const struct choice *choice = &generation->choices[i];
        if (choice->finish)
            metrics_note_choice(metrics, choice->finish == FINISH_LENGTH,
                                choice->prompt->tokens.count, choice_generated_tokens(choice));
        else if (request->status == http_status_of(ERR_CANCELLED))
            metrics_note_abort(metrics);
    }
    for (size_t i = 0; request->status == 200 && i < generation->choice_count;
         i += generation->request.samples)
        record_samples(metrics, &generation->choices[i]);
}

/* A request that was refused or given up says nothing about a version, unless the refusal may come
 * from a template or a tokenizer that the other version doesn't have. */
static void record_draw(struct control *control, const struct generation *generation,
                        const struct finished_request *request, bool failed)
{
    const struct draw *draw = &generation->model.selection.draw;
    failed |= request->status == 400 && draw->texts_differ;
    if (!*draw->name || (request->status != 200 && !failed))
        return;
    const struct generation_request *asked = &generation->request;
    const struct request_times *times = &request->times;
    const char *tenant = generation->caller->key_label;
    struct observation observation = {
        .time_ms = clock_wall_ms(),
        .tenant = session_of(tenant, strlen(tenant)),
        .failed = failed,
        .unloadable = failed && (request->over_ceiling || times->load_failed ||
                                 !generation->model.selection.count),
        .output_tokens =
            (double)request->usage.generated_tokens / (double)MAX(generation->choice_count, 1),
        .asked_limit = asked->max_tokens_field ? asked->max_tokens : 0,
        .first_token_us = times->first_token_us,
        .total_us = request->total_us,
        .generating_us = request->total_us - times->queue_us - times->load_us - times->prefill_us,
    };
    for (size_t i = 0; i < generation->choice_count; i++)
        observation.cut_off |= generation->choices[i].finish == FINISH_LENGTH;
    control_note_draw(control, draw, &observation);
}

void request_log(const struct inference *inference, const struct exchange *exchange,
                 const struct generation *generation, const struct request_times *times,
                 const struct error *err)
{
    const struct selection *selection = &generation->model.selection;
    const struct token_usage *usage = &generation->usage;
    struct control *control = inference->models.control;
    struct finished_request request = summarize(control, exchange, generation, times, err);
    int status = request.status;
    bool bad_request = (status == 400 || status == 404) && !request.over_ceiling;
    bool failed = status >= 500 || request.over_ceiling; /* A client's mistake is no failure. */
    if (!bad_request && !request.out_of_tokens)
        record_usage(inference->history, selection, &request, failed);
    record_metrics(inference->metrics, generation, &request);
    control_note_request(control, &request, selection);
    record_draw(control, generation, &request, failed);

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
        append_time(&line, "total", request.total_us);
    }
    /* The message for a bad request may quote it. */
    if (err)
        append_quoted(&line, bad_request ? "field" : "error",
                      bad_request ? err->field : err->message);
    log_write(failed ? LEVEL_WARNING : LEVEL_INFO, "%s", buffer_text(&line));
    buffer_free(&line);
}
