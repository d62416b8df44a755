/* binding.h - an adapter's files opened against the base: measured, and packed in memory. */
#pragma once

#include "adapters/content_table.h"
#include "adapters/store/blobs.h"
#include "base/json/json.h"

struct binding {
    struct peft_adapter *peft;
    struct content_row row;       /* the digests are the caller's to fill */
    struct digest tokenizer;      /* of the one that its requests use; set by own_text_check */
    struct digest tokenizer_file; /* the tokenizer_file_digest of its own, or zeros */
    json_t *warnings;
    json_t *details;
    char *view;          /* of stored files, or NULL */
    uint64_t used_bytes; /* of the packed run */
    char *run;           /* after binding_pack */
};

/* Whatever these return, end with binding_close. `ignored_keys` is an array, or NULL. */
bool binding_open(struct content_table *contents, const char *folder, json_t *ignored_keys,
                  struct binding *out, struct error *err);
bool binding_open_stored(struct content_table *contents, const struct digest *digest,
                         enum blob_check check, struct binding *out, struct error *err);

/* This is also what finds weights that are not finite. */
bool binding_pack(struct content_table *contents, struct binding *binding, struct error *err);

void binding_close(struct binding *binding);
