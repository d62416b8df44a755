/* The candidates for an operand follow from its placeholder in the command's usage, such as "NAME
 * [PROMPT...]". */
#include "tui/cli/complete.h"

#include <stdlib.h>

#include "base/cli/completion.h"
#include "base/memory.h"
#include "tui/cli/command.h"
#include "tui/client/reply.h"
#include "tui/commands/runners.h"

/* Completion blocks the user's shell, so it gives up on a silent daemon after this long. */
#define TIMEOUT_MS 2000

/* ---- What the daemon knows */

struct list {
    const char *path;
    const char *member; /* of the reply: an array of objects */
    const char *key;    /* of each object: the candidate */
};

static void offer_list(struct completion at, struct client *client, struct list list, json_t *query)
{
    struct error ignored;
    json_t *reply = client_get(client, list.path, query, &ignored);
    const json_t *items = json_object_get(reply, list.member), *item;
    size_t i;
    json_array_foreach (items, i, item)
        completion_offer(at, text_at(item, list.key), "");
    json_decref(reply);
}

static void offer_names(struct completion at, struct client *client)
{
    char *glob = xasprintf("%.*s*", (int)strcspn(at.word, "*?[\\"), at.word);
    offer_list(at, client, (struct list){"/admin/adapters", "adapters", "name"},
               json_pack("{soss}", "glob", json_text(glob), "fields", "name"));
    free(glob);
}

static void offer_versions(struct completion at, struct client *client)
{
    at.kept = strcspn(at.word, "@") + 1;
    char *name = xmemdup(at.word, at.kept - 1);
    struct error ignored;
    json_t *reply =
        client_get(client, "/admin/adapter", json_pack("{so}", "name", json_text(name)), &ignored);
    const json_t *versions = json_object_get(reply, "versions"), *version;
    size_t i;
    json_array_foreach (versions, i, version) {
        char *number = xasprintf("%lld", integer_at(version, "version"));
        bool live = integer_at(version, "version") == integer_at(reply, "version");
        completion_offer(at, number, live ? "live" : "");
        free(number);
    }
    json_decref(reply);
    free(name);
}

static void offer_known(struct completion at, const struct invocation *invocation,
                        const char *placeholder)
{
    struct client *client = client_open(&invocation->address);
    client_set_timeout(client, TIMEOUT_MS);
    bool takes_name = strstr(placeholder, "NAME") || strstr(placeholder, "GLOB");
    if (strcmp(placeholder, "ID") == 0)
        offer_list(at, client, (struct list){"/admin/requests", "requests", "id"}, NULL);
    else if (strcmp(placeholder, "KEY") == 0 || (takes_name && invocation->command->run == run_key))
        offer_list(at, client, (struct list){"/admin/keys", "keys", "name"}, NULL);
    else if (takes_name)
        (strchr(at.word, '@') ? offer_versions : offer_names)(at, client);
    client_close(client);
}

/* ---- What the tables know */

/* The usage's placeholder for the next operand, or "" if the command takes no more. The caller
 * frees it. */
static char *next_placeholder(const struct invocation *invocation)
{
    const struct command *command = invocation->command;
    const char *usage = invocation->operand_count < command->most ? command->operands : "";
    for (size_t i = 0; i < invocation->operand_count && strchr(usage, ' '); i++)
        usage = strchr(usage, ' ') + 1;
    return xmemdup(usage, strcspn(usage, " "));
}

static void offer_operands(struct completion at, const struct invocation *invocation)
{
    char *placeholder =
        invocation->options[OPTION_RECURSIVE] ? xstrdup("DIR") : next_placeholder(invocation);
    if (strcmp(placeholder, "SETTING") == 0)
        completion_offer(at, FRACTION_SETTING, "");
    completion_offer_values(at, placeholder);
    offer_known(at, invocation, placeholder);
    free(placeholder);
}

static void offer_options(struct completion at, const struct command *command)
{
    for (enum option option = 0; option < OPTION_COUNT; option++)
        if (option <= OPTION_HELP || (command && command->options >> option & 1))
            completion_offer_option(at, option_rows[option].name, option_rows[option].help);
}

/* The row for "--name", "--name=value" or "-n", if it takes a value. */
static const struct option_row *row_with_value(const char *word)
{
    size_t length = strcspn(word, "=");
    for (const struct option_row *row = option_rows; row < option_rows + OPTION_COUNT; row++) {
        bool is_long = length == strlen(row->name) + 2 && strncmp(word, "--", 2) == 0 &&
                       strncmp(word + 2, row->name, length - 2) == 0;
        bool is_short = length == 2 && word[0] == '-' && word[1] == row->letter;
        if ((is_long || is_short) && row->kind != VALUE_NONE)
            return row;
    }
    return NULL;
}

void complete_command_line(char **words, size_t count)
{
    struct completion at = {.word = words[count - 1]};
    words[count - 1] = NULL;
    bool more_options = true;
    for (char **word = words; *word; word++)
        more_options = more_options && strcmp(*word, "--") != 0;

    const struct option_row *row = NULL;
    if (more_options && count > 1 && !strchr(words[count - 2], '='))
        row = row_with_value(words[count - 2]);
    if (more_options && !row && strchr(at.word, '=') && (row = row_with_value(at.word)))
        at.kept = strcspn(at.word, "=") + 1;
    if (row) {
        completion_offer_values(at, row->value_name);
        if (row != &option_rows[OPTION_KEY])
            return;
        if (!at.kept)
            words[count - 2] = NULL; /* It has no value yet. */
    }

    /* Parsing fails on an unfinished line, but still tells us the command and the daemon's
     * address. */
    struct invocation invocation;
    struct error ignored;
    invocation_parse(words, &invocation, &ignored);
    if (row)
        offer_known(at, &invocation, "KEY");
    else if (more_options && *at.word == '-')
        offer_options(at, invocation.command);
    else if (invocation.command)
        offer_operands(at, &invocation);
    else
        for (size_t i = 0; i < command_count; i++)
            completion_offer(at, commands[i].name, commands[i].summary);
    invocation_free(&invocation);
}
