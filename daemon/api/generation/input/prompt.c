#include "api/generation/input/prompt.h"

#include <stdio.h>
#include <string.h>

#include "api/generation/input/conversation.h"
#include "text/tokenizer/config.h"

static bool blame(const char *field, struct error *err)
{
    snprintf(err->field, sizeof err->field, "%s", field);
    return false;
}

bool served_model_check_tokenizer(const struct served_model *model, const char *field,
                                  struct error *err)
{
    return model->text.tokenizer ||
           fail_field(err, field, "%s: the model has no tokenizer, so it takes only token ids",
                      field);
}

/* ---- Token ids */

bool token_ids_read(const json_t *array, const char *field, uint32_t vocab, struct token_list *out,
                    struct error *err)
{
    if (!json_is_array(array))
        return fail_field(err, field, "%s must be an array of token ids", field);
    for (size_t i = 0; i < json_array_size(array); i++) {
        int64_t id;
        if (!json_as_integer(json_array_get(array, i), &id) || id < 0 || id >= vocab)
            return fail_field(err, field, "%s: item %zu is not a token id from 0 to %u", field, i,
                              vocab - 1);
        token_list_add(out, (uint32_t)id);
    }
    return true;
}

json_t *token_ids_json(const struct token_list *list)
{
    json_t *array = json_array();
    for (size_t i = 0; i < list->count; i++)
        json_array_append_new(array, json_integer(list->ids[i]));
    return array;
}

bool token_ids_check_spellable(const struct token_list *list, const char *field, struct error *err)
{
    return list->count <= MAX_SPELLED_TOKENS ||
           fail_field(err, field, "%s has %zu tokens, and a reply can spell out at most %u", field,
                      list->count, MAX_SPELLED_TOKENS);
}

/* ---- Prompts */

size_t prompt_input_count(const struct prompt_input *input)
{
    if (input->conversations)
        return json_array_size(input->conversations);
    return input->messages ? 1 : json_array_size(input->prompts);
}

void prompt_input_add_defaults(struct prompt_input *input, const json_t *defaults)
{
    const char *name;
    json_t *value;
    json_object_foreach ((json_t *)defaults, name, value) {
        const json_t *own = json_field(input->variables, name);
        if (input->variables && (!own || span_is(span_of_json(own), "auto")))
            json_object_set_new(input->variables, name, json_deep_copy(value));
    }
}

void prompt_input_free(struct prompt_input *input)
{
    json_decref(input->prompts);
    json_decref(input->seconds);
    json_decref(input->conversations);
    json_decref(input->messages);
    json_decref(input->tools);
    json_decref(input->variables);
}

/* `second` is NULL, or makes a pair with the text. */
static bool encode_text(const struct prompt_input *input, const struct served_model *model,
                        struct span text, const json_t *second, struct token_list *out,
                        struct error *err)
{
    const char *field = input->field;
    const struct tokenizer *tokenizer = model->text.tokenizer;
    bool adds = input->add_special_tokens;
    size_t length = text.length + json_string_length(second);
    if (length > MAX_PROMPT_BYTES) /* LiteLLM falls back on "prompt is too long" too. */
        return fail_field(err, field,
                          "%s: the prompt is too long: it has %s of text, and the limit is %s",
                          field, size_text(length).text, size_text(MAX_PROMPT_BYTES).text);
    if (second ? !tokenizer_encode_pair(tokenizer, text, span_of_json(second), adds, out, err)
               : !tokenizer_encode(tokenizer, text.data, text.length, adds, out, err))
        return blame(field, err);
    for (size_t i = 0; i < out->count; i++)
        if (out->ids[i] >= model->vocab)
            return fail_field(err, field,
                              "%s holds token %u, which the tokenizer has and the model lacks",
                              field, out->ids[i]);
    return true;
}

static bool encode_messages(const struct prompt_input *input, const json_t *conversation,
                            const struct served_model *model, struct token_list *out,
                            struct error *err)
{
    struct chat_input chat = {
        .messages = conversation,
        .variables = input->variables,
        .add_generation_prompt = input->add_generation_prompt,
        .continue_final_message = input->continue_final_message,
    };
    if (!chat_has_template(model->text.chat))
        return fail_field(err, input->field,
                          "the model has no chat template, so it takes no messages; send a plain "
                          "prompt, or start lorad with --chat-template");
    json_t *tools = conversation_fit_tools(model->text.chat, input->tools);
    chat.tools = tools;
    json_t *messages = conversation_fit(model->text.chat, &chat, input->needs_tools, err);
    chat.messages = messages;
    struct buffer text = {0};
    bool ok =
        messages &&
        (chat_render(model->text.chat, &chat, &text, err) || blame(input->field, err)) &&
        encode_text(input, model, (struct span){buffer_text(&text), text.length}, NULL, out, err);
    buffer_free(&text);
    json_decref(messages);
    json_decref(tools);
    return ok;
}

/* As transformers does, it cuts the text and keeps what `tokenizer`, unless NULL, put around it. */
static bool truncate_prompt(const struct prompt_input *input, const struct tokenizer *tokenizer,
                            struct prompt *prompt, struct error *err)
{
    struct token_list *tokens = &prompt->tokens;
    if (input->truncate == 0 || tokens->count <= input->truncate)
        return true;
    size_t before = 0, after = 0;
    if (tokenizer)
        tokenizer_count_added(tokenizer, &before, &after);
    if (before + after > input->truncate)
        return fail_field(err, input->truncate_field,
                          "%s must be at least %zu, for the tokens that the tokenizer adds",
                          input->truncate_field, before + after);
    size_t head = input->keep_start ? input->truncate - after : before;
    size_t tail = input->truncate - head;
    memmove(tokens->ids + head, tokens->ids + tokens->count - tail, tail * sizeof *tokens->ids);
    tokens->count = input->truncate;
    prompt->text = NULL;
    return true;
}

static bool has_marked_image(const json_t *text)
{
    const char *start = json_string_value(text), *end = start + json_string_length(text);
    const char *mark = memmem(start, end - start, "![](", strlen("![]("));
    return mark && memchr(mark, ')', end - mark);
}

bool prompt_encode(const struct prompt_input *input, size_t index, const struct served_model *model,
                   struct prompt *out, struct error *err)
{
    const json_t *conversation =
        input->conversations ? json_array_get(input->conversations, index) : input->messages;
    const json_t *item = conversation ? NULL : json_array_get(input->prompts, index);
    *out = (struct prompt){.text = json_is_string(item) ? item : NULL};
    bool ok;
    if (json_is_array(item))
        ok = token_ids_read(item, input->field, model->vocab, &out->tokens, err);
    else if (!served_model_check_tokenizer(model, input->field, err))
        ok = false;
    else if (input->marks_images && model->has_tower && has_marked_image(item))
        ok = fail_field(err, input->field, "%s holds an image, ![](...), and lorad takes only text",
                        input->field);
    else if (conversation)
        ok = encode_messages(input, conversation, model, &out->tokens, err);
    else
        ok = encode_text(input, model, span_of_json(item), json_array_get(input->seconds, index),
                         &out->tokens, err);
    bool has_added_tokens = input->add_special_tokens && !json_is_array(item);
    return ok && truncate_prompt(input, has_added_tokens ? model->text.tokenizer : NULL, out, err);
}
