/* uploads.h - an adapter's files, sent in pieces to a staging folder, for an import to take. */
#pragma once

#include "control/state.h"

struct upload {
    char id[33];
    char *folder;
    char *source; /* where the files came from, for the record */
    int64_t touched_us;
    unsigned writers;
};

/* The caller now owns it. */
struct upload *upload_take(struct admin *admin, const char *id, struct error *err);

/* Removes its files. NULL is allowed. */
void upload_free(struct upload *upload);

/* Removes those that their clients have abandoned. */
void uploads_expire(struct admin *admin);
void uploads_free(struct admin *admin);
