#include "control/imports/import_job.h"

#include <stdlib.h>
#include <string.h>

#include "adapters/catalog/upkeep.h"
#include "base/memory.h"
#include "base/os/clock.h"
#include "base/size.h"
#include "control/imports/merging.h"
#include "control/imports/uploads.h"
#include "control/state.h"
#include "control/waiting.h"

/* ---- The order */

static char *find_source(struct import_job *job, const struct import_order *order,
                         struct error *err)
{
    if (order->source)
        return xstrdup(order->source);
    if (order->merge_terms)
        return merge_source(job->control->catalog, order->merge_terms, err);
    job->upload = upload_take(job->control, order->upload_id, err);
    return job->upload ? xstrdup(job->upload->source) : NULL;
}

static void copy_order(struct import_job *job, const struct import_order *order)
{
    job->expected_live = order->expected_live;
    if (order->expected_digest)
        job->expected_digest = *order->expected_digest;
    if (order->defaults)
        job->defaults = *order->defaults;
    job->keep = json_deep_copy(order->keep); /* jansson's values are not for two threads. */
    if (order->labels || order->multi_label)
        job->head_options = json_pack("{s:o*, s:b}", "labels", json_deep_copy(order->labels),
                                      "multi_label", order->multi_label);
    job->ignored_keys =
        xcalloc(json_array_size(order->ignored_keys) + 1, sizeof *job->ignored_keys);
    for (size_t i = 0; i < json_array_size(order->ignored_keys); i++)
        job->ignored_keys[i] = xstrdup(json_string_value(json_array_get(order->ignored_keys, i)));
    job->request = (struct import_request){
        .name = job->status.name,
        .source = job->status.source,
        .origin = order->source ? order->origin : IMPORT_STAGED,
        .dry_run = order->dry_run,
        .no_promote = order->no_promote,
        .restricted = order->restricted,
        .intent = order->intent,
        .number = order->number,
        .expected_live = &job->expected_live,
        .expected_digest = order->expected_digest ? &job->expected_digest : NULL,
        .files_digest = order->files_digest,
        .defaults = order->defaults ? &job->defaults : NULL,
        .ignored_keys = (const char *const *)job->ignored_keys,
        .head_options = job->head_options,
    };
}

struct import_job *import_job_new(struct control *control, const struct import_order *order,
                                  struct error *err)
{
    struct import_job *job = xcalloc(1, sizeof *job);
    job->control = control;
    job->status = (struct import_status){
        .name = order->name ? xstrdup(order->name) : NULL,
        .dry_run = order->dry_run,
        .stage = "queued",
        .started_ms = clock_wall_ms(),
    };
    job->status.source = find_source(job, order, err);
    copy_order(job, order);
    bool needs_name = order->name || !order->dry_run;
    if (job->status.source &&
        (!needs_name || catalog_check_name(control->catalog, order->name, err)))
        return job;
    import_job_free(job);
    return NULL;
}

void import_job_free(struct import_job *job)
{
    upload_free(job->upload);
    json_decref(job->keep);
    json_decref(job->head_options);
    for (char **key = job->ignored_keys; *key; key++)
        free(*key);
    free(job->ignored_keys);
    free(job->token);
    if (job->status.succeeded)
        import_result_free(&job->status.result);
    free(job->status.name);
    free(job->status.source);
    free(job->status.notice);
    free(job);
}

/* ---- Running */

static void set_stage(struct import_job *job, const char *stage, uint64_t done_bytes,
                      uint64_t total_bytes)
{
    pthread_mutex_lock(&job->control->lock);
    job->status.stage = stage;
    job->status.done_bytes = done_bytes;
    job->status.total_bytes = total_bytes;
    pthread_mutex_unlock(&job->control->lock);
}

static void on_progress(void *job, enum import_stage stage, uint64_t done_bytes,
                        uint64_t total_bytes)
{
    set_stage(job, import_stage_name(stage), done_bytes, total_bytes);
}

static void on_wait(void *context, const char *notice)
{
    struct import_job *job = context;
    pthread_mutex_lock(&job->control->lock);
    job->status.stage = notice ? "wait" : import_stage_name(IMPORT_DOWNLOAD);
    free(job->status.notice);
    job->status.notice = notice ? xstrdup(notice) : NULL;
    pthread_mutex_unlock(&job->control->lock);
}

static bool check_wanted(const struct import_job *job, struct error *err)
{
    return !job->cancel ||
           fail(err, ERR_CANCELLED, "the import was cancelled; nothing was changed");
}

/* The name is claimed only now, so that a slow download never keeps a rollback waiting. */
static bool claim_name(void *context, struct error *err)
{
    struct import_job *job = context;
    if (job->request.dry_run)
        return true;
    job->has_claim =
        name_claim(job->control, job->request.name, 2 * (int64_t)DEFAULT_TIMEOUT_US, err);
    if (!job->has_claim)
        return false;
    if (catalog_versions(job->control->catalog, job->request.name, &job->before, NULL))
        rollout_keep(&job->rollout, job->keep, 0);
    return check_wanted(job, err);
}

static bool prepare_rollout(void *context, struct content *content, struct error *err)
{
    struct import_job *job = context;
    set_stage(job, "load", 0, content->size_bytes);
    return rollout_prepare(&job->rollout, content, err) && check_wanted(job, err);
}

static void warn_if_over_ceiling(struct import_result *result, uint64_t ceiling_bytes)
{
    if (result->size_bytes > ceiling_bytes)
        json_array_append_new(
            result->warnings,
            json_sprintf("it takes %s and the adapter ceiling is %s, so its requests are "
                         "refused until `loractl set adapter-memory-fraction` raises that",
                         size_text(result->size_bytes).text, size_text(ceiling_bytes).text));
}

/* A merge has no files until they are made. */
static bool stage_files(struct import_job *job, struct error *err)
{
    if (job->request.origin != IMPORT_STAGED)
        return true;
    if (!job->upload) {
        set_stage(job, "merge", 0, 0);
        struct sampling_defaults inherited = {0};
        job->upload = merge_stage(job->control->catalog, job->control->store, job->status.source,
                                  &inherited, err);
        if (!job->request.defaults)
            job->defaults = inherited;
        job->request.defaults = &job->defaults;
    }
    job->request.staged_folder = job->upload ? job->upload->folder : NULL;
    return job->upload != NULL;
}

static bool run(struct import_job *job, struct import_result *result, bool *pruned,
                struct error *err)
{
    struct import_request *request = &job->request;
    request->needs_latest = true;
    request->progress = on_progress;
    request->waiting = on_wait;
    request->before_publish = claim_name;
    request->before_live = prepare_rollout;
    request->progress_context = job;
    request->cancel = &job->cancel;
    job->rollout = (struct rollout){job->control, request->name, .timeout_us = DEFAULT_TIMEOUT_US};

    bool ok = check_wanted(job, err) && stage_files(job, err) &&
              import_adapter(job->control->catalog, request, result, err);
    if (job->has_claim) {
        rollout_finish(&job->rollout);
        *pruned = rollout_retire_pruned(&job->rollout, &job->before);
        name_give_up(job->control, request->name);
    }
    return ok;
}

void import_job_run(void *context)
{
    struct import_job *job = context;
    struct control *control = job->control;
    struct error err = {0};
    job->has_begun = true;
    struct import_result result = {0};
    bool pruned = false;
    bool ok = run(job, &result, &pruned, &err);
    uint64_t ceiling_bytes = replicas_largest_pool(control->tiers.replicas).ceiling_bytes;
    if (ok)
        warn_if_over_ceiling(&result, ceiling_bytes);
    upload_free(job->upload);
    job->upload = NULL;

    pthread_mutex_lock(&control->lock);
    job->status.succeeded = ok;
    job->status.result = result;
    job->status.ceiling_bytes = ceiling_bytes;
    job->status.error = err;
    job->status.ended_us = clock_now_us();
    pthread_cond_broadcast(&control->changed);
    pthread_mutex_unlock(&control->lock);

    /* After the answer, since deleting large files is slow and a trainer waits at every push. */
    if (pruned)
        upkeep_collect(control->catalog);
}
