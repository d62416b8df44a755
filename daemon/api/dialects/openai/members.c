#include "api/dialects/openai/members.h"

#include "api/dialects/openai/logprobs.h"
#include "base/memory.h"

static json_t *usage_json(uint64_t prompt_tokens, uint64_t generated_tokens)
{
    return json_pack("{s:I, s:I, s:I}", "prompt_tokens", (json_int_t)prompt_tokens,
                     "completion_tokens", (json_int_t)generated_tokens, "total_tokens",
                     (json_int_t)prompt_tokens + (json_int_t)generated_tokens);
}

static json_t *with_final_usage(const struct generation *generation, json_t *reply)
{
    const struct token_usage *usage = &generation->usage;
    json_t *counts = usage_json(usage->prompt_tokens, usage->generated_tokens);
    json_object_set_new(counts, "prompt_tokens_details",
                        json_pack("{s:I}", "cached_tokens", (json_int_t)usage->cached_tokens));
    if (generation->syntax.thinking)
        json_object_set_new(
            counts, "completion_tokens_details",
            json_pack("{s:I}", "reasoning_tokens", (json_int_t)usage->reasoning_tokens));
    json_object_set_new(reply, "usage", counts);
    return reply;
}

/* vLLM's spans of tokens. A request stays on its version, so there is one. */
static json_t *weight_versions(const struct generation *generation, const struct choice *choice)
{
    const char *label = served_model_label(&generation->model);
    return json_pack("[{s:o, s:i, s:I}]", "version",
                     json_text(label ? label : generation->model_name), "start", 0, "end",
                     (json_int_t)choice_generated_tokens(choice));
}

void openai_add_ending(const struct generation *generation, json_t *object,
                       const struct choice *choice)
{
    bool calls = choice->reply.call_count > 0 && !choice->request->tool_name;
    const char *reason = choice->finish == FINISH_LENGTH ? "length" : calls ? "tool_calls" : "stop";
    json_t *cause = json_null();
    if (choice->finish == FINISH_STOP_STRING)
        cause = json_deep_copy(choice->stop_string);
    if (choice->finish == FINISH_STOP_TOKEN)
        cause = json_integer(choice->tokens[choice->token_count - 1].id);
    if (choice->finish == FINISH_REPETITION) {
        reason = "repetition";
        cause = json_string("repetition_detected");
    }
    json_object_set_new(object, "finish_reason", json_text(choice->finish ? reason : NULL));
    json_object_set_new(object, "stop_reason", cause);
    if (choice->finish && choice->request->return_versions)
        json_object_set_new(object, "weight_versions", weight_versions(generation, choice));
}

void openai_add_token_ids(json_t *object, const struct piece *piece)
{
    const struct choice *choice = piece->choice;
    json_t *ids = json_array();
    for (size_t i = MAX(piece->first_token, choice->echoed_tokens); i < choice->token_count; i++)
        json_array_append_new(ids, json_integer(choice->tokens[i].id));
    json_object_set_new(object, "token_ids", ids);
}

void openai_add_prompt_details(const struct generation *generation, json_t *object,
                               const struct choice *choice)
{
    if (choice->prompt_scores)
        json_object_set_new(object, "prompt_logprobs", openai_prompt_logprobs(generation, choice));
    if (choice->request->return_token_ids)
        json_object_set_new(object, "prompt_token_ids", token_ids_json(&choice->prompt->tokens));
}

json_t *openai_whole_reply(const struct reply_form *form, const struct generation *generation,
                           const struct piece *pieces)
{
    json_t *choices = json_array();
    for (size_t i = 0; i < generation->choice_count; i++)
        json_array_append_new(choices, form->choice(generation, &pieces[i]));
    return with_final_usage(generation, form->envelope(generation, choices));
}

json_t *openai_frame(const struct reply_form *form, const struct generation *generation,
                     const struct choice *choice, json_t *content, uint32_t generated_tokens)
{
    json_t *frame = form->envelope(generation, json_pack("[o]", content));
    if (generation->request.usage_in_every_frame)
        json_put(frame, "usage", usage_json(choice->prompt->tokens.count, generated_tokens));
    return frame;
}

void openai_end_stream(const struct reply_form *form, const struct generation *generation,
                       const struct error *err, struct buffer *out)
{
    if (err)
        generation_write_frame(out, http_error_json(err, http_status_of(err->code)));
    else if (generation->request.usage_at_end)
        generation_write_frame(
            out, with_final_usage(generation, form->envelope(generation, json_array())));
    buffer_append_text(out, "data: [DONE]\n\n");
}
