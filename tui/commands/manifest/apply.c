/* apply.c - export and apply. */
#include <stdlib.h>

#include "base/memory.h"
#include "tui/cli/output.h"
#include "tui/client/reply.h"
#include "tui/commands/manifest/fleet.h"
#include "tui/commands/manifest/keys.h"
#include "tui/commands/manifest/manifest.h"
#include "tui/commands/runners.h"

bool run_export(struct invocation *invocation, struct error *err)
{
    json_t *manifest = client_get(invocation->client, "/admin/export", NULL, err);
    if (!manifest)
        return false;
    print_json(manifest, true);
    json_decref(manifest);
    return true;
}

/* ---- The usual daemon */

static const char *but_withheld(const json_t *report)
{
    return json_array_size(json_object_get(report, "withheld")) ? ", but for what was withheld"
                                                                : "";
}

static void print_report(const json_t *report)
{
    if (!json_array_size(json_object_get(report, "changes")) &&
        !json_array_size(json_object_get(report, "failed")))
        print_line("The catalog matches already%s", but_withheld(report));
}

static bool conclude_one(const struct invocation *invocation, struct fleet *fleet,
                         struct error *err)
{
    const struct member *member = fleet->members;
    if (!member_answers(member)) {
        *err = member->absence;
        return false;
    }
    present(invocation,
            json_pack("{s:b, s:O, s:O, s:O}", "dry_run", fleet->dry_run, "changes", member->changes,
                      "failed", member->failed, "withheld", member->withheld),
            print_report);
    size_t failures = json_array_size(member->failed);
    return !failures ||
           fail(err, ERR_CONFLICT, "the catalog does not match the file; steps that failed: %zu",
                failures);
}

/* ---- Daemons that are named */

static bool check_daemons(struct invocation *invocation, struct error *err)
{
    if (invocation->operand_count > 1 &&
        (invocation->options[OPTION_SOCKET] || invocation->options[OPTION_URL]))
        return fail_usage(invocation, err,
                          "name the daemons after the file, without --socket or --url");
    for (size_t i = 1; i < invocation->operand_count; i++) {
        const char *daemon = operand(invocation, i);
        if (!strchr(daemon, '/'))
            return fail_usage(invocation, err,
                              "'%s' is neither a URL, such as http://gpu1:8000, nor a socket's "
                              "path, such as ./lorad.sock",
                              daemon);
        for (size_t earlier = 1; earlier < i; earlier++)
            if (strcmp(operand(invocation, earlier), daemon) == 0)
                return fail_usage(invocation, err, "%s is named twice", daemon);
    }
    return true;
}

static struct client *open_daemon(const struct invocation *invocation, const char *daemon)
{
    struct address address = {.key = invocation->address.key,
                              .ca_file = invocation->address.ca_file};
    *(strstr(daemon, "://") ? &address.url : &address.socket) = daemon;
    return client_open(&address);
}

static void print_fleet(const json_t *report)
{
    const json_t *differences = json_object_get(report, "differences"), *item;
    bool unlike_file = false;
    size_t i;
    json_array_foreach (json_object_get(report, "daemons"), i, item) {
        bool changes = json_array_size(json_object_get(item, "changes"));
        bool failed = json_array_size(json_object_get(item, "failed"));
        if (!json_field(item, "error") && !changes && !failed)
            print_line("%s: matches already%s", text_at(item, "daemon"), but_withheld(item));
        unlike_file |= failed || (changes && true_at(report, "dry_run"));
    }
    if (json_array_size(differences))
        print_line("The catalogs differ%s:", true_at(report, "dry_run") ? " now" : "");
    json_array_foreach (differences, i, item)
        print_difference(item);
    if (true_at(report, "equal"))
        print_line("The catalogs are equal%s", unlike_file ? ", but differ from the file" : "");
}

static bool conclude_several(const struct invocation *invocation, struct fleet *fleet,
                             struct error *err)
{
    if (!fleet->dry_run)
        fleet_survey(fleet);
    json_t *daemons = json_array(), *differences = fleet_differences(fleet);
    size_t absent = 0, silent = 0, failures = 0, differing = json_array_size(differences);
    for (size_t i = 0; i < fleet->count; i++) {
        const struct member *member = &fleet->members[i];
        absent += !member_answers(member);
        silent += member->absence.code == ERR_NETWORK;
        failures += json_array_size(member->failed);
        json_array_append_new(
            daemons,
            json_pack("{s:o, s:o, s:O, s:O, s:O}", "daemon",
                      json_text(client_target(member->client)), "error",
                      json_text(member_answers(member) ? NULL : member->absence.message), "changes",
                      member->changes, "failed", member->failed, "withheld", member->withheld));
    }
    present(invocation,
            json_pack("{s:b, s:b, s:o, s:o}", "dry_run", fleet->dry_run, "equal",
                      !absent && !differing, "daemons", daemons, "differences", differences),
            print_fleet);
    if (absent || failures)
        return fail(err, silent == fleet->count ? ERR_NETWORK : ERR_CONFLICT,
                    "not every catalog matches the file; daemons not reached: %zu of %zu, steps "
                    "that failed: %zu",
                    absent, fleet->count, failures);
    return !differing ||
           fail(err, ERR_CONFLICT, "the catalogs differ%s",
                fleet->dry_run ? ""
                               : " in what the file leaves open; add that to it, or --prune what "
                                 "it lacks");
}

bool run_apply(struct invocation *invocation, struct error *err)
{
    json_t *wanted =
        check_daemons(invocation, err) ? manifest_read(operand(invocation, 0), err) : NULL;
    if (!wanted)
        return false;
    struct fleet fleet = {
        .count = invocation->operand_count > 1 ? invocation->operand_count - 1 : 1,
        .named = invocation->operand_count > 1,
        .dry_run = invocation->options[OPTION_DRY_RUN],
        .prune = invocation->options[OPTION_PRUNE],
        .force = invocation->options[OPTION_FORCE],
        .quiet = invocation->options[OPTION_JSON],
        .shares_keys = manifest_has_keys(wanted),
    };
    fleet.members = xcalloc(fleet.count, sizeof *fleet.members);
    for (size_t i = 0; i < fleet.count; i++)
        fleet.members[i] = (struct member){
            fleet.named ? open_daemon(invocation, operand(invocation, i + 1)) : invocation->client,
            .changes = json_array(),
            .failed = json_array(),
            .withheld = json_array(),
        };

    fleet_survey(&fleet);
    bool ok = fleet_check_bases(&fleet, wanted, err);
    if (ok) {
        fleet_apply(&fleet, wanted);
        ok = (fleet.named ? conclude_several : conclude_one)(invocation, &fleet, err);
    }

    for (size_t i = 0; i < fleet.count; i++) {
        if (fleet.named)
            client_close(fleet.members[i].client);
        json_decref(fleet.members[i].catalog);
        json_decref(fleet.members[i].changes);
        json_decref(fleet.members[i].failed);
        json_decref(fleet.members[i].withheld);
    }
    free(fleet.members);
    json_decref(wanted);
    return ok;
}
