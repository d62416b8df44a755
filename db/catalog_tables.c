#include "db/catalog_tables.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/os/clock.h"
#include "base/text/cstring.h"

static char *first_text(struct database *db, sqlite3_stmt *row)
{
    return database_next(db, row) && column_text(row, 0) ? xstrdup(column_text(row, 0)) : NULL;
}

static void collect_digests(struct database *db, sqlite3_stmt *row, struct digest_list *out)
{
    while (database_next(db, row)) {
        out->items = array_reserve(out->items, &out->capacity, out->count + 1, sizeof *out->items);
        out->items[out->count++] = column_digest(row, 0);
    }
}

static json_t *column_json(sqlite3_stmt *row, int column)
{
    struct error ignored;
    const char *text = column_text(row, column);
    json_t *value = text ? json_parse(text, strlen(text), "the catalog", &ignored) : NULL;
    return value ? value : json_null();
}

static char *dump_json(const json_t *value)
{
    struct buffer text = {0};
    json_append(&text, value);
    return buffer_take(&text);
}

/* ---- Settings and bases */

char *db_setting(struct database *db, const char *key)
{
    return first_text(
        db, database_query(db, "SELECT value FROM settings WHERE key = ?", BIND(TEXT(key))));
}

void db_put_setting(struct database *db, const char *key, const char *value)
{
    database_run(db, "REPLACE INTO settings VALUES (?, ?)", BIND(TEXT(key), TEXT(value)));
}

char *db_base_commit(struct database *db, const char *source)
{
    return first_text(
        db,
        database_query(db, "SELECT hub_commit FROM bases WHERE source = ? ORDER BY served_ms DESC",
                       BIND(TEXT(source))));
}

void db_put_base(struct database *db, const struct digest *fingerprint, const char *source,
                 const char *commit)
{
    database_run(db, "REPLACE INTO bases VALUES (coalesce(?, ''), coalesce(?, ''), ?, ?)",
                 BIND(DIGEST(fingerprint), TEXT(source), TEXT(commit), INTEGER(clock_wall_ms())));
}

/* ---- Contents */

struct file_row *file_list_add(struct file_list *files, const char *name)
{
    files->items =
        array_reserve(files->items, &files->capacity, files->count + 1, sizeof *files->items);
    struct file_row *file = &files->items[files->count++];
    *file = (struct file_row){0};
    snprintf(file->name, sizeof file->name, "%s", name);
    return file;
}

bool file_is_weights(const struct file_row *file)
{
    return text_starts_with(file->name, "adapter_model.");
}

const struct digest *file_list_weights(const struct file_list *files)
{
    size_t i = 0;
    while (i + 1 < files->count && !file_is_weights(&files->items[i]))
        i++;
    return &files->items[i].blob;
}

static int by_name(const void *left, const void *right)
{
    const struct file_row *a = left, *b = right;
    return strcmp(a->name, b->name);
}

struct digest file_list_digest(const struct file_list *files)
{
    struct file_row *sorted = xmemdup(files->items, files->count * sizeof *sorted);
    qsort(sorted, files->count, sizeof *sorted, by_name);
    struct hasher *hasher = hasher_new();
    for (size_t i = 0; i < files->count; i++) {
        hasher_add(hasher, sorted[i].name, strlen(sorted[i].name) + 1);
        hasher_add(hasher, &sorted[i].blob, sizeof sorted[i].blob);
    }
    free(sorted);
    return hasher_finish(hasher);
}

static void note_saved_weights(struct database *db, const struct content_row *content)
{
    if (content->saves_weights)
        database_run(db,
                     "UPDATE contents SET details = json_set(details, '$.saves_weights', "
                     "json('true')) WHERE digest = ?",
                     BIND(DIGEST(&content->digest)));
}

void db_add_content(struct database *db, const struct content_row *content, const json_t *details,
                    const struct file_list *files)
{
    char *text = dump_json(details);
    database_run(db, "INSERT INTO contents VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, nullif(?, ''), ?)",
                 BIND(DIGEST(&content->digest), DIGEST(&content->text.tokenizer),
                      DIGEST(&content->text.chat), DIGEST(&content->text.end_tokens),
                      DIGEST(&content->packing), INTEGER(content->pages), INTEGER(content->rank),
                      INTEGER(content->features), INTEGER(content->vocab), TEXT(content->unmixable),
                      TEXT(text)));
    free(text);
    note_saved_weights(db, content);
    for (size_t i = 0; i < files->count; i++)
        database_run(db, "INSERT INTO files VALUES (?, ?, ?, ?)",
                     BIND(DIGEST(&content->digest), TEXT(files->items[i].name),
                          DIGEST(&files->items[i].blob), INTEGER(files->items[i].size_bytes)));
}

void db_update_content(struct database *db, const struct content_row *content)
{
    database_run(db,
                 "UPDATE contents SET packing = ?, pages = ?, rank = ?, features = ?, vocab = ?, "
                 "unmixable = nullif(?, '') WHERE digest = ?",
                 BIND(DIGEST(&content->packing), INTEGER(content->pages), INTEGER(content->rank),
                      INTEGER(content->features), INTEGER(content->vocab), TEXT(content->unmixable),
                      DIGEST(&content->digest)));
    note_saved_weights(db, content);
}

json_t *db_content(struct database *db, const struct digest *content, struct file_list *files)
{
    sqlite3_stmt *row = database_query(
        db, "SELECT name, blob, size_bytes FROM files WHERE content = ?", BIND(DIGEST(content)));
    while (database_next(db, row)) {
        struct file_row *file = file_list_add(files, column_text(row, 0));
        file->blob = column_digest(row, 1);
        file->size_bytes = sqlite3_column_int64(row, 2);
    }
    row =
        database_query(db, "SELECT details FROM contents WHERE digest = ?", BIND(DIGEST(content)));
    return database_next(db, row) ? column_json(row, 0) : NULL;
}

static bool has_just_files(struct database *db, const struct digest *content,
                           const struct file_list *files)
{
    bool same = database_integer(db, "SELECT count(*) FROM files WHERE content = ?",
                                 BIND(DIGEST(content))) == (int64_t)files->count;
    for (size_t i = 0; same && i < files->count; i++)
        same = database_integer(
            db, "SELECT blob = ? FROM files WHERE content = ? AND name = ?",
            BIND(DIGEST(&files->items[i].blob), DIGEST(content), TEXT(files->items[i].name)));
    return same;
}

struct digest db_content_with_files(struct database *db, const struct file_list *files,
                                    const struct digest *preferred)
{
    sqlite3_stmt *row =
        database_query(db, "SELECT content FROM files WHERE blob = ? ORDER BY content != ?",
                       BIND(DIGEST(file_list_weights(files)), DIGEST(preferred)));
    while (database_next(db, row)) {
        struct digest content = column_digest(row, 0);
        if (has_just_files(db, &content, files))
            return content;
    }
    return (struct digest){0};
}

void db_drop_content(struct database *db, const struct digest *content, struct digest_list *freed)
{
    collect_digests(db,
                    database_query(db,
                                   "SELECT DISTINCT blob FROM files AS own WHERE content = ?1 AND "
                                   "NOT EXISTS (SELECT 1 FROM files WHERE blob = own.blob AND "
                                   "content != ?1)",
                                   BIND(DIGEST(content))),
                    freed);
    database_run(db, "DELETE FROM contents WHERE digest = ?", BIND(DIGEST(content)));
    database_run(db, "DELETE FROM last_swaps WHERE content = ?", BIND(DIGEST(content)));
}

void db_unmeasured_contents(struct database *db, const struct digest *base,
                            const struct digest *packing, struct digest_list *out)
{
    collect_digests(db,
                    database_query(db,
                                   "SELECT digest FROM contents WHERE packing != ? AND EXISTS "
                                   "(SELECT 1 FROM versions WHERE content = digest AND "
                                   "base = coalesce(?, ''))",
                                   BIND(DIGEST(packing), DIGEST(base))),
                    out);
}

void db_unnamed_contents(struct database *db, struct digest_list *out)
{
    collect_digests(db,
                    database_query(db,
                                   "SELECT digest FROM contents WHERE NOT EXISTS "
                                   "(SELECT 1 FROM versions WHERE content = digest)",
                                   NULL),
                    out);
}

void db_contents(struct database *db, struct digest_list *out)
{
    collect_digests(db, database_query(db, "SELECT digest FROM contents ORDER BY 1", NULL), out);
}

void db_blobs(struct database *db, struct digest_list *out)
{
    collect_digests(db, database_query(db, "SELECT DISTINCT blob FROM files ORDER BY 1", NULL),
                    out);
}

json_t *db_blob_users(struct database *db, const struct digest *blob)
{
    json_t *users = json_array();
    sqlite3_stmt *row = database_query(db,
                                       "SELECT DISTINCT versions.name || '@' || number FROM files "
                                       "JOIN versions USING (content) WHERE blob = ? LIMIT 20",
                                       BIND(DIGEST(blob)));
    while (database_next(db, row))
        json_array_append_new(users, json_text(column_text(row, 0)));
    return users;
}

/* ---- Names and versions */

void db_each_version(struct database *db, version_visitor *visit, void *context)
{
    sqlite3_stmt *row = database_query(
        db,
        "SELECT live, previous, canary, canary_share, pinned, disabled, "
        "name, number, base, source, hub_commit, restricted, added_ms, "
        "digest, tokenizer, chat, end_tokens, packing, pages, rank, features, vocab, "
        "coalesce(unmixable, ''), defaults, canary_since_ms, canary_guarded, "
        "json_extract(details, '$.head') "
        "FROM versions JOIN adapters USING (name) JOIN contents ON digest = content "
        "ORDER BY name, number",
        NULL);
    while (database_next(db, row)) {
        struct adapter_state state = {
            .live = sqlite3_column_int64(row, 0),
            .previous = sqlite3_column_int64(row, 1),
            .canary = sqlite3_column_int64(row, 2),
            .canary_share = sqlite3_column_double(row, 3),
            .canary_since_ms = sqlite3_column_int64(row, 24),
            .canary_guarded = sqlite3_column_int(row, 25) && sqlite3_column_int64(row, 2),
            .guard_came_last = sqlite3_column_int(row, 25) && !sqlite3_column_int64(row, 2),
            .pinned = sqlite3_column_int(row, 4),
            .disabled = sqlite3_column_int(row, 5),
        };
        struct version_row version = {
            .name = column_text(row, 6),
            .number = sqlite3_column_int64(row, 7),
            .base = column_digest(row, 8),
            .source = column_text(row, 9),
            .commit = column_text(row, 10),
            .restricted = sqlite3_column_int(row, 11),
            .defaults = column_text(row, 23),
            .added_ms = sqlite3_column_int64(row, 12),
            .content.digest = column_digest(row, 13),
            .content.text = {column_digest(row, 14), column_digest(row, 15),
                             column_digest(row, 16)},
            .content.packing = column_digest(row, 17),
            .content.pages = sqlite3_column_int64(row, 18),
            .content.rank = sqlite3_column_int64(row, 19),
            .content.features = sqlite3_column_int64(row, 20),
            .content.vocab = sqlite3_column_int64(row, 21),
            .content.head = column_text(row, 26),
        };
        snprintf(version.content.unmixable, sizeof version.content.unmixable, "%s",
                 column_text(row, 22));
        visit(context, &state, &version);
    }
}

json_t *db_version_notes(struct database *db, const char *name, uint32_t number)
{
    sqlite3_stmt *row = database_query(
        db, "SELECT hub_commit, warnings FROM versions WHERE name = ? AND number = ?",
        BIND(TEXT(name), INTEGER(number)));
    if (!database_next(db, row))
        return json_object();
    return json_pack("{s:o, s:o}", "commit", json_text(column_text(row, 0)), "warnings",
                     column_json(row, 1));
}

/* Without a canary, canary_guarded stands for guard_came_last. */
void db_put_adapter(struct database *db, const char *name, const struct adapter_state *state)
{
    database_run(db,
                 "INSERT INTO adapters VALUES (?1, nullif(?2, 0), nullif(?3, 0), nullif(?4, 0), "
                 "?5, ?6, ?7, ?8, ?9, NULL) ON CONFLICT (name) DO UPDATE SET live = excluded.live, "
                 "previous = excluded.previous, canary = excluded.canary, canary_share = ?5, "
                 "pinned = ?6, disabled = ?7, canary_since_ms = ?8, canary_guarded = ?9, "
                 "canary_evidence = iif(?4 AND canary_since_ms = ?8, canary_evidence, NULL)",
                 BIND(TEXT(name), INTEGER(state->live), INTEGER(state->previous),
                      INTEGER(state->canary), REAL(state->canary_share), INTEGER(state->pinned),
                      INTEGER(state->disabled), INTEGER(state->canary_since_ms),
                      INTEGER(state->canary_guarded || state->guard_came_last)));
    database_run(db,
                 "UPDATE numbers SET guard_ended_ms = NULL, guard_reason = NULL "
                 "WHERE name = ? AND number IN (?, ?) AND guard_reason NOT NULL",
                 BIND(TEXT(name), INTEGER(state->live), INTEGER(state->canary)));
}

void db_remove_adapter(struct database *db, const char *name)
{
    database_run(db, "DELETE FROM adapters WHERE name = ?", BIND(TEXT(name)));
    database_run(db, "UPDATE numbers SET name_removed = 1 WHERE name = ? AND NOT name_removed",
                 BIND(TEXT(name)));
}

void db_add_version(struct database *db, const struct version_row *version, const json_t *warnings)
{
    char *text = dump_json(warnings);
    database_run(db, "INSERT INTO versions VALUES (?, ?, ?, coalesce(?, ''), ?, ?, ?, ?, ?, ?)",
                 BIND(TEXT(version->name), INTEGER(version->number),
                      DIGEST(&version->content.digest), DIGEST(&version->base),
                      TEXT(version->source), TEXT(version->commit), INTEGER(version->restricted),
                      INTEGER(version->added_ms), TEXT(text), TEXT(version->defaults)));
    free(text);
    database_run(db,
                 "INSERT INTO numbers (name, number, content, defaults) VALUES (?1, ?2, ?3, ?4) "
                 "ON CONFLICT DO UPDATE SET content = ?3, defaults = ?4, name_removed = 0",
                 BIND(TEXT(version->name), INTEGER(version->number),
                      DIGEST(&version->content.digest), TEXT(version->defaults)));
}

void db_restrict_version(struct database *db, const char *name, uint32_t number)
{
    database_run(db, "UPDATE versions SET restricted = 1 WHERE name = ? AND number = ?",
                 BIND(TEXT(name), INTEGER(number)));
}

void db_rebase_version(struct database *db, const char *name, uint32_t number,
                       const struct digest *base, const json_t *warnings)
{
    char *text = dump_json(warnings);
    database_run(
        db,
        "UPDATE versions SET base = coalesce(?, ''), warnings = ? WHERE name = ? AND number = ?",
        BIND(DIGEST(base), TEXT(text), TEXT(name), INTEGER(number)));
    free(text);
}

void db_remove_version(struct database *db, const char *name, uint32_t number)
{
    database_run(db, "DELETE FROM versions WHERE name = ? AND number = ?",
                 BIND(TEXT(name), INTEGER(number)));
}

char *db_disabled_name_with(struct database *db, const struct digest *content, const char *commit)
{
    return first_text(db, database_query(db,
                                         "SELECT name FROM versions JOIN adapters USING (name) "
                                         "WHERE content = ? AND hub_commit = ? AND disabled",
                                         BIND(DIGEST(content), TEXT(commit))));
}

/* ---- Numbers */

uint32_t db_last_number(struct database *db, const char *name)
{
    return database_integer(db, "SELECT max(number) FROM numbers WHERE name = ?", BIND(TEXT(name)));
}

bool db_number_stood_for_other(struct database *db, const char *name, uint32_t number,
                               const struct digest *content, const char *defaults)
{
    return database_integer(db,
                            "SELECT content != ? OR coalesce(defaults, '{}') != ? FROM numbers "
                            "WHERE name = ? AND number = ?",
                            BIND(DIGEST(content), TEXT(defaults), TEXT(name), INTEGER(number)));
}

uint32_t db_number_of(struct database *db, const char *name, const struct digest *content,
                      const char *defaults, bool schema_1_matches)
{
    return database_integer(
        db,
        "SELECT max(number) FROM numbers INDEXED BY numbers_by_content WHERE name = ? AND "
        "content = ? AND NOT name_removed AND "
        "(coalesce(defaults, '{}') = ? OR (defaults IS NULL AND ?))",
        BIND(TEXT(name), DIGEST(content), TEXT(defaults), INTEGER(schema_1_matches)));
}

uint32_t db_number_ever_of(struct database *db, const char *name, const struct digest *content)
{
    return database_integer(db, "SELECT max(number) FROM numbers WHERE name = ? AND content = ?",
                            BIND(TEXT(name), DIGEST(content)));
}

bool db_name_had_in_schema_1(struct database *db, const char *name, const struct digest *content)
{
    return database_integer(db,
                            "SELECT 1 FROM numbers INDEXED BY numbers_by_content WHERE name = ? "
                            "AND content = ? AND defaults IS NULL",
                            BIND(TEXT(name), DIGEST(content)));
}

/* ---- --lora-modules */

enum module_record db_compare_module(struct database *db, const struct module_row *module)
{
    sqlite3_stmt *row = database_query(
        db,
        "SELECT (content = ?2 OR files = ?3) AND defaults = ?4 FROM lora_modules WHERE name = ?1",
        BIND(TEXT(module->name), DIGEST(&module->content), DIGEST(&module->files),
             TEXT(module->defaults)));
    if (!database_next(db, row))
        return MODULE_UNRECORDED;
    return sqlite3_column_int(row, 0) ? MODULE_UNCHANGED : MODULE_CHANGED;
}

void db_put_module(struct database *db, const struct module_row *module)
{
    database_run(db,
                 "INSERT INTO lora_modules VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE SET "
                 "content = ?2, files = ?3, defaults = ?4 "
                 "WHERE (content, files, defaults) != (?2, ?3, ?4)",
                 BIND(TEXT(module->name), DIGEST(&module->content), DIGEST(&module->files),
                      TEXT(module->defaults)));
}
