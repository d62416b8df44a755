#include "control/imports/uploads.h"

#include <event2/util.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "adapters/import/files.h"
#include "adapters/import/import.h"
#include "adapters/store/blobs.h"
#include "api/admin/answers.h"
#include "base/files/file.h"
#include "base/memory.h"
#include "base/os/clock.h"

#define ABANDONED_US (600 * (int64_t)1000000)
#define MAX_OFFERED_FILES 100000 /* A training run's folder may hold its data too. */

void upload_free(struct upload *upload)
{
    if (!upload)
        return;
    store_discard(upload->folder);
    free(upload->source);
    free(upload);
}

static struct upload *take_abandoned(struct admin *admin)
{
    pthread_mutex_lock(&admin->lock);
    size_t cursor = 0;
    struct upload *upload;
    while ((upload = table_next(&admin->uploads, &cursor)) &&
           (upload->writers || clock_now_us() - upload->touched_us < ABANDONED_US))
        continue;
    if (upload)
        table_remove(&admin->uploads, upload->id, strlen(upload->id));
    pthread_mutex_unlock(&admin->lock);
    return upload;
}

void uploads_expire(struct admin *admin)
{
    for (struct upload *upload; (upload = take_abandoned(admin));)
        upload_free(upload);
}

void uploads_free(struct admin *admin)
{
    size_t cursor = 0;
    for (struct upload *upload; (upload = table_next(&admin->uploads, &cursor));)
        upload_free(upload);
    table_free(&admin->uploads);
}

/* With the lock held. */
static struct upload *find_upload(struct admin *admin, const char *id, struct error *err)
{
    struct upload *upload = table_get(&admin->uploads, id, strlen(id));
    if (!upload)
        error_set(err, ERR_NOT_FOUND, "", "there is no upload '%.40s'; start it again", id);
    return upload;
}

struct upload *upload_take(struct admin *admin, const char *id, struct error *err)
{
    pthread_mutex_lock(&admin->lock);
    struct upload *upload = find_upload(admin, id, err);
    if (upload && upload->writers) {
        error_set(err, ERR_CONFLICT, "", "a piece of this upload is still being written");
        upload = NULL;
    }
    if (upload)
        table_remove(&admin->uploads, id, strlen(id));
    pthread_mutex_unlock(&admin->lock);
    return upload;
}

/* ---- Starting */

static bool is_offered(void *files, const char *name)
{
    for (size_t i = 0; i < json_array_size(files); i++)
        if (fnmatch(name, json_string_value(json_array_get(files, i)), FNM_PATHNAME) == 0)
            return true;
    return false;
}

json_t *answer_start_upload(const struct call *call, struct error *err)
{
    struct admin *admin = call->admin;
    const char *source = "an upload";
    json_t *offered;
    struct adapter_files chosen;
    uploads_expire(admin);
    if (!json_read_string(call->arguments, "source", &source, err) ||
        !read_many_texts(call, "files", MAX_OFFERED_FILES, &offered, err) ||
        !adapter_choose_files(source, is_offered, offered, &chosen, err))
        return NULL;
    char *folder = store_staging_folder(call->service->store, err);
    if (!folder)
        return NULL;

    struct upload *upload = xmalloc(sizeof *upload);
    *upload =
        (struct upload){.folder = folder, .source = xstrdup(source), .touched_us = clock_now_us()};
    unsigned long long random[2];
    evutil_secure_rng_get_bytes(random, sizeof random);
    snprintf(upload->id, sizeof upload->id, "%016llx%016llx", random[0], random[1]);
    json_t *wanted = json_array();
    for (size_t i = 0; i < chosen.count; i++)
        json_array_append_new(wanted, json_string(chosen.names[i]));
    json_t *reply = json_pack("{s:s, s:o}", "id", upload->id, "files", wanted);

    pthread_mutex_lock(&admin->lock);
    table_put(&admin->uploads, upload->id, strlen(upload->id), upload);
    pthread_mutex_unlock(&admin->lock);
    return reply;
}

json_t *answer_discard_upload(const struct call *call, struct error *err)
{
    const char *id = required_text(call, "id", err);
    struct upload *upload = id ? upload_take(call->admin, id, err) : NULL;
    if (!upload)
        return NULL;
    upload_free(upload);
    return json_object();
}

/* ---- Pieces */

/* A piece may repeat what was sent, but may leave no gap, which would read as zeros. */
static bool write_piece(const char *path, int64_t offset, const struct buffer *piece,
                        struct error *err)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0)
        return fail_errno(err, "create %s", path);
    int64_t size_bytes = lseek(fd, 0, SEEK_END);
    bool ok = offset <= size_bytes ||
              fail_field(err, "offset", "offset is %lld, but the file has only %lld bytes so far",
                         (long long)offset, (long long)size_bytes);
    ok = ok && (lseek(fd, offset, SEEK_SET) == offset || fail_errno(err, "write %s", path)) &&
         file_write_all(fd, path, buffer_text(piece), piece->length, err);
    close(fd);
    return ok;
}

json_t *answer_upload_piece(const struct call *call, struct error *err)
{
    struct admin *admin = call->admin;
    const char *id = required_text(call, "id", err);
    const char *file = id ? required_text(call, "file", err) : NULL;
    int64_t offset = 0;
    if (!file || !json_read_integer(call->arguments, "offset", 0, INT64_MAX, &offset, err))
        return NULL;
    if (!import_wants_file(file)) {
        error_set(err, ERR_INVALID, "file", "'%.100s' is not one of an adapter's files", file);
        return NULL;
    }

    pthread_mutex_lock(&admin->lock);
    struct upload *upload = find_upload(admin, id, err);
    if (upload)
        upload->writers++;
    pthread_mutex_unlock(&admin->lock);
    if (!upload)
        return NULL;

    char *path = blob_place(upload->folder, file, err);
    bool ok = path && write_piece(path, offset, call->body, err);
    free(path);
    pthread_mutex_lock(&admin->lock);
    upload->writers--;
    upload->touched_us = clock_now_us();
    pthread_mutex_unlock(&admin->lock);
    return ok ? json_object() : NULL;
}
