#include "api/generation/input/conversation.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/output/tool_format.h"
#include "text/tokenizer/config.h"

/* A mark is this prefix, its kind and an index. It is all digits, which no filter changes. */
#define MARK_PREFIX "80417"
#define INDEX_DIGITS 7

enum mark_kind {
    MARK_CONTENT,
    MARK_CALLS,
    MARK_TOOLS,
    MARK_DOCUMENTS,
    MARK_KINDS,
};

static bool has_role(const json_t *message, const char *role)
{
    return span_is(span_of_json(json_field(message, "role")), role);
}

static bool is_instruction(const json_t *message)
{
    return has_role(message, "system") || has_role(message, "developer");
}

static struct span content_of(const json_t *message)
{
    return span_of_json(json_field(message, "content"));
}

/* Takes the value. The object itself is shared with the request, and stays as it is. */
static json_t *copy_with(const json_t *object, const char *key, json_t *value)
{
    json_t *copy = json_copy((json_t *)object);
    json_object_set_new(copy, key, value);
    return copy;
}

/* ---- Other forms of a conversation. Unless it says otherwise, each takes the array. */

/* As in vLLM, all system messages are then joined at the start, where every template takes one. */
static json_t *with_developer_as_system(json_t *messages)
{
    json_t *changed = json_array(), *message;
    struct buffer instructions = {0};
    size_t i;
    json_array_foreach (messages, i, message) {
        struct span text = content_of(message);
        if (!is_instruction(message)) {
            json_array_append(changed, message);
        } else if (text.length > 0) {
            buffer_append_text(&instructions, instructions.length > 0 ? "\n\n" : "");
            buffer_append(&instructions, text.data, text.length);
        }
    }
    json_array_insert_new(changed, 0,
                          json_pack("{s:s, s:o}", "role", "system", "content",
                                    json_bytes(buffer_text(&instructions), instructions.length)));
    buffer_free(&instructions);
    json_decref(messages);
    return changed;
}

/* Messages of the user that follow each other become one. */
static json_t *with_questions_joined(json_t *messages)
{
    json_t *changed = json_array(), *message;
    struct buffer text = {0};
    size_t i;
    json_array_foreach (messages, i, message) {
        if (!has_role(message, "user")) {
            json_array_append(changed, message);
            continue;
        }
        buffer_append_text(&text, text.length > 0 && content_of(message).length > 0 ? "\n\n" : "");
        buffer_append(&text, content_of(message).data, content_of(message).length);
        if (has_role(json_array_get(messages, i + 1), "user"))
            continue;
        json_array_append_new(
            changed, copy_with(message, "content", json_bytes(buffer_text(&text), text.length)));
        buffer_truncate(&text, 0);
    }
    buffer_free(&text);
    json_decref(messages);
    return changed;
}

/* Mistral's template writes the system text at the head of the user's message, but only if that
 * message ends the chat. This puts it there when a tool's result or a begun reply follows. Leaves
 * the array to the caller, and returns NULL if there is no such pair of messages. */
static json_t *with_system_in_last_question(const json_t *messages)
{
    const json_t *system = json_array_get(messages, 0);
    size_t last = json_array_size(messages) - 1;
    while (last > 0 && !has_role(json_array_get(messages, last), "user"))
        last--;
    if (last == 0 || !has_role(system, "system"))
        return NULL;
    const json_t *question = json_array_get(messages, last);
    struct buffer text = {0};
    buffer_append(&text, content_of(system).data, content_of(system).length);
    buffer_append_text(&text, "\n\n");
    buffer_append(&text, content_of(question).data, content_of(question).length);
    json_t *changed = json_copy((json_t *)messages);
    json_array_set_new(changed, last,
                       copy_with(question, "content", json_bytes(text.data, text.length)));
    json_array_remove(changed, 0);
    buffer_free(&text);
    return changed;
}

/* For templates that loop over a message's parts, and so find nothing in a string. */
static json_t *with_content_in_parts(json_t *messages)
{
    json_t *changed = json_array(), *message;
    size_t i;
    json_array_foreach (messages, i, message) {
        json_t *text = json_field(message, "content");
        json_t *parts = json_pack("[{s:s, s:O}]", "type", "text", "text", text);
        json_array_append_new(changed, copy_with(message, "content", parts));
    }
    json_decref(messages);
    return changed;
}

/* Writes the calls into the content. The model will imitate them, so they are in its own format. */
static json_t *with_calls_as_text(const struct tool_format *format, const json_t *message)
{
    struct buffer text = {0};
    buffer_append(&text, content_of(message).data, content_of(message).length);
    buffer_append_text(&text, text.length > 0 ? "\n" : "");
    tool_format_write_calls(format, json_field(message, "tool_calls"), &text);
    json_t *changed = copy_with(message, "content", json_bytes(text.data, text.length));
    json_object_del(changed, "tool_calls");
    buffer_free(&text);
    return changed;
}

static struct span reasoning_of(const json_t *message)
{
    return span_of_json(json_field(message, "reasoning"));
}

/* Mistral's templates find reasoning only among the parts of the content. */
static json_t *with_reasoning_in_parts(const json_t *message)
{
    json_t *content = json_field(message, "content");
    json_t *parts =
        json_pack("[{s:s, s:O}]", "type", "thinking", "thinking", json_field(message, "reasoning"));
    if (json_is_array(content))
        json_array_extend(parts, content);
    else
        json_array_append_new(parts, json_pack("{s:s, s:O}", "type", "text", "text", content));
    return copy_with(message, "content", parts);
}

/* gpt-oss's template writes either the text or the reasoning before a call, in the same place, and
 * fails on a message with both. */
static json_t *with_text_as_reasoning(const json_t *message)
{
    json_t *joined = json_sprintf("%s\n\n%s", reasoning_of(message).data, content_of(message).data);
    json_t *changed = copy_with(message, "content", json_string(""));
    json_object_set(changed, "reasoning", joined);
    json_object_set_new(changed, "reasoning_content", joined);
    return changed;
}

/* Changes the array, so that each message's reasoning is where the template takes it. */
static void place_reasoning(const struct chat *chat, json_t *messages)
{
    bool in_parts = chat_template_mentions(chat, "[THINK]") &&
                    chat_template_mentions(chat, "thinking") &&
                    !chat_template_mentions(chat, "reasoning_content");
    bool has_channels = chat_template_mentions(chat, "<|channel|>");
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const json_t *message = json_array_get(messages, i);
        if (!has_role(message, "assistant") || reasoning_of(message).length == 0)
            continue;
        if (in_parts)
            json_array_set_new(messages, i, with_reasoning_in_parts(message));
        else if (has_channels && json_field(message, "tool_calls") && content_of(message).length)
            json_array_set_new(messages, i, with_text_as_reasoning(message));
    }
}

/* Phi-4-mini's template finds tools only in a system message, as the text of a list of functions.
 * Changes the array. */
static void place_tools(const struct chat *chat, const json_t *tools, json_t *messages)
{
    if (!tools || !chat_template_mentions(chat, "'<|tool|>' + message['tools']"))
        return;
    if (!has_role(json_array_get(messages, 0), "system"))
        json_array_insert_new(messages, 0,
                              json_pack("{s:s, s:s}", "role", "system", "content", ""));
    struct buffer text = {0};
    for (size_t i = 0; i < json_array_size(tools); i++) {
        buffer_append_text(&text, i > 0 ? ", " : "[");
        json_append(&text, json_field(json_array_get(tools, i), "function"));
    }
    buffer_append_byte(&text, ']');
    json_array_set_new(
        messages, 0,
        copy_with(json_array_get(messages, 0), "tools", json_bytes(text.data, text.length)));
    buffer_free(&text);
}

/* ---- Trying the template */

static json_t *mark(enum mark_kind kind, size_t index)
{
    return json_sprintf(MARK_PREFIX "%d%0*zu", (int)kind, INDEX_DIGITS, index);
}

/* A copy of the object with the mark in place of each value, and as one more member. */
static json_t *filled_with(const json_t *object, json_t *mark)
{
    json_t *filled = json_object(), *value;
    const char *key;
    json_object_foreach ((json_t *)object, key, value)
        json_object_set(filled, key, mark);
    json_object_set(filled, json_string_value(mark), mark);
    return filled;
}

/* Takes the mark, and puts it in each part of the first tool or call, since a template may show
 * only one of them. A schema keeps its members, which templates walk through. */
static json_t *with_marked_function(const json_t *list, json_t *mark)
{
    json_t *marked = json_copy((json_t *)list), *first = json_array_get(list, 0);
    json_t *function = copy_with(json_field(first, "function"), "name", mark);
    const json_t *schema = json_field(function, "parameters");
    const json_t *arguments = json_field(function, "arguments");
    json_object_set(function, "description", mark);
    if (json_is_object(schema))
        json_object_set_new(function, "parameters", copy_with(schema, "title", json_incref(mark)));
    if (arguments)
        json_object_set_new(function, "arguments", filled_with(arguments, mark));
    json_array_set_new(marked, 0, copy_with(first, "function", function));
    return marked;
}

static json_t *marked_messages(const json_t *messages)
{
    json_t *marked = json_array(), *message;
    size_t i;
    json_array_foreach (messages, i, message) {
        json_t *copy = json_copy(message), *calls = json_field(message, "tool_calls");
        if (content_of(message).length > 0)
            json_object_set_new(copy, "content", mark(MARK_CONTENT, i));
        if (calls)
            json_object_set_new(copy, "tool_calls",
                                with_marked_function(calls, mark(MARK_CALLS, i)));
        json_array_append_new(marked, copy);
    }
    return marked;
}

static const json_t *first_document(const struct chat_input *input)
{
    const json_t *first = json_array_get(json_field(input->variables, "documents"), 0);
    return json_object_size(first) + json_string_length(first) > 0 ? first : NULL;
}

static json_t *marked_variables(const struct chat_input *input)
{
    if (!first_document(input))
        return json_incref((json_t *)input->variables);
    const json_t *first = first_document(input);
    json_t *text = mark(MARK_DOCUMENTS, 0);
    json_t *document = json_is_string(first) ? json_incref(text) : filled_with(first, text);
    json_decref(text);
    return copy_with(input->variables, "documents", json_pack("[o]", document));
}

/* For each message, the marks with its index that came out. */
struct shown {
    bool kinds[MARK_KINDS];
};

static void find_marks(struct span prompt, struct shown *shown, size_t count)
{
    struct span prefix = span_of(MARK_PREFIX);
    for (size_t at = 0; (at = span_find(prompt, at, prefix)) != SIZE_MAX; at++) {
        if (at + prefix.length + 1 + INDEX_DIGITS > prompt.length)
            return;
        const char *kind = prompt.data + at + prefix.length;
        char digits[INDEX_DIGITS + 1] = {0};
        size_t index = strtoul(memcpy(digits, kind + 1, INDEX_DIGITS), NULL, 10);
        if (*kind >= '0' && *kind < '0' + MARK_KINDS && index < count)
            shown[index].kinds[*kind - '0'] = true;
    }
}

/* The caller frees the result. NULL if the template fails on the marks, which it may not do on real
 * text. */
static struct shown *try_template(const struct chat *chat, const struct chat_input *input,
                                  const json_t *messages, bool in_parts)
{
    json_t *marked = marked_messages(messages), *variables = marked_variables(input);
    json_t *tools = input->tools ? with_marked_function(input->tools, mark(MARK_TOOLS, 0)) : NULL;
    if (in_parts)
        marked = with_content_in_parts(marked);
    place_tools(chat, tools, marked);
    struct chat_input trial = {.messages = marked,
                               .tools = tools,
                               .variables = variables,
                               .add_generation_prompt = input->add_generation_prompt};
    struct buffer prompt = {0};
    struct error ignored;
    struct shown *shown = NULL;
    if (chat_render(chat, &trial, &prompt, &ignored)) {
        shown = xcalloc(json_array_size(messages), sizeof *shown);
        find_marks(span_of_buffer(&prompt), shown, json_array_size(messages));
    }
    buffer_free(&prompt);
    json_decref(marked);
    json_decref(variables);
    json_decref(tools);
    return shown;
}

/* ---- Fitting */

/* Whether it changed any. */
static bool spell_skipped_calls(const struct chat *chat, json_t *messages,
                                const struct shown *shown)
{
    const struct tool_format *format = NULL;
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const json_t *message = json_array_get(messages, i);
        if (json_field(message, "tool_calls") && !shown[i].kinds[MARK_CALLS]) {
            format = format ? format : tool_format_choose(0, chat);
            format = format ? format : tool_format_plain();
            json_array_set_new(messages, i, with_calls_as_text(format, message));
        }
    }
    return format != NULL;
}

/* A message whose calls are shown is not lost: many templates have no place for text beside them.
 */
static const json_t *first_lost(const json_t *messages, const struct shown *shown)
{
    for (size_t i = 0; i < json_array_size(messages); i++)
        if (content_of(json_array_get(messages, i)).length > 0 && !shown[i].kinds[MARK_CONTENT] &&
            !shown[i].kinds[MARK_CALLS])
            return json_array_get(messages, i);
    return NULL;
}

static bool refuse_lost(const struct chat_input *input, const json_t *lost, struct error *err)
{
    const char *role = json_string_value(json_field(lost, "role"));
    for (size_t i = 0; i < json_array_size(input->messages); i++)
        if (json_array_get(input->messages, i) == lost)
            return fail_field(
                err, "messages",
                "messages[%zu]: the chat template leaves out this '%.40s' message, so "
                "the model would not see it; give it another role or place",
                i, role);
    return fail_field(err, "messages",
                      "messages: the chat template leaves out '%.40s' messages, so the model would "
                      "not see them; use another role",
                      role);
}

static bool check_shown(const struct chat *chat, const struct chat_input *input,
                        const json_t *messages, const struct shown *shown, bool needs_tools,
                        struct error *err)
{
    /* A template that never reads a message's text is meant to write the prompt from variables. */
    if (first_lost(messages, shown) && chat_template_mentions(chat, "content"))
        return refuse_lost(input, first_lost(messages, shown), err);
    if (needs_tools && input->tools && !shown->kinds[MARK_TOOLS])
        return fail_field(err, "tools",
                          "the chat template ignores tools, so the model would not see them; force "
                          "a call with tool_choice, set it to \"none\", or use a template that "
                          "takes tools");
    if (first_document(input) && !shown->kinds[MARK_DOCUMENTS])
        return fail_field(err, "documents",
                          "the chat template ignores documents, so the model would not see them; "
                          "put them in a message");
    return true;
}

static bool has_unknown_developer(const struct chat *chat, const struct chat_input *input)
{
    for (size_t i = 0; i < json_array_size(input->messages); i++)
        if (has_role(json_array_get(input->messages, i), "developer"))
            return !chat_knows_role(chat, input->tools != NULL, "developer");
    return false;
}

/* A message that the reply continues has to stay the last. */
static bool has_late_instruction(const json_t *messages, bool continues_last)
{
    size_t count = json_array_size(messages);
    if (continues_last && is_instruction(json_array_get(messages, count - 1)))
        return false;
    for (size_t i = 1; i < count; i++)
        if (is_instruction(json_array_get(messages, i)))
            return true;
    return false;
}

/* Many templates take instructions only in the first message, and some fail unless the roles
 * alternate. Agents keep to neither. Replaces *messages and *shown if joining messages helps. */
static void join_messages(const struct chat *chat, const struct chat_input *input,
                          json_t **messages, struct shown **shown)
{
    if (*shown && !first_lost(*messages, *shown))
        return;
    json_t *joined = json_copy(*messages);
    if (has_late_instruction(joined, input->continue_final_message))
        joined = with_developer_as_system(joined);
    if (!*shown)
        joined = with_questions_joined(joined);
    struct shown *shown_then =
        json_equal(joined, *messages) ? NULL : try_template(chat, input, joined, false);
    bool helps = shown_then && (!*shown || !first_lost(joined, shown_then));
    json_decref(helps ? *messages : joined);
    free(helps ? *shown : shown_then);
    if (helps) {
        *messages = joined;
        *shown = shown_then;
    }
}

/* Replaces *messages and *shown if the template, which knows the role, has lost the system text. */
static void move_lost_system(const struct chat *chat, const struct chat_input *input,
                             json_t **messages, struct shown **shown)
{
    if (first_lost(*messages, *shown) != json_array_get(*messages, 0) ||
        !chat_knows_role(chat, input->tools != NULL, "system"))
        return;
    json_t *moved = with_system_in_last_question(*messages);
    struct shown *shown_then = moved ? try_template(chat, input, moved, false) : NULL;
    bool helps = shown_then && !first_lost(moved, shown_then);
    json_decref(helps ? *messages : moved);
    free(helps ? *shown : shown_then);
    if (helps) {
        *messages = moved;
        *shown = shown_then;
    }
}

json_t *conversation_fit(const struct chat *chat, const struct chat_input *input, bool needs_tools,
                         struct error *err)
{
    json_t *messages = json_copy((json_t *)input->messages);
    if (has_unknown_developer(chat, input))
        messages = with_developer_as_system(messages);
    struct shown *shown = try_template(chat, input, messages, false);
    join_messages(chat, input, &messages, &shown);
    if (shown && spell_skipped_calls(chat, messages, shown)) {
        free(shown);
        shown = try_template(chat, input, messages, false);
    }
    struct shown *in_parts =
        shown && first_lost(messages, shown) ? try_template(chat, input, messages, true) : NULL;
    bool takes_parts = in_parts && !first_lost(messages, in_parts);
    if (shown && !takes_parts)
        move_lost_system(chat, input, &messages, &shown);
    bool ok = !shown ||
              check_shown(chat, input, messages, takes_parts ? in_parts : shown, needs_tools, err);
    free(shown);
    free(in_parts);
    if (!ok) {
        json_decref(messages);
        return NULL;
    }
    messages = takes_parts ? with_content_in_parts(messages) : messages;
    place_reasoning(chat, messages);
    place_tools(chat, input->tools, messages);
    return messages;
}

json_t *conversation_fit_tools(const struct chat *chat, const json_t *tools)
{
    json_t *fitted = json_copy((json_t *)tools);
    if (!tools || !chat_template_mentions(chat, "<|channel|>"))
        return fitted;
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i), *function = json_field(tool, "function");
        if (!json_field(function, "description"))
            json_array_set_new(
                fitted, i,
                copy_with(tool, "function", copy_with(function, "description", json_string(""))));
    }
    return fitted;
}
