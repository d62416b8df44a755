/* memory.c - the commands that move adapters between tiers, and the ceiling on them. */
#include "base/size.h"
#include "tui/cli/grid.h"
#include "tui/cli/output.h"
#include "tui/client/reply.h"
#include "tui/commands/runners.h"

static void print_tiers(const json_t *adapters, const char *note)
{
    struct grid grid = grid_start("|>||");
    size_t i;
    const json_t *adapter;
    json_array_foreach (adapters, i, adapter) {
        grid_add(&grid, "%s@%lld", text_at(adapter, "name"), integer_at(adapter, "version"));
        grid_size(&grid, adapter, "bytes");
        grid_add(&grid, "on %s", text_at(adapter, "tier"));
        if (json_field(adapter, "kept_by"))
            grid_add(&grid, "stayed: pinned as %s", text_at(adapter, "kept_by"));
        else
            grid_add(&grid, "%s", note);
    }
    grid_finish(&grid);
}

static void print_moved(const json_t *adapters)
{
    print_tiers(adapters, "");
}

static void print_pinned(const json_t *adapters)
{
    print_tiers(adapters, "pinned");
}

static void print_unpinned(const json_t *adapters)
{
    print_tiers(adapters, "not pinned");
}

static bool move(const struct invocation *invocation, const char *path,
                 void (*print)(const json_t *adapters), struct error *err)
{
    json_t *body = arguments_of(invocation, NULL, NULL);
    json_object_set_new(body, "names", operands_json(invocation, 0));
    return present_member(invocation, client_post(invocation->client, path, body, err), "adapters",
                          print);
}

bool run_preload(struct invocation *invocation, struct error *err)
{
    return move(invocation, "/admin/preload", print_moved, err);
}

bool run_evict(struct invocation *invocation, struct error *err)
{
    const char *to = json_string_value(invocation->options[OPTION_TO]);
    if (to && strcmp(to, "host") != 0 && strcmp(to, "disk") != 0)
        return fail_usage(invocation, err, "--to takes host or disk, not '%s'", to);
    return move(invocation, "/admin/evict", print_moved, err);
}

bool run_pin(struct invocation *invocation, struct error *err)
{
    return move(invocation, "/admin/pin", print_pinned, err);
}

bool run_unpin(struct invocation *invocation, struct error *err)
{
    return move(invocation, "/admin/unpin", print_unpinned, err);
}

/* ---- The fraction */

static void warn_of_unfit(const json_t *unfit)
{
    const json_t *first = json_object_get(unfit, "first"), *name;
    long long unnamed = integer_at(unfit, "versions") - (long long)json_array_size(first);
    struct buffer names = {0};
    size_t i;
    json_array_foreach (first, i, name)
        buffer_printf(&names, "%s%s", i ? ", " : "", json_string_value(name));
    if (unnamed)
        buffer_printf(&names, " and %lld more", unnamed);
    if (names.length)
        print_notice("warning: this fraction leaves no room for %s, whose requests are refused",
                     buffer_text(&names));
    buffer_free(&names);
}

static void print_fraction(const json_t *reply)
{
    print_line(
        "A fraction of %g gives adapters up to %s of the %s pool; they take %s, with %s pinned",
        number_at(reply, "value"), size_text(integer_at(reply, "ceiling")).text,
        size_text(integer_at(reply, "pool")).text, size_text(integer_at(reply, "adapters")).text,
        size_text(integer_at(reply, "pinned")).text);
    const json_t *evicts = json_object_get(reply, "evicts");
    if (integer_at(evicts, "adapters") && true_at(reply, "allowed"))
        print_line("Adapters it would evict: about %lld, %s; %lld of them in use",
                   integer_at(evicts, "adapters"), size_text(integer_at(evicts, "bytes")).text,
                   integer_at(evicts, "in_use"));
    if (true_at(reply, "allowed"))
        warn_of_unfit(json_object_get(reply, "unfit"));
}

bool run_set(struct invocation *invocation, struct error *err)
{
    double value;
    if (strcmp(operand(invocation, 0), FRACTION_SETTING) != 0)
        return fail_usage(invocation, err,
                          "there is no setting '%s'; did you mean '" FRACTION_SETTING "'?",
                          operand(invocation, 0));
    if (!parse_number(operand(invocation, 1), &value) || value < 0 || value > 1)
        return fail_usage(invocation, err, FRACTION_SETTING " is a number from 0 to 1, not '%s'",
                          operand(invocation, 1));

    bool dry_run = invocation->options[OPTION_DRY_RUN];
    json_t *arguments = dry_run ? json_object() : arguments_of(invocation, NULL, NULL);
    json_object_set_new(arguments, "value", json_real(value));
    json_t *reply =
        (dry_run ? client_get : client_post)(invocation->client, "/admin/fraction", arguments, err);
    bool allowed = true_at(reply, "allowed");
    return present(invocation, reply, print_fraction) &&
           (allowed ||
            fail(err, ERR_CONFLICT, "that is less than what is pinned; unpin an adapter first"));
}
