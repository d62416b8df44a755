/* verify_head.c - one probe of a classifier or an embedding adapter, for verify.c.
 *
 * The base has no labels, so the two are compared by their vectors, which a classifier's head
 * reads.
 */
#include <string.h>

#include "api/admin/answers.h"
#include "api/generation/input/head_input.h"
#include "api/generation/tasks.h"
#include "base/os/clock.h"
#include "control/waiting.h"

struct reading {
    struct outcome outcome;
    float values[MAX_OUTPUT_VALUES];
};

static void on_event(void *context, const struct request_event *event)
{
    struct reading *reading = context;
    const struct request_end *end = event->end;
    if (end->value_count)
        memcpy(reading->values, end->values, end->value_count * sizeof *end->values);
    outcome_report(reading, end->error.code ? &end->error : NULL);
}

/* The caller releases the outcome. */
static struct reading *run(const struct call *call, const struct request *request,
                           struct error *err)
{
    struct reading *reading = outcome_new(call->admin->control, sizeof *reading);
    uint64_t ticket = replicas_submit(call->admin->tiers.replicas, request, on_event, reading, err);
    if (!ticket)
        outcome_report(reading, err);
    if (outcome_wait(&reading->outcome, clock_now_us() + call->timeout_us, err))
        return reading;
    replicas_cancel(call->admin->tiers.replicas, ticket);
    outcome_release(&reading->outcome);
    return NULL;
}

static bool add_label(const struct call *call, const struct request *request,
                      const struct head *head, json_t *probe, struct error *err)
{
    struct reading *scores = run(call, request, err);
    if (!scores)
        return false;
    uint32_t best = head_likeliest(scores->values, request->pooling.values);
    head_activate(head->activation, scores->values, request->pooling.values);
    json_put(probe, "label", json_copy(json_array_get(head->labels, best)));
    json_put(probe, "score", json_real(scores->values[best]));
    outcome_release(&scores->outcome);
    return true;
}

/* It is null for a text with tokens that the base lacks. */
static bool add_shift(const struct call *call, struct request request, json_t *probe,
                      struct error *err)
{
    const struct model_shape *shape = &call->admin->models->base->config->shape;
    json_put(probe, "mean_shift", json_null());
    for (uint32_t i = 0; i < request.prompt_count; i++)
        if (request.prompt[i] >= shape->vocab)
            return true;
    uint32_t count = request.pooling.values = MIN(shape->hidden, MAX_OUTPUT_VALUES);
    request.pooling.kind = OUTPUT_VECTOR;
    struct reading *adapted = run(call, &request, err);
    if (!adapted)
        return false;
    request.term_count = request.vocab = 0;
    struct reading *base = run(call, &request, err);
    if (base) {
        double distance = 1 - head_similarity(base->values, adapted->values, count);
        json_put(probe, "mean_shift", json_real(distance > 1e-9 ? distance : 0));
        outcome_release(&base->outcome);
    }
    outcome_release(&adapted->outcome);
    return base != NULL;
}

json_t *verify_head(const struct call *call, const struct served_model *model, const char *text,
                    uint32_t most_tokens, struct error *err)
{
    const struct head *head = served_model_head(model);
    struct prompt_input input = {
        .field = "prompts",
        .prompts = json_pack("[s]", text),
        .add_special_tokens = true,
        .truncate_field = "prompts",
        .truncate = most_tokens,
        .keep_start = true,
    };
    head_input_fit(&input, head);
    struct prompt prompt = {0};
    bool ok = prompt_encode(&input, 0, model, &prompt, err);
    struct request request = {
        .id = "verify",
        .label = model->selection.label,
        .terms = {{model->selection.terms->content, 1}},
        .term_count = 1,
        .vocab = model->vocab,
        .prompt = prompt.tokens.ids,
        .prompt_count = task_prompt_count(model, &prompt.tokens),
        .sampling = SAMPLING_GREEDY,
        .pooling = task_pooling(head, call->admin->models->base),
    };
    json_t *probe = json_pack("{s:s}", "prompt", text);
    ok = ok && (head->task != TASK_CLASSIFY || add_label(call, &request, head, probe, err)) &&
         add_shift(call, request, probe, err);
    token_list_free(&prompt.tokens);
    prompt_input_free(&input);
    if (ok)
        return probe;
    json_decref(probe);
    return NULL;
}
