/* content.h - an adapter's files opened against the base: measured, and packed in memory. */
#pragma once

#include "adapters/library.h"
#include "adapters/store/blobs.h"
#include "base/json/json.h"

struct content {
    struct peft_adapter *peft;
    struct content_row row;  /* the digests are the caller's to fill */
    struct digest tokenizer; /* of the one that its requests use; set by own_text_check */
    json_t *warnings;
    json_t *details;
    char *view;          /* of stored files, or NULL */
    uint64_t used_bytes; /* of the packed run */
    char *run;           /* after content_pack */
};

/* Whatever these return, end with content_close. `ignored_keys` is an array, or NULL. */
bool content_open(struct library *library, const char *folder, json_t *ignored_keys,
                  struct content *out, struct error *err);
bool content_open_stored(struct library *library, const struct digest *digest,
                         enum blob_check check, struct content *out, struct error *err);

/* This is also what finds weights that are not finite. */
bool content_pack(struct library *library, struct content *content, struct error *err);

void content_close(struct content *content);
