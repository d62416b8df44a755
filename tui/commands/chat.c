/* chat.c - a conversation with the base or an adapter, through the route that applications use. */
#include <stdlib.h>
#include <unistd.h>

#include "base/text/utf8.h"
#include "tui/cli/output.h"
#include "tui/client/reply.h"
#include "tui/commands/runners.h"

struct conversation {
    const struct invocation *invocation;
    const char *model; /* NULL for the base */
    json_t *messages;

    struct buffer answer; /* these three are of the turn under way */
    bool cut_short;
    struct error error;
};

/* Escapes control characters, since a model's output could otherwise send commands to the
 * terminal. */
static void print_text(const char *text, size_t length)
{
    struct buffer shown = {0};
    for (size_t start = 0, end = 0; end <= length; end++)
        if (end == length || text[end] == '\n' || text[end] == '\t') {
            utf8_append_escaped(&shown, text + start, end - start);
            buffer_append(&shown, text + end, end < length);
            start = end + 1;
        }
    fputs(buffer_text(&shown), stdout);
    fflush(stdout);
    buffer_free(&shown);
}

static void on_frame(void *context, const json_t *frame)
{
    struct conversation *conversation = context;
    const json_t *choice = json_array_get(json_object_get(frame, "choices"), 0);
    const json_t *content = json_field(json_object_get(choice, "delta"), "content");
    if (json_field(frame, "error"))
        error_set(&conversation->error, ERR_INTERNAL, "", "%s",
                  text_at(json_field(frame, "error"), "message"));
    conversation->cut_short |= text_is(choice, "finish_reason", "length");
    if (!json_is_string(content))
        return;
    buffer_append(&conversation->answer, json_string_value(content), json_string_length(content));
    if (!conversation->invocation->options[OPTION_JSON])
        print_text(json_string_value(content), json_string_length(content));
}

static void add_message(struct conversation *conversation, const char *role, json_t *content)
{
    json_array_append_new(conversation->messages,
                          json_pack("{s:s, s:o}", "role", role, "content", content));
}

/* A turn that fails is left out of the conversation. */
static bool take_turn(struct conversation *conversation, const char *prompt, struct error *err)
{
    const struct invocation *invocation = conversation->invocation;
    add_message(conversation, "user", json_text(prompt));
    json_t *body = arguments_of(invocation, "model", conversation->model);
    json_object_set(body, "messages", conversation->messages);
    json_object_set_new(body, "stream", json_true());
    conversation->error = (struct error){0};
    conversation->cut_short = false;
    bool ok = client_stream(invocation->client, "/v1/chat/completions", body, on_frame,
                            conversation, err);
    if (ok && conversation->error.code) {
        *err = conversation->error;
        ok = false;
    }

    json_t *answer = json_bytes(buffer_text(&conversation->answer), conversation->answer.length);
    json_t *turn = json_pack("{s:o, s:s}", "content", answer, "finish_reason",
                             conversation->cut_short ? "length" : "stop");
    if (!invocation->options[OPTION_JSON] && (ok || conversation->answer.length))
        putchar('\n');
    else if (ok)
        print_json(turn, false);
    if (ok)
        add_message(conversation, "assistant", json_incref(answer));
    else
        json_array_remove(conversation->messages, json_array_size(conversation->messages) - 1);
    json_decref(turn);
    buffer_free(&conversation->answer);
    return ok;
}

/* On a terminal, Ctrl-C stops an answer and an error ends only its turn. */
static bool converse(struct conversation *conversation, struct error *err)
{
    bool on_terminal = isatty(STDIN_FILENO), ok = true;
    char *line = NULL;
    size_t capacity = 0;
    if (on_terminal)
        fputs("Type a message. Ctrl-C stops an answer, and Ctrl-D ends.\n", stderr);
    while (ok) {
        fflush(stdout);
        if (on_terminal) {
            fputs("> ", stderr);
            client_set_cancel(conversation->invocation->client, catch_interrupt());
        }
        if (getline(&line, &capacity, stdin) < 0)
            break;
        line[strcspn(line, "\r\n")] = '\0';
        if (!*line || take_turn(conversation, line, err))
            continue;
        ok = on_terminal && err->code != ERR_NETWORK && err->code != ERR_NOT_FOUND;
        if (ok)
            print_notice("%s", err->message);
    }
    if (on_terminal && ok)
        fputc('\n', stderr);
    free(line);
    return ok;
}

/* A lone operand is a name if the catalog has it, or if it is one word: a mistyped name must not
 * pass for a prompt to the base. */
static bool is_name(struct client *client, const char *text)
{
    struct error absent;
    json_t *adapter = strchr(text, ' ')
                          ? client_get(client, "/admin/adapter",
                                       json_pack("{s:o}", "name", json_text(text)), &absent)
                          : json_null();
    bool found = adapter != NULL;
    json_decref(adapter);
    return found;
}

bool run_chat(struct invocation *invocation, struct error *err)
{
    struct conversation conversation = {invocation, operand(invocation, 0),
                                        .messages = json_array()};
    const char *prompt = operand(invocation, 1);
    if (conversation.model && !prompt && !is_name(invocation->client, conversation.model)) {
        prompt = conversation.model;
        conversation.model = NULL;
    }
    if (invocation->options[OPTION_SYSTEM])
        add_message(&conversation, "system",
                    json_text(json_string_value(invocation->options[OPTION_SYSTEM])));

    /* Checks the name before the user types anything. /detokenize refuses an unknown name just as a
     * chat would, and generates nothing. */
    json_t *known = prompt ? json_null()
                           : client_post(invocation->client, "/detokenize",
                                         json_pack("{s:o, s:[]}", "model",
                                                   json_text(conversation.model), "tokens"),
                                         err);
    bool ok =
        known && (prompt ? take_turn(&conversation, prompt, err) : converse(&conversation, err));
    json_decref(known);
    json_decref(conversation.messages);
    return ok;
}
