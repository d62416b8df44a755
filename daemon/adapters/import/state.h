/* state.h - an import under way, for the files that carry it out. */
#pragma once

#include "adapters/import/import.h"
#include "adapters/pack/binding.h"

struct import {
    struct catalog *catalog;
    const struct import_request *request;
    char *source;                  /* as it is recorded */
    char commit[HUB_COMMIT_BYTES]; /* or empty */
    char *staged;                  /* the store's own copy of the files */
    bool in_memory; /* that copy is not on the disk, so nothing of it can be stored */
    struct file_list files;
    uint64_t file_bytes;
    uint64_t copied_bytes;
    struct binding binding;
    struct digest plain_digest; /* the content's, unless digest.c chooses another */
    struct sampling_text defaults;
    char *packed; /* the packed copy's path in `staged` */
    uint64_t packed_bytes;
};

/* A new folder for its files. The caller ends with store_discard. */
char *import_new_folder(const struct import *import, struct error *err);

/* Reports progress, and fails if the import has been cancelled. */
bool import_advance(const struct import *import, enum import_stage stage, uint64_t done_bytes,
                    uint64_t total_bytes, struct error *err);

/* source.c: finds the source's files and copies them to `staged`. The weights are neither hashed
 * nor durable until import_pack. */
bool import_fetch(struct import *import, struct error *err);

/* head_options.c: the first comes before the binding is opened, and the second after. */
bool import_offer_head_options(const struct import *import, struct error *err);
bool import_settle_head_options(struct import *import, struct error *err);

/* pack.c: the passes over the weights. They give the digests and the packed copy. */
bool import_pack(struct import *import, struct error *err);

/* ---- digest.c */

struct digest import_plain_digest(const struct peft_adapter *peft, const struct text_digests *text);

/* Of the files' bytes. */
struct digest import_files_digest(const struct import *import);

/* With `changing` held. Refuses any but the expected digest. */
bool import_choose_digest(const struct import *import, struct digest *out, struct error *err);

/* ---- verdict.c */

struct adapter;

struct verdict {
    enum {
        VERDICT_NEW,
        VERDICT_KNOWN,   /* the name has it */
        VERDICT_PROMOTE, /* the name has it, and it is to go live */
        VERDICT_REMOVED, /* the name had it */
    } kind;
    const struct version *version; /* where the name has it */
    uint32_t removed_number;
};

/* With `changing` held. `adapter` is NULL for a new name. */
bool import_judge(const struct import *import, const struct adapter *adapter, struct verdict *out,
                  struct error *err);

struct module_row import_module_row(const struct import *import);

/* publish.c: sets what the result says of the name. Unless it is a dry run, it moves the
 * files into the store and commits the version. */
bool import_publish(struct import *import, struct import_result *result, struct error *err);
