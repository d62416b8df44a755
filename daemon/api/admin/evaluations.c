/* evaluations.c - the routes behind `loractl eval`. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "adapters/catalog/evaluations.h"
#include "api/admin/answers.h"
#include "api/generation/tasks.h"
#include "api/scoring/scoring.h"

#define LONGEST_FILE_NAME 255

/* ---- Scoring */

/* The base's name is the bare base here, even with a default adapter. */
static bool find_model(const struct call *call, struct served_model *model, struct error *err)
{
    const struct models *models = call->admin->models;
    const char *name = required_text(call, "name", err);
    struct model_query query = {0};
    if (!name)
        return false;
    if (served_model_is_base(models, name))
        return served_model_resolve(models, &query, model, err);
    return catalog_find_mix(call->admin->catalog, name, &model->selection, err) &&
           served_model_load(models, &query, model, err);
}

static bool read_scoring_order(const struct call *call, struct scoring_order *order,
                               struct error *err)
{
    *order = (struct scoring_order){.replicas = call->admin->tiers.replicas,
                                    .rows = json_field(call->arguments, "rows"),
                                    .timeout_us = call->timeout_us};
    if (!json_is_array(order->rows) || json_array_size(order->rows) > MAX_SCORED_ROWS)
        return fail_field(err, "rows", "rows must be an array of at most %d objects",
                          MAX_SCORED_ROWS);
    return json_read_bool(call->arguments, "generate", &order->generates, err) &&
           json_read_count(call->arguments, "max_tokens", 1, UINT32_MAX, &order->max_tokens, err) &&
           json_read_bool(call->arguments, "dry_run", &order->dry_run, err);
}

json_t *answer_score(const struct call *call, struct error *err)
{
    struct scoring_order order;
    struct served_model model = {0};
    json_t *rows = read_scoring_order(call, &order, err) && find_model(call, &model, err)
                       ? score_rows(call->admin->inference, &model, &order, err)
                       : NULL;
    const struct selection *selection = &model.selection;
    bool is_version = selection->count == 1 && selection->terms->weight == 1;
    const char *name = selection->count ? selection->label : call->admin->models->base->served_name;
    json_t *reply = rows ? json_pack("{s:o, s:s, s:o, s:o}", "name", json_text(name), "task",
                                     task_names[served_model_head(&model)->task], "version",
                                     json_version_number(is_version ? selection->terms->number : 0),
                                     "rows", rows)
                         : NULL;
    served_model_free(&model);
    return reply;
}

/* ---- Keeping a summary */

static bool read_evaluation(const struct call *call, struct evaluation_row *out, struct error *err)
{
    const json_t *arguments = call->arguments;
    const char *data = required_text(call, "data", err);
    *out = (struct evaluation_row){
        .loss = NAN, .accuracy = NAN, .exact_match = NAN, .valid_json = NAN};
    if (!data || !(out->file = required_text(call, "file", err)))
        return false;
    if (!digest_parse(data, &out->data) || digest_equal(&out->data, &(struct digest){0}))
        return fail_field(err, "data", "data must be a SHA-256 digest in 64 hex digits");
    if (strlen(out->file) > LONGEST_FILE_NAME)
        return fail_field(err, "file", "file must have at most %d bytes", LONGEST_FILE_NAME);
    return json_read_integer(arguments, "rows", 1, INT64_MAX, &out->rows, err) &&
           (out->rows || fail_field(err, "rows", "rows is required")) &&
           json_read_number(arguments, "loss", 0, FLT_MAX, &out->loss, err) &&
           json_read_number(arguments, "accuracy", 0, 1, &out->accuracy, err) &&
           json_read_number(arguments, "exact_match", 0, 1, &out->exact_match, err) &&
           json_read_number(arguments, "valid_json", 0, 1, &out->valid_json, err);
}

json_t *answer_keep_evaluation(const struct call *call, struct error *err)
{
    struct catalog *catalog = call->admin->catalog;
    const char *name = required_text(call, "name", err);
    struct evaluation_row evaluation;
    struct selection selection;
    if (!name || !read_evaluation(call, &evaluation, err) ||
        !catalog_find(catalog, name, &selection, err))
        return NULL;
    const struct selected *term = selection.terms;
    json_t *reply = catalog_keep_evaluation(catalog, term->name, term->number, &evaluation, err)
                        ? json_pack("{s:o}", "adapter", json_text(term->label))
                        : NULL;
    selection_free(&selection);
    return reply;
}
