#include "app/options/options.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "app/options/config_file.h"
#include "app/options/foreign/flags.h"
#include "app/options/origins.h"
#include "app/options/table.h"
#include "base/cli/arguments.h"
#include "base/cli/suggestion.h"
#include "base/files/file.h"
#include "base/memory.h"
#include "base/os/environment.h"
#include "base/size.h"
#include "base/text/cstring.h"

static void *member_of(struct options *options, const struct option_row *row)
{
    return (char *)options + row->offset;
}

static bool row_is_given(const struct options *options, size_t index)
{
    return options->given[index / 64] >> index % 64 & 1;
}

bool options_given(const struct options *options, const void *member)
{
    for (size_t i = 0; i < option_row_count; i++)
        if ((const char *)options + option_rows[i].offset == member)
            return row_is_given(options, i);
    return false;
}

/* ---- Values */

static bool parse_choice(const char *choices, const char *text, uint32_t *out, struct error *err)
{
    const char *word = choices;
    for (uint32_t index = 0; *word; index++) {
        size_t length = strcspn(word, "|");
        if (length == strlen(text) && strncasecmp(word, text, length) == 0) {
            *out = index;
            return true;
        }
        word += length + (word[length] == '|');
    }
    return fail(err, ERR_INVALID, "'%s' is not one of %s", text, choices);
}

static bool parse_number(const struct option_row *row, const char *text, double *out,
                         struct error *err)
{
    char *end;
    bool whole = row->kind == OPTION_COUNT;
    *out = strtod(text, &end);
    if (*end || !(*out >= row->lowest && *out <= row->highest) || (whole && *out != floor(*out)))
        return fail(err, ERR_INVALID, "'%s' is not a %s from %.10g to %.10g", text,
                    whole ? "whole number" : "number", row->lowest, row->highest);
    return true;
}

static bool parse_size(const struct option_row *row, const char *text, uint64_t *out,
                       struct error *err)
{
    if (!size_parse(text, out, err))
        return false;
    if ((double)*out < row->lowest || (double)*out > row->highest)
        return fail(err, ERR_INVALID, "'%s' is not a size from %s to %s", text,
                    size_text(row->lowest).text, size_text(row->highest).text);
    return true;
}

static bool parse_value(const struct option_row *row, const char *text, void *member,
                        struct error *err)
{
    if (!*text)
        return fail(err, ERR_INVALID, "the value is empty");
    uint32_t choice;
    double number;
    struct text_list *list = member;
    switch (row->kind) {
    case OPTION_SWITCH:
        if (!parse_choice("false|true|0|1|no|yes", text, &choice, err))
            return false;
        *(bool *)member = choice % 2;
        return true;
    case OPTION_TEXT:
        free(*(char **)member);
        *(char **)member = xstrdup(text);
        return true;
    case OPTION_LIST:
    case OPTION_TEXTS:
        text_list_add(list, "%s", text);
        return true;
    case OPTION_CHOICE:
        return parse_choice(row->operand, text, member, err);
    case OPTION_COUNT:
        if (!parse_number(row, text, &number, err))
            return false;
        *(uint32_t *)member = (uint32_t)number;
        return true;
    case OPTION_NUMBER:
        return parse_number(row, text, member, err);
    case OPTION_SIZE:
        return parse_size(row, text, member, err);
    }
    return false;
}

static bool give(struct options *options, const struct option_row *row, const char *text,
                 struct error *err)
{
    size_t index = row - option_rows;
    options->given[index / 64] |= (uint64_t)1 << index % 64;
    return parse_value(row, text, member_of(options, row), err);
}

/* ---- The command line */

static const struct option_row *find_row(const char *name, struct error *err)
{
    struct suggestion nearest = suggestion_for(name);
    for (size_t i = 0; i < option_row_count; i++) {
        if (strcmp(option_rows[i].name, name) == 0)
            return &option_rows[i];
        suggestion_consider(&nearest, option_rows[i].name);
    }
    if (nearest.best)
        error_set(err, ERR_INVALID, "", "unknown option --%s; did you mean --%s?", name,
                  nearest.best);
    else
        error_set(err, ERR_INVALID, "", "unknown option --%s", name);
    return NULL;
}

static bool read_option(struct options *options, const struct argument *argument,
                        struct arguments *walk, struct error *err)
{
    if (!argument->is_option)
        return fail(err, ERR_INVALID, "unexpected argument '%s'; the model goes after --model",
                    argument->text);
    const char *name =
        strcmp(argument->text, "-h") == 0 ? "help" : text_after(argument->name, "--");
    if (!name)
        return fail(err, ERR_INVALID, "unknown option %s", argument->text);
    const struct option_row *row = find_row(name, err);
    if (!row)
        return false;
    if (row->plan_only && options->command != COMMAND_PLAN)
        return fail(err, ERR_INVALID, "--%s is only for `lorad plan`", row->name);

    const char *value = row->kind == OPTION_SWITCH && !argument->attached
                            ? "true"
                            : arguments_value(walk, argument, VALUE_IS_NO_LONG_OPTION);
    if (!value)
        return fail(err, ERR_INVALID, "--%s needs a value: %s", row->name, row->operand);
    if (row->kind == OPTION_TEXTS)
        text_list_free(member_of(options, row));
    bool ok = give(options, row, value, err);

    /* Only the first value may start with a dash, so that a mistyped flag never becomes a key. */
    while (ok && option_takes_several(row) && (value = arguments_take(walk, VALUE_IS_NO_OPTION)))
        ok = give(options, row, value, err);
    return ok || fail_context(err, "--%s", row->name);
}

static bool read_arguments(struct options *options, char **arguments, struct error *err)
{
    struct text_list native = {0};
    bool ok = foreign_translate(arguments, &native, &options->notices, err);
    struct argument argument;
    for (struct arguments walk = {.next = native.items}; ok && arguments_next(&walk, &argument);)
        ok = read_option(options, &argument, &walk, err);
    text_list_free(&native);
    return ok;
}

/* ---- The file */

static bool fails_alike(enum command command, char **arguments, const struct error *err)
{
    struct options scratch = {.command = command};
    struct error found;
    bool alike =
        !read_arguments(&scratch, arguments, &found) && strcmp(found.message, err->message) == 0;
    options_free(&scratch);
    return alike;
}

/* Flags are read together, so the setting at fault is the one that gives the same error alone. */
static bool blame_setting(enum command command, const struct config_file *config, struct error *err)
{
    if (config->setting_count == 0 || fails_alike(command, (char *[]){NULL}, err))
        return false;
    for (size_t i = 0; i < config->setting_count; i++) {
        const struct config_setting *setting = &config->settings[i];
        if (setting->arguments.count > 0 && fails_alike(command, setting->arguments.items, err))
            return fail_context(err, "%s", setting->place);
    }
    return false;
}

static bool read_file_and_arguments(struct options *options, char **arguments, struct error *err)
{
    struct config_file config;
    bool ok = config_file_expand(arguments, &config, &options->notices, err);
    if (ok && config.arguments.count > 0)
        arguments = config.arguments.items;
    ok = ok &&
         (read_arguments(options, arguments, err) || blame_setting(options->command, &config, err));
    config_file_free(&config);
    return ok;
}

/* ---- The environment and the defaults */

static bool give_words(struct options *options, const struct option_row *row, const char *text,
                       struct error *err)
{
    char *copy = xstrdup(text), *rest = copy;
    bool ok = true;
    for (char *word; ok && (word = strsep(&rest, " \t\n"));)
        ok = !*word || give(options, row, word, err);
    free(copy);
    return ok;
}

static bool fill_row(struct options *options, const struct option_row *row, struct error *err)
{
    struct option_variable own = option_variable(row);
    bool applies =
        !row->not_in_environment && (!row->plan_only || options->command == COMMAND_PLAN);
    const char *text = applies ? variable(own.name) : NULL;
    if (!text)
        return !row->fallback || parse_value(row, row->fallback, member_of(options, row), err);
    bool ok = (row->kind == OPTION_LIST ? give_words : give)(options, row, text, err);
    return ok || fail_context(err, "%s", own.name);
}

/* `path` in the folder that the variable names, or NULL. */
static char *below_variable(const char *name, const char *path)
{
    const char *folder = variable(name);
    return folder ? path_join(folder, path) : NULL;
}

static void derive_defaults(struct options *options)
{
    if (options->served_model_names.count == 0)
        text_list_add(&options->served_model_names, "%s", options->model);
    if (!options->socket)
        options->socket = below_variable("XDG_RUNTIME_DIR", "lorad.sock");
    if (!options->socket)
        options->socket = xstrdup("/run/lorad/lorad.sock");
    if (!options->state)
        options->state = below_variable("XDG_STATE_HOME", "lorad");
    if (!options->state)
        options->state = below_variable("HOME", ".local/state/lorad");
}

static bool check_lora_modules(const struct options *options, struct error *err)
{
    const struct text_list *list = &options->lora_modules;
    for (size_t i = 0; i < list->count; i++) {
        const char *item = list->items[i];
        size_t length = strcspn(item, "=");
        if (length == 0 || !item[length] || !item[length + 1])
            return fail(err, ERR_INVALID, "--lora-modules: '%s' is not NAME=SOURCE", item);
        for (size_t earlier = 0; earlier < i; earlier++)
            if (strncmp(list->items[earlier], item, length + 1) == 0)
                return fail(err, ERR_INVALID, "--lora-modules: the name '%.*s' is given twice",
                            (int)length, item);
    }
    return true;
}

/* Whoever gives one of these expects TLS, and must not get a plain port. */
static bool check_tls(const struct options *options, struct error *err)
{
    const struct tls_settings *tls = &options->tls;
    const char *dependent = tls->key_path        ? "--ssl-keyfile"
                            : tls->ciphers       ? "--ssl-ciphers"
                            : tls->follows_files ? "--enable-ssl-refresh"
                                                 : NULL;
    if (dependent && !tls->certificate_path)
        return fail(err, ERR_INVALID, "%s needs --ssl-certfile", dependent);
    return !tls->certificate_path || options->listen ||
           fail(err, ERR_INVALID, "--ssl-certfile needs --listen: the Unix socket has no TLS");
}

static bool settle_origins(struct options *options, struct error *err)
{
    if (!origins_normalize(&options->allowed_origins, err))
        return fail_context(err, "--allowed-origins");
    bool allows_all = text_list_has(&options->allowed_origins, "*");
    if (allows_all && options->api_keys.count == 0)
        text_list_add(&options->notices,
                      "--allowed-origins '*' without --api-key lets every web page use lorad, "
                      "through any browser that can reach it");
    if (options->allow_credentials && (allows_all || options->allowed_origins.count == 0))
        text_list_add(&options->notices,
                      "--allow-credentials counts only for origins that --allowed-origins names");
    return true;
}

static bool check_together(const struct options *options, struct error *err)
{
    if (options->no_auth && options->api_keys.count > 0)
        return fail(err, ERR_INVALID, "--no-auth contradicts --api-key; give one of them");
    if (options->admin_key && text_list_has(&options->api_keys, options->admin_key))
        return fail(err, ERR_INVALID, "--admin-key must differ from --api-key");
    if (options->metrics_key &&
        (text_list_has(&options->api_keys, options->metrics_key) ||
         (options->admin_key && strcmp(options->admin_key, options->metrics_key) == 0)))
        return fail(err, ERR_INVALID, "--metrics-key must differ from --api-key and --admin-key");
    if (options->root_path && (*options->root_path != '/' || strpbrk(options->root_path, "?# ")))
        return fail(err, ERR_INVALID, "--root-path: '%s' is not a path such as /llm",
                    options->root_path);
    if (options->command == COMMAND_SERVE && !options->state)
        return fail(err, ERR_INVALID, "--state is needed, since HOME is not set");
    return check_tls(options, err) && check_lora_modules(options, err);
}

bool options_parse(char **arguments, struct options *options, struct error *err)
{
    *options = (struct options){0};
    if (*arguments && strcmp(*arguments, "plan") == 0) {
        options->command = COMMAND_PLAN;
        arguments++;
    }
    if (!read_file_and_arguments(options, arguments, err))
        return false;
    if (options->help || options->version)
        return true;

    for (size_t i = 0; i < option_row_count; i++)
        if (!row_is_given(options, i) && !fill_row(options, &option_rows[i], err))
            return false;
    if (!options->model)
        return fail(err, ERR_INVALID, "--model is needed: a folder, or ORG/NAME on the hub");
    derive_defaults(options);
    return settle_origins(options, err) && check_together(options, err);
}

void options_free(struct options *options)
{
    for (size_t i = 0; i < option_row_count; i++) {
        void *member = member_of(options, &option_rows[i]);
        if (option_rows[i].kind == OPTION_TEXT)
            free(*(char **)member);
        if (option_takes_several(&option_rows[i]))
            text_list_free(member);
    }
    text_list_free(&options->notices);
}

/* ---- Help */

void options_print_help(FILE *out)
{
    fputs("lorad serves one base model with many LoRA adapters.\n\n"
          "Usage: lorad --model DIR|ORG/NAME[@REVISION] [options]\n"
          "       lorad plan --model ... [options]     print the memory plan and exit\n",
          out);
    for (size_t i = 0; i < option_row_count; i++) {
        const struct option_row *row = &option_rows[i];
        if (row->heading)
            fprintf(out, "\n%s\n", row->heading);
        fprintf(out, "  --%s%s%s\n      %s", row->name, *row->operand ? " " : "", row->operand,
                row->help);
        if (row->fallback)
            fprintf(out, " (default: %s)", row->fallback);
        fputc('\n', out);
    }
    fputs("\nSizes take K, M and G, as powers of 1024. An option can also be a variable:\n"
          "--pool-size is LORAD_POOL_SIZE. The command lines of vLLM and LoRAX work too.\n\n"
          "Examples\n"
          "  lorad --model HuggingFaceTB/SmolLM2-135M-Instruct --lora-modules sql=./sql\n"
          "  lorad --model ./llama --listen 0.0.0.0:8000 --api-key \"$KEY\"\n"
          "  lorad --config lorad.yaml --ssl-certfile site.pem --ssl-keyfile site.key\n"
          "  lorad plan --model Qwen/Qwen3-8B --device-memory 80G\n",
          out);
}
