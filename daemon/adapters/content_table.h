/* content_table.h - the content that is held in memory, by digest. Private to daemon/adapters. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "adapters/content.h"
#include "adapters/store/store.h"
#include "base/table.h"
#include "db/catalog_tables.h"

struct content_table {
    struct store *store;
    struct base_model base;
    struct text_digests base_text;
    struct digest packing; /* names the base, the page layout and the packed format together */

    pthread_mutex_t lock;           /* for the tables; never held across a read or a write */
    struct table by_digest;         /* struct content_internals */
    struct table tokenizers;        /* struct shared_tokenizer, by digest */
    struct table tokenizer_digests; /* what sets of tokenizer files were found to hold */
    pthread_mutex_t loading_text;   /* so that a tokenizer is loaded once; taken before `lock` */

    atomic_bool released; /* some content has been let go since files were last collected */
};

/* Content with the fields that only daemon/adapters sees. */
struct content_internals {
    struct content content;
    struct content_table *contents;
    atomic_uint holds;
    atomic_uint selections;
    atomic_uint roles[ROLE_COUNT]; /* how many names give it each */
    struct table labels;           /* each that it has had; under the table's lock */
    struct text_digests own;       /* all zeros where it has the base's */

    atomic_bool text_loaded; /* the rest is set once, before this */
    struct model_text text;
    struct shared_tokenizer *tokenizer;
    struct chat *chat;
};

static inline struct content_internals *internals_of(struct content *content)
{
    return (struct content_internals *)content;
}

static inline bool digest_is_set(const struct digest *digest)
{
    return !digest_equal(digest, &(struct digest){0});
}

bool content_table_open(struct content_table *contents, struct store *store,
                        const struct base_model *base, struct error *err);
void content_table_close(struct content_table *contents);

/* The row's content, held. It is made, and labelled by this name, if nobody holds it yet. */
struct content *content_table_get(struct content_table *contents, const struct content_row *row,
                                  const char *name, uint32_t number);

/* A held stand-in with no pages, for listing content that this base does not serve. */
struct content *content_table_stand_in(struct content_table *contents,
                                       const struct content_row *row, const char *name,
                                       uint32_t number);

/* Makes this the content's label. */
void content_table_relabel(struct content *content, const char *label);

bool content_table_holds(struct content_table *contents, const struct digest *digest);
