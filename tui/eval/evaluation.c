#include "tui/eval/evaluation.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/cli/progress.h"
#include "base/memory.h"
#include "tui/cli/output.h"
#include "tui/client/reply.h"
#include "tui/eval/data.h"
#include "tui/eval/tally.h"

/* Rows wait for as long as live traffic leaves them no turn. */
#define TIMEOUT_S 86400
#define RETRY_US 500000

struct evaluation {
    struct client *client;
    const struct evaluation_order *order;
    struct data data;
    struct tally *tallies; /* one for each name */
    size_t count;
};

enum depth {
    CHECK_ONLY,
    SCORE,
    SCORE_AND_GENERATE,
};

/* ---- Asking the daemon */

static json_t *ask(const struct evaluation *evaluation, const char *name, json_t *rows,
                   enum depth depth, struct error *err)
{
    bool generates = depth == SCORE_AND_GENERATE || evaluation->order->generates;
    json_t *body =
        json_pack("{s:o, s:o, s:b, s:O*, s:b, s:i}", "name", json_text(name), "rows", rows,
                  "generate", generates, "max_tokens", evaluation->order->max_tokens, "dry_run",
                  depth == CHECK_ONLY, "timeout_s", TIMEOUT_S);
    return client_post(evaluation->client, "/admin/score", body, err);
}

/* Returns a result for each row. After the daemon has had no room, they are sent one by one. */
static json_t *score(const struct evaluation *evaluation, const char *name, const json_t *rows,
                     enum depth depth, struct error *err)
{
    json_t *results = json_array();
    size_t count = json_array_size(rows), at_once = count;
    for (size_t done = 0; done < count;) {
        json_t *part = json_array();
        for (size_t i = done; i < done + at_once; i++)
            json_array_append(part, json_array_get(rows, i));
        json_t *reply = ask(evaluation, name, part, depth, err);
        if (!reply && err->code != ERR_OVERLOADED) {
            error_prefix(err, "%s, with %s", evaluation->data.path, name);
            json_decref(results);
            return NULL;
        }
        if (reply) {
            json_array_extend(results, json_object_get(reply, "rows"));
            done += at_once;
        } else {
            at_once = 1;
            usleep(RETRY_US);
        }
        json_decref(reply);
    }
    return results;
}

/* Each name is resolved once, so that a promotion meanwhile doesn't mix two versions' rows. */
static bool resolve_names(struct evaluation *evaluation, struct error *err)
{
    const struct tally *first = evaluation->tallies;
    for (size_t i = 0; i < evaluation->count; i++) {
        const char *name = json_string_value(json_array_get(evaluation->order->names, i));
        struct tally *tally = &evaluation->tallies[i];
        json_t *reply = ask(evaluation, name, json_array(), CHECK_ONLY, err);
        if (!reply)
            return false;
        tally->name = xstrdup(text_at(reply, "name"));
        tally->version = integer_at(reply, "version");
        tally->classifies = text_is(reply, "task", "classify");
        json_decref(reply);
        if (tally->classifies != first->classifies)
            return fail(err, ERR_INVALID,
                        "only one of %s and %s is a classifier, so they can't be compared",
                        first->name, tally->name);
    }
    return true;
}

/* ---- The passes over the data */

static bool run_batch(struct evaluation *evaluation, const json_t *rows, enum depth depth,
                      struct error *err)
{
    json_t *reference = NULL;
    bool ok = true;
    for (size_t i = 0; ok && i < evaluation->count; i++) {
        struct tally *tally = &evaluation->tallies[i];
        json_t *results = score(evaluation, tally->name, rows, depth, err);
        ok = results != NULL;
        for (size_t row = 0; ok && depth != CHECK_ONLY && row < json_array_size(rows); row++)
            tally_add(tally, json_array_get(rows, row), json_array_get(results, row),
                      json_array_get(reference, row));
        if (reference)
            json_decref(results);
        else
            reference = results;
    }
    json_decref(reference);
    return ok;
}

static bool run_pass(struct evaluation *evaluation, enum depth depth, struct error *err)
{
    struct data *data = &evaluation->data;
    size_t at_once = depth == CHECK_ONLY ? MOST_ROWS_AT_ONCE : evaluation->order->rows_at_once;
    char *label = xasprintf("%s %s", depth == CHECK_ONLY ? "checking" : "evaluating", data->name);
    struct progress progress = progress_start(label, PROGRESS_SILENT);
    bool ok = data_rewind(data, err);
    for (bool more = true; ok && more;) {
        progress_report(&progress, data->lines.read_bytes, data->size_bytes);
        json_t *rows = data_read(data, at_once, err);
        more = json_array_size(rows) > 0;
        ok = rows && run_batch(evaluation, rows, depth, err);
        json_decref(rows);
    }
    progress_finish(&progress);
    free(label);
    return ok;
}

static bool add_output(const struct evaluation *evaluation, const char *name, json_t *row,
                       json_t *result, struct error *err)
{
    json_t *rows = json_pack("[O]", row);
    json_t *results = score(evaluation, name, rows, SCORE_AND_GENERATE, err);
    bool ok = results != NULL;
    json_object_update_missing(result, json_array_get(results, 0));
    json_decref(results);
    json_decref(rows);
    return ok;
}

/* The worst rows are shown with both answers, even if no others were generated. A row that can't
 * be, such as a plain text, is shown without. */
static bool answer_worst_rows(const struct evaluation *evaluation, const struct tally *tally,
                              struct error *err)
{
    for (const struct worse_row *worse = tally->worst; worse < tally->worst + tally->worst_count;
         worse++)
        if (!json_field(worse->result, "output") &&
            !(add_output(evaluation, evaluation->tallies->name, worse->row, worse->reference,
                         err) &&
              add_output(evaluation, tally->name, worse->row, worse->result, err)) &&
            err->code != ERR_INVALID)
            return false;
    return true;
}

/* ---- The report */

/* A failure here is no reason to lose the figures. */
static void keep_summary(const struct evaluation *evaluation, const json_t *summary)
{
    static const char *const kept[] = {"name", "loss", "accuracy", "exact_match", "valid_json"};
    const struct data *data = &evaluation->data;
    json_t *body = json_pack("{s:s, s:o, s:I}", "data", digest_text(&data->digest).text, "file",
                             json_text(data->name), "rows", (json_int_t)data->rows);
    for (size_t i = 0; i < COUNT_OF(kept); i++)
        json_object_set(body, kept[i], json_field(summary, kept[i]));
    struct error err;
    json_t *reply = client_post(evaluation->client, "/admin/evaluations", body, &err);
    if (!reply)
        print_notice("warning: the summary of %s was not kept: %s", text_at(summary, "name"),
                     err.message);
    json_decref(reply);
}

static json_t *make_report(const struct evaluation *evaluation)
{
    const struct data *data = &evaluation->data;
    json_t *versions = json_array(), *comparisons = json_array();
    for (size_t i = 0; i < evaluation->count; i++) {
        const struct tally *tally = &evaluation->tallies[i];
        json_t *summary = tally_summary(tally);
        if (tally->version)
            keep_summary(evaluation, summary);
        json_array_append_new(versions, summary);
        if (i > 0)
            json_array_append_new(
                comparisons, tally_comparison(tally, evaluation->tallies, evaluation->order->margin,
                                              data->different_rows == FEWEST_ROWS));
    }
    return json_pack("{s:s, s:o, s:I, s:o, s:o}", "data", digest_text(&data->digest).text, "file",
                     json_text(data->name), "rows", (json_int_t)data->rows, "versions", versions,
                     "comparisons", comparisons);
}

json_t *evaluate(struct client *client, const struct evaluation_order *order, struct error *err)
{
    size_t count = json_array_size(order->names);
    struct evaluation evaluation = {client, order, .tallies = xcalloc(count, sizeof(struct tally)),
                                    .count = count};
    bool ok = resolve_names(&evaluation, err) && data_open(order->path, &evaluation.data, err) &&
              run_pass(&evaluation, CHECK_ONLY, err) && run_pass(&evaluation, SCORE, err);
    for (size_t i = 1; ok && i < count; i++)
        ok = answer_worst_rows(&evaluation, &evaluation.tallies[i], err);
    json_t *report = ok ? make_report(&evaluation) : NULL;
    for (size_t i = 0; i < count; i++)
        tally_free(&evaluation.tallies[i]);
    free(evaluation.tallies);
    data_close(&evaluation.data);
    return report;
}
