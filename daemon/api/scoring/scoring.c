#include "api/scoring/scoring.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "api/generation/tasks.h"
#include "api/scoring/example.h"
#include "api/scoring/labels.h"
#include "base/memory.h"
#include "base/os/clock.h"
#include "control/waiting.h"

/* No key can have this name, so no client shares a cached prefix with the data. */
#define TENANT "(eval)"

/* By default an answer may be twice as long as the expected one, and this much more. */
#define SPARE_TOKENS 64

/* ---- One run. The engine may report to it after the waiter has given up, so it owns all that it
 * reads. */

struct run {
    struct outcome outcome;
    double loss;
    bool stopped;
    uint32_t output_count;
    uint32_t tokens[]; /* the output; or for each token of a passage, whether it counts */
};

static void on_event(void *context, const struct request_event *event)
{
    struct run *run = context;
    const struct request_token *token = &event->token;
    if (event->kind == REQUEST_END)
        outcome_report(run, event->end->error.code ? &event->end->error : NULL);
    else if (event->kind == REQUEST_PROMPT_LOGPROB)
        run->loss -= run->tokens[token->index] ? token->chosen.logprob : 0;
    else if (token->stops)
        run->stopped = true;
    else
        run->tokens[run->output_count++] = token->chosen.token;
}

struct classification {
    struct outcome outcome;
    float scores[];
};

static void on_classified(void *context, const struct request_event *event)
{
    struct classification *classification = context;
    const struct request_end *end = event->end;
    if (end->value_count)
        memcpy(classification->scores, end->values, end->value_count * sizeof *end->values);
    outcome_report(classification, end->error.code ? &end->error : NULL);
}

/* ---- The rows */

struct row {
    struct example example; /* one of these two is filled */
    struct labelled_row labelled;
    json_t *result;
    double loss;
    struct outcome *run; /* the run or classification under way, or NULL */
    uint64_t ticket;
};

struct scoring {
    const struct inference *inference;
    const struct served_model *model;
    const struct scoring_order *order;
    int64_t deadline_us;
    const struct head *head; /* a classifier's, or NULL */
};

static bool blame_row(const struct scoring *scoring, size_t index, struct error *err)
{
    const json_t *line = json_field(json_array_get(scoring->order->rows, index), "line");
    if (json_is_integer(line))
        return fail_context(err, "line %lld", json_integer_value(line));
    return fail_context(err, "rows[%zu]", index);
}

static struct request request_for(const struct scoring *scoring, const struct token_list *prompt)
{
    const struct served_model *model = scoring->model;
    struct request request = {
        .id = "eval",
        .label = model->selection.label,
        .tenant = TENANT,
        .priority = 1,
        .background = true,
        .term_count = model->selection.count,
        .vocab = model->vocab,
        .prompt = prompt->ids,
        .prompt_count = (uint32_t)prompt->count,
        .stop_tokens = model->text.end_tokens,
        .stop_count = model->text.end_token_count,
        .sampling = SAMPLING_GREEDY,
    };
    for (uint32_t i = 0; i < request.term_count; i++)
        request.terms[i] = (struct request_term){model->selection.terms[i].content,
                                                 model->selection.terms[i].weight};
    return request;
}

static void *new_run(const struct scoring *scoring, struct row *row, size_t size_bytes)
{
    return row->run = outcome_new(scoring->inference->models.control, size_bytes);
}

static void submit(const struct scoring *scoring, struct row *row, const struct request *request)
{
    struct error refusal;
    row->ticket = replicas_submit(scoring->order->replicas, request,
                                  scoring->head ? on_classified : on_event, row->run, &refusal);
    if (!row->ticket)
        outcome_report(row->run, &refusal);
}

static void start_classification(const struct scoring *scoring, struct row *row)
{
    struct request request = request_for(scoring, &row->labelled.tokens);
    request.pooling = task_pooling(scoring->head, scoring->inference->models.base);
    new_run(scoring, row, sizeof(struct classification) + request.pooling.values * sizeof(float));
    submit(scoring, row, &request);
}

static void start_passage(const struct scoring *scoring, struct row *row,
                          const struct passage *passage)
{
    struct request request = request_for(scoring, &passage->tokens);
    request.prompt_logprobs = true;
    struct run *run = new_run(scoring, row, sizeof *run + passage->tokens.count * sizeof(uint32_t));
    for (size_t i = 0; i < passage->tokens.count; i++)
        run->tokens[i] = passage->is_answer[i];
    submit(scoring, row, &request);
}

static void start_generation(const struct scoring *scoring, struct row *row)
{
    struct request request = request_for(scoring, &row->example.prompt);
    size_t wanted = scoring->order->max_tokens ? scoring->order->max_tokens
                                               : 2 * row->example.last_answer_tokens + SPARE_TOKENS;
    request.max_tokens = MIN(wanted, scoring->inference->models.context - request.prompt_count);
    request.max_tokens_adjustable = true;
    new_run(scoring, row, sizeof(struct run) + request.max_tokens * sizeof(uint32_t));
    submit(scoring, row, &request);
}

static void put_text(json_t *result, const char *key, const struct buffer *text)
{
    json_put(result, key, json_bytes(buffer_text(text), text->length));
}

static void put_answer(const struct scoring *scoring, struct row *row, const struct run *run)
{
    struct buffer output = {0};
    example_read_output(&row->example, scoring->model, run->tokens, run->output_count, &output);
    put_text(row->result, "output", &output);
    put_text(row->result, "expected", &row->example.expected);
    json_put(row->result, "cut_off", json_boolean(!run->stopped));
    buffer_free(&output);
}

static bool collect(const struct scoring *scoring, struct row *row, size_t round, struct error *err)
{
    if (!outcome_wait(row->run, scoring->deadline_us, err))
        return false;
    if (scoring->head)
        row->loss = labelled_row_judge(&row->labelled, scoring->head,
                                       ((struct classification *)row->run)->scores, row->result);
    else if (round < row->example.passage_count)
        row->loss += ((struct run *)row->run)->loss;
    else
        put_answer(scoring, row, (struct run *)row->run);
    json_put(row->result, "loss", json_finite(row->loss));
    return isfinite(row->loss) || fail(err, ERR_INVALID, "the loss is not a finite number");
}

/* Starts each row's next run: its passages in turn, and then its generation. Returns how many. */
static size_t start_round(const struct scoring *scoring, struct row *rows, size_t count,
                          size_t round)
{
    size_t started = 0;
    for (struct row *row = rows; row < rows + count; row++) {
        if (scoring->head && round == 0)
            start_classification(scoring, row);
        else if (round < row->example.passage_count)
            start_passage(scoring, row, &row->example.passages[round]);
        else if (round == row->example.passage_count && scoring->order->generates)
            start_generation(scoring, row);
        started += row->run != NULL;
    }
    return started;
}

static bool finish_round(const struct scoring *scoring, struct row *rows, size_t count,
                         size_t round, struct error *err)
{
    bool ok = true;
    for (size_t i = 0; i < count; i++) {
        struct row *row = &rows[i];
        if (!row->run)
            continue;
        ok = ok && (collect(scoring, row, round, err) || blame_row(scoring, i, err));
        if (!ok && row->ticket)
            replicas_cancel(scoring->order->replicas, row->ticket);
        outcome_release(row->run);
        row->run = NULL;
    }
    return ok;
}

static bool prepare(const struct scoring *scoring, const json_t *given, struct row *row,
                    struct error *err)
{
    struct example *example = &row->example;
    if (scoring->head) {
        json_put_count(row->result, "tokens", 1);
        return labelled_row_encode(scoring->inference, scoring->model, given, &row->labelled, err);
    }
    if (json_field(given, "label") && json_field(given, "text"))
        return fail(err, ERR_INVALID,
                    "it has a label, and that model is no classifier; for the loss on the text, "
                    "leave the labels out");
    if (!example_encode(scoring->inference, scoring->model, given, example, err))
        return false;
    json_put_count(row->result, "tokens", example->answer_tokens);
    if (!scoring->order->generates)
        return true;
    if (example->prompt.count == 0)
        return fail(err, ERR_INVALID, "it has no prompt to generate an answer from");
    return example->prompt.count < scoring->inference->models.context ||
           fail(err, ERR_INVALID, "its prompt leaves no room in the context for an answer");
}

json_t *score_rows(const struct inference *inference, const struct served_model *model,
                   const struct scoring_order *order, struct error *err)
{
    const struct head *head = served_model_head(model);
    if (!head_check_scorable(head, model->selection.label, err))
        return NULL;
    struct scoring scoring = {inference, model, order, clock_now_us() + order->timeout_us,
                              head->task == TASK_CLASSIFY ? head : NULL};
    size_t count = json_array_size(order->rows);
    struct row *rows = xcalloc(count + 1, sizeof *rows);
    json_t *results = json_array();
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++) {
        json_array_append_new(results, rows[i].result = json_object());
        ok = prepare(&scoring, json_array_get(order->rows, i), &rows[i], err) ||
             blame_row(&scoring, i, err);
    }
    for (size_t round = 0; ok && !order->dry_run && start_round(&scoring, rows, count, round);
         round++)
        ok = finish_round(&scoring, rows, count, round, err);
    for (size_t i = 0; i < count; i++) {
        example_free(&rows[i].example);
        labelled_row_free(&rows[i].labelled);
    }
    free(rows);
    if (ok)
        return results;
    json_decref(results);
    return NULL;
}
