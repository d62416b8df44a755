#include "api/generation/input/head_input.h"

static void add_prompt_to_texts(struct prompt_input *input, const char *prompt)
{
    json_t *prompts = json_array(), *item;
    size_t i;
    json_array_foreach (input->prompts, i, item) {
        struct buffer text = {0};
        buffer_append_text(&text, prompt);
        if (json_is_string(item))
            buffer_append(&text, json_string_value(item), json_string_length(item));
        json_array_append_new(prompts, json_is_string(item) ? json_bytes(text.data, text.length)
                                                            : json_incref(item));
        buffer_free(&text);
    }
    json_decref(input->prompts);
    input->prompts = prompts;
}

static json_t *message_of(const char *role, json_t *content)
{
    return json_pack("{s:s, s:O}", "role", role, "content", content);
}

static void make_conversations(struct prompt_input *input)
{
    input->conversations = json_array();
    json_t *item;
    size_t i;
    json_array_foreach (input->prompts, i, item) {
        json_t *second = json_array_get(input->seconds, i);
        json_array_append_new(input->conversations,
                              json_pack("[o, o*]", message_of(second ? "query" : "user", item),
                                        second ? message_of("document", second) : NULL));
    }
    input->add_special_tokens = false;
}

void head_input_fit(struct prompt_input *input, const struct head *head)
{
    bool has_ids = json_is_array(json_array_get(input->prompts, 0));
    if (!head->as_chat || has_ids) {
        if (head->prompt && input->prompts)
            add_prompt_to_texts(input, head->prompt);
        return;
    }
    if (!input->conversations) {
        make_conversations(input);
        input->add_generation_prompt = head->add_generation_prompt;
    }
    for (size_t i = 0; head->prompt && i < json_array_size(input->conversations); i++)
        json_array_insert_new(json_array_get(input->conversations, i), 0,
                              json_pack("{s:s, s:s}", "role", "system", "content", head->prompt));
}
