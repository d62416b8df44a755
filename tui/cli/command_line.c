/* command_line.c - from the arguments to an invocation. Options may stand anywhere before "--". */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/cli/arguments.h"
#include "base/cli/suggestion.h"
#include "base/memory.h"
#include "base/os/environment.h"
#include "base/text/utf8.h"
#include "tui/cli/command.h"

bool parse_number(const char *text, double *out)
{
    char *end;
    *out = strtod(text, &end);
    return *text && !*end && isfinite(*out);
}

/* ---- Options */

static bool find_option(const char *argument, enum option *out, struct error *err)
{
    bool is_long = argument[1] == '-';
    const char *name = argument + 1 + is_long;
    struct suggestion suggestion = suggestion_for(name);
    for (*out = 0; *out < OPTION_COUNT; ++*out) {
        const struct option_row *row = &option_rows[*out];
        if (is_long ? strcmp(row->name, name) == 0 : *name && *name == row->letter && !name[1])
            break;
        suggestion_consider(&suggestion, row->name);
    }
    bool found = *out < OPTION_COUNT;
    if (!found && is_long && suggestion.best)
        error_set(err, ERR_INVALID, "", "there is no option --%s; did you mean --%s?", name,
                  suggestion.best);
    else if (!found)
        error_set(err, ERR_INVALID, "", "there is no option %s%s", is_long ? "--" : "-", name);
    return found;
}

static bool store_value(const struct option_row *row, const char *text, json_t **slot,
                        struct error *err)
{
    double number = 0;
    if (row->kind == VALUE_NUMBER && !parse_number(text, &number))
        return fail(err, ERR_INVALID, "--%s takes a number, not '%s'", row->name, text);
    if (row->kind == VALUE_TEXTS) {
        *slot = *slot ? *slot : json_array();
        json_array_append_new(*slot, json_text(text));
        return true;
    }
    json_decref(*slot);
    *slot = row->kind == VALUE_NUMBER ? json_real(number) : json_string_nocheck(text);
    return true;
}

static bool read_option(const struct argument *argument, struct arguments *walk,
                        struct invocation *invocation, struct error *err)
{
    enum option option;
    if (!find_option(argument->name, &option, err))
        return false;
    const struct option_row *row = &option_rows[option];
    if (row->kind == VALUE_NONE) {
        invocation->options[option] = json_true();
        return !argument->attached || fail(err, ERR_INVALID, "--%s takes no value", row->name);
    }
    const char *text = arguments_value(walk, argument, VALUE_IS_ANYTHING);
    if (!text)
        return fail(err, ERR_INVALID, "--%s needs a value: %s", row->name, row->value_name);
    if (row->key && !utf8_is_valid(text, strlen(text)))
        return fail(err, ERR_INVALID, "the value of --%s must be UTF-8", row->name);
    return store_value(row, text, &invocation->options[option], err);
}

/* ---- The command */

static bool find_command(const char *name, struct invocation *invocation, struct error *err)
{
    struct suggestion suggestion = suggestion_for(name);
    for (size_t i = 0; i < command_count; i++) {
        if (strcmp(commands[i].name, name) == 0) {
            invocation->command = &commands[i];
            return true;
        }
        suggestion_consider(&suggestion, commands[i].name);
    }
    if (strcmp(name, "restore") == 0)
        return fail(err, ERR_INVALID,
                    "to restore a backup, stop lorad and start it with a copy of the backup's "
                    "folder as --state");
    if (suggestion.best)
        return fail(err, ERR_INVALID, "there is no command '%s'; did you mean '%s'?", name,
                    suggestion.best);
    return fail(err, ERR_INVALID, "there is no command '%s'", name);
}

static bool read_word(char *word, struct invocation *invocation, struct error *err)
{
    if (invocation->command)
        invocation->operands[invocation->operand_count++] = word;
    else if (strcmp(word, "help") == 0)
        invocation->options[OPTION_HELP] = json_true();
    else
        return find_command(word, invocation, err);
    return true;
}

static bool check_use(const struct invocation *invocation, struct error *err)
{
    const struct command *command = invocation->command;
    if (invocation->options[OPTION_HELP] || invocation->options[OPTION_VERSION])
        return true;
    if (!command)
        return fail(err, ERR_INVALID, "name a command, such as status or ls");
    for (enum option option = OPTION_HELP + 1; option < OPTION_COUNT; option++)
        if (invocation->options[option] && !(command->options >> option & 1))
            return fail(err, ERR_INVALID, "%s has no option --%s", command->name,
                        option_rows[option].name);
    if (invocation->operand_count < command->fewest || invocation->operand_count > command->most)
        return fail(err, ERR_INVALID, "%s takes %s", command->name,
                    *command->operands ? command->operands : "no operands");
    if (invocation->options[OPTION_SOCKET] && invocation->options[OPTION_URL])
        return fail(err, ERR_INVALID, "give --socket or --url, not both");
    return true;
}

static struct address address_of(const struct invocation *invocation)
{
    struct address address = {
        .socket = json_string_value(invocation->options[OPTION_SOCKET]),
        .url = json_string_value(invocation->options[OPTION_URL]),
        .key = json_string_value(invocation->options[OPTION_ADMIN_KEY]),
        .ca_file = json_string_value(invocation->options[OPTION_CACERT]),
    };
    if (!address.socket && !address.url)
        address.socket = variable("LORAD_SOCKET");
    if (!address.socket && !address.url)
        address.url = variable("LORAD_URL");
    if (!address.key)
        address.key = variable("LORAD_ADMIN_KEY");
    if (!address.ca_file)
        address.ca_file = variable("LORAD_CACERT");
    return address;
}

bool invocation_parse(char **arguments, struct invocation *out, struct error *err)
{
    size_t count = 0;
    while (arguments[count])
        count++;
    *out =
        (struct invocation){.operands = xcalloc(count + 1, sizeof *out->operands), .misused = true};
    struct argument argument;
    for (struct arguments walk = {.next = arguments}; arguments_next(&walk, &argument);)
        if (!(argument.is_option ? read_option(&argument, &walk, out, err)
                                 : read_word(argument.text, out, err)))
            return false;
    out->address = address_of(out);
    out->misused = !check_use(out, err);
    return !out->misused;
}

void invocation_free(struct invocation *invocation)
{
    for (enum option option = 0; option < OPTION_COUNT; option++)
        json_decref(invocation->options[option]);
    free(invocation->operands);
}
