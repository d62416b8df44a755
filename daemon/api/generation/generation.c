/* A run ends in one place, `conclude`, once the engine has reported the end of every sequence that
 * it took. A failure or a hang-up only cancels the sequences and waits for that. */
#include "api/generation/generation.h"

#include <event2/util.h>
#include <stdlib.h>
#include <string.h>

#include "api/access/keys.h"
#include "api/access/redaction.h"
#include "api/generation/log.h"
#include "api/generation/preparation.h"
#include "api/generation/tasks.h"
#include "api/metrics/metrics.h"
#include "base/memory.h"
#include "base/os/clock.h"
#include "engine/replicas/replicas.h"
#include "history/meter.h"
#include "kernels/random.h"

/* Writing one log-probability takes about as long as tokenizing this much. */
#define SCORE_WORK_BYTES 16

struct sequence {
    struct run *run;
    struct choice *choice;
    uint64_t ticket; /* 0 when it is not in the engine */
    int64_t last_token_us;
};

struct run {
    struct generation generation;
    struct api *api;
    const struct inference *inference;
    struct exchange *exchange;
    const struct dialect *dialect;
    enum stage stage;  /* of its preparation: the next to run */
    struct jobs *jobs; /* where that runs */
    uint64_t body_bytes;
    struct sequence *sequences;
    size_t submitted;
    size_t running;
    bool counted;   /* against its key's limit */
    bool has_spent; /* its prompts' tokens, of its key's */
    bool streaming; /* the status has been sent */
    struct error error;
    bool load_failed; /* `error` is a failure to load the adapter */
    struct request_times times;
    struct buffer reply;
};

void generation_write_frame(struct buffer *out, json_t *data)
{
    buffer_append_text(out, "data: ");
    json_append(out, data);
    buffer_append_text(out, "\n\n");
    json_decref(data);
}

static void start_stream(struct run *run)
{
    if (!run->streaming)
        exchange_start_stream(run->exchange, "text/event-stream");
    run->streaming = true;
}

/* ---- The end */

static void free_run(struct run *run)
{
    if (run->dialect->free_state)
        run->dialect->free_state(run->generation.state);
    free(run->generation.state);
    generation_free(&run->generation);
    buffer_free(&run->reply);
    free(run->sequences);
    free(run);
}

static uint64_t reply_work_bytes(const struct generation *generation)
{
    const struct generation_request *request = &generation->request;
    const struct token_usage *usage = &generation->usage;
    uint64_t scores =
        usage->generated_tokens * (request->logprobs + request->top_logprobs) +
        usage->prompt_tokens * request->samples * (1 + generation_request_prompt_tops(request));
    scores += generation->choice_count * request->pooling.values;
    return usage->generated_tokens + scores * SCORE_WORK_BYTES;
}

static void write_whole_reply(void *context)
{
    struct run *run = context;
    struct generation *generation = &run->generation;
    struct piece *pieces = xcalloc(generation->choice_count, sizeof *pieces);
    for (size_t i = 0; i < generation->choice_count; i++)
        pieces[i] = choice_take_piece(&generation->choices[i]);
    json_t *reply = run->dialect->whole_reply(generation, pieces);
    json_append(&run->reply, reply);
    json_decref(reply);
    free(pieces);
}

static void send_whole_reply(void *context)
{
    struct run *run = context;
    if (run->dialect->add_headers)
        run->dialect->add_headers(run->exchange, &run->inference->models, &run->generation,
                                  &run->times);
    exchange_reply(run->exchange, 200, "application/json", &run->reply);
    free_run(run);
}

/* Takes out what the caller may not read. The log has the whole message by now. */
static void redact_error(struct run *run)
{
    const struct served_model *model = &run->generation.model;
    const char *label = served_model_label(model);
    struct error *err = &run->error;
    if (run->load_failed)
        error_redact_load(run->generation.caller, label ? label : "the default adapter", err);
    else if (!label && model->selection.label && strstr(err->message, model->selection.label))
        error_set(err, err->code, "model", "the default adapter can't be served");
    else
        api_redact_error(run->api, run->exchange, err);
}

/* A request counts if its client got a reply or a part of one, or gave up after work on it had
 * begun. One that was refused, or that failed with nothing to show, is not billed. If no work
 * was done for it, its key gets the tokens back too. */
static void meter_usage(const struct run *run)
{
    const struct caller *caller = run->generation.caller;
    const struct selection *selection = &run->generation.model.selection;
    const struct token_usage *usage = &run->generation.usage;
    bool has_begun = run->times.prefill_us > 0 || usage->generated_tokens > 0;
    if (!run->error.code || run->streaming || (run->error.code == ERR_CANCELLED && has_begun))
        meter_add(run->inference->meter, clock_wall_ms() / 1000, caller->key_label,
                  selection->count ? selection_heaviest(selection)->name : "",
                  (struct metered){1, usage->prompt_tokens, usage->cached_tokens,
                                   usage->generated_tokens});
    else if (run->has_spent && !has_begun)
        keys_spend(run->api->access.keys, &caller->key, -(int64_t)usage->prompt_tokens);
}

static void conclude(struct run *run)
{
    const struct error *err = run->error.code ? &run->error : NULL;
    run->exchange->on_hang_up = NULL;
    if (run->counted)
        keys_leave(run->api->access.keys, &run->exchange->caller.key);
    meter_usage(run);
    request_log(run->inference, run->exchange, &run->generation, &run->times, err);
    redact_error(run);
    if (run->generation.request.stream && run->dialect->streams_refusals)
        start_stream(run);
    if (run->streaming) {
        run->dialect->write_end(&run->generation, err, &run->reply);
        exchange_write(run->exchange, &run->reply);
        exchange_end_stream(run->exchange);
        free_run(run);
    } else if (err) {
        run->dialect->refuse(run->exchange, err);
        free_run(run);
    } else {
        api_run_for(run->api, api_jobs_for_size(run->api, reply_work_bytes(&run->generation)),
                    run->exchange->caller.key.name, write_whole_reply, send_whole_reply, run);
    }
}

static void cancel_sequence(const struct sequence *sequence)
{
    struct replicas *replicas = sequence->run->api->replicas;
    if (replicas && sequence->ticket)
        replicas_cancel(replicas, sequence->ticket);
}

/* The first failure is the one reported. */
static void abandon(struct run *run, const struct error *err)
{
    if (run->error.code)
        return;
    run->error = *err;
    for (size_t i = 0; i < run->submitted; i++)
        cancel_sequence(&run->sequences[i]);
}

static void on_hang_up(void *run)
{
    abandon(run, &(struct error){.code = ERR_CANCELLED, .message = HUNG_UP_MESSAGE});
}

/* ---- The engine's events */

static void stream_piece(struct run *run, struct choice *choice)
{
    if (!run->generation.request.stream)
        return;
    start_stream(run);
    struct piece piece = choice_take_piece(choice);
    run->dialect->write_piece(&run->generation, &piece, &run->reply);
    /* The hang-up is reported only after this delivery, which may hold more tokens. */
    if (!exchange_write(run->exchange, &run->reply))
        abandon(run, &(struct error){.code = ERR_CANCELLED,
                                     .message = "the client left too much of its stream unread"});
    buffer_truncate(&run->reply, 0);
}

static void on_token(struct sequence *sequence, const struct request_token *token)
{
    struct run *run = sequence->run;
    if (run->error.code || sequence->choice->finish)
        return; /* It was on its way when the sequence was cancelled. */
    int64_t now_us = clock_now_us();
    if (run->generation.usage.generated_tokens++ == 0)
        run->times.first_token_us = now_us - run->exchange->arrived_us;
    keys_spend(run->api->access.keys, &run->exchange->caller.key, 1);
    if (sequence->last_token_us)
        metrics_note_token_gap(run->inference->metrics, now_us - sequence->last_token_us);
    sequence->last_token_us = now_us;
    uint32_t thought = sequence->choice->reasoning_tokens;
    choice_add(sequence->choice, token);
    run->generation.usage.reasoning_tokens += sequence->choice->reasoning_tokens - thought;
    if (sequence->choice->finish == FINISH_STOP_STRING ||
        sequence->choice->finish == FINISH_REPETITION)
        cancel_sequence(sequence);
    stream_piece(run, sequence->choice);
}

static void on_end(struct sequence *sequence, const struct request_end *end)
{
    struct run *run = sequence->run;
    struct choice *choice = sequence->choice;
    sequence->ticket = 0;
    if (choice->index % choice->request->samples == 0)
        run->generation.usage.cached_tokens += end->cached_tokens;
    request_times_add(&run->times, end);

    if (!choice->finish && end->error.code) {
        struct error err = constraint_explain(choice->constraint, choice->request, end->error);
        run->load_failed |= end->load_failed && !run->error.code;
        abandon(run, &err);
    }
    if (end->value_count && !run->error.code) {
        choice->values = xmemdup(end->values, end->value_count * sizeof *end->values);
        choice_finish(choice, FINISH_END_TOKEN);
        if (!run->times.first_token_us)
            run->times.first_token_us = clock_now_us() - run->exchange->arrived_us;
    }
    if (!choice->finish && !run->error.code) {
        /* It asked for no token, or the engine had room for fewer than the default. */
        choice_finish(choice, FINISH_LENGTH);
        stream_piece(run, choice);
    }
    if (choice->finish)
        metrics_note_end(run->inference->metrics, choice->prompt->tokens.count, choice->max_tokens,
                         end);
    if (--run->running == 0)
        conclude(run);
}

static void on_event(void *context, const struct request_event *event)
{
    struct sequence *sequence = context;
    switch (event->kind) {
    case REQUEST_PROMPT_LOGPROB:
        choice_score_prompt(sequence->choice, &event->token);
        break;
    case REQUEST_TOKEN:
        on_token(sequence, &event->token);
        break;
    case REQUEST_END:
        on_end(sequence, event->end);
        break;
    }
}

/* ---- The start */

/* It has the key's secret, so a new key shares no cached prefix with an earlier one of its name. */
static struct digest cache_salt(const struct generation *generation, uint64_t resets)
{
    const char *salt = generation->request.cache_salt;
    struct hasher *hasher = hasher_new();
    hasher_add(hasher, &generation->caller->key.secret_digest, sizeof(struct digest));
    hasher_add(hasher, &resets, sizeof resets);
    if (salt)
        hasher_add(hasher, salt, strlen(salt) + 1);
    return hasher_finish(hasher);
}

/* What all of a generation's sequences have in common. */
static struct request shared_request(const struct generation *generation, uint64_t resets)
{
    const struct generation_request *asked = &generation->request;
    const struct selection *selection = &generation->model.selection;
    struct request request = {
        .id = generation->id,
        .label = selection->label,
        .tenant = generation->caller->key.name,
        .salt = cache_salt(generation, resets),
        /* A tenant may lower its requests' priority, but not raise it above the others'. */
        .priority = *generation->caller->key.name ? MAX(asked->priority, 0) : asked->priority,
        .seat_limit = generation->caller->key.max_concurrent,
        .term_count = selection->count,
        .vocab = generation->model.vocab,
        .stop_tokens = generation->stop_tokens.ids,
        .stop_count = (uint32_t)generation->stop_tokens.count,
        .allowed_tokens = generation->allowed_tokens.ids,
        .allowed_count = (uint32_t)generation->allowed_tokens.count,
        .biases = asked->biases,
        .bias_count = (uint32_t)asked->bias_count,
        .min_tokens = asked->min_tokens,
        .max_tokens_adjustable = !asked->max_tokens_field,
        .sampling = asked->sampling,
        .top_logprobs = asked->top_logprobs,
        .pooling = asked->pooling,
        .prompt_logprobs = generation_request_prompt_tops(asked) >= 0,
        .prompt_top_logprobs = MAX(generation_request_prompt_tops(asked), 0),
    };
    for (uint32_t i = 0; i < selection->count; i++)
        request.terms[i] =
            (struct request_term){selection->terms[i].content, selection->terms[i].weight};
    if (generation->model.blend) {
        request.terms[0] = (struct request_term){generation->model.blend, 1};
        request.term_count = 1;
    }
    return request;
}

/* With a seed, a sample is the same wherever its prompt stands in the request. */
static uint64_t seed_of(const struct choice *choice)
{
    const struct generation_request *request = choice->request;
    if (request->seeds_count_up)
        return random_bits(request->sampling.seed + choice->index, 0);
    if (request->seeded)
        return random_bits(request->sampling.seed, choice->index % request->samples);
    uint64_t seed;
    evutil_secure_rng_get_bytes(&seed, sizeof seed);
    return seed;
}

static void submit_sequences(struct run *run, struct replicas *replicas)
{
    struct generation *generation = &run->generation;
    struct request request = shared_request(generation, run->api->prefix_resets);
    run->sequences = xcalloc(generation->choice_count, sizeof *run->sequences);
    while (run->submitted < generation->choice_count && !run->error.code) {
        struct choice *choice = &generation->choices[run->submitted];
        struct sequence *sequence = &run->sequences[run->submitted++];
        *sequence = (struct sequence){.run = run, .choice = choice};
        request.prompt = choice->prompt->tokens.ids;
        request.prompt_count = task_prompt_count(&generation->model, &choice->prompt->tokens);
        request.max_tokens = choice->max_tokens;
        request.constraint = choice->constraint;
        request.sampling.seed = seed_of(choice);
        struct error err;
        sequence->ticket = replicas_submit(replicas, &request, on_event, sequence, &err);
        if (sequence->ticket)
            run->running++;
        else
            abandon(run, &err);
    }
}

static void name_reply(struct run *run)
{
    struct generation *generation = &run->generation;
    const struct selection *selection = &generation->model.selection;
    if (generation->request.id)
        exchange_set_id(run->exchange, generation->request.id);
    memcpy(generation->id, run->exchange->id, sizeof generation->id);
    if (served_model_label(&generation->model)) {
        exchange_add_header(run->exchange, "X-Lorad-Adapter", selection->label);
        exchange_add_header(run->exchange, "X-Lorad-Digest", digest_text(&selection->digest).text);
    }
}

static void submit(struct run *run)
{
    struct error err;
    name_reply(run);
    run->exchange->on_hang_up = on_hang_up;
    run->exchange->hang_up_context = run;
    if (!run->exchange->connection)
        on_hang_up(run);
    if (!api_check_ready(run->api, &err))
        abandon(run, &err);
    if (!run->error.code)
        run->has_spent = keys_spend_prompt(run->api->access.keys, &run->exchange->caller.key,
                                           run->generation.usage.prompt_tokens,
                                           &run->exchange->retry_after_s, &run->error);
    if (!run->error.code)
        submit_sequences(run, run->api->replicas);
    if (run->running == 0)
        conclude(run);
}

/* ---- Preparation */

/* Where a stage runs, so that a hub that does not answer, a slow template or a hard schema never
 * holds up plain requests. NULL once the daemon stops. */
static struct jobs *jobs_for_stage(const struct run *run)
{
    const struct generation *generation = &run->generation;
    if (run->stage == STAGE_FETCH)
        return control_hub_jobs(run->inference->models.control);
    if (run->stage == STAGE_READ)
        return api_jobs_for_size(run->api, run->body_bytes);
    if (served_model_may_be_slow(&generation->request.model, &generation->model))
        return run->api->adapter_jobs;
    uint64_t least_bytes = generation_has_grammar(generation) ? QUICK_WORK_BYTES + 1 : 0;
    return api_jobs_for_size(run->api, MAX(run->body_bytes, least_bytes));
}

/* Whose share of the threads the stage counts against. Without a tenant it is the adapter's, so
 * that the requests for one slow adapter can't take them all. */
static const char *owner_of_stage(const struct run *run)
{
    const struct generation *generation = &run->generation;
    const char *adapter = "";
    if (run->stage == STAGE_FETCH && generation->request.model.name)
        adapter = generation->request.model.name;
    else if (run->jobs == run->api->adapter_jobs)
        adapter = selection_heaviest(&generation->model.selection)->name;
    return caller_owner(generation->caller, adapter);
}

static enum stage run_stage(struct run *run, struct error *err)
{
    if (!api_check_wanted(run->api, run->exchange, err))
        return STAGE_FAILED;
    if (run->stage == STAGE_READ) {
        run->generation.body = api_parse_body(run->exchange, err);
        buffer_free(&run->exchange->body);
        if (!run->generation.body)
            return STAGE_FAILED;
    }
    return generation_prepare(&run->generation, run->stage, run->inference, run->dialect, err);
}

/* Runs stages for as long as they belong on these threads. The loop leaves the run alone meanwhile,
 * and of the exchange this touches only the body and the caller. */
static void run_stages(void *context)
{
    struct run *run = context;
    struct error err;
    do
        run->stage = run_stage(run, &err);
    while (!stage_is_final(run->stage) && jobs_for_stage(run) == run->jobs);
    if (run->stage == STAGE_FAILED)
        run->error = err;
}

static void start_next_stage(void *context)
{
    struct run *run = context;
    run->jobs = stage_is_final(run->stage) ? NULL : jobs_for_stage(run);
    if (run->jobs)
        api_run_for(run->api, run->jobs, owner_of_stage(run), run_stages, start_next_stage, run);
    else
        submit(run);
}

void generation_start(struct api *api, const struct inference *inference, struct exchange *exchange,
                      const struct dialect *dialect)
{
    struct run *run = xcalloc(1, sizeof *run);
    run->api = api;
    run->inference = inference;
    run->exchange = exchange;
    run->dialect = dialect;
    run->body_bytes = exchange->body.length;
    run->generation.created_s = clock_wall_ms() / 1000;
    run->generation.state = dialect->state_bytes ? xcalloc(1, dialect->state_bytes) : NULL;
    run->generation.caller = &exchange->caller;
    run->generation.hung_up = &exchange->hung_up;
    run->counted = keys_enter(api->access.keys, &exchange->caller.key, &run->error);
    if (run->counted)
        start_next_stage(run);
    else
        conclude(run);
}
