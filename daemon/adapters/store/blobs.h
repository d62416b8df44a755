/* blobs.h - adapters' original files, each stored once under its SHA-256.
 *
 * A blob appears by rename once it is durable, and is never written in place.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "adapters/store/store.h"
#include "db/catalog_tables.h"

/* Told of each piece that is read. Returning false, with `err`, stops the work. */
struct blob_meter {
    bool (*advance)(void *context, uint64_t size_bytes, struct error *err);
    void *context;
};

/* Sets file->blob and file->size_bytes from the bytes read at `from`. With `to`, also writes them
 * to that new file, durably. `meter` may be NULL. */
bool blob_read(const char *from, const char *to, const struct blob_meter *meter,
               struct file_row *file, struct error *err);

/* Only the copy and the size. blob_read and blob_sync of the copy can then go on beside other work.
 */
bool blob_copy(const char *from, const char *to, const struct blob_meter *meter,
               struct file_row *file, struct error *err);
bool blob_sync(const char *path, struct error *err);

/* ERR_CORRUPT unless the blob is there and has its digest. `copy_path` is as `to` above. */
bool blob_verify(struct store *store, const struct digest *blob, const char *copy_path,
                 struct error *err);

/* Moves the staged files whose digests are among `wanted` into the store, durably. A blob that is
 * there already is replaced, which repairs it if it was damaged. */
bool blobs_install(struct store *store, const char *staged_folder, const struct file_list *staged,
                   const struct file_list *wanted, struct error *err);

enum blob_check {
    VERIFY_NOTHING,
    VERIFY_TEXT, /* all but the weights */
    VERIFY_ALL,
};

/* A staging folder in which a content's files have their names, for readers that want a folder.
 * The caller ends with store_discard. `details` may be NULL, or gets the content's new JSON. */
char *blobs_view(struct store *store, const struct digest *content, enum blob_check check,
                 json_t **details, struct error *err);

/* "folder/name", once the subfolder that the name may have exists. The caller frees it. */
char *blob_place(const char *folder, const char *name, struct error *err);
