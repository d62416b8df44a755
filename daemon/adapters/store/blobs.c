#include "adapters/store/blobs.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/files/file.h"
#include "base/memory.h"
#include "base/size.h"

#define PIECE_BYTES MIB

/* `to`, `meter` and `hasher` may each be NULL. */
static bool read_pieces(const char *from, const char *to, const struct blob_meter *meter,
                        struct hasher *hasher, struct file_row *file, struct error *err)
{
    int source = -1;
    if (!file_open(from, &source, &file->size_bytes, err))
        return false;
    struct stat before = {0};
    fstat(source, &before);
    int target = to ? open(to, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666) : -1;
    bool ok = !to || target >= 0 || fail_errno(err, "create %s", to);

    char *piece = xmalloc(PIECE_BYTES);
    for (uint64_t done = 0; ok && done < file->size_bytes; done += PIECE_BYTES) {
        size_t length = MIN(PIECE_BYTES, file->size_bytes - done);
        ok = file_read_at(source, from, piece, length, done, err) &&
             (!to || file_write_all(target, to, piece, length, err)) &&
             (!meter || meter->advance(meter->context, length, err));
        if (ok && hasher)
            hasher_add(hasher, piece, length);
    }
    free(piece);

    if (ok || err->code == ERR_CORRUPT) /* as for a file that ends early */
        ok = file_check_unchanged(source, from, &before, err) && ok;
    if (target >= 0 && close(target) != 0)
        ok = ok && fail_errno(err, "write %s", to);
    close(source);
    return ok;
}

bool blob_read(const char *from, const char *to, const struct blob_meter *meter,
               struct file_row *file, struct error *err)
{
    struct hasher *hasher = hasher_new();
    bool ok = read_pieces(from, to, meter, hasher, file, err);
    file->blob = hasher_finish(hasher);
    return ok && (!to || blob_sync(to, err));
}

bool blob_copy(const char *from, const char *to, const struct blob_meter *meter,
               struct file_row *file, struct error *err)
{
    return read_pieces(from, to, meter, NULL, file, err);
}

bool blob_sync(const char *path, struct error *err)
{
    int fd = -1;
    uint64_t size_bytes = 0;
    if (!file_open(path, &fd, &size_bytes, err))
        return false;
    bool ok = fsync(fd) == 0 || fail_errno(err, "write %s", path);
    close(fd);
    return ok;
}

bool blob_verify(struct store *store, const struct digest *blob, const char *copy_path,
                 struct error *err)
{
    char *path = store_path(store, STORE_BLOBS, blob);
    struct file_row found = {0};
    bool missing = !path_is_file(path);
    bool ok = missing || blob_read(path, copy_path, NULL, &found, err);
    if (ok && !digest_equal(&found.blob, blob))
        ok = fail(err, ERR_CORRUPT,
                  "blob %s is %s; add the adapter again from its source, or restore a backup", path,
                  missing ? "missing" : "corrupt");
    free(path);
    return ok;
}

static bool has_blob(const struct file_list *files, const struct digest *blob)
{
    for (size_t i = 0; i < files->count; i++)
        if (digest_equal(&files->items[i].blob, blob))
            return true;
    return false;
}

bool blobs_install(struct store *store, const char *staged_folder, const struct file_list *staged,
                   const struct file_list *wanted, struct error *err)
{
    bool ok = true;
    for (size_t i = 0; ok && i < staged->count; i++) {
        if (!has_blob(wanted, &staged->items[i].blob))
            continue;
        char *from = path_join(staged_folder, staged->items[i].name);
        char *to = store_path(store, STORE_BLOBS, &staged->items[i].blob);
        ok = rename(from, to) == 0 || fail_errno(err, "store %s", to);
        free(from);
        free(to);
    }
    char *folder = path_join(store_folder(store), STORE_BLOBS);
    ok = ok && folder_sync(folder, err);
    free(folder);
    return ok;
}

char *blob_place(const char *folder, const char *name, struct error *err)
{
    char *path = path_join(folder, name);
    if (!strchr(name, '/'))
        return path;
    char *parent = xmemdup(path, strrchr(path, '/') - path);
    bool ok = folder_create(parent, err);
    free(parent);
    if (ok)
        return path;
    free(path);
    return NULL;
}

static bool link_file(struct store *store, const char *view, const struct file_row *file,
                      enum blob_check check, struct error *err)
{
    bool verified = check == VERIFY_ALL || (check == VERIFY_TEXT && !file_is_weights(file));
    if (verified && !blob_verify(store, &file->blob, NULL, err))
        return fail_context(err, "%s", file->name);

    char *blob = store_path(store, STORE_BLOBS, &file->blob);
    char *path = blob_place(view, file->name, err);
    bool ok = path && (symlink(blob, path) == 0 || fail_errno(err, "create %s", path));
    free(path);
    free(blob);
    return ok;
}

/* Serving needs views, so they must not depend on a disk that takes writes. */
static char *view_folder(struct store *store, struct error *err)
{
    struct error ignored;
    char *folder = store_staging_folder(store, err);
    return folder ? folder : store_memory_folder(&ignored);
}

char *blobs_view(struct store *store, const struct digest *content, enum blob_check check,
                 json_t **details, struct error *err)
{
    struct database *db = store_database(store);
    struct file_list files = {0};
    database_begin_read(db);
    json_t *found = db_content(db, content, &files);
    bool ok = database_finish(db, err) &&
              (found || fail(err, ERR_NOT_FOUND, "its files are no longer in the catalog"));

    char *view = ok ? view_folder(store, err) : NULL;
    for (size_t i = 0; view && i < files.count; i++)
        if (!link_file(store, view, &files.items[i], check, err)) {
            store_discard(view);
            view = NULL;
        }
    if (view && details)
        *details = json_incref(found);
    json_decref(found);
    free(files.items);
    return view;
}
