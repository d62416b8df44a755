/* template.c - a `template`, rendered for the `request`: {messages, tools, variables, options}. */
#include "base/text/utf8.h"
#include "tests/fuzz/input.h"
#include "text/chat/chat.h"

/* As the API guarantees. */
static bool is_conversation(const json_t *messages)
{
    for (size_t i = 0; i < json_array_size(messages); i++)
        if (!json_is_object(json_array_get(messages, i)))
            return false;
    return json_array_size(messages) > 0;
}

static void render(const struct chat *chat, const json_t *request)
{
    const json_t *tools = json_field(request, "tools");
    const json_t *variables = json_field(request, "variables");
    struct chat_input input = {
        .messages = json_field(request, "messages"),
        .tools = json_is_array(tools) ? tools : NULL,
        .variables = json_is_object(variables) ? variables : NULL,
        .add_generation_prompt = json_is_true(json_field(request, "add_generation_prompt")),
        .continue_final_message = json_is_true(json_field(request, "continue_final_message")),
    };
    if (!is_conversation(input.messages))
        return;
    struct buffer prompt = {0};
    struct error err = {0};
    if (explained(chat_render(chat, &input, &prompt, &err), &err))
        require(utf8_is_valid(buffer_text(&prompt), prompt.length));
    else
        require(prompt.length == 0);
    buffer_free(&prompt);
}

void fuzz(const struct input *input)
{
    struct span source = input_part(input, "template");
    struct chat *chat = NULL;
    struct error err = {0};
    if (!source.data ||
        !explained(chat_from_template(source.data, source.length, NULL, &chat, &err), &err))
        return;
    json_t *request = input_json(input, "request");
    render(chat, request);
    json_decref(request);
    chat_free(chat);
}
