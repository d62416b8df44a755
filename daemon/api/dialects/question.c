#include "api/dialects/question.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

struct question {
    struct api *api;
    const struct inference *inference;
    struct exchange *exchange;
    json_answerer *answer;
    error_replier *refuse;
    json_t *body;
    const char *adapter; /* that the body names */
    struct buffer reply; /* empty after a failure */
    struct error error;
};

static void answer_question(void *context)
{
    struct question *question = context;
    if (!api_check_wanted(question->api, question->exchange, &question->error))
        return;
    json_t *reply = question->answer(question->inference, &question->exchange->caller,
                                     question->body, &question->error);
    if (reply)
        json_append(&question->reply, reply);
    json_decref(reply);
    json_decref(question->body);
    question->body = NULL;
}

/* The adapter that answers the body, or NULL for the bare base. */
static const char *adapter_named(const struct models *models, const json_t *body)
{
    const char *name = json_string_value(json_field(body, "model"));
    return served_model_is_base(models, name) ? models->default_adapter : name;
}

/* Answers at once, unless the body names an adapter, whose own tokenizer or template may be slow.
 */
static void read_question(void *context)
{
    struct question *question = context;
    if (strcmp(question->exchange->method, "POST") == 0) {
        if (api_check_wanted(question->api, question->exchange, &question->error))
            question->body = api_parse_body(question->exchange, &question->error);
        if (!question->body)
            return;
        question->adapter = adapter_named(&question->inference->models, question->body);
    }
    if (!question->adapter)
        answer_question(question);
}

static void send_answer(void *context)
{
    struct question *question = context;
    if (question->reply.length > 0) {
        exchange_reply(question->exchange, 200, "application/json", &question->reply);
    } else {
        api_redact_error(question->api, question->exchange, &question->error);
        question->refuse(question->exchange, &question->error);
    }
    json_decref(question->body);
    buffer_free(&question->reply);
    free(question);
}

static void on_question_read(void *context)
{
    struct question *question = context;
    if (question->adapter)
        api_run_for(question->api, question->api->adapter_jobs,
                    caller_owner(&question->exchange->caller, question->adapter), answer_question,
                    send_answer, question);
    else
        send_answer(question);
}

void question_start(struct api *api, const struct inference *inference, struct exchange *exchange,
                    json_t *body, json_answerer *answer, error_replier *refuse)
{
    struct question *question = xmalloc(sizeof *question);
    *question = (struct question){.api = api,
                                  .inference = inference,
                                  .exchange = exchange,
                                  .body = body,
                                  .answer = answer,
                                  .refuse = refuse};
    api_run_for(api, api_jobs_for_size(api, exchange->body.length), exchange->caller.key.name,
                read_question, on_question_read, question);
}
