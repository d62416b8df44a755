/* add.c - add, merge, check and imports. */
#include <ctype.h>

#include "base/size.h"
#include "base/text/utf8.h"
#include "tui/cli/grid.h"
#include "tui/cli/output.h"
#include "tui/client/importing.h"
#include "tui/client/reply.h"
#include "tui/commands/discovery.h"
#include "tui/commands/runners.h"

static void print_warnings(const json_t *result)
{
    size_t i;
    const json_t *warning;
    const char *name = text_at(result, "name");
    json_array_foreach (json_object_get(result, "warnings"), i, warning)
        print_notice("warning: %s%s%s", name, *name ? ": " : "", json_string_value(warning));
}

static void print_added(const json_t *result)
{
    const char *name = text_at(result, "name");
    long long number = integer_at(result, "version");
    if (true_at(result, "added"))
        print_line("Added %s@%lld: rank %lld, %s, %s", name, number, integer_at(result, "rank"),
                   size_text(integer_at(result, "bytes")).text,
                   true_at(result, "live") ? "live" : "not live");
    else if (true_at(result, "removed"))
        print_line("%s@%lld had this content, and was removed; nothing changed", name, number);
    else if (true_at(result, "repaired"))
        print_line("Repaired the stored files of %s@%lld", name, number);
    else
        print_line("%s@%lld has this content already; nothing changed", name, number);
    char *task = true_at(result, "added") ? task_text(result) : NULL;
    if (task)
        print_line("Task: %s", task);
    free(task);
    print_ended_canary(result);
    print_warnings(result);
}

/* Fails unless the name now serves what was added. With --no-promote, or after a repair of stored
 * files, the version need not be live. */
static bool conclude_add(const struct invocation *invocation, json_t *result, struct error *err)
{
    if (!result || invocation->options[OPTION_NO_PROMOTE] || true_at(result, "live") ||
        true_at(result, "repaired"))
        return present(invocation, result, print_added);
    const char *name = text_at(result, "name");
    long long number = integer_at(result, "version");
    if (true_at(result, "removed"))
        error_set(err, ERR_CONFLICT, "",
                  "this content was %s@%lld, which has been removed; nothing changed. --force adds "
                  "it as a new version",
                  name, number);
    else
        error_set(err, ERR_CONFLICT, "",
                  "this content is %s@%lld, which is not live; nothing changed. `loractl promote "
                  "%s@%lld` makes it live",
                  name, number, name, number);
    json_decref(result);
    return false;
}

static json_t *with_labels(const struct invocation *invocation, json_t *arguments)
{
    const char *rest = json_string_value(invocation->options[OPTION_LABELS]);
    json_t *labels = rest ? json_array() : NULL;
    for (size_t length; rest; rest = rest[length] ? rest + length + 1 : NULL) {
        rest += strspn(rest, " ");
        size_t kept = length = strcspn(rest, ",");
        while (kept > 0 && isspace((unsigned char)rest[kept - 1]))
            kept--;
        json_array_append_new(labels, json_bytes(rest, kept));
    }
    if (labels)
        json_put(arguments, "labels", labels);
    return arguments;
}

static json_t *import_arguments(const struct invocation *invocation, const char *name, bool promote,
                                struct error *err)
{
    if (!utf8_is_valid(name, strlen(name))) {
        error_set(err, ERR_INVALID, "", "an adapter's name must be UTF-8");
        return NULL;
    }
    json_t *arguments = with_labels(invocation, arguments_of(invocation, "name", name));
    json_object_set_new(arguments, "promote",
                        json_boolean(promote && !invocation->options[OPTION_NO_PROMOTE]));
    if (invocation->options[OPTION_RECURSIVE])
        json_object_set_new(arguments, "repeat", json_true());
    return arguments;
}

static json_t *add_one(const struct invocation *invocation, const char *name, const char *source,
                       bool promote, struct error *err)
{
    json_t *arguments = import_arguments(invocation, name, promote, err);
    return arguments ? import_run(invocation->client, source, arguments, err) : NULL;
}

static bool ends_in_weight(const char *text)
{
    const char *colon = strrchr(text, ':');
    return colon && colon[1] && !colon[1 + strspn(colon + 1, "0123456789.-")];
}

bool run_merge(struct invocation *invocation, struct error *err)
{
    /* The user probably left out the new name. A name such as "sql:0.7" would also capture the
     * requests that mean that mix. */
    if (ends_in_weight(operand(invocation, 0)))
        return fail_usage(invocation, err, "'%s' looks like a term; the new name comes first",
                          operand(invocation, 0));
    json_t *arguments = import_arguments(invocation, operand(invocation, 0), true, err);
    if (!arguments)
        return false;
    json_object_set_new(arguments, "merge", operands_json(invocation, 1));
    return conclude_add(invocation, import_run(invocation->client, NULL, arguments, err), err);
}

/* ---- --recursive */

struct batch {
    const struct invocation *invocation;
    json_t *adapters; /* results */
    json_t *failed;
};

static bool ends_batch(const struct error *err)
{
    return err->code == ERR_NETWORK || err->code == ERR_CANCELLED || err->code == ERR_UNAVAILABLE ||
           err->code == ERR_UNAUTHORIZED;
}

static bool note_failure(struct batch *batch, const struct finding *finding,
                         const struct error *err)
{
    json_array_append_new(batch->failed,
                          json_pack("{s:o, s:o, s:o}", "name", json_text(finding->name), "source",
                                    json_text(finding->folder), "error", json_text(err->message)));
    return !ends_batch(err);
}

/* The newest checkpoint that could be added goes live, if it is new. No earlier one ever serves,
 * so adding a run again while it is in use is safe. */
static bool promote_newest(struct batch *batch, const struct finding *last, json_t *newest,
                           struct error *err)
{
    if (!true_at(newest, "added") || true_at(newest, "live") ||
        batch->invocation->options[OPTION_NO_PROMOTE])
        return true;
    json_t *label = json_sprintf("%s@%lld", text_at(newest, "name"), integer_at(newest, "version"));
    json_t *reply = client_post(batch->invocation->client, "/admin/promote",
                                json_pack("{s:o}", "name", label), err);
    if (!reply)
        return note_failure(batch, last, err);
    json_object_set_new(newest, "live", json_true());
    json_object_set(newest, "ended_canary", json_field(reply, "ended_canary"));
    json_decref(reply);
    return true;
}

/* Adds `count` findings that have the same name. Returns false only if the whole batch has to
 * stop. */
static bool add_versions(struct batch *batch, const struct finding *findings, size_t count,
                         struct error *err)
{
    size_t first = json_array_size(batch->adapters);
    json_t *newest = NULL;
    bool ok = true;
    for (const struct finding *finding = findings; ok && finding < findings + count; finding++) {
        json_t *result = NULL;
        if (finding->problem)
            error_set(err, ERR_IO, "", "%s", finding->problem);
        else
            result = add_one(batch->invocation, finding->name, finding->folder,
                             finding == findings + count - 1, err);
        if (!result) {
            ok = note_failure(batch, finding, err);
            continue;
        }
        /* The final save is often the last checkpoint over again. */
        if (integer_at(result, "version") == integer_at(newest, "version")) {
            json_decref(result);
            continue;
        }
        json_array_append_new(batch->adapters, newest = result);
    }
    ok = ok && promote_newest(batch, &findings[count - 1], newest, err);
    for (size_t i = first;
         !batch->invocation->options[OPTION_JSON] && i < json_array_size(batch->adapters); i++)
        print_added(json_array_get(batch->adapters, i));
    return ok;
}

static void print_failures(const json_t *report)
{
    size_t i;
    const json_t *failure;
    json_array_foreach (json_object_get(report, "failed"), i, failure)
        print_notice("could not add %s: %s", text_at(failure, "name"), text_at(failure, "error"));
}

static bool add_all(const struct invocation *invocation, const char *prefix, const char *top,
                    struct error *err)
{
    struct findings findings;
    if (!discover_adapters(top, prefix, &findings, err))
        return false;
    struct batch batch = {invocation, json_array(), json_array()};
    bool ok = true;
    for (size_t start = 0, end = 0; ok && start < findings.count; start = end) {
        while (end < findings.count &&
               strcmp(findings.items[end].name, findings.items[start].name) == 0)
            end++;
        ok = add_versions(&batch, &findings.items[start], end - start, err);
    }
    size_t failures = json_array_size(batch.failed), total = findings.count;
    findings_free(&findings);
    present(invocation, json_pack("{s:o, s:o}", "adapters", batch.adapters, "failed", batch.failed),
            print_failures);
    return ok && (!failures ||
                  fail(err, ERR_INVALID, "%zu of %zu folders could not be added", failures, total));
}

bool run_add(struct invocation *invocation, struct error *err)
{
    const char *first = operand(invocation, 0), *second = operand(invocation, 1);
    client_set_cancel(invocation->client, catch_interrupt());
    if (invocation->options[OPTION_RECURSIVE] && invocation->options[OPTION_EXPECT])
        return fail_usage(invocation, err, "--expect is for one name, and --recursive for many");
    if (invocation->options[OPTION_RECURSIVE])
        return add_all(invocation, second ? first : NULL, second ? second : first, err);
    if (!second)
        return fail_usage(invocation, err, "add takes NAME SOURCE, or --recursive [PREFIX] DIR");
    return conclude_add(invocation, add_one(invocation, first, second, true, err), err);
}

/* ---- check */

static void print_checked(const json_t *result)
{
    long long size_bytes = integer_at(result, "bytes"),
              ceiling_bytes = integer_at(result, "adapter_ceiling");
    print_line("It works with this base model.");
    struct grid grid = grid_start("|");
    char *task = task_text(result);
    if (task) {
        grid_add(&grid, "Task");
        grid_add(&grid, "%s", task);
    }
    free(task);
    grid_add(&grid, "LoRA");
    grid_add(&grid, "rank %lld, alpha %g, on %s", integer_at(result, "rank"),
             number_at(result, "alpha"), text_at(result, "targets"));
    grid_add(&grid, "In the pool");
    grid_add(&grid, "%s; the adapter ceiling of %s holds %lld like it", size_text(size_bytes).text,
             size_text(ceiling_bytes).text, ceiling_bytes / MAX(size_bytes, 1));
    grid_add(&grid, "Files");
    grid_size(&grid, result, "file_bytes");
    grid_add(&grid, "Digest");
    grid_add(&grid, "sha256:%s", text_at(result, "digest"));
    grid_finish(&grid);
    print_warnings(result);
}

bool run_check(struct invocation *invocation, struct error *err)
{
    size_t last = invocation->operand_count - 1;
    json_t *arguments = arguments_of(invocation, "name", last ? operand(invocation, 0) : NULL);
    json_object_set_new(arguments, "dry_run", json_true());
    with_labels(invocation, arguments);
    return present(invocation,
                   import_run(invocation->client, operand(invocation, last), arguments, err),
                   print_checked);
}

/* ---- imports */

static void print_imports(const json_t *jobs)
{
    struct grid grid = grid_start("ID|NAME|?SOURCE|?STARTED|STATE");
    size_t i;
    const json_t *job;
    json_array_foreach (jobs, i, job) {
        grid_text(&grid, job, "id");
        grid_text(&grid, job, "name");
        grid_text(&grid, job, "source");
        grid_age(&grid, job, "started_ms");
        if (json_field(job, "notice"))
            grid_text(&grid, job, "notice");
        else if (text_is(job, "state", "running") && integer_at(job, "total_bytes"))
            grid_add(&grid, "%s: %s of %s", text_at(job, "stage"),
                     size_text(integer_at(job, "done_bytes")).text,
                     size_text(integer_at(job, "total_bytes")).text);
        else if (text_is(job, "state", "failed"))
            grid_add(&grid, "failed: %s", text_at(json_field(job, "error"), "message"));
        else
            grid_text(&grid, job, text_is(job, "state", "running") ? "stage" : "state");
    }
    grid_finish(&grid);
}

bool run_imports(struct invocation *invocation, struct error *err)
{
    return present_member(invocation, client_get(invocation->client, "/admin/imports", NULL, err),
                          "imports", print_imports);
}
