#include "tui/commands/manifest/fleet.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "tui/cli/output.h"
#include "tui/cli/rollout.h"
#include "tui/client/importing.h"
#include "tui/client/reply.h"
#include "tui/commands/manifest/keys.h"
#include "tui/commands/manifest/manifest.h"

/* Bounds the reading of a catalog, so that a frozen machine does not hold up the others. Steps have
 * no time limit, since one may be a long download. */
#define SURVEY_TIMEOUT_MS 60000

#define NO_STAGE INT64_MAX

struct prefix {
    char text[300];
};

static struct prefix prefix_of(const struct fleet *fleet, const struct member *member)
{
    struct prefix prefix = {""};
    if (fleet->named)
        snprintf(prefix.text, sizeof prefix.text, "%s: ", client_target(member->client));
    return prefix;
}

static void lose(const struct fleet *fleet, struct member *member, const struct error *err)
{
    member->absence = *err;
    bool says_which = strstr(err->message, client_target(member->client));
    if (fleet->named)
        print_notice("%s%s", says_which ? "" : prefix_of(fleet, member).text, err->message);
}

/* ---- Surveying */

static bool mark_unbased(struct client *client, json_t *catalog, struct error *err)
{
    json_t *query = json_pack("{s:s, s:s}", "filter", "state:needs-rebase", "fields", "name,state");
    json_t *reply = client_get(client, "/admin/adapters", query, err), *row;
    if (!reply)
        return false;
    json_t *adapters = manifest_by_name(catalog);
    size_t i;
    json_array_foreach (json_object_get(reply, "adapters"), i, row)
        if (text_is(row, "state", "needs-rebase"))
            json_object_set_new(json_object_get(adapters, text_at(row, "name")), "needs_rebase",
                                json_true());
    json_decref(adapters);
    json_decref(reply);
    return true;
}

static bool survey(struct member *member, struct error *err)
{
    json_decref(member->catalog);
    member->catalog = client_get(member->client, "/admin/export", NULL, err);
    json_t *status =
        member->catalog ? client_get(member->client, "/admin/status", NULL, err) : NULL;
    if (!status)
        return false;
    json_object_set_new(member->catalog, "commit", json_string(text_at(status, "commit")));
    json_object_set(member->catalog, "keep_versions", json_object_get(status, "keep_versions"));
    json_decref(status);
    return mark_unbased(member->client, member->catalog, err);
}

void fleet_survey(struct fleet *fleet)
{
    for (size_t i = 0; i < fleet->count; i++) {
        struct member *member = &fleet->members[i];
        struct error err;
        client_set_timeout(member->client, fleet->named ? SURVEY_TIMEOUT_MS : 0);
        if (member_answers(member) && !survey(member, &err))
            lose(fleet, member, &err);
        client_set_timeout(member->client, 0);
    }
}

/* ---- What the file leaves open */

/* `held` is the member's copy of the version. */
static void settle_digest(json_t *version, const json_t *held, const struct member *member)
{
    if (!json_field(version, "defaults"))
        json_object_set(version, "defaults", json_field(held, "defaults"));
    if (json_field(version, "digest"))
        return;
    const char *commit = text_at(held, "commit");
    json_object_set_new(version, "digest", json_string(text_at(held, "digest")));
    json_object_set_new(version, "like",
                        json_sprintf("%s%s%s", client_target(member->client),
                                     *commit ? ", which has commit " : "", commit));
}

/* Fills in the digests that `wanted` leaves open from this daemon's versions, but not their hub
 * commits. If this daemon's copy is a stray import, the others must fail on the digest, and not
 * fetch the same commit. */
static void settle_from(const struct member *member, json_t *wanted)
{
    json_t *present = manifest_by_name(member->catalog), *adapter, *version;
    size_t i, j;
    json_array_foreach (json_object_get(wanted, "adapters"), i, adapter)
        json_array_foreach (json_object_get(adapter, "versions"), j, version) {
            const json_t *held = manifest_version(
                json_object_get(present, text_at(adapter, "name")), integer_at(version, "version"));
            if (held)
                settle_digest(version, held, member);
        }
    json_decref(present);
}

/* ---- Steps */

struct course {
    const struct fleet *fleet;
    struct member *member;
    json_t *steps;
    size_t next;
    json_t *stuck;   /* by name: after one step has failed, its other steps would do harm */
    json_t *lacking; /* shared: for a NAME@V, a daemon that could not add it */
};

static bool take_import(const struct member *member, const json_t *step, struct error *err)
{
    json_t *version = json_object_get(step, "import");
    char *source;
    json_t *arguments = manifest_import(text_at(step, "adapter"), version, &source);
    json_object_set(arguments, "keep", json_field(step, "keep"));
    json_t *result = import_run(member->client, source, arguments, err);
    free(source);
    if (!result && err->code != ERR_NETWORK && json_field(version, "like"))
        return fail_context(err, "it has to be as on %s", text_at(version, "like"));
    if (!result)
        return false;
    settle_digest(version, result, member);
    if (json_field(result, "commit"))
        json_object_set(version, "commit", json_field(result, "commit"));
    json_decref(result);
    return true;
}

static bool take_step(const struct course *course, const json_t *step, struct error *err)
{
    const struct member *member = course->member;
    const char *serves = text_at(step, "serves");
    if (json_field(step, "error"))
        return fail(err, ERR_CONFLICT, "%s", text_at(step, "error"));
    if (true_at(step, "unless_failed") && json_array_size(member->failed))
        return fail(err, ERR_CONFLICT, "it is kept because an earlier step failed");
    if (json_object_get(course->lacking, serves))
        return fail(err, ERR_CONFLICT, "it is held back until %s has that version too",
                    text_at(course->lacking, serves));
    if (course->fleet->dry_run)
        return true;
    if (json_field(step, "import"))
        return take_import(member, step, err);
    json_t *reply = client_post(member->client, text_at(step, "route"),
                                json_copy(json_object_get(step, "arguments")), err);
    bool ok = reply != NULL;
    json_decref(reply);
    return ok;
}

static void report_withheld(const struct course *course, const char *action, const char *reason)
{
    print_notice("%s%s not %s: %s", prefix_of(course->fleet, course->member).text,
                 course->fleet->dry_run ? "would" : "did", action, reason);
    json_array_append_new(course->member->withheld,
                          json_pack("{s:s, s:s}", "action", action, "reason", reason));
}

static void report_change(const struct course *course, const char *action)
{
    const struct fleet *fleet = course->fleet;
    json_array_append_new(course->member->changes, json_string(action));
    if (!fleet->quiet)
        print_line("%s%s%s", prefix_of(fleet, course->member).text, fleet->dry_run ? "would " : "",
                   action);
}

static void take_next(struct course *course)
{
    const struct fleet *fleet = course->fleet;
    struct member *member = course->member;
    const json_t *step = json_array_get(course->steps, course->next++);
    const char *action = text_at(step, "action"), *name = text_at(step, "adapter");
    if (json_field(step, "withheld")) {
        report_withheld(course, action, text_at(step, "withheld"));
        return;
    }
    bool stuck = json_object_get(course->stuck, name);
    struct error err;
    if (!stuck && take_step(course, step, &err)) {
        report_change(course, action);
        if (json_field(step, "also"))
            report_change(course, text_at(step, "also"));
        return;
    }
    /* The guard has ended the canary since the survey, or before its name was removed. */
    if (!stuck && strcmp(err.field, "unless_ended") == 0) {
        report_withheld(course, action, err.message);
        return;
    }
    if (!stuck && err.code == ERR_NETWORK) {
        lose(fleet, member, &err);
        return;
    }
    if (json_field(step, "lacks"))
        json_object_set_new(course->lacking, text_at(step, "lacks"),
                            json_text(client_target(member->client)));
    if (stuck)
        return;
    print_notice("%scould not %s: %s", prefix_of(fleet, member).text, action, err.message);
    json_object_set_new(course->stuck, name, json_true());
    json_array_append_new(
        member->failed, json_pack("{s:s, s:o}", "action", action, "error", json_text(err.message)));
}

static int64_t next_stage(const struct course *course)
{
    const json_t *step = json_array_get(course->steps, course->next);
    return step && member_answers(course->member) ? integer_at(step, "stage") : NO_STAGE;
}

/* The one that is furthest behind, or NULL when all are done. */
static struct course *hindmost(struct course *courses, size_t count)
{
    struct course *found = courses;
    for (size_t i = 1; i < count; i++)
        if (next_stage(&courses[i]) < next_stage(found))
            found = &courses[i];
    return next_stage(found) == NO_STAGE ? NULL : found;
}

/* Compares the bases by fingerprint, or by the model's name if the file has no fingerprint. */
static bool check_base(const struct fleet *fleet, const struct member *member, const json_t *wanted,
                       struct error *err)
{
    const char *key = json_field(wanted, "fingerprint") ? "fingerprint" : "model";
    const json_t *present = member->catalog;
    if (!member_answers(member) || !json_field(wanted, key) ||
        text_is(present, key, text_at(wanted, key)))
        return true;
    if (strcmp(key, "model") == 0)
        return fail(err, ERR_CONFLICT,
                    "%sthe file is for the model '%s', and this daemon serves '%s'",
                    prefix_of(fleet, member).text, text_at(wanted, key), text_at(present, key));
    return fail(err, ERR_CONFLICT,
                "%sthe file is for the model '%s' with the fingerprint %.12s, and this daemon "
                "serves '%s' with %.12s",
                prefix_of(fleet, member).text, text_at(wanted, "model"), text_at(wanted, key),
                text_at(present, "model"), text_at(present, key));
}

bool fleet_check_bases(const struct fleet *fleet, const json_t *wanted, struct error *err)
{
    for (size_t i = 0; i < fleet->count; i++) {
        struct error other;
        if (check_base(fleet, &fleet->members[i], wanted, &other))
            continue;
        if (fleet->prune && !fleet->force)
            return fail(err, other.code,
                        "%s; nothing was changed, because --prune would remove this model's "
                        "adapters. --force goes ahead",
                        other.message);
        print_notice("warning: %s", other.message);
    }
    return true;
}

static json_t *steps_for(const struct fleet *fleet, const struct member *member,
                         const json_t *wanted)
{
    return member_answers(member) ? manifest_steps(member->catalog, wanted, fleet->prune) : NULL;
}

/* A key that one daemon has revoked is added to none. */
static void mark_revoked_keys(const struct fleet *fleet, json_t *wanted)
{
    manifest_mark_revoked(wanted, wanted, "in the file");
    for (size_t i = 0; i < fleet->count; i++) {
        const struct member *member = &fleet->members[i];
        char *where =
            fleet->named ? xasprintf("on %s", client_target(member->client)) : xstrdup("here");
        manifest_mark_revoked(wanted, member->catalog, where);
        free(where);
    }
}

/* Likewise a canary that one daemon's guard has ended. A daemon that lacks the name, or doesn't
 * answer now, still refuses such a canary when the step comes. */
static void mark_ended_canaries(const struct fleet *fleet, const struct member *member,
                                json_t *wanted)
{
    size_t i;
    json_t *adapter;
    client_set_timeout(member->client, fleet->named ? SURVEY_TIMEOUT_MS : 0);
    json_array_foreach (json_object_get(wanted, "adapters"), i, adapter) {
        json_t *canary = json_field(adapter, "canary");
        if (!canary)
            continue;
        struct error ignored;
        json_t *shown = client_get(member->client, "/admin/adapter",
                                   json_pack("{s:s}", "name", text_at(adapter, "name")), &ignored);
        const json_t *verdict = guard_verdict(shown, integer_at(canary, "version"));
        if (verdict)
            json_object_set_new(canary, "ended",
                                json_sprintf("the guard ended that canary%s%s: %s",
                                             fleet->named ? " on " : "",
                                             fleet->named ? client_target(member->client) : "",
                                             text_at(verdict, "reason")));
        json_decref(shown);
    }
    client_set_timeout(member->client, 0);
}

void fleet_apply(struct fleet *fleet, json_t *wanted)
{
    struct course *courses = xcalloc(fleet->count, sizeof *courses);
    json_t *lacking = json_object();
    mark_revoked_keys(fleet, wanted);
    for (size_t i = 0; i < fleet->count; i++)
        if (member_answers(&fleet->members[i])) {
            settle_from(&fleet->members[i], wanted);
            mark_ended_canaries(fleet, &fleet->members[i], wanted);
        }
    for (size_t i = 0; i < fleet->count; i++) {
        struct member *member = &fleet->members[i];
        courses[i] = (struct course){fleet, member, steps_for(fleet, member, wanted),
                                     .stuck = json_object(), .lacking = lacking};
    }
    for (struct course *course; (course = hindmost(courses, fleet->count));)
        take_next(course);
    for (size_t i = 0; i < fleet->count; i++) {
        json_decref(courses[i].steps);
        json_decref(courses[i].stuck);
    }
    json_decref(lacking);
    free(courses);
}
