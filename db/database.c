#include "db/database.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/files/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/table.h"
#include "db/migrations.h"

#define APPLICATION_ID 0x4c6f5241 /* "LoRA" */
#define BUSY_TIMEOUT_MS 30000
#define PAGE_BYTES 4096
#define CACHED_PAGES 1024 /* what two connections keep, at SQLite's 2 MB each */

struct database {
    char *path;
    sqlite3 *sqlite;
    pthread_mutex_t lock;
    struct table statements; /* by their text */
    struct error failure;    /* the first of this transaction */
    void (*before_write)(void *context);
    void *context;
};

static enum error_code code_of(int result)
{
    switch (result) {
    case SQLITE_FULL:
        return ERR_DISK_FULL;
    case SQLITE_CORRUPT:
    case SQLITE_NOTADB:
        return ERR_CORRUPT;
    case SQLITE_BUSY:
        return ERR_TIMEOUT;
    case SQLITE_NOMEM:
        return ERR_MEMORY;
    default:
        return ERR_IO;
    }
}

static bool succeeded(struct database *db, int result)
{
    if (result == SQLITE_OK || result == SQLITE_ROW || result == SQLITE_DONE)
        return true;
    if (!db->failure.code)
        error_set(&db->failure, code_of(result), "", "%s: %s", db->path,
                  sqlite3_errmsg(db->sqlite));
    return false;
}

/* ---- Statements */

static int bind_value(sqlite3_stmt *statement, int index, const struct sql_value *value)
{
    if (value->type == SQL_INTEGER)
        return sqlite3_bind_int64(statement, index, value->integer);
    if (value->type == SQL_REAL)
        return sqlite3_bind_double(statement, index, value->real);
    if (value->type == SQL_TEXT)
        return sqlite3_bind_text(statement, index, value->text, -1, SQLITE_TRANSIENT);
    if (value->type == SQL_BLOB)
        return sqlite3_bind_blob64(statement, index, value->blob.bytes, value->blob.size_bytes,
                                   SQLITE_TRANSIENT);
    if (!value->digest || digest_equal(value->digest, &(struct digest){0}))
        return sqlite3_bind_null(statement, index);
    return sqlite3_bind_text(statement, index, digest_text(value->digest).text, -1,
                             SQLITE_TRANSIENT);
}

sqlite3_stmt *database_query(struct database *db, const char *sql, const struct sql_value *values)
{
    if (db->failure.code)
        return NULL;
    sqlite3_stmt *statement = table_get(&db->statements, sql, strlen(sql));
    if (!statement) {
        if (!succeeded(db, sqlite3_prepare_v2(db->sqlite, sql, -1, &statement, NULL)))
            return NULL;
        table_put(&db->statements, sql, strlen(sql), statement);
    }
    sqlite3_reset(statement);
    for (int i = 0; values && values[i].type != SQL_END; i++)
        succeeded(db, bind_value(statement, i + 1, &values[i]));
    return statement;
}

bool database_next(struct database *db, sqlite3_stmt *row)
{
    if (db->failure.code)
        return false;
    int result = sqlite3_step(row);
    return succeeded(db, result) && result == SQLITE_ROW;
}

void database_run(struct database *db, const char *sql, const struct sql_value *values)
{
    sqlite3_stmt *statement = database_query(db, sql, values);
    while (database_next(db, statement))
        continue;
}

int64_t database_integer(struct database *db, const char *sql, const struct sql_value *values)
{
    sqlite3_stmt *row = database_query(db, sql, values);
    int64_t value = database_next(db, row) ? sqlite3_column_int64(row, 0) : 0;
    sqlite3_reset(row);
    return value;
}

const char *column_text(sqlite3_stmt *row, int column)
{
    return (const char *)sqlite3_column_text(row, column);
}

struct digest column_digest(sqlite3_stmt *row, int column)
{
    struct digest digest = {0};
    const char *text = column_text(row, column);
    return text && digest_parse(text, &digest) ? digest : (struct digest){0};
}

static void run_script(struct database *db, const char *script)
{
    if (!db->failure.code)
        succeeded(db, sqlite3_exec(db->sqlite, script, NULL, NULL, NULL));
}

/* ---- Transactions */

void database_begin_read(struct database *db)
{
    pthread_mutex_lock(&db->lock);
    database_run(db, "BEGIN", NULL);
}

void database_before_write(struct database *db, void (*prepare)(void *context), void *context)
{
    db->before_write = prepare;
    db->context = context;
}

void database_begin_write(struct database *db)
{
    pthread_mutex_lock(&db->lock);
    if (db->before_write)
        db->before_write(db->context);
    database_run(db, "BEGIN IMMEDIATE", NULL);
}

bool database_finish(struct database *db, struct error *err)
{
    /* A query that was left before its last row would hold the transaction open. */
    for (sqlite3_stmt *open = NULL; (open = sqlite3_next_stmt(db->sqlite, open));)
        sqlite3_reset(open);
    if (!sqlite3_get_autocommit(db->sqlite))
        database_run(db, "COMMIT", NULL);

    bool ok = !db->failure.code;
    if (!ok) {
        sqlite3_exec(db->sqlite, "ROLLBACK", NULL, NULL, NULL);
        *err = db->failure;
        db->failure.code = ERR_NONE;
    }
    pthread_mutex_unlock(&db->lock);
    return ok;
}

/* ---- Opening */

/* From malloc, cached pages would come by and by and in the arena of each thread that runs a query,
 * which looks like a leak for hours. This fails, harmlessly, if SQLite is in use already. */
static void reserve_page_cache(void)
{
    static void *slots;
    int header_bytes = 0;
    if (sqlite3_config(SQLITE_CONFIG_PCACHE_HDRSZ, &header_bytes) != SQLITE_OK)
        return;
    int slot_bytes = PAGE_BYTES + header_bytes;
    slots = xcalloc_resident(CACHED_PAGES, slot_bytes);
    sqlite3_config(SQLITE_CONFIG_PAGECACHE, slots, slot_bytes, CACHED_PAGES);
}

static bool read_schema_version(struct database *db, int64_t *version, struct error *err)
{
    database_begin_read(db);
    int64_t owner = database_integer(db, "PRAGMA application_id", NULL);
    int64_t objects = database_integer(db, "SELECT count(*) FROM sqlite_master", NULL);
    *version = database_integer(db, "PRAGMA user_version", NULL);
    if (!database_finish(db, err))
        return fail_context(err,
                            "the catalog can't be read (restore a backup or use another --state)");

    bool empty = !owner && !objects && !*version;
    if (!empty && (owner != APPLICATION_ID || *version < 1))
        return fail(err, ERR_INVALID, "%s is not a lorad catalog; use another --state", db->path);
    if (*version > migration_count)
        return fail(err, ERR_UNSUPPORTED,
                    "%s has schema %lld, which is newer than this lorad's %d; upgrade lorad or use "
                    "another --state",
                    db->path, (long long)*version, migration_count);
    return true;
}

static bool configure(struct database *db, enum durability durability, struct error *err)
{
    pthread_mutex_lock(&db->lock);
    run_script(db, "PRAGMA journal_mode = WAL; PRAGMA foreign_keys = ON;"
                   "PRAGMA journal_size_limit = 16777216; PRAGMA temp_store = MEMORY");
    run_script(db, durability == DURABLE_AT_COMMIT ? "PRAGMA synchronous = FULL"
                                                   : "PRAGMA synchronous = NORMAL");
    return database_finish(db, err);
}

/* Earlier releases refuse a newer schema, so this copy is the way back to them. */
static bool copy_aside(struct database *db, int64_t version, struct error *err)
{
    char *path = xasprintf("%s.schema-%lld", db->path, (long long)version);
    char *partial = xasprintf("%s.partial", path);
    int fd = -1;
    uint64_t size_bytes = 0;
    unlink(partial);
    bool ok = database_copy(db, partial, err) && file_open(partial, &fd, &size_bytes, err) &&
              ((fsync(fd) == 0 && rename(partial, path) == 0) || fail_errno(err, "%s", path));
    if (fd >= 0)
        close(fd);
    if (ok)
        log_info("upgrading the catalog to schema %d; %s is a copy for the release before",
                 migration_count, path);
    else
        unlink(partial);
    free(partial);
    free(path);
    return ok ||
           fail_context(err, "the catalog was not upgraded, because it can't be copied aside");
}

static bool migrate(struct database *db, int64_t version, struct error *err)
{
    if (version == migration_count)
        return true;
    if (version && !copy_aside(db, version, err))
        return false;
    database_begin_write(db);
    for (; version < migration_count; version++)
        for (const char *const *statement = migrations[version]; *statement; statement++)
            run_script(db, *statement);

    /* Pragmas take no bound parameters. */
    char stamp[96];
    snprintf(stamp, sizeof stamp, "PRAGMA application_id = %d; PRAGMA user_version = %d",
             APPLICATION_ID, migration_count);
    run_script(db, stamp);
    return database_finish(db, err);
}

static bool fail_blank(const char *path, struct error *err)
{
    return fail(err, ERR_NOT_FOUND, "%s is missing or empty", path);
}

static bool open_file(const char *path, bool may_create, enum durability durability,
                      struct database **out, struct error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, reserve_page_cache);

    struct database *db = xcalloc(1, sizeof *db);
    db->path = xstrdup(path);
    pthread_mutex_init(&db->lock, NULL);

    char *log_path = xasprintf("%s-wal", path);
    bool had_log = path_is_file(log_path);
    free(log_path);

    int flags = SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE | SQLITE_OPEN_NOMUTEX;
    if (succeeded(db, sqlite3_open_v2(path, &db->sqlite, flags, NULL)))
        sqlite3_busy_timeout(db->sqlite, BUSY_TIMEOUT_MS);

    int64_t version = 0;
    if (!read_schema_version(db, &version, err) ||
        (!version && !may_create && !fail_blank(path, err)) || !configure(db, durability, err) ||
        !migrate(db, version, err)) {
        /* Closing would otherwise fold the log that was found into the file. */
        sqlite3_db_config(db->sqlite, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, had_log, NULL);
        database_close(db);
        return false;
    }
    *out = db;
    return true;
}

bool database_open(const char *path, enum durability durability, struct database **out,
                   struct error *err)
{
    return open_file(path, true, durability, out, err);
}

bool database_open_existing(const char *path, enum durability durability, struct database **out,
                            struct error *err)
{
    /* SQLite would delete the log beside an empty file, and that may be all that is left. */
    struct stat status;
    bool found = stat(path, &status) == 0;
    if (!found && path_exists(path))
        return fail(err, ERR_INVALID, "%s is a link to a file that is missing", path);
    return found && status.st_size ? open_file(path, false, durability, out, err)
                                   : fail_blank(path, err);
}

void database_close(struct database *db)
{
    if (!db)
        return;
    size_t cursor = 0;
    for (sqlite3_stmt *statement; (statement = table_next(&db->statements, &cursor));)
        sqlite3_finalize(statement);
    table_free(&db->statements);
    sqlite3_close(db->sqlite);
    pthread_mutex_destroy(&db->lock);
    free(db->path);
    free(db);
}

/* ---- Upkeep */

bool database_copy(struct database *db, const char *path, struct error *err)
{
    pthread_mutex_lock(&db->lock);
    database_run(db, "VACUUM INTO ?", BIND(TEXT(path)));
    return database_finish(db, err);
}

bool database_check(struct database *db, struct error *err)
{
    database_begin_read(db);
    sqlite3_stmt *row = database_query(
        db,
        "SELECT integrity_check FROM pragma_integrity_check WHERE integrity_check != 'ok' "
        "UNION ALL SELECT 'a row of ' || \"table\" || ' refers to a missing one of ' || parent "
        "FROM pragma_foreign_key_check",
        NULL);
    if (database_next(db, row))
        error_set(&db->failure, ERR_CORRUPT, "", "%s is damaged (%s); restore a backup", db->path,
                  column_text(row, 0));
    return database_finish(db, err);
}
