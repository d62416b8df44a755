/* keys.c - key add, set, ls and rm. */
#include "tui/cli/grid.h"
#include "tui/cli/output.h"
#include "tui/client/reply.h"
#include "tui/commands/runners.h"

static void print_warnings(const json_t *key)
{
    size_t i;
    const json_t *warning;
    json_array_foreach (json_object_get(key, "warnings"), i, warning)
        print_notice("warning: %s", json_string_value(warning));
}

/* Alone on standard output, so that a script can take it. */
static void print_secret(const json_t *key)
{
    print_notice("added the key %s for %s; its secret is shown only this once",
                 text_at(key, "name"), text_at(key, "adapters"));
    print_warnings(key);
    print_line("%s", text_at(key, "key"));
}

static void print_keys(const json_t *keys)
{
    if (json_array_size(keys) == 0) {
        print_line("There are no keys; `loractl key add NAME --adapters GLOB` makes one");
        return;
    }
    struct grid grid = grid_start("NAME|ADAPTERS|>LIMIT|>IN FLIGHT|?>REQUESTS|?>ADDED|>TOKENS/MIN");
    size_t i;
    const json_t *key;
    json_array_foreach (keys, i, key) {
        grid_text(&grid, key, "name");
        grid_text(&grid, key, "adapters");
        grid_count(&grid, key, "max_concurrent");
        grid_count(&grid, key, "in_flight");
        grid_count(&grid, key, "requests");
        grid_age(&grid, key, "added_ms");
        grid_count(&grid, key, "tokens_per_minute");
    }
    grid_finish(&grid);
}

static void print_removed(const json_t *key)
{
    print_line("Removed the key %s", text_at(key, "name"));
}

static void print_changed(const json_t *key)
{
    print_warnings(key);
    json_t *keys = json_pack("[O]", key);
    print_keys(keys);
    json_decref(keys);
}

static bool post_key(struct invocation *invocation, const char *route,
                     void (*print)(const json_t *key), struct error *err)
{
    json_t *arguments = arguments_of(invocation, "name", operand(invocation, 1));
    return present(invocation, client_post(invocation->client, route, arguments, err), print);
}

bool run_key(struct invocation *invocation, struct error *err)
{
    const char *action = operand(invocation, 0), *name = operand(invocation, 1);
    bool has_glob = invocation->options[OPTION_ADAPTERS];
    bool bare = !has_glob && !invocation->options[OPTION_MAX_CONCURRENT] &&
                !invocation->options[OPTION_TOKENS_PER_MINUTE];
    if (strcmp(action, "ls") == 0 && !name && bare)
        return present_member(invocation, client_get(invocation->client, "/admin/keys", NULL, err),
                              "keys", print_keys);
    if (strcmp(action, "add") == 0 && name && has_glob)
        return post_key(invocation, "/admin/keys", print_secret, err);
    if (strcmp(action, "set") == 0 && name && !bare)
        return post_key(invocation, "/admin/keys/change", print_changed, err);
    if (strcmp(action, "rm") == 0 && name && bare)
        return post_key(invocation, "/admin/keys/remove", print_removed, err);
    return fail_usage(invocation, err,
                      "key takes add NAME --adapters GLOB and any limits, set NAME and what to "
                      "change, ls, or rm NAME");
}
