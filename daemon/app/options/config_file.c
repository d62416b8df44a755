#include "app/options/config_file.h"

#include <stdlib.h>
#include <string.h>

#include "app/options/foreign/flags.h"
#include "app/options/table.h"
#include "app/options/yaml_file.h"
#include "base/cli/arguments.h"
#include "base/memory.h"
#include "base/os/environment.h"
#include "base/text/cstring.h"

struct expansion {
    const char *path;
    struct text_list given; /* the command line's flags, by their usual names */
    struct config_file *config;
    struct text_list *notices;
};

/* ---- Names */

static const struct option_row *row_named(const char *flag)
{
    for (size_t i = 0; i < option_row_count; i++)
        if (text_starts_with(flag, "--") && strcmp(option_rows[i].name, flag + 2) == 0)
            return &option_rows[i];
    return NULL;
}

/* "--max-loras" for the key max_loras. The caller frees it. */
static char *flag_of(const char *key)
{
    char *flag = xasprintf("%s%s", *key == '-' ? "" : "--", key);
    for (char *letter = flag; (letter = strchr(letter, '_'));)
        *letter = '-';
    return flag;
}

/* One name for the flags that set the same thing, where the later would not win by itself. */
static const char *usual_name(const char *flag)
{
    static const char *const synonyms[][2] = {
        {"--model-id", "--model"}, {"--tensor-parallel-size", "--num-shard"},
        {"-tp", "--num-shard"},    {"-pp", "--pipeline-parallel-size"},
        {"--uds", "--socket"},     {"-q", "--quantize"},
        {"--hostname", "--host"},  {"--quantization", "--quantize"},
        {"-p", "--port"},          {"--cors-allow-origin", "--allowed-origins"},
    };
    for (size_t i = 0; i < COUNT_OF(synonyms); i++)
        if (strcmp(flag, synonyms[i][0]) == 0)
            flag = synonyms[i][1];
    return text_starts_with(flag, "--no-") ? flag + strlen("--no-") : flag + strspn(flag, "-");
}

/* ---- One setting */

/* A nested value becomes JSON. The caller frees it. */
static char *text_of(const json_t *value)
{
    struct buffer text = {0};
    if (json_is_string(value))
        return xstrdup(json_string_value(value));
    json_append(&text, value);
    return buffer_take(&text);
}

/* As in vLLM, false leaves alone a flag that is no switch. */
static void add_truth(struct text_list *out, const char *flag, bool truth)
{
    const struct option_row *row = row_named(flag);
    if (row && text_ends_with(row->operand, "on|off"))
        text_list_add(out, "%s=%s", flag, truth ? "on" : "off");
    else if (row ? row->kind == OPTION_SWITCH : foreign_takes_truth(flag))
        text_list_add(out, "%s=%s", flag, truth ? "true" : "false");
    else if (truth)
        text_list_add(out, "%s", flag);
}

static bool add_items(struct text_list *out, const char *flag, const json_t *items,
                      struct error *err)
{
    for (size_t i = 0; i < json_array_size(items); i++) {
        const json_t *item = json_array_get(items, i);
        if (json_is_null(item) || json_is_boolean(item))
            return fail(err, ERR_INVALID, "%s: item %zu is empty, or needs quotes", flag, i + 1);
        char *text = text_of(item);
        bool is_like_flag = i > 0 && *text == '-';
        if (i == 0)
            text_list_add(out, "%s=%s", flag, text);
        else
            text_list_add(out, "%s", text);
        free(text);
        if (is_like_flag)
            return fail(err, ERR_INVALID, "%s: only the first item may start with a dash", flag);
    }
    return true;
}

/* --host or --port on the command line replaces only its half of the file's address. */
static bool add_half_of_address(const struct expansion *expansion, struct text_list *out,
                                const char *flag, const char *address)
{
    const char *colon = strrchr(address, ':');
    if (strcmp(flag, "--listen") != 0 || !colon ||
        (!text_list_has(&expansion->given, "host") && !text_list_has(&expansion->given, "port")))
        return false;
    text_list_add(out, "--host=%.*s", (int)(colon - address), address);
    text_list_add(out, "--port=%s", colon + 1);
    return true;
}

/* A template that was never filled in would otherwise make "${KEY}" a key that anyone can guess. */
static bool is_placeholder(const json_t *value)
{
    const char *text = json_string_value(value);
    return text && text_starts_with(text, "${") && text_ends_with(text, "}");
}

static bool has_placeholder(const json_t *value)
{
    bool found = is_placeholder(value);
    for (size_t i = 0; i < json_array_size(value); i++)
        found = found || is_placeholder(json_array_get(value, i));
    return found;
}

static bool add_value(const struct expansion *expansion, struct text_list *out, const char *flag,
                      const json_t *value, struct error *err)
{
    const struct option_row *row = row_named(flag);
    if (!flag[strspn(flag, "-")] || strpbrk(flag, "= "))
        return fail(err, ERR_INVALID, "settings are lines of the form 'name: value'");
    if (row && (row->not_in_environment || strcmp(flag, "--config") == 0))
        return fail(err, ERR_INVALID, "%s is only for the command line", flag);
    if (row && !option_takes_several(row) && json_array_size(value) > 1)
        return fail(err, ERR_INVALID, "%s takes one value, and not a list", flag);
    if (has_placeholder(value))
        return fail(err, ERR_INVALID,
                    "%s: ${NAME} is not expanded here; write the value, or leave the line out and "
                    "set a LORAD_* variable",
                    flag);
    if (json_is_array(value))
        return add_items(out, flag, value, err);
    if (json_is_boolean(value)) {
        add_truth(out, flag, json_is_true(value));
        return true;
    }
    char *text = text_of(value);
    bool is_unset = json_is_null(value) || strcmp(text, "None") == 0;
    if (!is_unset && !add_half_of_address(expansion, out, flag, text))
        text_list_add(out, "%s=%s", flag, text);
    free(text);
    return true;
}

/* Neither of these stops vLLM, and both are easy to miss. */
static void note_what_loses(const struct expansion *expansion, const char *place, const char *flag,
                            const json_t *lines)
{
    const struct option_row *row = row_named(flag);
    if (json_array_size(lines) > 1)
        text_list_add(expansion->notices, "%s: %s replaces the one on line %lld", place, flag + 2,
                      json_integer_value(json_array_get(lines, 0)));
    if (row && variable(option_variable(row).name))
        text_list_add(expansion->notices, "%s: %s is used, and %s is not", place, row->name,
                      option_variable(row).name);
}

static bool add_setting(const struct expansion *expansion, const char *flag, const json_t *value,
                        const json_t *lines, struct error *err)
{
    struct config_file *config = expansion->config;
    struct config_setting *setting = &config->settings[config->setting_count++];
    const json_t *line = json_array_get(lines, json_array_size(lines) - 1);
    setting->place = line ? xasprintf("%s, line %lld", expansion->path, json_integer_value(line))
                          : xstrdup(expansion->path);
    if (!add_value(expansion, &setting->arguments, flag, value, err))
        return fail_context(err, "%s", setting->place);
    for (size_t i = 0; i < setting->arguments.count; i++)
        text_list_add(&config->arguments, "%s", setting->arguments.items[i]);
    if (setting->arguments.count > 0)
        note_what_loses(expansion, setting->place, flag, lines);
    return true;
}

/* ---- The file */

static bool add_settings(const struct expansion *expansion, struct error *err)
{
    struct yaml_file file;
    struct config_file *config = expansion->config;
    bool ok = yaml_file_read(expansion->path, &file, err) || fail_context(err, "--config");
    config->settings = xcalloc(json_object_size(file.settings) + 1, sizeof *config->settings);
    const char *key;
    json_t *value;
    json_object_foreach (file.settings, key, value) {
        char *flag = flag_of(key);
        if (ok && !text_list_has(&expansion->given, usual_name(flag)))
            ok = add_setting(expansion, flag, value, json_object_get(file.lines, key), err);
        free(flag);
    }
    yaml_file_free(&file);

    /* This ends the file's last list, which a stray argument would otherwise join. */
    text_list_add(&config->arguments, "--config=%s", expansion->path);
    return ok;
}

static bool survey(char **arguments, struct expansion *expansion, struct error *err)
{
    struct argument argument;
    for (struct arguments walk = {.next = arguments}; arguments_next(&walk, &argument);) {
        if (!argument.is_option)
            continue;
        if (strcmp(argument.name, "--config") == 0) {
            if (text_list_has(&expansion->given, "config"))
                return fail(err, ERR_INVALID, "--config: only one file can be given");
            expansion->path = arguments_value(&walk, &argument, VALUE_IS_NO_LONG_OPTION);
        }
        char *flag = flag_of(argument.name);
        text_list_add(&expansion->given, "%s", usual_name(flag));
        free(flag);
    }
    return true;
}

bool config_file_expand(char **arguments, struct config_file *out, struct text_list *notices,
                        struct error *err)
{
    *out = (struct config_file){0};
    struct expansion expansion = {variable("LORAD_CONFIG"), .config = out, .notices = notices};
    struct arguments walk = {.next = arguments};
    if (*arguments && strcmp(*arguments, "serve") == 0) {
        text_list_add(&out->arguments, "%s", *walk.next++);
        const char *model = arguments_take(&walk, VALUE_IS_NO_OPTION);
        if (model) {
            text_list_add(&out->arguments, "%s", model);
            text_list_add(&expansion.given, "model");
        }
    }
    bool ok = survey(walk.next, &expansion, err);
    bool only_prints = text_list_has(&expansion.given, "help") ||
                       text_list_has(&expansion.given, "h") ||
                       text_list_has(&expansion.given, "version");
    if (ok && expansion.path && *expansion.path && !only_prints)
        ok = add_settings(&expansion, err);
    while (*walk.next)
        text_list_add(&out->arguments, "%s", *walk.next++);
    text_list_free(&expansion.given);
    return ok;
}

void config_file_free(struct config_file *config)
{
    for (size_t i = 0; i < config->setting_count; i++) {
        free(config->settings[i].place);
        text_list_free(&config->settings[i].arguments);
    }
    free(config->settings);
    text_list_free(&config->arguments);
}
