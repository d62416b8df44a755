/* library.h - the versions that exist in memory, and what they share. Private to this folder. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "adapters/store/store.h"
#include "adapters/version.h"
#include "base/table.h"
#include "db/catalog.h"

struct library {
    struct store *store;
    struct base_model base;
    struct text_digests base_text;
    struct digest packing; /* names the base, the page layout and the packed format together */

    pthread_mutex_t lock;           /* for the tables; never held across a read or a write */
    struct table versions;          /* struct shelved, by digest */
    struct table tokenizers;        /* struct shared_tokenizer, by digest */
    struct table tokenizer_digests; /* what sets of tokenizer files were found to hold */
    pthread_mutex_t loading_text;   /* so that a tokenizer is loaded once; taken before `lock` */

    atomic_bool released; /* a version has ended since files were last collected */
};

/* A version with its private part. */
struct shelved {
    struct version version;
    struct library *library;
    atomic_uint holds;
    atomic_uint selections;
    atomic_uint roles[ROLE_COUNT]; /* how many names give it each */
    struct table labels;           /* each that it has had; under the library's lock */
    struct text_digests own;       /* all zeros where it has the base's */

    atomic_bool text_loaded; /* the rest is set once, before this */
    struct model_text text;
    struct shared_tokenizer *tokenizer;
    struct chat *chat;
};

static inline struct shelved *shelved_of(struct version *version)
{
    return (struct shelved *)version;
}

static inline bool digest_is_set(const struct digest *digest)
{
    return !digest_equal(digest, &(struct digest){0});
}

bool library_open(struct library *library, struct store *store, const struct base_model *base,
                  struct error *err);
void library_close(struct library *library);

/* The content's version, held. It is made, and labelled by this name, if nobody holds it yet. */
struct version *library_version(struct library *library, const struct content_row *content,
                                const char *name, uint32_t number);

/* A held stand-in with no pages, for listing content that this base does not serve. */
struct version *library_stand_in(struct library *library, const struct content_row *content,
                                 const char *name, uint32_t number);

/* Makes this the version's label. */
void library_relabel(struct version *version, const char *label);

bool library_holds(struct library *library, const struct digest *digest);
