/* render.c - what apply_chat_template does around the template itself. */

#include "base/memory.h"
#include "text/chat/parts.h"
#include "text/jinja/text.h"
#include "text/tokenizer/config.h"

/* To continue a message, this is added to its text, and the prompt is cut where it comes out. If
 * the space does not come out, the template trims messages, and the prompt is trimmed too. */
#define END_MARK "CONTINUE_FINAL_MESSAGE_TAG"
#define END_MARK_AND_SPACE END_MARK " "

/* Templates look for a message's reasoning under either of the first two names. */
static const json_t *reasoning_of(const json_t *message)
{
    static const char *const names[] = {"reasoning_content", "thinking", "reasoning"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (json_field(message, names[i]))
            return json_field(message, names[i]);
    return NULL;
}

/* A shallow copy without null members, since templates ask whether "tool_calls" is in a message. */
static json_t *prepare_message(json_t *message)
{
    json_t *prepared = json_object();
    json_t *reasoning = (json_t *)reasoning_of(message);
    if (reasoning)
        json_object_set(prepared, "thinking", reasoning);
    struct span key;
    json_t *value = NULL;
    json_object_keylen_foreach (message, key.data, key.length, value) {
        if (!json_is_null(value))
            json_object_setn(prepared, key.data, key.length, value);
    }
    if (reasoning)
        json_object_set(prepared, "reasoning_content", reasoning);
    return prepared;
}

static bool prepare_messages(const json_t *messages, json_t *prepared, struct error *err)
{
    if (json_array_size(messages) == 0)
        return fail_field(err, "messages", "messages must be an array of at least one message");
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        if (!json_is_object(message))
            return fail_field(err, "messages", "messages[%zu] must be an object", i);
        json_array_append_new(prepared, prepare_message(message));
    }
    return true;
}

/* Replaces a text by its marked form. The caller owns *original. */
static bool mark_text(json_t *owner, const char *key, json_t **original)
{
    json_t *text = json_object_get(owner, key);
    if (!json_is_string(text))
        return false;
    *original = json_incref(text);
    struct buffer marked = {0};
    buffer_append(&marked, json_string_value(text), json_string_length(text));
    buffer_append_text(&marked, END_MARK_AND_SPACE);
    json_object_set_new(owner, key, json_bytes(marked.data, marked.length));
    buffer_free(&marked);
    return true;
}

static bool mark_final_message(json_t *messages, json_t **original, struct error *err)
{
    json_t *message = json_array_get(messages, json_array_size(messages) - 1);
    if (mark_text(message, "content", original))
        return true;
    json_object_set_new(message, "content", json_deep_copy(json_object_get(message, "content")));
    json_t *parts = json_object_get(message, "content");
    for (size_t i = json_array_size(parts); i > 0; i--)
        if (mark_text(json_array_get(parts, i - 1), "text", original))
            return true;
    return fail_field(err, "continue_final_message", "the final message has no text to continue");
}

static bool cut_at_mark(struct buffer *out, size_t start, struct span final_text, struct error *err)
{
    struct span prompt = span_part(span_of_buffer(out), start, out->length);
    size_t last = SIZE_MAX;
    for (size_t at = 0; (at = span_find(prompt, at, span_of(END_MARK))) != SIZE_MAX; at++)
        last = at;
    if (last == SIZE_MAX ||
        span_find(prompt, 0, text_strip_space(final_text, SIDE_BOTH)) == SIZE_MAX) {
        buffer_truncate(out, start);
        return fail_field(
            err, "continue_final_message",
            "the chat template changes or leaves out the final message, so it cannot be continued");
    }
    struct span kept = span_part(prompt, 0, last);
    if (!span_starts_with(span_part(prompt, last, prompt.length), span_of(END_MARK_AND_SPACE)))
        kept = text_strip_space(kept, SIDE_RIGHT);
    buffer_truncate(out, start + kept.length);
    return true;
}

/* The caller's extras may replace a special token, but not the conversation. */
static json_t *gather_variables(const struct chat *chat, const struct chat_input *input,
                                json_t *messages)
{
    json_t *variables = json_pack("{snsn}", "tools", "documents");
    json_object_update(variables, chat->special_tokens);
    json_object_update(variables, (json_t *)input->variables);
    json_object_set(variables, "messages", messages);
    json_object_set_new(variables, "add_generation_prompt",
                        json_boolean(input->add_generation_prompt));
    if (json_is_array(input->tools))
        json_object_set(variables, "tools", (json_t *)input->tools);
    return variables;
}

bool chat_render(const struct chat *chat, const struct chat_input *input, struct buffer *out,
                 struct error *err)
{
    const struct jinja *template = NULL;
    if (!chat_choose(chat, json_is_array(input->tools), &template, err))
        return false;
    bool continues = input->continue_final_message;
    if (continues && input->add_generation_prompt)
        return fail_field(err, "continue_final_message",
                          "continue_final_message needs add_generation_prompt to be false");

    size_t start = out->length;
    json_t *final_text = NULL;
    json_t *messages = json_array();
    json_t *variables = gather_variables(chat, input, messages);
    bool ok = prepare_messages(input->messages, messages, err) &&
              (!continues || mark_final_message(messages, &final_text, err)) &&
              (jinja_render(template, variables, out, err) || fail_context(err, "chat template")) &&
              (!continues || cut_at_mark(out, start, span_of_json(final_text), err));
    json_decref(variables);
    json_decref(messages);
    json_decref(final_text);
    return ok;
}
