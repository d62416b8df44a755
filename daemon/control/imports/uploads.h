/* uploads.h - an adapter's files, sent in pieces to a staging folder, for an import to take. */
#pragma once

#include "adapters/import/files.h"
#include "base/buffer.h"
#include "control/control.h"

#define UPLOAD_ID_BYTES 33

struct upload {
    char id[UPLOAD_ID_BYTES];
    char *folder;
    char *source; /* where the files came from, for the record */
    int64_t touched_us;
    unsigned writers;
};

/* `offered` is an array of the client's paths, or NULL. `wanted` gets those that it should send. */
bool upload_start(struct control *control, const char *source, const json_t *offered,
                  char id[UPLOAD_ID_BYTES], struct adapter_files *wanted, struct error *err);

/* A piece may repeat what was sent, but may leave no gap, which would read as zeros. */
bool upload_write(struct control *control, const char *id, const char *file, int64_t offset,
                  const struct buffer *piece, struct error *err);

bool upload_discard(struct control *control, const char *id, struct error *err);

/* Ends the upload, and hands its files to the caller. */
struct upload *upload_take(struct control *control, const char *id, struct error *err);

/* Removes its files. NULL is allowed. */
void upload_free(struct upload *upload);

/* Removes those that their clients have abandoned. */
void uploads_expire(struct control *control);
void uploads_free(struct control *control);
