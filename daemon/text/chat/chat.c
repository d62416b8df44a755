/* chat.c - finds a folder's templates and special tokens. */
#include <stdlib.h>

#include "base/files/file.h"
#include "base/files/lfs.h"
#include "base/memory.h"
#include "base/size.h"
#include "text/chat/parts.h"
#include "text/jinja/text.h"
#include "text/tokenizer/config.h"

/* Well above what the parser takes, so that it is the parser that refuses a large template. */
#define FILE_LIMIT_BYTES (16 * MIB)

#define TEMPLATE_FOLDER "additional_chat_templates"

const char *const chat_file_names[] = {
    "chat_template.jinja",
    "tokenizer_config.json",
    "special_tokens_map.json",
    (TEMPLATE_FOLDER "/default.jinja"),
    (TEMPLATE_FOLDER "/tool_use.jinja"),
    NULL,
};

static const char *const purpose_names[] = {
    [CHAT_DEFAULT] = "default",
    [CHAT_TOOL_USE] = "tool_use",
};

static void set_source(struct chat_template *template, struct span source)
{
    buffer_truncate(&template->source, 0);
    buffer_append(&template->source, source.data, source.length);
    template->present = true;
}

/* Some editors start a file with a byte order mark, which must not reach the prompt. */
static struct span without_mark(struct span text)
{
    return span_part(text, span_starts_with(text, span_of("\xef\xbb\xbf")) ? 3 : 0, text.length);
}

static bool read_template_file(struct chat_template *template, const char *path, struct error *err)
{
    if (!path_exists(path))
        return true;
    struct buffer text = {0};
    bool ok = file_read(path, FILE_LIMIT_BYTES, &text, err);
    set_source(template, without_mark(span_of_buffer(&text)));
    buffer_free(&text);
    return ok;
}

static bool read_template_files(struct chat *chat, const char *folder, struct error *err)
{
    char *path = path_join(folder, "chat_template.jinja");
    bool ok = read_template_file(&chat->templates[CHAT_DEFAULT], path, err);
    free(path);
    for (size_t i = 0; ok && i < CHAT_PURPOSES; i++) {
        path = xasprintf("%s/" TEMPLATE_FOLDER "/%s.jinja", folder, purpose_names[i]);
        ok = read_template_file(&chat->templates[i], path, err);
        free(path);
    }
    return ok;
}

/* One string, or a list of objects with a name and a template. */
static void take_configured_templates(struct chat *chat, const json_t *configured)
{
    if (json_is_string(configured))
        set_source(&chat->templates[CHAT_DEFAULT], span_of_json(configured));
    for (size_t at = 0; at < json_array_size(configured); at++) {
        const json_t *entry = json_array_get(configured, at);
        const json_t *source = json_object_get(entry, "template");
        for (size_t i = 0; i < CHAT_PURPOSES && json_is_string(source); i++)
            if (span_is(span_of_json(json_object_get(entry, "name")), purpose_names[i]))
                set_source(&chat->templates[i], span_of_json(source));
    }
}

/* A model with a vision tower may keep its template only where its processor looks for it. */
static bool read_processor_template(struct chat *chat, const char *folder, struct error *err)
{
    char *path = path_join(folder, "chat_template.json");
    json_t *file = path_exists(path) ? json_parse_file(path, err) : json_object();
    take_configured_templates(chat, json_field(file, "chat_template"));
    bool ok = file;
    json_decref(file);
    free(path);
    return ok;
}

static void take_special_tokens(struct chat *chat, json_t *named)
{
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach (named, key, value) {
        if (tokenizer_config_is_token_key(key) && tokenizer_config_token(value))
            json_object_set(chat->special_tokens, key, tokenizer_config_token(value));
    }
}

static struct chat *chat_new(const struct chat *base)
{
    struct chat *chat = xcalloc(1, sizeof *chat);
    chat->special_tokens = base ? json_deep_copy(base->special_tokens) : json_object();
    return chat;
}

static bool is_blank(const struct chat_template *template)
{
    return template->present &&
           text_strip_space(span_of_buffer(&template->source), SIDE_BOTH).length == 0;
}

/* A blank template would turn every conversation into the same empty prompt. */
static bool parse_template(struct chat_template *template)
{
    if (is_blank(template))
        return fail(&template->problem, ERR_INVALID, "it is empty");
    struct span source = span_of_buffer(&template->source);
    return lfs_check_not_pointer(source.data, source.length, "it", &template->problem) &&
           jinja_parse(source, &template->parsed, &template->problem);
}

static void parse_templates(struct chat *chat)
{
    for (size_t i = 0; i < CHAT_PURPOSES; i++) {
        struct chat_template *template = &chat->templates[i];
        if (template->present && !parse_template(template))
            error_prefix(&template->problem, "the %s chat template cannot be used",
                         purpose_names[i]);
    }
}

bool chat_load(const char *folder, const struct chat *base, struct chat **out, struct error *err)
{
    struct chat *chat = chat_new(base);
    json_t *config =
        read_template_files(chat, folder, err) ? tokenizer_config_load(folder, err) : NULL;
    if (!config) {
        chat_free(chat);
        return false;
    }
    take_special_tokens(chat, config);
    take_special_tokens(chat, json_field(config, "extra_special_tokens"));
    if (!chat_has_template(chat))
        take_configured_templates(chat, json_field(config, "chat_template"));
    json_decref(config);
    if (!base && !chat_has_template(chat) && !read_processor_template(chat, folder, err)) {
        chat_free(chat);
        return false;
    }

    bool inherits = base && !chat_has_template(chat);
    for (size_t i = 0; inherits && i < CHAT_PURPOSES; i++)
        if (base->templates[i].present)
            set_source(&chat->templates[i], span_of_buffer(&base->templates[i].source));
    parse_templates(chat);
    *out = chat;
    return true;
}

static bool finish_given(struct chat *chat, struct chat **out, struct error *err)
{
    parse_templates(chat);
    if (!chat_check(chat, err)) {
        chat_free(chat);
        return false;
    }
    *out = chat;
    return true;
}

bool chat_from_template(const char *source, size_t length, const struct chat *base,
                        struct chat **out, struct error *err)
{
    struct chat *chat = chat_new(base);
    set_source(&chat->templates[CHAT_DEFAULT], without_mark((struct span){source, length}));
    return finish_given(chat, out, err);
}

bool chat_from_json(const char *text, size_t length, const struct chat *base, struct chat **out,
                    struct error *err)
{
    json_t *file = json_parse(text, length, "the file", err);
    if (!file)
        return false;
    struct chat *chat = chat_new(base);
    take_configured_templates(chat, json_field(file, "chat_template"));
    json_decref(file);
    if (chat->templates[CHAT_DEFAULT].present)
        return finish_given(chat, out, err);
    chat_free(chat);
    return fail(err, ERR_INVALID,
                "the file has no chat_template that is a string or lists a default");
}

void chat_free(struct chat *chat)
{
    if (!chat)
        return;
    for (size_t i = 0; i < CHAT_PURPOSES; i++) {
        buffer_free(&chat->templates[i].source);
        jinja_free(chat->templates[i].parsed);
    }
    json_decref(chat->special_tokens);
    free(chat);
}

bool chat_has_template(const struct chat *chat)
{
    return chat->templates[CHAT_DEFAULT].present || chat->templates[CHAT_TOOL_USE].present;
}

bool chat_has_blank_template(const struct chat *chat)
{
    return is_blank(&chat->templates[CHAT_DEFAULT]) || is_blank(&chat->templates[CHAT_TOOL_USE]);
}

const char *chat_template_source(const struct chat *chat)
{
    const struct chat_template *template = &chat->templates[CHAT_DEFAULT];
    return template->present ? buffer_text(&template->source) : NULL;
}

bool chat_template_mentions(const struct chat *chat, const char *text)
{
    for (size_t i = 0; i < CHAT_PURPOSES; i++)
        if (span_find(span_of_buffer(&chat->templates[i].source), 0, span_of(text)) != SIZE_MAX)
            return true;
    return false;
}

static const struct chat_template *template_for(const struct chat *chat, bool has_tools)
{
    bool for_tools = has_tools && chat->templates[CHAT_TOOL_USE].present;
    return &chat->templates[for_tools ? CHAT_TOOL_USE : CHAT_DEFAULT];
}

bool chat_knows_role(const struct chat *chat, bool has_tools, const char *role)
{
    struct span source = span_of_buffer(&template_for(chat, has_tools)->source);
    bool found = false;
    for (const char *quote = "'\""; *quote && !found; quote++) {
        char *quoted = xasprintf("%c%s%c", *quote, role, *quote);
        found = span_find(source, 0, span_of(quoted)) != SIZE_MAX;
        free(quoted);
    }
    return found;
}

bool chat_choose(const struct chat *chat, bool has_tools, const struct jinja **out,
                 struct error *err)
{
    const struct chat_template *template = template_for(chat, has_tools);
    if (!template->present)
        return fail(err, ERR_INVALID,
                    "the model has no chat template: use /v1/completions, or put a "
                    "chat_template.jinja beside its tokenizer");
    if (!template->parsed)
        *err = template->problem;
    *out = template->parsed;
    return template->parsed != NULL;
}

bool chat_check(const struct chat *chat, struct error *err)
{
    const struct jinja *parsed = NULL;
    return chat_choose(chat, false, &parsed, err) && chat_choose(chat, true, &parsed, err);
}

const char *chat_special_token(const struct chat *chat, const char *name)
{
    return json_string_value(json_object_get(chat->special_tokens, name));
}
