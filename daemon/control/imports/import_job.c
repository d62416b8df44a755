#include "control/imports/import_job.h"

#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/os/clock.h"
#include "control/imports/merging.h"
#include "control/imports/uploads.h"
#include "control/waiting.h"

/* ---- What was asked for */

static char *take_upload(const struct call *call, struct import_job *job, struct error *err)
{
    const char *id = required_text(call, "upload", err);
    job->upload = id ? upload_take(call->admin, id, err) : NULL;
    return job->upload ? xstrdup(job->upload->source) : NULL;
}

static bool read_source(const struct call *call, struct import_job *job, struct error *err)
{
    const char *hub = NULL, *path = NULL;
    json_t *terms;
    bool uploaded = json_field(call->arguments, "upload");
    if (!json_read_string(call->arguments, "hub", &hub, err) ||
        !json_read_string(call->arguments, "path", &path, err) ||
        !read_texts(call, "merge", &terms, err))
        return false;
    if (uploaded + !!hub + !!path + !!terms != 1)
        return fail(err, ERR_INVALID, "an import needs exactly one of upload, hub, path and merge");

    job->request.origin = IMPORT_STAGED;
    if (uploaded) {
        job->source = take_upload(call, job, err);
    } else if (terms) {
        job->source = merge_source(call->service->catalog, terms, err);
    } else {
        job->request.origin = hub ? IMPORT_HUB : IMPORT_PATH;
        job->source = xstrdup(hub ? hub : path);
    }
    job->request.source = job->source;
    return job->source != NULL;
}

static bool read_expectations(const struct call *call, struct import_job *job, struct error *err)
{
    const char *digest = NULL;
    if (!read_expected_version(call, &job->expected_live, err) ||
        !json_read_string(call->arguments, "digest", &digest, err))
        return false;
    job->request.expected_live = &job->expected_live;
    job->request.expected_digest = digest ? &job->expected_digest : NULL;
    return !digest || digest_parse(digest, &job->expected_digest) ||
           fail_field(err, "digest", "digest must be 64 lower-case hex digits");
}

static bool read_intent(const struct call *call, struct import_request *request, struct error *err)
{
    bool force = false, repeat = false;
    if (!json_read_bool(call->arguments, "force", &force, err) ||
        !json_read_bool(call->arguments, "repeat", &repeat, err))
        return false;
    request->intent = force ? IMPORT_FORCE : repeat ? IMPORT_REPEAT : IMPORT_ADD;
    return true;
}

/* What a manifest says of a version, beyond its files. */
static bool read_properties(const struct call *call, struct import_job *job, struct error *err)
{
    const json_t *defaults = json_field(call->arguments, "defaults");
    job->request.defaults = defaults ? &job->defaults : NULL;
    return json_read_bool(call->arguments, "restricted", &job->request.restricted, err) &&
           (!defaults || sampling_defaults_from_json(defaults, &job->defaults, err) ||
            fail_field(err, "defaults", "defaults: %s", err->message));
}

static bool read_request(const struct call *call, struct import_job *job, struct error *err)
{
    struct import_request *request = &job->request;
    bool promote = true;
    json_t *keys;
    if (!json_read_string(call->arguments, "name", &request->name, err) ||
        !json_read_bool(call->arguments, "promote", &promote, err) ||
        !json_read_bool(call->arguments, "dry_run", &request->dry_run, err) ||
        !json_read_count(call->arguments, "version", 1, UINT32_MAX, &request->number, err) ||
        !read_texts(call, "ignore_keys", &keys, err) || !read_expectations(call, job, err) ||
        !read_intent(call, request, err) || !read_properties(call, job, err) ||
        !rollout_check_keep(call->arguments, err))
        return false;
    request->no_promote = !promote;
    request->ignored_keys = job->ignored_keys =
        xcalloc(json_array_size(keys) + 1, sizeof *job->ignored_keys);
    for (size_t i = 0; i < json_array_size(keys); i++)
        job->ignored_keys[i] = json_string_value(json_array_get(keys, i));
    return (request->dry_run && !request->name) ||
           catalog_check_name(call->service->catalog, request->name, err);
}

struct import_job *import_job_new(const struct call *call, struct error *err)
{
    struct import_job *job = xcalloc(1, sizeof *job);
    job->admin = call->admin;
    job->stage = "queued";
    job->started_ms = clock_wall_ms();

    /* A copy, because jansson's objects are not for two threads. */
    struct call own = *call;
    own.arguments = job->arguments = json_deep_copy(call->arguments);
    if (read_source(&own, job, err) && read_request(&own, job, err))
        return job;
    import_job_free(job);
    return NULL;
}

void import_job_free(struct import_job *job)
{
    upload_free(job->upload);
    json_decref(job->arguments);
    json_decref(job->result);
    free(job->ignored_keys);
    free(job->source);
    free(job->token);
    free(job->notice);
    free(job);
}

/* ---- Running */

static void set_stage(struct import_job *job, const char *stage, uint64_t done_bytes,
                      uint64_t total_bytes)
{
    pthread_mutex_lock(&job->admin->lock);
    job->stage = stage;
    job->done_bytes = done_bytes;
    job->total_bytes = total_bytes;
    pthread_mutex_unlock(&job->admin->lock);
}

static void on_progress(void *job, enum import_stage stage, uint64_t done_bytes,
                        uint64_t total_bytes)
{
    set_stage(job, import_stage_name(stage), done_bytes, total_bytes);
}

static void on_wait(void *context, const char *notice)
{
    struct import_job *job = context;
    pthread_mutex_lock(&job->admin->lock);
    job->stage = notice ? "wait" : import_stage_name(IMPORT_DOWNLOAD);
    free(job->notice);
    job->notice = notice ? xstrdup(notice) : NULL;
    pthread_mutex_unlock(&job->admin->lock);
}

static bool check_wanted(const struct import_job *job, struct error *err)
{
    return !job->cancel ||
           fail(err, ERR_CANCELLED, "the import was cancelled; nothing was changed");
}

/* Not earlier, so that a slow download never keeps a rollback waiting. */
static bool claim_name(void *context, struct error *err)
{
    struct import_job *job = context;
    if (job->request.dry_run)
        return true;
    job->has_claim =
        name_claim(job->admin, job->request.name, 2 * (int64_t)DEFAULT_TIMEOUT_US, err);
    if (!job->has_claim)
        return false;
    if (catalog_versions(job->admin->service->catalog, job->request.name, &job->before, NULL))
        rollout_keep(&job->rollout, job->arguments);
    return check_wanted(job, err);
}

static bool prepare_rollout(void *context, struct content *content, struct error *err)
{
    struct import_job *job = context;
    set_stage(job, "load", 0, content->size_bytes);
    return rollout_prepare(&job->rollout, content, err) && check_wanted(job, err);
}

static json_t *result_json(const struct import_job *job, const struct import_result *result)
{
    uint64_t ceiling_bytes = replicas_largest_pool(job->admin->service->replicas).ceiling_bytes;
    json_t *warnings = json_deep_copy(result->warnings);
    if (result->size_bytes > ceiling_bytes)
        json_array_append_new(
            warnings,
            json_sprintf("it takes %s and the adapter ceiling is %s, so its requests are "
                         "refused until `loractl set adapter-memory-fraction` raises that",
                         size_text(result->size_bytes).text, size_text(ceiling_bytes).text));

    json_t *reply =
        json_pack("{s:o, s:o, s:s, s:b, s:b, s:o}", "name", json_text(job->request.name), "version",
                  json_version_number(result->number), "digest", digest_text(&result->digest).text,
                  "added", result->added, "live", result->live, "commit",
                  json_text(*result->commit ? result->commit : NULL));
    put(reply, "removed", json_boolean(result->removed));
    put(reply, "repaired", json_boolean(result->repaired));
    put(reply, "defaults", sampling_defaults_json(&result->defaults));
    put_count(reply, "rank", result->rank);
    put_count(reply, "bytes", result->size_bytes);
    put_count(reply, "file_bytes", result->file_bytes);
    put_count(reply, "adapter_ceiling", ceiling_bytes);
    json_object_update_new(reply, json_deep_copy(result->details));
    put(reply, "warnings", warnings);
    return reply;
}

/* A merge has no files until they are made. */
static bool stage_files(struct import_job *job, struct error *err)
{
    if (job->request.origin != IMPORT_STAGED)
        return true;
    if (!job->upload) {
        set_stage(job, "merge", 0, 0);
        struct sampling_defaults inherited = {0};
        job->upload = merge_stage(job->admin->service, job->source, &inherited, err);
        if (!job->request.defaults)
            job->defaults = inherited;
        job->request.defaults = &job->defaults;
    }
    job->request.staged_folder = job->upload ? job->upload->folder : NULL;
    return job->upload != NULL;
}

static json_t *run(struct import_job *job, struct error *err)
{
    struct import_request *request = &job->request;
    request->needs_latest = true;
    request->progress = on_progress;
    request->waiting = on_wait;
    request->before_publish = claim_name;
    request->before_live = prepare_rollout;
    request->progress_context = job;
    request->cancel = &job->cancel;
    job->rollout = (struct rollout){job->admin, request->name, .timeout_us = DEFAULT_TIMEOUT_US};

    struct import_result result;
    bool ok = check_wanted(job, err) && stage_files(job, err) &&
              import_adapter(job->admin->service->catalog, request, &result, err);
    if (job->has_claim) {
        rollout_finish(&job->rollout);
        rollout_free_pruned(&job->rollout, &job->before);
        name_give_up(job->admin, request->name);
    }
    if (!ok)
        return NULL;
    if (result.added)
        log_info("added %s@%u from %s", request->name, result.number, job->source);
    json_t *reply = result_json(job, &result);
    import_result_free(&result);
    return reply;
}

void import_job_run(void *context)
{
    struct import_job *job = context;
    struct admin *admin = job->admin;
    struct error err = {0};
    job->has_begun = true;
    json_t *result = run(job, &err);
    upload_free(job->upload);
    job->upload = NULL;

    pthread_mutex_lock(&admin->lock);
    job->result = result;
    job->error = err;
    job->ended_us = clock_now_us();
    pthread_cond_broadcast(&admin->changed);
    pthread_mutex_unlock(&admin->lock);
}

/* ---- Reporting */

static const char *state_of(const struct import_job *job)
{
    if (!job->ended_us)
        return "running";
    if (job->result)
        return "done";
    return job->error.code == ERR_CANCELLED ? "cancelled" : "failed";
}

json_t *import_job_json(const struct import_job *job)
{
    json_t *reply =
        json_pack("{s:s, s:o, s:o, s:b, s:s, s:s}", "id", job->id, "name",
                  json_text(job->request.name), "source", json_text(job->source), "dry_run",
                  job->request.dry_run, "state", state_of(job), "stage", job->stage);
    put(reply, "notice", json_text(job->notice));
    put_count(reply, "done_bytes", job->done_bytes);
    put_count(reply, "total_bytes", job->total_bytes);
    put_count(reply, "started_ms", job->started_ms);
    put(reply, "result", job->result ? json_deep_copy(job->result) : json_null());
    put(reply, "error",
        job->ended_us && !job->result
            ? json_pack("{s:o, s:i}", "message", json_text(job->error.message), "code",
                        http_status_of(job->error.code))
            : json_null());
    return reply;
}
