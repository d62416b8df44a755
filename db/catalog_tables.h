/* catalog_tables.h - rows of names, versions, contents, files, bases and settings.
 *
 * Call these inside a transaction of database.h. Strings in a visited row last for that visit.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/json/json.h"
#include "db/database.h"

/* ---- Settings and bases. Strings that are returned are the caller's, and NULL when unset. */

char *db_setting(struct database *db, const char *key);
void db_put_setting(struct database *db, const char *key, const char *value);

char *db_base_commit(struct database *db, const char *source);
void db_put_base(struct database *db, const struct digest *fingerprint, const char *source,
                 const char *commit);

/* ---- Contents: what a digest stands for, however many versions share it. */

/* Digests of the text settings that a content brings; all zeros for one it does not. */
struct text_digests {
    struct digest tokenizer, chat, end_tokens;
};

struct content_row {
    struct digest digest;
    struct text_digests text;
    struct digest packing; /* the base, page layout and format for which the rest holds */
    uint32_t pages, rank, features, vocab;
    char unmixable[128]; /* or empty */
    const char *head;    /* its description, among its details too; borrowed, or NULL */
    bool saves_weights;  /* so its digest depends on the base; stored among its details */
};

struct file_row {
    char name[160];
    struct digest blob;
    uint64_t size_bytes;
};

/* Growing lists. A zeroed struct is empty, and the owner frees `items`. */
struct file_list {
    struct file_row *items;
    size_t count, capacity;
};

struct digest_list {
    struct digest *items;
    size_t count, capacity;
};

struct file_row *file_list_add(struct file_list *files, const char *name);

bool file_is_weights(const struct file_row *file);

/* The blob of the weights, which every content has. */
const struct digest *file_list_weights(const struct file_list *files);

/* Of the files' names and bytes, in whatever order they are listed. */
struct digest file_list_digest(const struct file_list *files);

void db_add_content(struct database *db, const struct content_row *content, const json_t *details,
                    const struct file_list *files);

/* Replaces what depends on the packing. */
void db_update_content(struct database *db, const struct content_row *content);

/* Fills `files`, and returns the details as new JSON; NULL when there is no such content. */
json_t *db_content(struct database *db, const struct digest *content, struct file_list *files);

/* A content that has just these files, `preferred` if it does; or zeros. */
struct digest db_content_with_files(struct database *db, const struct file_list *files,
                                    const struct digest *preferred);

/* Adds the blobs that nothing refers to any longer to `freed`. */
void db_drop_content(struct database *db, const struct digest *content, struct digest_list *freed);

/* Contents of versions accepted for this base that were measured for another packing. */
void db_unmeasured_contents(struct database *db, const struct digest *base,
                            const struct digest *packing, struct digest_list *out);
void db_unnamed_contents(struct database *db, struct digest_list *out);

/* Both in ascending order. */
void db_contents(struct database *db, struct digest_list *out);
void db_blobs(struct database *db, struct digest_list *out);

/* The NAME@NUMBER of the first few versions that need a blob, as a new JSON array. */
json_t *db_blob_users(struct database *db, const struct digest *blob);

/* ---- Names and versions */

struct adapter_state {
    uint32_t live, previous, canary; /* 0 for none */
    double canary_share;
    int64_t canary_since_ms; /* when the last canary started; it stays when that ends */
    bool canary_guarded;
    bool guard_came_last; /* it ended the canary, and the roles have not changed since */
    bool pinned, disabled;
};

struct version_row {
    const char *name;
    uint32_t number;
    struct content_row content;
    struct digest base; /* the fingerprint of the base it was accepted for */
    const char *source;
    const char *commit; /* or NULL */
    bool restricted;
    const char *defaults; /* for sampling, as JSON; NULL if schema 1 stored it */
    int64_t added_ms;
};

typedef void version_visitor(void *context, const struct adapter_state *state,
                             const struct version_row *version);

/* By name, then number. Every name has a version. */
void db_each_version(struct database *db, version_visitor *visit, void *context);

/* {"commit", "warnings"} as new JSON. */
json_t *db_version_notes(struct database *db, const char *name, uint32_t number);

/* It also drops what canary_tables.h holds that this state outdates. */
void db_put_adapter(struct database *db, const char *name, const struct adapter_state *state);

void db_remove_adapter(struct database *db, const char *name);

void db_add_version(struct database *db, const struct version_row *version, const json_t *warnings);
void db_rebase_version(struct database *db, const char *name, uint32_t number,
                       const struct digest *base, const json_t *warnings);
void db_restrict_version(struct database *db, const char *name, uint32_t number);
void db_remove_version(struct database *db, const char *name, uint32_t number);

/* The first of the names that have this content from this hub commit and are disabled, or NULL. */
char *db_disabled_name_with(struct database *db, const struct digest *content, const char *commit);

/* ---- Numbers. Those that a name has given out are remembered for ever, with their content and
 * sampling defaults. */

uint32_t db_last_number(struct database *db, const char *name);
bool db_number_stood_for_other(struct database *db, const char *name, uint32_t number,
                               const struct digest *content, const char *defaults);

/* The last number that stood for this since the name was last removed whole, or 0. A number from
 * schema 1 had no defaults, or with `schema_1_matches` any. */
uint32_t db_number_of(struct database *db, const char *name, const struct digest *content,
                      const char *defaults, bool schema_1_matches);

/* The last number that ever stood for the content, or 0. */
uint32_t db_number_ever_of(struct database *db, const char *name, const struct digest *content);

bool db_name_had_in_schema_1(struct database *db, const char *name, const struct digest *content);

/* ---- What --lora-modules last gave for each name. It outlives the name. */

struct module_row {
    const char *name;
    struct digest content;
    struct digest files; /* which stay the same on another base, where the content may not */
    const char *defaults;
};

enum module_record {
    MODULE_UNRECORDED,
    MODULE_UNCHANGED,
    MODULE_CHANGED,
};

enum module_record db_compare_module(struct database *db, const struct module_row *module);
void db_put_module(struct database *db, const struct module_row *module);
