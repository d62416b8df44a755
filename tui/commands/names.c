/* names.c - the commands that move, remove, disable and rebase names. */
#include "tui/cli/output.h"
#include "tui/client/reply.h"
#include "tui/commands/runners.h"
#include "tui/eval/eval.h"

static bool change(const struct invocation *invocation, const char *path,
                   void (*print)(const json_t *reply), struct error *err)
{
    json_t *body = arguments_of(invocation, "name", operand(invocation, 0));
    return present(invocation, client_post(invocation->client, path, body, err), print);
}

void print_ended_canary(const json_t *reply)
{
    if (json_field(reply, "ended_canary"))
        print_line("Ended the canary %s@%lld", text_at(reply, "name"),
                   integer_at(reply, "ended_canary"));
}

static void print_live(const json_t *reply)
{
    const char *name = text_at(reply, "name");
    const json_t *canary = json_field(reply, "canary");
    long long live = integer_at(reply, "version");
    print_ended_canary(reply);
    if (true_at(reply, "restarted_canary"))
        print_notice("warning: the guard had ended this canary, so it starts afresh; `loractl "
                     "events` has the reason");
    if (canary)
        print_line("%s@%lld is the canary, with %g%% of requests%s; %s@%lld has the rest", name,
                   integer_at(canary, "version"), 100 * number_at(canary, "share"),
                   true_at(canary, "guard") ? " and a guard" : "", name, live);
    else if (json_field(reply, "previous"))
        print_line("%s@%lld is live; a rollback goes to %s@%lld", name, live, name,
                   integer_at(reply, "previous"));
    else if (live)
        print_line("%s@%lld is live", name, live);
    else
        print_line("%s has no live version", name);
}

bool run_promote(struct invocation *invocation, struct error *err)
{
    json_t *guard = invocation->options[OPTION_GUARD],
           *no_guard = invocation->options[OPTION_NO_GUARD];
    if (guard && no_guard)
        return fail_usage(invocation, err, "give --guard or --no-guard, not both");
    if ((guard || no_guard) && !invocation->options[OPTION_SHARE])
        return fail_usage(invocation, err, "a guard watches a canary, so give its --share too");
    json_t *body = arguments_of(invocation, "name", operand(invocation, 0)), *evidence;
    if (no_guard)
        json_object_set_new(body, "guard", json_false());
    if (!check_if_better(invocation, body, &evidence, err)) {
        json_decref(body);
        return false;
    }
    json_t *reply = client_post(invocation->client, "/admin/promote", body, err);
    json_object_update_new(reply, evidence);
    return present(invocation, reply, print_live);
}

bool run_rollback(struct invocation *invocation, struct error *err)
{
    return change(invocation, "/admin/rollback", print_live, err);
}

static void print_removed(const json_t *reply)
{
    const json_t *removed = json_object_get(reply, "removed");
    if (json_array_size(removed) == 1)
        print_line("Removed %s@%lld", text_at(reply, "name"),
                   json_integer_value(json_array_get(removed, 0)));
    else
        print_line("Removed %s and its %zu versions", text_at(reply, "name"),
                   json_array_size(removed));
    print_ended_canary(reply);
    if (true_at(reply, "was_term"))
        print_notice("warning: a stored merge was made from it. That goes on answering, but "
                     "`apply` can't make it again; `loractl backup` keeps it");
    if (true_at(reply, "returns_at_start"))
        print_line("It will return at the next start, as long as --lora-modules lists it");
}

bool run_rm(struct invocation *invocation, struct error *err)
{
    return change(invocation, "/admin/remove", print_removed, err);
}

static void print_served(const json_t *reply)
{
    print_line("%s %s", true_at(reply, "disabled") ? "Disabled" : "Enabled",
               text_at(reply, "name"));
}

bool run_disable(struct invocation *invocation, struct error *err)
{
    return change(invocation, "/admin/disable", print_served, err);
}

bool run_enable(struct invocation *invocation, struct error *err)
{
    return change(invocation, "/admin/enable", print_served, err);
}

static void print_rebased(const json_t *report)
{
    const json_t *rebased = json_object_get(report, "rebased"),
                 *failed = json_object_get(report, "failed"), *item;
    size_t i;
    json_array_foreach (rebased, i, item)
        print_line("Accepted %s for this base model", json_string_value(item));
    json_array_foreach (failed, i, item)
        print_notice("%s: %s", text_at(item, "adapter"), text_at(item, "error"));
    if (!json_array_size(rebased) && !json_array_size(failed))
        print_line("They all belong to this base model already");
}

bool run_rebase(struct invocation *invocation, struct error *err)
{
    json_t *body = arguments_of(invocation, "glob", operand(invocation, 0));
    json_t *report = client_post(invocation->client, "/admin/rebase", body, err);
    size_t failed = json_array_size(json_object_get(report, "failed"));
    return present(invocation, report, print_rebased) &&
           (!failed ||
            fail(err, ERR_CONFLICT,
                 "versions that don't fit this base model, and are not served: %zu", failed));
}
