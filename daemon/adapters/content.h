/* content.h - what a digest stands for: an adapter's weights and text, fitted to the served base.
 *
 * A version is a number under a name, and points at content. Several versions may point at the
 * same, and the engine and the host cache know only content.
 *
 * There is one object for each digest, so pointers can be compared and used as keys while held. Its
 * fields but the label never change, and any thread may read them, hold it and release it. While
 * content is held its files stay in the store, whatever happens to the versions that pointed at it.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/digest.h"
#include "base/error.h"
#include "formats/head/head.h"
#include "model/config/config.h"
#include "model/model.h"

struct chat;
struct checkpoint;
struct tokenizer;

/* What turns a request into tokens and ends it. */
struct model_text {
    const struct tokenizer *tokenizer; /* NULL for a base without one */
    const struct chat *chat;           /* likewise */
    uint32_t end_tokens[MAX_END_TOKENS];
    uint32_t end_token_count;
};

/* Makes the chat's eos_token an end token: many models name it in tokenizer_config.json alone. */
void model_text_add_chat_end(struct model_text *text);

/* What versions are checked against and packed for. The pointers are borrowed. */
struct base_model {
    const char *served_name;
    char *const *other_names; /* that requests may use too; ends with NULL, or is NULL */
    const char *source;       /* the folder or hub id, as given */
    const char *commit;       /* NULL unless it came from the hub */
    const char *folder;
    struct digest fingerprint;
    struct digest checksum; /* zeros under dummy weights */
    const struct model_config *config;
    const struct checkpoint
        *checkpoint; /* NULL under dummy weights; DoRA and saved modules need it */
    struct page_layout page;
    uint32_t max_vocab; /* the largest vocabulary the memory plan allows; 0 for the base's own */
    struct model_text text;
    char *const *ignored_keys; /* that every import overlooks; ends with NULL, or is NULL */
};

/* `name` if it is one of the base's, else NULL. */
const char *base_model_match(const struct base_model *base, const char *name);

struct content {
    struct digest digest;
    /* NAME@NUMBER as it was last asked for, for events and the log. Names can share content, so it
     * changes, and is not for a client's eyes. Each text lasts as long as the content. */
    const char *_Atomic label;
    uint32_t pages;      /* packed, for all shards */
    uint64_t size_bytes; /* those pages: what it takes in a group's pools or the host cache */
    uint32_t rank;       /* the largest */
    uint32_t features;   /* enum adapter_feature */
    uint32_t vocab;      /* the base's, unless it adds tokens */
    struct head head;
    const char *unmixable; /* why it can't be part of a mix ("uses DoRA"), or NULL */
    bool own_text;         /* its tokenizer, template or end tokens differ from the base's */
    bool merged;           /* made for a request, and in no catalog; see blend.h */
};

/* In the order in which content leaves a full tier. */
enum content_role {
    ROLE_NONE,
    ROLE_PREVIOUS, /* where a rollback goes */
    ROLE_SERVING,  /* live or the canary of an enabled name, or in use */
    ROLE_COUNT,
};

/* The highest that any of its names gives it at this moment. It takes no lock. */
enum content_role content_role(const struct content *content);

/* Returns its argument. */
struct content *content_hold(struct content *content);

/* Never waits for the disk. NULL is allowed. */
void content_release(struct content *content);

/* Its tokenizer, template and end tokens, each the base's unless it has its own. They
 * last while the content is held. With `own_text` the first call reads files, so make it off the
 * event loop; without, it returns at once. */
bool content_text(struct content *content, struct model_text *out, struct error *err);
