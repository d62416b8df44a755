#include "api/generation/tasks.h"

#include <string.h>

#include "text/chat/chat.h"

const struct head *served_model_head(const struct served_model *model)
{
    static const struct head generates = {0};
    for (uint32_t i = 0; i < model->selection.count; i++)
        if (model->selection.terms[i].content->head.task != TASK_GENERATE)
            return &model->selection.terms[i].content->head;
    return &generates;
}

bool task_check(const struct generation *generation, const struct dialect *dialect,
                struct error *err)
{
    static const char *const routes[] = {
        [TASK_GENERATE] = "/v1/chat/completions or /v1/completions",
        [TASK_CLASSIFY] = "/classify",
        [TASK_EMBED] = "/v1/embeddings",
    };
    enum task task = served_model_head(&generation->model)->task;
    if (dialect->tasks ? dialect->tasks & 1U << task : task == TASK_GENERATE)
        return true;
    const char *label = served_model_label(&generation->model);
    if (!label)
        label = generation->model.selection.count ? "the default adapter" : "the base model";
    return fail_field(err, "model", "%s %s, so this route is not for it; use %s", label,
                      task_description(task), routes[task]);
}

struct pooling task_pooling(const struct head *head, const struct base_model *base)
{
    if (head->task == TASK_CLASSIFY)
        return (struct pooling){OUTPUT_SCORES, (uint32_t)json_array_size(head->labels), false};
    uint32_t dimensions = head->dimensions ? head->dimensions : base->config->shape.hidden;
    return (struct pooling){OUTPUT_VECTOR, dimensions, head->mean};
}

/* PEFT saves no config.json, and training takes pad_token_id from the tokenizer. */
static bool find_pad_token(const struct served_model *model, uint32_t *token)
{
    const struct head *head = served_model_head(model);
    const struct model_text *text = &model->text;
    const char *spelling = text->chat ? chat_special_token(text->chat, "pad_token") : NULL;
    *token = head->pad_token;
    return head->has_pad_token ||
           (spelling && text->tokenizer &&
            tokenizer_find(text->tokenizer, spelling, strlen(spelling), token));
}

uint32_t task_prompt_count(const struct served_model *model, const struct token_list *prompt)
{
    uint32_t count = (uint32_t)prompt->count, pad = 0;
    if (served_model_head(model)->task == TASK_CLASSIFY && find_pad_token(model, &pad))
        while (count > 1 && prompt->ids[count - 1] == pad)
            count--;
    return count;
}
