/* plan.c - the steps that turn one manifest into another. It calls no daemon. */
#include <math.h>

#include "base/cstring.h"
#include "base/memory.h"
#include "base/name.h"
#include "tui/commands/manifest.h"
#include "tui/reply.h"

/* A number that has been through JSON's fifteen digits. */
#define SAME_NUMBER 1e-12

#define MERGE_PREFIX "merge:"

/* One name, as it is and as it should be. `present` is NULL for a new one. */
struct pair {
    const char *name;
    const json_t *present;
    const json_t *wanted;
};

struct plan {
    json_t *steps;
    long long stage;
    const char *base_name;
    bool prune;
};

/* Takes the references. */
static json_t *add_step(struct plan *plan, const char *name, json_t *action, const char *route,
                        json_t *arguments)
{
    json_t *step = json_pack("{s:o, s:s?, s:I, s:s*, s:o*}", "action", action, "adapter", name,
                             "stage", plan->stage, "route", route, "arguments", arguments);
    json_array_append_new(plan->steps, step);
    return step;
}

static json_t *add_obstacle(struct plan *plan, const char *name, json_t *action, json_t *error)
{
    json_t *step = add_step(plan, name, action, NULL, NULL);
    json_object_set_new(step, "error", error);
    return step;
}

static json_t *label(const char *name, long long number)
{
    return number ? json_sprintf("%s@%lld", name, number) : json_string(name);
}

static json_t *naming(const char *name, long long number)
{
    return json_pack("{s:o}", "name", label(name, number));
}

static bool turns(const struct pair *pair, const char *flag, bool to)
{
    return true_at(pair->wanted, flag) == to && true_at(pair->present, flag) != to;
}

/* ---- One name */

static bool is_merge(const json_t *version)
{
    return text_starts_with(text_at(version, "source"), MERGE_PREFIX);
}

static bool has_merge(const json_t *adapter)
{
    size_t i;
    const json_t *version;
    json_array_foreach (json_object_get(adapter, "versions"), i, version)
        if (is_merge(version))
            return true;
    return false;
}

json_t *manifest_import(const char *name, const json_t *version, char **source)
{
    const char *from = text_at(version, "source"), *commit = text_at(version, "commit");
    json_t *arguments = json_pack("{s:s, s:I, s:b, s:O*, s:O*}", "name", name, "version",
                                  integer_at(version, "version"), "promote", false, "digest",
                                  json_field(version, "digest"), "ignore_keys",
                                  json_field(version, "ignored_keys"));
    *source = NULL;
    if (is_merge(version))
        json_object_set_new(arguments, "merge", json_pack("[s]", from + strlen(MERGE_PREFIX)));
    else if (*commit)
        *source = xasprintf("%.*s@%s", (int)strcspn(from, "@"), from, commit);
    else
        *source = xstrdup(from);
    return arguments;
}

static void plan_versions(struct plan *plan, const struct pair *pair)
{
    size_t i;
    json_t *version;
    json_array_foreach (json_object_get(pair->wanted, "versions"), i, version) {
        long long number = integer_at(version, "version");
        const json_t *present = manifest_version(pair->present, number);
        const char *digest = text_at(version, "digest"), *like = text_at(version, "like");
        if (present && (!*digest || text_is(present, "digest", digest)))
            continue;
        json_t *step =
            add_step(plan, pair->name, json_sprintf("add %s@%lld", pair->name, number), NULL, NULL);
        json_object_set_new(step, "lacks", label(pair->name, number));
        if (!present)
            json_object_set(step, "import", version);
        else
            json_object_set_new(
                step, "error",
                json_sprintf("here that number stands for other content (sha256:%.12s) than %s%s, "
                             "and a number is never reused; give this version a new one",
                             text_at(present, "digest"), *like ? "on " : "in the file", like));
    }
}

/* True if it promotes, which also ends any canary. A "previous" of null asks for no rollback
 * target, and a missing one leaves it to the daemon. */
static bool plan_live(struct plan *plan, const struct pair *pair)
{
    const char *name = pair->name;
    long long live = integer_at(pair->wanted, "version"),
              previous = integer_at(pair->wanted, "previous");
    long long present_live = integer_at(pair->present, "version");
    bool sets_previous = json_object_get(pair->wanted, "previous") && previous != live;
    if (!live && present_live)
        add_obstacle(plan, name, json_sprintf("leave %s without a live version", name),
                     json_string("a name that has one keeps one; mark it disabled instead"));
    if (!live || (live == present_live &&
                  (!sets_previous || previous == integer_at(pair->present, "previous"))))
        return false;
    json_t *arguments = naming(name, live);
    json_object_set_new(arguments, "expected_version", json_integer(present_live));
    if (sets_previous && (previous || present_live))
        json_object_set_new(arguments, "previous", json_integer(previous));
    json_t *action = live != present_live ? json_sprintf("promote %s@%lld", name, live)
                     : previous ? json_sprintf("make %s@%lld the rollback", name, previous)
                                : json_sprintf("leave %s without a rollback", name);
    json_t *step = add_step(plan, name, action, "/admin/promote", arguments);
    if (live != present_live)
        json_object_set_new(step, "serves", label(name, live));
    return true;
}

static void plan_canary(struct plan *plan, const struct pair *pair, const json_t *present)
{
    const json_t *wanted = json_field(pair->wanted, "canary");
    double share = number_at(wanted, "share");
    if (integer_at(wanted, "version") == integer_at(present, "version") &&
        fabs(share - number_at(present, "share")) < SAME_NUMBER)
        return;
    long long number = integer_at(wanted ? wanted : present, "version");
    json_t *arguments = naming(pair->name, number);
    json_object_set_new(arguments, "share", json_real(share));
    json_t *step = add_step(
        plan, pair->name,
        wanted ? json_sprintf("send %g%% of requests to %s@%lld", 100 * share, pair->name, number)
               : json_sprintf("end the canary %s@%lld", pair->name, number),
        "/admin/promote", arguments);
    if (wanted)
        json_object_set_new(step, "serves", label(pair->name, number));
}

/* Whether the adapter suits the new base is a person's decision, so this is only reported. */
static void plan_rebase(struct plan *plan, const struct pair *pair)
{
    long long live = integer_at(pair->wanted, "version");
    if (true_at(pair->present, "needs_rebase") && !true_at(pair->wanted, "disabled") && live &&
        live == integer_at(pair->present, "version"))
        add_obstacle(
            plan, pair->name, json_sprintf("serve %s@%lld", pair->name, live),
            json_string("it was added for other base weights, and awaits `loractl rebase`"));
}

static void plan_pruning(struct plan *plan, const struct pair *pair)
{
    size_t i;
    const json_t *version;
    json_array_foreach (json_object_get(pair->present, "versions"), i, version) {
        long long number = integer_at(version, "version");
        if (!manifest_version(pair->wanted, number))
            add_step(plan, pair->name, json_sprintf("remove %s@%lld", pair->name, number),
                     "/admin/remove", naming(pair->name, number));
    }
}

/* A name to be disabled is so before its version moves, and one to be enabled only after. */
static void plan_name(struct plan *plan, const struct pair *pair)
{
    const char *name = pair->name;
    struct error refusal;
    plan->stage++;
    if (!name_check(name, plan->base_name, &refusal))
        add_obstacle(plan, name, json_sprintf("add %s", name), json_text(refusal.message));
    plan_versions(plan, pair);
    plan->stage++;
    if (turns(pair, "disabled", true))
        add_step(plan, name, json_sprintf("disable %s", name), "/admin/disable", naming(name, 0));
    bool promoted = plan_live(plan, pair);
    plan_canary(plan, pair, promoted ? NULL : json_field(pair->present, "canary"));
    if (turns(pair, "disabled", false))
        add_step(plan, name, json_sprintf("enable %s", name), "/admin/enable", naming(name, 0));
    if (plan->prune)
        plan_pruning(plan, pair);
    plan_rebase(plan, pair);
}

/* ---- The catalog */

static void plan_pins(struct plan *plan, json_t *present, json_t *wanted, bool pinned)
{
    const char *name;
    json_t *adapter;
    json_object_foreach (wanted, name, adapter)
        if (turns(&(struct pair){name, json_object_get(present, name), adapter}, "pinned", pinned))
            add_step(plan, name, json_sprintf("%s %s", pinned ? "pin" : "unpin", name),
                     pinned ? "/admin/pin" : "/admin/unpin", json_pack("{s:[s]}", "names", name));
}

static void add_fraction(struct plan *plan, double fraction)
{
    add_step(plan, NULL, json_sprintf("set adapter-memory-fraction %g", fraction),
             "/admin/fraction", json_pack("{s:f}", "value", fraction));
}

/* After a failure the name may be all that is left of one that was renamed or mistyped. */
static void add_removal(struct plan *plan, const char *name)
{
    json_t *step =
        add_step(plan, name, json_sprintf("remove %s", name), "/admin/remove", naming(name, 0));
    json_object_set_new(step, "unless_failed", json_true());
}

/* What makes room for pins comes before them, and what takes room away comes after. */
json_t *manifest_plan(const json_t *present, const json_t *wanted, bool prune)
{
    struct plan *plan = &(struct plan){json_array(), 0, text_at(present, "model"), prune};
    json_t *have = manifest_by_name(present), *want = manifest_by_name(wanted), *adapter;
    const char *name, *key = "adapter_memory_fraction";
    double fraction = number_at(wanted, key);
    double rise = json_field(wanted, key) ? fraction - number_at(present, key) : 0;
    if (rise > SAME_NUMBER)
        add_fraction(plan, fraction);
    plan_pins(plan, have, want, false);
    for (int merges = 0; merges <= 1; merges++) /* They need their terms, so they come second. */
        json_object_foreach (want, name, adapter)
            if (has_merge(adapter) == merges)
                plan_name(plan, &(struct pair){name, json_object_get(have, name), adapter});
    plan->stage++;
    json_object_foreach (have, name, adapter)
        if (prune && !json_object_get(want, name))
            add_removal(plan, name);
    plan_pins(plan, have, want, true);
    if (rise < -SAME_NUMBER)
        add_fraction(plan, fraction);
    json_decref(have);
    json_decref(want);
    return plan->steps;
}
