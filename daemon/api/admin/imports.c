/* imports.c - the routes that upload an adapter's files, and that start and follow imports. */
#include "control/imports/imports.h"

#include "api/admin/answers.h"
#include "control/imports/uploads.h"

#define MAX_OFFERED_FILES 100000 /* A training run's folder may hold its data too. */
#define LONGEST_WAIT_S 60

/* ---- Uploads */

json_t *answer_start_upload(const struct call *call, struct error *err)
{
    const char *source = "an upload";
    json_t *offered;
    char id[UPLOAD_ID_BYTES];
    struct adapter_files wanted;
    if (!json_read_string(call->arguments, "source", &source, err) ||
        !read_many_texts(call, "files", MAX_OFFERED_FILES, &offered, err) ||
        !upload_start(call->admin->control, source, offered, id, &wanted, err))
        return NULL;
    json_t *files = json_array();
    for (size_t i = 0; i < wanted.count; i++)
        json_array_append_new(files, json_string(wanted.names[i]));
    return json_pack("{s:s, s:o}", "id", id, "files", files);
}

json_t *answer_upload_piece(const struct call *call, struct error *err)
{
    const char *id = required_text(call, "id", err);
    const char *file = id ? required_text(call, "file", err) : NULL;
    int64_t offset = 0;
    bool ok = file && json_read_integer(call->arguments, "offset", 0, INT64_MAX, &offset, err) &&
              upload_write(call->admin->control, id, file, offset, call->body, err);
    return ok ? json_object() : NULL;
}

json_t *answer_discard_upload(const struct call *call, struct error *err)
{
    const char *id = required_text(call, "id", err);
    return id && upload_discard(call->admin->control, id, err) ? json_object() : NULL;
}

/* ---- An import's arguments */

static bool read_source(const struct call *call, struct import_order *order, struct error *err)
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
    order->source = hub ? hub : path;
    order->origin = hub ? IMPORT_HUB : IMPORT_PATH;
    order->merge_terms = terms;
    order->upload_id = uploaded ? required_text(call, "upload", err) : NULL;
    return !uploaded || order->upload_id;
}

static bool read_switches(const struct call *call, struct import_order *order, struct error *err)
{
    bool promote = true, force = false, repeat = false;
    bool ok = json_read_bool(call->arguments, "promote", &promote, err) &&
              json_read_bool(call->arguments, "dry_run", &order->dry_run, err) &&
              json_read_bool(call->arguments, "force", &force, err) &&
              json_read_bool(call->arguments, "repeat", &repeat, err) &&
              json_read_bool(call->arguments, "restricted", &order->restricted, err);
    order->no_promote = !promote;
    order->intent = force ? IMPORT_FORCE : repeat ? IMPORT_REPEAT : IMPORT_ADD;
    return ok;
}

static bool read_digest(const struct call *call, struct import_arguments *out, struct error *err)
{
    const char *text = NULL;
    if (!json_read_string(call->arguments, "digest", &text, err))
        return false;
    out->order.expected_digest = text ? &out->digest : NULL;
    return !text || digest_parse(text, &out->digest) ||
           fail_field(err, "digest", "digest must be 64 lower-case hex digits");
}

static bool read_files_digest(const struct call *call, struct import_order *order,
                              struct error *err)
{
    const char *text = NULL;
    return json_read_string(call->arguments, "files_digest", &text, err) &&
           (!text || digest_parse(text, &order->files_digest) ||
            fail_field(err, "files_digest", "files_digest must be 64 lower-case hex digits"));
}

static bool read_defaults(const struct call *call, struct import_arguments *out, struct error *err)
{
    const json_t *defaults = json_field(call->arguments, "defaults");
    out->order.defaults = defaults ? &out->defaults : NULL;
    return !defaults || sampling_defaults_from_json(defaults, &out->defaults, err) ||
           fail_field(err, "defaults", "defaults: %s", err->message);
}

bool read_import_arguments(const struct call *call, struct import_arguments *out, struct error *err)
{
    *out = (struct import_arguments){0};
    struct import_order *order = &out->order;
    json_t *ignored_keys = NULL, *labels = NULL;
    bool ok = read_source(call, order, err) &&
              json_read_string(call->arguments, "name", &order->name, err) &&
              read_switches(call, order, err) &&
              json_read_count(call->arguments, "version", 1, UINT32_MAX, &order->number, err) &&
              read_texts(call, "ignore_keys", &ignored_keys, err) &&
              read_many_texts(call, "labels", MAX_OUTPUT_VALUES, &labels, err) &&
              json_read_bool(call->arguments, "multi_label", &order->multi_label, err) &&
              read_expected_version(call, &order->expected_live, err) &&
              read_digest(call, out, err) && read_files_digest(call, order, err) &&
              read_defaults(call, out, err) && read_kept_versions(call, &order->keep, err);
    order->ignored_keys = ignored_keys;
    order->labels = labels;
    return ok;
}

/* ---- An import's status */

static json_t *result_json(const struct import_status *status)
{
    const struct import_result *result = &status->result;
    json_t *reply =
        json_pack("{s:o, s:o, s:s, s:b, s:b, s:o}", "name", json_text(status->name), "version",
                  json_version_number(result->number), "digest", digest_text(&result->digest).text,
                  "added", result->added, "live", result->live, "commit",
                  json_text(*result->commit ? result->commit : NULL));
    json_put(reply, "removed", json_boolean(result->removed));
    if (result->ended_canary)
        json_put_count(reply, "ended_canary", result->ended_canary);
    json_put(reply, "repaired", json_boolean(result->repaired));
    json_put(reply, "defaults", sampling_defaults_json(&result->defaults));
    json_put(reply, "task", json_string(task_names[result->task]));
    json_put_count(reply, "rank", result->rank);
    json_put_count(reply, "bytes", result->size_bytes);
    json_put_count(reply, "file_bytes", result->file_bytes);
    json_put_count(reply, "adapter_ceiling", status->ceiling_bytes);
    json_object_update_new(reply, json_deep_copy(result->details));
    json_put(reply, "warnings", json_deep_copy(result->warnings));
    return reply;
}

static const char *state_of(const struct import_status *status)
{
    if (!status->ended_us)
        return "running";
    if (status->succeeded)
        return "done";
    return status->error.code == ERR_CANCELLED ? "cancelled" : "failed";
}

static json_t *status_json(const struct import_status *status)
{
    json_t *reply =
        json_pack("{s:s, s:o, s:o, s:b, s:s, s:s}", "id", status->id, "name",
                  json_text(status->name), "source", json_text(status->source), "dry_run",
                  status->dry_run, "state", state_of(status), "stage", status->stage);
    json_put(reply, "notice", json_text(status->notice));
    json_put_count(reply, "done_bytes", status->done_bytes);
    json_put_count(reply, "total_bytes", status->total_bytes);
    json_put_count(reply, "started_ms", status->started_ms);
    json_put(reply, "result", status->succeeded ? result_json(status) : json_null());
    json_put(reply, "error",
             status->ended_us && !status->succeeded
                 ? json_pack("{s:o, s:i}", "message", json_text(status->error.message), "code",
                             http_status_of(status->error.code))
                 : json_null());
    return reply;
}

static void store_status(void *reply, const struct import_status *status)
{
    *(json_t **)reply = status_json(status);
}

static void prepend_status(void *list, const struct import_status *status)
{
    json_array_insert_new(list, 0, status_json(status));
}

/* ---- Imports */

json_t *answer_start_import(const struct call *call, struct error *err)
{
    struct import_arguments arguments;
    json_t *reply = NULL;
    if (read_import_arguments(call, &arguments, err))
        import_start(call->admin->control, &arguments.order, store_status, &reply, err);
    else if (arguments.order.upload_id) /* A refused import uses up its upload like any other. */
        upload_discard(call->admin->control, arguments.order.upload_id, &(struct error){0});
    return reply;
}

json_t *answer_import(const struct call *call, struct error *err)
{
    const char *id = required_text(call, "id", err);
    double wait_s = 0;
    if (!id || !json_read_number(call->arguments, "wait_s", 0, LONGEST_WAIT_S, &wait_s, err))
        return NULL;
    json_t *reply = NULL;
    if (!import_watch(call->admin->control, id, (int64_t)(wait_s * 1e6), store_status, &reply))
        error_set(err, ERR_NOT_FOUND, "id",
                  "there is no import '%.40s'; `loractl events` says what became of earlier ones",
                  id);
    return reply;
}

json_t *answer_imports(const struct call *call, struct error *err)
{
    uint32_t most_ended = UINT32_MAX;
    if (!json_read_count(call->arguments, "ended", 0, UINT32_MAX, &most_ended, err))
        return NULL;
    json_t *list = json_array();
    imports_list(call->admin->control, most_ended, prepend_status, list);
    return json_pack("{s:o}", "imports", list);
}
