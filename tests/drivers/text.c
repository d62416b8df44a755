/* text.c - reaches tokenizers and chat templates from the Python tests.
 *
 * Each line of input is a JSON object whose "do" names a command. Each line of output is
 * {"result": ...} or {"error": "..."}. A load replaces what was loaded before.
 */
#include <stdio.h>
#include <stdlib.h>

#include "base/json/json.h"
#include "base/memory.h"
#include "text/chat/chat.h"
#include "text/output/detokenizer.h"
#include "text/tokenizer/config.h"

static struct tokenizer *tokenizer;
static struct chat *chat;

static struct span text_of(const json_t *request, const char *key)
{
    return span_of_json(json_object_get(request, key));
}

static bool is_set(const json_t *request, const char *key)
{
    return json_is_true(json_object_get(request, key));
}

/* NULL, and so an error, if the bytes are not UTF-8. */
static json_t *take_string(struct buffer *text)
{
    json_t *string = json_stringn(buffer_text(text), text->length);
    buffer_free(text);
    return string;
}

static json_t *load_tokenizer(const json_t *request, struct error *err)
{
    struct tokenizer *loaded = NULL;
    if (!tokenizer_load(text_of(request, "folder").data, &loaded, err))
        return NULL;
    tokenizer_free(tokenizer);
    tokenizer = loaded;
    return json_pack("{sIssss}", "count", (json_int_t)tokenizer_count(tokenizer), "digest",
                     digest_text(tokenizer_digest(tokenizer)).text, "identity",
                     digest_text(tokenizer_identity(tokenizer)).text);
}

static json_t *encode(const json_t *request, struct error *err)
{
    struct span text = text_of(request, "text");
    struct token_list list = {0};
    bool ok =
        tokenizer_encode(tokenizer, text.data, text.length, is_set(request, "special"), &list, err);
    json_t *ids = ok ? json_array() : NULL;
    for (size_t i = 0; i < list.count; i++)
        json_array_append_new(ids, json_integer(list.ids[i]));
    token_list_free(&list);
    return ids;
}

static json_t *decode(const json_t *request, struct error *err)
{
    (void)err;
    const json_t *ids = json_object_get(request, "ids");
    struct token_list list = {0};
    for (size_t i = 0; i < json_array_size(ids); i++)
        token_list_add(&list, (uint32_t)json_integer_value(json_array_get(ids, i)));
    struct detokenizer_options options = {
        .skip_special_tokens = is_set(request, "skip_special"),
        .continues_text = is_set(request, "continues"),
    };
    struct buffer text = {0};
    detokenize(tokenizer, list.ids, list.count, options, &text);
    token_list_free(&list);
    return take_string(&text);
}

static json_t *describe(const json_t *request, struct error *err)
{
    (void)err;
    struct span wanted = text_of(request, "spelling");
    uint32_t id = 0;
    if (!tokenizer_find(tokenizer, wanted.data, wanted.length, &id))
        return json_null();
    struct span spelling;
    struct span bytes;
    spelling.data = tokenizer_spelling(tokenizer, id, &spelling.length);
    bytes.data = tokenizer_bytes(tokenizer, id, &bytes.length);
    return json_pack("{sIsososb}", "id", (json_int_t)id, "spelling",
                     json_bytes(spelling.data, spelling.length), "text",
                     json_bytes(bytes.data, bytes.length), "special",
                     tokenizer_is_special(tokenizer, id));
}

/* From a "template" or a "folder"; with "inherit", on top of the chat that was loaded before. */
static json_t *load_chat(const json_t *request, struct error *err)
{
    const struct chat *base = is_set(request, "inherit") ? chat : NULL;
    struct span source = text_of(request, "template");
    struct chat *loaded = NULL;
    if (json_field(request, "template")
            ? !chat_from_template(source.data, source.length, base, &loaded, err)
            : !chat_load(text_of(request, "folder").data, base, &loaded, err))
        return NULL;
    chat_free(chat);
    chat = loaded;
    return json_pack("{sbsbso}", "has_template", chat_has_template(chat), "usable",
                     chat_check(chat, err), "eos_token",
                     json_text(chat_special_token(chat, "eos_token")));
}

static json_t *render(const json_t *request, struct error *err)
{
    struct chat_input input = {
        .messages = json_field(request, "messages"),
        .tools = json_field(request, "tools"),
        .variables = json_field(request, "variables"),
        .add_generation_prompt = is_set(request, "add_generation_prompt"),
        .continue_final_message = is_set(request, "continue_final_message"),
    };
    struct buffer prompt = {0};
    bool ok = chat_render(chat, &input, &prompt, err);
    json_t *result = ok ? take_string(&prompt) : NULL;
    buffer_free(&prompt);
    return result;
}

static const struct {
    const char *name;
    json_t *(*run)(const json_t *request, struct error *err);
} commands[] = {
    {"load_tokenizer", load_tokenizer},
    {"encode", encode},
    {"decode", decode},
    {"describe", describe},
    {"load_chat", load_chat},
    {"render", render},
};

static json_t *answer(const char *line, size_t length)
{
    struct error err = {.message = "no such command, or its result is not UTF-8"};
    json_t *request = json_parse(line, length, "the request", &err);
    json_t *result = NULL;
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (span_is(text_of(request, "do"), commands[i].name))
            result = commands[i].run(request, &err);
    json_decref(request);
    return result ? json_pack("{so}", "result", result)
                  : json_pack("{so}", "error", json_text(err.message));
}

int main(void)
{
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; (length = getline(&line, &capacity, stdin)) > 0;) {
        json_t *reply = answer(line, (size_t)length);
        json_dumpf(reply, stdout, JSON_COMPACT);
        json_decref(reply);
        putchar('\n');
        fflush(stdout);
    }
    free(line);
    tokenizer_free(tokenizer);
    chat_free(chat);
    return 0;
}
