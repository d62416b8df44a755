/* steps.c - the steps that turn one manifest into another. It calls no daemon. */
#include <math.h>
#include <stdio.h>

#include "base/memory.h"
#include "base/text/cstring.h"
#include "base/text/name.h"
#include "base/text/retention.h"
#include "tui/client/reply.h"
#include "tui/commands/manifest/keys.h"
#include "tui/commands/manifest/manifest.h"

/* Numbers that differ by less than this are equal, since JSON is written with only fifteen
 * digits. */
#define SAME_NUMBER 1e-12

/* One name, as it is and as it should be. `present` is NULL for a new one. */
struct pair {
    const char *name;
    const json_t *present;
    const json_t *wanted;
};

struct diff {
    json_t *steps;
    long long stage;
    const char *base_name;
    bool prune;
    bool knows_guards;       /* the daemon does, which it does not with format 1 */
    long long keep_versions; /* the daemon's; 0 for all */
    json_t *retention;       /* the rules that take its place, as they will be */
    json_t *merges;          /* each wanted version that is one, as [NAME, VERSION] */
};

/* Takes the references. */
static json_t *add_step(struct diff *diff, const char *name, json_t *action, const char *route,
                        json_t *arguments)
{
    json_t *step = json_pack("{s:o, s:s?, s:I, s:s*, s:o*}", "action", action, "adapter", name,
                             "stage", diff->stage, "route", route, "arguments", arguments);
    json_array_append_new(diff->steps, step);
    return step;
}

static json_t *add_obstacle(struct diff *diff, const char *name, json_t *action, json_t *error)
{
    json_t *step = add_step(diff, name, action, NULL, NULL);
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

static void note_canary_end(json_t *step, const json_t *adapter)
{
    long long number = integer_at(json_field(adapter, "canary"), "version");
    if (number)
        json_object_set_new(
            step, "also", json_sprintf("end the canary %s@%lld", text_at(adapter, "name"), number));
}

static bool turns(const struct pair *pair, const char *flag, bool to)
{
    return true_at(pair->wanted, flag) == to && true_at(pair->present, flag) != to;
}

/* ---- One name */

static bool is_merge(const json_t *version)
{
    return text_starts_with(text_at(version, "source"), MERGE_SOURCE_PREFIX);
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
    json_t *arguments = json_pack(
        "{s:s, s:I, s:b, s:O*, s:O*, s:O*, s:O*, s:O*}", "name", name, "version",
        integer_at(version, "version"), "promote", false, "digest", json_field(version, "digest"),
        "ignore_keys", json_field(version, "ignored_keys"), "defaults",
        json_field(version, "defaults"), "restricted", json_field(version, "restricted"),
        "files_digest", json_field(version, "files_digest"));
    json_object_update_new(arguments,
                           json_pack("{s:O*, s:O*}", "labels", json_field(version, "labels"),
                                     "multi_label", json_field(version, "multi_label")));
    *source = NULL;
    if (is_merge(version))
        json_object_set_new(arguments, "merge",
                            json_pack("[s]", from + strlen(MERGE_SOURCE_PREFIX)));
    else if (*commit)
        *source = xasprintf("%.*s@%s", (int)strcspn(from, "@"), from, commit);
    else
        *source = xstrdup(from);
    return arguments;
}

static bool is_term(const json_t *merges, const char *name, long long number)
{
    for (size_t i = 0; i < json_array_size(merges); i++)
        if (source_has_term(text_at(json_array_get(json_array_get(merges, i), 1), "source"), name,
                            number))
            return true;
    return false;
}

static long long count_above(const json_t *adapter, long long number, const json_t *unless_in)
{
    size_t i;
    const json_t *version;
    long long count = 0;
    json_array_foreach (json_object_get(adapter, "versions"), i, version)
        count += integer_at(version, "version") > number &&
                 !manifest_version(unless_in, integer_at(version, "version"));
    return count;
}

static long long versions_kept(const struct diff *diff, const struct pair *pair)
{
    return retention_of(diff->retention, pair->name, (uint32_t)diff->keep_versions);
}

/* Whether pruning would remove it again once the name is as the file says. */
static bool is_surplus(const struct diff *diff, const struct pair *pair, long long number)
{
    if (!versions_kept(diff, pair) || number == integer_at(pair->wanted, "version") ||
        number == integer_at(pair->wanted, "previous") ||
        number == integer_at(json_field(pair->wanted, "canary"), "version"))
        return false;
    long long newer = count_above(pair->wanted, number, NULL) +
                      (diff->prune ? 0 : count_above(pair->present, number, pair->wanted));
    return newer >= versions_kept(diff, pair) && !is_term(diff->merges, pair->name, number);
}

/* The argument "keep", so that no step prunes a version before a later one gives it its role. */
static json_t *kept_numbers(const struct diff *diff, const struct pair *pair)
{
    size_t i;
    const json_t *version;
    json_t *numbers = versions_kept(diff, pair) ? json_array() : NULL;
    json_array_foreach (json_object_get(pair->wanted, "versions"), i, version)
        if (numbers && !is_surplus(diff, pair, integer_at(version, "version")))
            json_array_append(numbers, json_object_get(version, "version"));
    return numbers;
}

/* 1 and 1.0 are the same setting. */
static bool are_same_defaults(json_t *wanted, const json_t *present)
{
    const char *key;
    json_t *value;
    size_t count = 0;
    json_object_foreach (wanted, key, value) {
        const json_t *other = json_object_get(present, key);
        count += !json_is_null(value);
        if (!json_is_null(value) && !json_equal(value, other) &&
            !(json_is_number(value) && json_is_number(other) &&
              (float)json_number_value(value) == (float)json_number_value(other)))
            return false;
    }
    return count == json_object_size(present);
}

/* Of what the file says. */
static bool has_same_head(const json_t *present, const json_t *version)
{
    const json_t *labels = json_field(version, "labels");
    return (!json_field(version, "task") ||
            (generates_text(version) ? generates_text(present)
                                     : text_is(present, "task", text_at(version, "task")))) &&
           (!labels || json_equal(labels, json_field(present, "labels"))) &&
           (!true_at(version, "multi_label") || true_at(present, "multi_label"));
}

/* A new sentence on why the daemon's version can't stand for the file's, or NULL. */
static json_t *describe_clash(const json_t *present, const json_t *version)
{
    const char *digest = text_at(version, "digest"), *like = text_at(version, "like");
    json_t *defaults = json_field(version, "defaults");
    char what[64] = "other sampling defaults";
    if (*digest && !text_is(present, "digest", digest))
        snprintf(what, sizeof what, "other content (sha256:%.12s)", text_at(present, "digest"));
    else if (!has_same_head(present, version))
        snprintf(what, sizeof what, "another task or other labels");
    else if (!defaults || are_same_defaults(defaults, json_field(present, "defaults")))
        return NULL;
    return json_sprintf("here that number stands for %s than %s%s, and a number is never reused; "
                        "give this version a new one",
                        what, *like ? "on " : "in the file", like);
}

static void diff_version(struct diff *diff, const struct pair *pair, json_t *version)
{
    long long number = integer_at(version, "version");
    const json_t *present = manifest_version(pair->present, number);
    json_t *clash = present ? describe_clash(present, version) : NULL;
    bool restricts = present && true_at(version, "restricted") && !true_at(present, "restricted");
    if (present ? !clash && !restricts : is_surplus(diff, pair, number))
        return;
    json_t *action =
        json_sprintf("%s %s@%lld", restricts && !clash ? "restrict" : "add", pair->name, number);
    json_t *step = add_step(diff, pair->name, action, NULL, NULL);
    json_object_set_new(step, "lacks", label(pair->name, number));
    json_object_update_new(step, clash ? json_pack("{s:o}", "error", clash)
                                       : json_pack("{s:O, s:o*}", "import", version, "keep",
                                                   kept_numbers(diff, pair)));
}

/* All but the merges. */
static void diff_versions(struct diff *diff, const struct pair *pair)
{
    struct error refusal;
    diff->stage++;
    if (!name_check(pair->name, diff->base_name, &refusal))
        add_obstacle(diff, pair->name, json_sprintf("add %s", pair->name),
                     json_text(refusal.message));
    size_t i;
    json_t *version;
    json_array_foreach (json_object_get(pair->wanted, "versions"), i, version)
        if (!is_merge(version))
            diff_version(diff, pair, version);
}

/* True if it promotes, which also ends any canary. A "previous" of null asks for no rollback
 * target, and a missing one leaves it to the daemon. */
static bool diff_live(struct diff *diff, const struct pair *pair)
{
    const char *name = pair->name;
    long long live = integer_at(pair->wanted, "version"),
              previous = integer_at(pair->wanted, "previous");
    long long present_live = integer_at(pair->present, "version");
    bool sets_previous = json_object_get(pair->wanted, "previous") && previous != live;
    if (!live && present_live)
        add_obstacle(diff, name, json_sprintf("leave %s without a live version", name),
                     json_string("a name that has one keeps one; mark it disabled instead"));
    if (!live || (live == present_live &&
                  (!sets_previous || previous == integer_at(pair->present, "previous"))))
        return false;
    json_t *arguments = naming(name, live);
    json_object_set_new(arguments, "expected_version", json_integer(present_live));
    if (diff->knows_guards) /* Or a pod with this file would never be ready. */
        json_object_set_new(arguments, "force", json_true());
    if (versions_kept(diff, pair))
        json_object_set_new(arguments, "keep", kept_numbers(diff, pair));
    if (sets_previous && (previous || present_live))
        json_object_set_new(arguments, "previous", json_integer(previous));
    json_t *action = live != present_live ? json_sprintf("promote %s@%lld", name, live)
                     : previous ? json_sprintf("make %s@%lld the rollback", name, previous)
                                : json_sprintf("leave %s without a rollback", name);
    json_t *step = add_step(diff, name, action, "/admin/promote", arguments);
    if (live != present_live)
        json_object_set_new(step, "serves", label(name, live));
    note_canary_end(step, pair->present);
    return true;
}

/* Where the file doesn't say, a running canary keeps its guard. */
static void diff_canary(struct diff *diff, const struct pair *pair, bool promoted)
{
    const json_t *wanted = json_field(pair->wanted, "canary"),
                 *before = json_field(pair->present, "canary");
    const json_t *present = promoted ? NULL : before;
    long long number = integer_at(wanted, "version");
    double share = number_at(wanted, "share");
    bool was_guarded = number == integer_at(before, "version") && true_at(before, "guard");
    bool guards = json_field(wanted, "guard") ? true_at(wanted, "guard") : was_guarded;
    if (number == integer_at(present, "version") && guards == was_guarded &&
        fabs(share - number_at(present, "share")) < SAME_NUMBER)
        return;
    if (!wanted) {
        number = integer_at(present, "version");
        add_step(diff, pair->name, json_sprintf("end the canary %s@%lld", pair->name, number),
                 "/admin/promote",
                 json_pack("{s:o, s:i}", "name", label(pair->name, number), "share", 0));
        return;
    }
    json_t *action =
        json_sprintf("send %g%% of requests to %s@%lld%s", 100 * share, pair->name, number,
                     guards        ? ", guarded"
                     : was_guarded ? ", no longer guarded"
                                   : "");
    if (json_field(wanted, "ended")) {
        json_object_set(add_step(diff, pair->name, action, NULL, NULL), "withheld",
                        json_field(wanted, "ended"));
        return;
    }
    json_t *arguments = naming(pair->name, number);
    json_object_set_new(arguments, "share", json_real(share));
    if (guards || diff->knows_guards)
        json_object_update_new(arguments,
                               json_pack("{s:b, s:b}", "guard", guards, "unless_ended", true));
    json_t *step = add_step(diff, pair->name, action, "/admin/promote", arguments);
    json_object_set_new(step, "serves", label(pair->name, number));
    if (!promoted && number != integer_at(present, "version"))
        note_canary_end(step, pair->present);
}

/* Whether the adapter suits the new base is a person's decision, so this is only reported. */
static void diff_rebase(struct diff *diff, const struct pair *pair)
{
    long long live = integer_at(pair->wanted, "version");
    if (true_at(pair->present, "needs_rebase") && !true_at(pair->wanted, "disabled") && live &&
        live == integer_at(pair->present, "version"))
        add_obstacle(
            diff, pair->name, json_sprintf("serve %s@%lld", pair->name, live),
            json_string("it was added for other base weights, and awaits `loractl rebase`"));
}

static void diff_pruning(struct diff *diff, const struct pair *pair)
{
    size_t i;
    const json_t *version;
    json_array_foreach (json_object_get(pair->present, "versions"), i, version) {
        long long number = integer_at(version, "version");
        if (!manifest_version(pair->wanted, number))
            add_step(diff, pair->name, json_sprintf("remove %s@%lld", pair->name, number),
                     "/admin/remove", naming(pair->name, number));
    }
}

/* A name is disabled before its live version changes, and enabled only afterwards. */
static void diff_roles(struct diff *diff, const struct pair *pair)
{
    const char *name = pair->name;
    diff->stage++;
    if (turns(pair, "disabled", true))
        add_step(diff, name, json_sprintf("disable %s", name), "/admin/disable", naming(name, 0));
    bool promoted = diff_live(diff, pair);
    diff_canary(diff, pair, promoted);
    if (turns(pair, "disabled", false))
        add_step(diff, name, json_sprintf("enable %s", name), "/admin/enable", naming(name, 0));
    if (diff->prune)
        diff_pruning(diff, pair);
    diff_rebase(diff, pair);
}

/* ---- The catalog */

static json_t *list_merges(json_t *wanted)
{
    const char *name;
    json_t *merges = json_array(), *adapter, *version;
    size_t i;
    json_object_foreach (wanted, name, adapter)
        json_array_foreach (json_object_get(adapter, "versions"), i, version)
            if (is_merge(version))
                json_array_append_new(merges, json_pack("[s, O]", name, version));
    return merges;
}

static bool needs_one_of(const json_t *merge, const json_t *merges)
{
    size_t i;
    const json_t *other;
    json_array_foreach (merges, i, other)
        if (source_has_term(text_at(json_array_get(merge, 1), "source"),
                            json_string_value(json_array_get(other, 0)),
                            integer_at(json_array_get(other, 1), "version")))
            return true;
    return false;
}

/* Orders the merges so that each comes after any merge that is one of its terms. Merges that depend
 * on each other in a circle fail later, for a missing term. */
static void diff_merges(struct diff *diff, const json_t *present, const json_t *wanted)
{
    json_t *left = json_copy(diff->merges);
    while (json_array_size(left)) {
        size_t next = 0;
        while (next + 1 < json_array_size(left) && needs_one_of(json_array_get(left, next), left))
            next++;
        const json_t *merge = json_array_get(left, next);
        const char *name = json_string_value(json_array_get(merge, 0));
        struct pair pair = {name, json_object_get(present, name), json_object_get(wanted, name)};
        diff->stage++;
        diff_version(diff, &pair, json_array_get(merge, 1));
        json_array_remove(left, next);
    }
    json_decref(left);
}

static void diff_names(struct diff *diff, const json_t *present, json_t *wanted)
{
    const char *name;
    json_t *adapter;
    json_object_foreach (wanted, name, adapter) {
        struct pair pair = {name, json_object_get(present, name), adapter};
        diff_versions(diff, &pair);
        if (!has_merge(adapter))
            diff_roles(diff, &pair);
    }
    diff_merges(diff, present, wanted);
    json_object_foreach (wanted, name, adapter)
        if (has_merge(adapter))
            diff_roles(diff, &(struct pair){name, json_object_get(present, name), adapter});
}

static void diff_pins(struct diff *diff, json_t *present, json_t *wanted, bool pinned)
{
    const char *name;
    json_t *adapter;
    json_object_foreach (wanted, name, adapter)
        if (turns(&(struct pair){name, json_object_get(present, name), adapter}, "pinned", pinned))
            add_step(diff, name, json_sprintf("%s %s", pinned ? "pin" : "unpin", name),
                     pinned ? "/admin/pin" : "/admin/unpin", json_pack("{s:[s]}", "names", name));
}

static void add_fraction(struct diff *diff, double fraction)
{
    add_step(diff, NULL, json_sprintf("set adapter-memory-fraction %g", fraction),
             "/admin/fraction", json_pack("{s:f}", "value", fraction));
}

static void append_rule(struct buffer *action, const char *glob, const json_t *count)
{
    buffer_printf(action, "%s %s ", action->length ? "," : "keep", glob);
    if (json_number_value(count) > 0)
        buffer_printf(action, "%.0f", json_number_value(count));
    else
        buffer_append_text(action, json_is_null(count) ? "default" : "all");
}

/* All rules change in one step, since between two a name could fall under a stricter one. It prunes
 * nothing: a version that is surplus now may get a role from a later step. True if there is a step.
 */
static bool diff_retention(struct diff *diff, json_t *present, json_t *wanted)
{
    json_t *change = json_object(), *count;
    const char *glob;
    json_object_foreach (wanted, glob, count)
        if (!json_object_get(present, glob) || number_at(present, glob) != json_number_value(count))
            json_object_set(change, glob, count);
    json_object_foreach (present, glob, count)
        if (diff->prune && !json_object_get(wanted, glob))
            json_object_set(change, glob, json_null());
    diff->retention = retention_changed(present, change);

    struct buffer action = {0};
    json_object_foreach (change, glob, count)
        append_rule(&action, glob, count);
    bool changes = action.length > 0;
    if (changes)
        add_step(diff, NULL, json_text(buffer_text(&action)), "/admin/retention",
                 json_pack("{s:O, s:b}", "rules", change, "prune", false));
    buffer_free(&action);
    json_decref(change);
    return changes;
}

static void add_pruning(struct diff *diff)
{
    json_t *step = add_step(diff, NULL, json_string("prune under the new retention"),
                            "/admin/retention", json_pack("{s:{}}", "rules"));
    json_object_set_new(step, "unless_failed", json_true());
}

/* The removal is skipped if an earlier step has failed. The file may have renamed or mistyped this
 * name, and then it holds the only copy. */
static void add_removal(struct diff *diff, const char *name, const json_t *adapter)
{
    json_t *step =
        add_step(diff, name, json_sprintf("remove %s", name), "/admin/remove", naming(name, 0));
    json_object_set_new(step, "unless_failed", json_true());
    note_canary_end(step, adapter);
}

/* Steps that make room on the device come before the pins, and steps that take room away come after
 * them. */
json_t *manifest_steps(const json_t *present, const json_t *wanted, bool prune)
{
    json_t *have = manifest_by_name(present), *want = manifest_by_name(wanted), *adapter;
    struct diff *diff = &(struct diff){manifest_key_steps(present, wanted, prune),
                                       .base_name = text_at(present, "model"),
                                       .prune = prune,
                                       .knows_guards = integer_at(present, "format") > 1,
                                       .keep_versions = integer_at(present, "keep_versions"),
                                       .merges = list_merges(want)};
    const char *name, *key = "adapter_memory_fraction";
    double fraction = number_at(wanted, key);
    double rise = json_field(wanted, key) ? fraction - number_at(present, key) : 0;
    bool has_new_rules =
        diff_retention(diff, json_field(present, "retention"), json_field(wanted, "retention"));
    if (rise > SAME_NUMBER)
        add_fraction(diff, fraction);
    diff_pins(diff, have, want, false);
    diff_names(diff, have, want);
    diff->stage++;
    json_object_foreach (have, name, adapter)
        if (prune && !json_object_get(want, name))
            add_removal(diff, name, adapter);
    if (has_new_rules)
        add_pruning(diff);
    diff_pins(diff, have, want, true);
    if (rise < -SAME_NUMBER)
        add_fraction(diff, fraction);
    json_decref(diff->merges);
    json_decref(diff->retention);
    json_decref(have);
    json_decref(want);
    return diff->steps;
}
