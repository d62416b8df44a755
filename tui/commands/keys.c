/* keys.c - key add, key ls and key rm. */
#include "tui/cli/grid.h"
#include "tui/cli/output.h"
#include "tui/client/reply.h"
#include "tui/commands/runners.h"

/* Alone on standard output, so that a script can take it. */
static void print_secret(const json_t *key)
{
    print_notice("added the key %s for %s; its secret is shown only this once",
                 text_at(key, "name"), text_at(key, "adapters"));
    size_t i;
    const json_t *warning;
    json_array_foreach (json_object_get(key, "warnings"), i, warning)
        print_notice("warning: %s", json_string_value(warning));
    print_line("%s", text_at(key, "key"));
}

static void print_keys(const json_t *keys)
{
    if (json_array_size(keys) == 0) {
        print_line("There are no keys; `loractl key add NAME --adapters GLOB` makes one");
        return;
    }
    struct grid grid = grid_start("NAME|ADAPTERS|>LIMIT|>IN FLIGHT|?>REQUESTS|?>ADDED");
    size_t i;
    const json_t *key;
    json_array_foreach (keys, i, key) {
        grid_text(&grid, key, "name");
        grid_text(&grid, key, "adapters");
        grid_count(&grid, key, "max_concurrent");
        grid_count(&grid, key, "in_flight");
        grid_count(&grid, key, "requests");
        grid_age(&grid, key, "added_ms");
    }
    grid_finish(&grid);
}

static void print_removed(const json_t *key)
{
    print_line("Removed the key %s", text_at(key, "name"));
}

bool run_key(struct invocation *invocation, struct error *err)
{
    const char *action = operand(invocation, 0), *name = operand(invocation, 1);
    bool has_glob = invocation->options[OPTION_ADAPTERS];
    bool bare = !has_glob && !invocation->options[OPTION_MAX_CONCURRENT];
    struct client *client = invocation->client;
    if (strcmp(action, "ls") == 0 && !name && bare)
        return present_member(invocation, client_get(client, "/admin/keys", NULL, err), "keys",
                              print_keys);
    bool adds = strcmp(action, "add") == 0 && has_glob;
    if (!name || !(adds || (strcmp(action, "rm") == 0 && bare)))
        return fail_usage(
            invocation, err,
            "key takes add NAME --adapters GLOB [--max-concurrent N], ls, or rm NAME");
    json_t *reply = client_post(client, adds ? "/admin/keys" : "/admin/keys/remove",
                                arguments_of(invocation, "name", name), err);
    return present(invocation, reply, adds ? print_secret : print_removed);
}
