#include "control/imports/uploads.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "adapters/import/files.h"
#include "adapters/import/import.h"
#include "adapters/store/blobs.h"
#include "base/files/file.h"
#include "base/memory.h"
#include "base/os/clock.h"
#include "control/state.h"

#define ABANDONED_US (600 * (int64_t)1000000)

void upload_free(struct upload *upload)
{
    if (!upload)
        return;
    store_discard(upload->folder);
    free(upload->source);
    free(upload);
}

static struct upload *take_abandoned(struct control *control)
{
    pthread_mutex_lock(&control->lock);
    size_t cursor = 0;
    struct upload *upload;
    while ((upload = table_next(&control->uploads, &cursor)) &&
           (upload->writers || clock_now_us() - upload->touched_us < ABANDONED_US))
        continue;
    if (upload)
        table_remove(&control->uploads, upload->id, strlen(upload->id));
    pthread_mutex_unlock(&control->lock);
    return upload;
}

void uploads_expire(struct control *control)
{
    for (struct upload *upload; (upload = take_abandoned(control));)
        upload_free(upload);
}

void uploads_free(struct control *control)
{
    size_t cursor = 0;
    for (struct upload *upload; (upload = table_next(&control->uploads, &cursor));)
        upload_free(upload);
    table_free(&control->uploads);
}

/* With the lock held. */
static struct upload *find_upload(struct control *control, const char *id, struct error *err)
{
    struct upload *upload = table_get(&control->uploads, id, strlen(id));
    if (!upload)
        error_set(err, ERR_NOT_FOUND, "", "there is no upload '%.40s'; start it again", id);
    return upload;
}

struct upload *upload_take(struct control *control, const char *id, struct error *err)
{
    pthread_mutex_lock(&control->lock);
    struct upload *upload = find_upload(control, id, err);
    if (upload && upload->writers) {
        error_set(err, ERR_CONFLICT, "", "a piece of this upload is still being written");
        upload = NULL;
    }
    if (upload)
        table_remove(&control->uploads, id, strlen(id));
    pthread_mutex_unlock(&control->lock);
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

bool upload_start(struct control *control, const char *source, const json_t *offered,
                  char id[UPLOAD_ID_BYTES], struct adapter_files *wanted, struct error *err)
{
    uploads_expire(control);
    if (!adapter_choose_files(source, is_offered, (void *)offered, wanted, err))
        return false;
    char *folder = store_staging_folder(control->store, err);
    if (!folder)
        return false;

    struct upload *upload = xmalloc(sizeof *upload);
    *upload =
        (struct upload){.folder = folder, .source = xstrdup(source), .touched_us = clock_now_us()};
    unsigned long long random[2];
    arc4random_buf(random, sizeof random);
    snprintf(upload->id, sizeof upload->id, "%016llx%016llx", random[0], random[1]);
    memcpy(id, upload->id, sizeof upload->id);

    pthread_mutex_lock(&control->lock);
    table_put(&control->uploads, upload->id, strlen(upload->id), upload);
    pthread_mutex_unlock(&control->lock);
    return true;
}

bool upload_discard(struct control *control, const char *id, struct error *err)
{
    struct upload *upload = upload_take(control, id, err);
    bool found = upload != NULL;
    upload_free(upload);
    return found;
}

/* ---- Pieces */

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

bool upload_write(struct control *control, const char *id, const char *file, int64_t offset,
                  const struct buffer *piece, struct error *err)
{
    if (!import_wants_file(file))
        return fail_field(err, "file", "'%.100s' is not one of an adapter's files", file);

    pthread_mutex_lock(&control->lock);
    struct upload *upload = find_upload(control, id, err);
    if (upload)
        upload->writers++;
    pthread_mutex_unlock(&control->lock);
    if (!upload)
        return false;

    char *path = blob_place(upload->folder, file, err);
    bool ok = path && write_piece(path, offset, piece, err);
    free(path);
    pthread_mutex_lock(&control->lock);
    upload->writers--;
    upload->touched_us = clock_now_us();
    pthread_mutex_unlock(&control->lock);
    return ok;
}
