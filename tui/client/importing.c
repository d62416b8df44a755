#include "tui/client/importing.h"

#include <dirent.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/cli/progress.h"
#include "base/files/file.h"
#include "base/files/other_formats.h"
#include "base/memory.h"
#include "base/size.h"
#include "tui/cli/output.h"
#include "tui/client/reply.h"

/* A file is uploaded in pieces of this size, which bounds the memory on both sides. */
#define PIECE_BYTES (4 * MIB)
#define POLL_S 0.2
#define TEMPLATE_FOLDER "additional_chat_templates"

/* ---- Sources */

/* A mistyped "adapters/sql" is a path if there is a folder "adapters": sending it to the hub would
 * leak the name, and could import a stranger's adapter. */
static bool source_means_hub(const char *source)
{
    if (path_exists(source) || strchr("/.~", *source) || !strchr(source, '/'))
        return false;
    char *first = xmemdup(source, strcspn(source, "/"));
    bool local = path_is_folder(first) && !strchr(source, '@');
    free(first);
    return !local;
}

/* The absolute path of the folder meant. A file's own link is not followed, because in the hub's
 * cache it leads out of the snapshot. */
static char *find_folder(const char *source, struct error *err)
{
    const char *name = basename(source);
    bool is_file = path_is_file(source);
    if (is_file && other_format_advice(name)) {
        error_set(err, ERR_UNSUPPORTED, "", "%s: %s", source, other_format_advice(name));
        return NULL;
    }
    if (is_file && strcmp(name, "adapter_config.json") != 0 &&
        strncmp(name, "adapter_model.", 14) != 0) {
        error_set(err, ERR_INVALID, "",
                  "%s is not an adapter's folder, nor its config or weights file", source);
        return NULL;
    }
    char *path = is_file ? xasprintf("%.*s.", (int)(name - source), source) : xstrdup(source);
    char *folder = realpath(path, NULL);
    if (!folder)
        error_set_errno(err, "%s", source);
    if (!folder && err->code == ERR_NOT_FOUND)
        error_set(err, ERR_NOT_FOUND, "",
                  "%s: no such file or folder; for the hub, write ORG/NAME@REVISION", source);
    free(path);
    return folder;
}

/* Lists the files to offer. The daemon asks for those that it needs, and only they are uploaded. */
static bool list_files(const char *folder, const char *prefix, json_t *names, struct error *err)
{
    DIR *stream = opendir(folder);
    if (!stream)
        return fail_errno(err, "%s", folder);
    bool ok = true;
    for (const struct dirent *entry; ok && (entry = readdir(stream));) {
        if (*entry->d_name == '.')
            continue;
        char *path = path_join(folder, entry->d_name);
        char *name = xasprintf("%s%s%s", prefix, *prefix ? "/" : "", entry->d_name);
        struct error ignored; /* An adapter needs nothing from its other subfolders. */
        if (strcmp(name, TEMPLATE_FOLDER) == 0 && !path_is_file(path))
            ok = list_files(path, name, names, err) ||
                 fail_context(err, "its chat templates can't be read, as when a link is broken");
        else if (!path_is_folder(path))
            json_array_append_new(names, json_text(name));
        else if (!*prefix)
            list_files(path, name, names, &ignored);
        free(name);
        free(path);
    }
    closedir(stream);
    return ok;
}

/* ---- Uploading */

struct sending {
    struct client *client;
    const char *folder;
    const char *id;
    struct import_watch watch;
    char *piece;
    uint64_t done_bytes, total_bytes;
};

static bool send_piece(struct sending *sending, const char *name, uint64_t offset,
                       size_t size_bytes, struct error *err)
{
    json_t *query =
        json_pack("{s:s, s:s, s:I}", "id", sending->id, "file", name, "offset", (json_int_t)offset);
    json_t *reply =
        client_put(sending->client, "/admin/upload", query, sending->piece, size_bytes, err);
    if (!reply)
        return false;
    json_decref(reply);
    sending->done_bytes += size_bytes;
    if (sending->watch.progress)
        sending->watch.progress(sending->watch.context, "upload", sending->done_bytes,
                                sending->total_bytes);
    return true;
}

static bool send_file(struct sending *sending, const char *name, const char *path,
                      struct error *err)
{
    int fd;
    uint64_t size_bytes, offset = 0;
    struct stat before;
    if (!file_open(path, &fd, &size_bytes, err))
        return false;
    bool ok = fstat(fd, &before) == 0 || fail_errno(err, "%s", path);
    do { /* An empty file takes one piece too. */
        size_t piece_bytes = MIN(PIECE_BYTES, size_bytes - offset);
        ok = ok && file_read_at(fd, path, sending->piece, piece_bytes, offset, err) &&
             send_piece(sending, name, offset, piece_bytes, err);
        offset += piece_bytes;
    } while (ok && offset < size_bytes);
    ok = ok && file_check_unchanged(fd, path, &before, err);
    close(fd);
    return ok;
}

static bool send_files(struct sending *sending, const json_t *names, struct error *err)
{
    size_t count = json_array_size(names);
    char **paths = xcalloc(count + 1, sizeof *paths);
    for (size_t i = 0; i < count; i++) {
        paths[i] = path_join(sending->folder, json_string_value(json_array_get(names, i)));
        struct stat status;
        sending->total_bytes += stat(paths[i], &status) == 0 ? status.st_size : 0;
    }
    sending->piece = xmalloc(PIECE_BYTES);
    bool ok = true;
    for (size_t i = 0; i < count; i++) {
        ok = ok && send_file(sending, json_string_value(json_array_get(names, i)), paths[i], err);
        free(paths[i]);
    }
    free(sending->piece);
    free(paths);
    return ok;
}

/* A daemon gets only files that were offered to it, whatever it asks for. */
static bool check_offered(const json_t *wanted, const json_t *offered, struct error *err)
{
    for (size_t i = 0; i < json_array_size(wanted); i++) {
        bool found = false;
        for (size_t j = 0; j < json_array_size(offered); j++)
            found = found || json_equal(json_array_get(wanted, i), json_array_get(offered, j));
        if (!found)
            return fail(err, ERR_INVALID, "the daemon asked for a file that is not the adapter's");
    }
    return true;
}

static bool upload_folder(struct sending *sending, json_t *arguments, struct error *err)
{
    json_t *offered = json_array(), *upload = NULL;
    if (list_files(sending->folder, "", offered, err))
        upload = client_post(
            sending->client, "/admin/uploads",
            json_pack("{s:O, s:o}", "files", offered, "source", json_text(sending->folder)), err);
    sending->id = text_at(upload, "id");
    const json_t *wanted = json_object_get(upload, "files");
    bool ok = upload && check_offered(wanted, offered, err) && send_files(sending, wanted, err);
    struct error ignored; /* Then it expires. */
    if (ok)
        json_object_set_new(arguments, "upload", json_string(sending->id));
    else if (upload)
        json_decref(client_post(sending->client, "/admin/uploads/discard",
                                json_pack("{s:s}", "id", sending->id), &ignored));
    json_decref(upload);
    json_decref(offered);
    return ok;
}

json_t *import_start(struct client *client, const char *source, json_t *arguments,
                     struct import_watch watch, struct error *err)
{
    bool ok = true;
    if (source && source_means_hub(source)) {
        json_object_set_new(arguments, "hub", json_text(source));
    } else if (source) {
        char *folder = find_folder(source, err);
        ok = folder &&
             upload_folder(&(struct sending){client, folder, .watch = watch}, arguments, err);
        free(folder);
    }
    if (ok)
        return client_post(client, "/admin/imports", arguments, err);
    json_decref(arguments);
    return NULL;
}

/* ---- Waiting */

struct bar {
    char stage[16];
    struct progress progress;
};

static void draw_bar(void *context, const char *stage, uint64_t done_bytes, uint64_t total_bytes)
{
    struct bar *bar = context;
    if (strcmp(bar->stage, stage) != 0) {
        progress_finish(&bar->progress);
        snprintf(bar->stage, sizeof bar->stage, "%s", stage);
        bar->progress = progress_start(bar->stage, PROGRESS_SILENT);
    }
    if (total_bytes)
        progress_report(&bar->progress, done_bytes, total_bytes);
}

static json_t *import_follow(struct client *client, json_t *job, struct error *err)
{
    struct bar bar = {0};
    json_t *told = NULL;
    while (job && text_is(job, "state", "running")) {
        if (json_field(job, "notice") && !json_equal(json_field(job, "notice"), told)) {
            progress_finish(&bar.progress);
            print_notice("%s", text_at(job, "notice"));
        }
        json_decref(told);
        told = json_incref(json_field(job, "notice"));
        draw_bar(&bar, text_at(job, "stage"), integer_at(job, "done_bytes"),
                 integer_at(job, "total_bytes"));
        json_t *query = json_pack("{s:s, s:f}", "id", text_at(job, "id"), "wait_s", POLL_S);
        json_t *later = client_get(client, "/admin/import", query, err);
        if (!later && err->code == ERR_CANCELLED)
            error_set(err, ERR_CANCELLED, "",
                      "interrupted; the import goes on, and `loractl cancel %s` ends it",
                      text_at(job, "id"));
        json_decref(job);
        job = later;
    }
    progress_finish(&bar.progress);
    json_decref(told);
    json_t *result = json_incref(json_field(job, "result"));
    if (job && !result)
        error_set(err, ERR_INVALID, "", "%s", text_at(json_object_get(job, "error"), "message"));
    json_decref(job);
    return result;
}

json_t *import_run(struct client *client, const char *source, json_t *arguments, struct error *err)
{
    struct bar bar = {0};
    json_t *job =
        import_start(client, source, arguments, (struct import_watch){draw_bar, &bar}, err);
    progress_finish(&bar.progress);
    return import_follow(client, job, err);
}
