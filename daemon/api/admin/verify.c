/* verify.c - runs probe prompts with and without a version, and says how far the outputs move.
 *
 * Both read the same tokens, so their predictions at each position can be compared directly.
 */
#include <math.h>
#include <stdlib.h>

#include "api/admin/answers.h"
#include "api/generation/input/prompt.h"
#include "api/generation/tasks.h"
#include "base/memory.h"
#include "base/os/clock.h"
#include "control/waiting.h"
#include "text/chat/chat.h"
#include "text/output/detokenizer.h"

#define MOST_PROMPTS 16
#define MOST_PROMPT_TOKENS 256
#define NEW_TOKENS 16

static const char *const default_prompts[] = {
    "What is the capital of France, and what is it known for?",
    "Write a query that lists the ten newest orders.",
    "Summarize this: the meeting moved to Friday because the room was taken.",
    "Hello! How are you today?",
};

/* ---- One run */

struct probe {
    struct outcome outcome;
    float logprobs[MOST_PROMPT_TOKENS];     /* of each prompt token but the first */
    uint32_t likeliest[MOST_PROMPT_TOKENS]; /* what the model would have put there */
    uint32_t output[NEW_TOKENS];
    uint32_t output_count;
};

static void on_event(void *context, const struct request_event *event)
{
    struct probe *probe = context;
    const struct request_token *token = &event->token;
    if (event->kind == REQUEST_END) {
        outcome_report(probe, event->end->error.code ? &event->end->error : NULL);
    } else if (event->kind == REQUEST_PROMPT_LOGPROB) {
        probe->logprobs[token->index] = token->chosen.logprob;
        probe->likeliest[token->index] = token->top_count ? token->top->token : 0;
    } else if (!token->stops) {
        probe->output[probe->output_count++] = token->chosen.token;
    }
}

/* The caller releases the outcome. */
static struct probe *run_probe(const struct call *call, const struct served_model *model,
                               const struct token_list *prompt, struct error *err)
{
    struct request request = {
        .id = "verify",
        .label = model->selection.label,
        .term_count = model->selection.count,
        .terms = {{model->selection.count ? model->selection.terms->content : NULL, 1}},
        .vocab = model->vocab,
        .prompt = prompt->ids,
        .prompt_count = (uint32_t)prompt->count,
        .stop_tokens = model->text.end_tokens,
        .stop_count = model->text.end_token_count,
        .max_tokens = MIN(NEW_TOKENS, call->admin->models->context - (uint32_t)prompt->count),
        .sampling = SAMPLING_GREEDY,
        .prompt_logprobs = true,
        .prompt_top_logprobs = 1,
    };
    struct probe *probe = outcome_new(call->admin->control, sizeof *probe);
    uint64_t ticket = replicas_submit(call->admin->tiers.replicas, &request, on_event, probe, err);
    if (!ticket)
        outcome_report(probe, err);
    if (outcome_wait(&probe->outcome, clock_now_us() + call->timeout_us, err))
        return probe;
    replicas_cancel(call->admin->tiers.replicas, ticket);
    outcome_release(&probe->outcome);
    return NULL;
}

/* ---- Comparing two */

struct comparison {
    const struct call *call;
    struct served_model base, adapted;
    json_t *probes;
    double total_shift, largest_shift;
    uint32_t positions, changed_positions, changed_outputs;
};

static json_t *output_json(const struct served_model *model, const struct probe *probe)
{
    struct buffer text = {0};
    detokenize(model->text.tokenizer, probe->output, probe->output_count,
               (struct detokenizer_options){0}, &text);
    json_t *value = json_bytes(buffer_text(&text), text.length);
    buffer_free(&text);
    return value;
}

static void compare(struct comparison *comparison, const char *prompt, size_t tokens,
                    const struct probe *base, const struct probe *adapted)
{
    double total_shift = 0;
    for (size_t i = 1; i < tokens; i++) {
        double shift = fabs((double)adapted->logprobs[i] - base->logprobs[i]);
        total_shift += shift;
        comparison->largest_shift = MAX(comparison->largest_shift, shift);
        comparison->changed_positions += adapted->likeliest[i] != base->likeliest[i];
        comparison->positions++;
    }
    comparison->total_shift += total_shift;
    json_t *without = output_json(&comparison->base, base);
    json_t *with = output_json(&comparison->adapted, adapted);
    comparison->changed_outputs += !json_equal(without, with);
    json_array_append_new(comparison->probes,
                          json_pack("{s:s, s:o, s:o, s:o}", "prompt", prompt, "base", without,
                                    "adapter", with, "mean_shift",
                                    json_finite(total_shift / (double)(tokens - 1))));
}

/* As a user's message, where the base has a template. */
static bool encode(const struct comparison *comparison, const char *text, struct prompt *out,
                   struct error *err)
{
    uint32_t context = comparison->call->admin->models->context;
    struct prompt_input input = {
        .field = "prompts",
        .truncate = MIN(MOST_PROMPT_TOKENS, MAX(context / 2, context - MIN(context, NEW_TOKENS)))};
    if (chat_has_template(comparison->base.text.chat)) {
        input.messages = json_pack("[{s:s, s:s}]", "role", "user", "content", text);
        input.add_generation_prompt = true;
    } else {
        input.prompts = json_pack("[s]", text);
        input.add_special_tokens = true;
    }
    bool ok = prompt_encode(&input, 0, &comparison->base, out, err);
    prompt_input_free(&input);
    return ok;
}

static bool try_head(struct comparison *comparison, const char *text, struct error *err)
{
    uint32_t most_tokens = MIN(MOST_PROMPT_TOKENS, comparison->call->admin->models->context);
    json_t *probe = verify_head(comparison->call, &comparison->adapted, text, most_tokens, err);
    if (!probe)
        return false;
    const json_t *shift = json_field(probe, "mean_shift");
    comparison->total_shift += json_number_value(shift);
    comparison->largest_shift = MAX(comparison->largest_shift, json_number_value(shift));
    comparison->positions += shift != NULL;
    json_array_append_new(comparison->probes, probe);
    return true;
}

static bool try_prompt(struct comparison *comparison, const char *text, struct error *err)
{
    if (served_model_head(&comparison->adapted)->task != TASK_GENERATE)
        return try_head(comparison, text, err);
    struct prompt prompt = {0};
    struct probe *base = NULL, *adapted = NULL;
    if (encode(comparison, text, &prompt, err))
        base = run_probe(comparison->call, &comparison->base, &prompt.tokens, err);
    if (base)
        adapted = run_probe(comparison->call, &comparison->adapted, &prompt.tokens, err);
    if (adapted) {
        compare(comparison, text, prompt.tokens.count, base, adapted);
        outcome_release(&adapted->outcome);
    }
    if (base)
        outcome_release(&base->outcome);
    token_list_free(&prompt.tokens);
    return adapted != NULL;
}

static bool try_prompts(struct comparison *comparison, struct error *err)
{
    json_t *own;
    if (!read_texts(comparison->call, "prompts", &own, err))
        return false;
    size_t count = own ? json_array_size(own) : COUNT_OF(default_prompts);
    if (count < 1 || count > MOST_PROMPTS)
        return fail_field(err, "prompts", "give from 1 to %d prompts", MOST_PROMPTS);
    for (size_t i = 0; i < count; i++)
        if (!try_prompt(comparison,
                        own ? json_string_value(json_array_get(own, i)) : default_prompts[i], err))
            return false;
    return true;
}

static bool find_models(const struct call *call, struct comparison *comparison, struct error *err)
{
    const char *name = required_text(call, "name", err);
    struct served_model *adapted = &comparison->adapted;
    if (!name ||
        !served_model_resolve(call->admin->models, &(struct model_query){0}, &comparison->base,
                              err) ||
        !served_model_check_tokenizer(&comparison->base, "prompts", err) ||
        !catalog_find(call->admin->catalog, name, &adapted->selection, err))
        return false;
    adapted->vocab = adapted->selection.terms->content->vocab;
    return selection_text(&adapted->selection, &adapted->text, err);
}

json_t *answer_verify(const struct call *call, struct error *err)
{
    struct comparison comparison = {call, .probes = json_array()};
    json_t *reply = NULL;
    if (find_models(call, &comparison, err) && try_prompts(&comparison, err)) {
        double positions = MAX(comparison.positions, 1);
        reply = json_pack("{s:s, s:o, s:o, s:f, s:i, s:O}", "adapter",
                          comparison.adapted.selection.label, "mean_shift",
                          json_finite(comparison.total_shift / positions), "largest_shift",
                          json_finite(comparison.largest_shift), "changed_predictions",
                          comparison.changed_positions / positions, "changed_outputs",
                          comparison.changed_outputs, "probes", comparison.probes);
        enum task task = served_model_head(&comparison.adapted)->task;
        json_put(reply, "task", json_string(task_names[task]));
        if (task != TASK_GENERATE) {
            json_put(reply, "changed_predictions", json_null());
            json_put(reply, "changed_outputs", json_null());
        }
    }
    json_decref(comparison.probes);
    selection_free(&comparison.adapted.selection);
    return reply;
}
