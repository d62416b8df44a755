/* database.h - one connection to the catalog's SQLite file.
 *
 * All use lies between a begin and database_finish, which also keep other threads out. The first
 * failure is remembered: later statements do nothing, and database_finish rolls back and reports
 * it.
 */
#pragma once

#include <sqlite3.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/digest.h"
#include "base/error.h"

struct database;

enum durability {
    DURABLE_AT_COMMIT,
    DURABLE_LATER, /* a power cut may lose the last commits, but never a part of one */
};

/* Creates the file, or copies it to PATH.schema-N and brings its schema up to date. Another
 * program's database, or one with a newer schema, is refused untouched. */
bool database_open(const char *path, enum durability durability, struct database **out,
                   struct error *err);

/* The same, but a file that is missing or holds no table is ERR_NOT_FOUND, and is left so. */
bool database_open_existing(const char *path, enum durability durability, struct database **out,
                            struct error *err);

/* Has `prepare` called at the start of each write. Set it before other threads use `db`. */
void database_before_write(struct database *db, void (*prepare)(void *context), void *context);

/* NULL is allowed. */
void database_close(struct database *db);

/* Writes a consistent copy to a new file. */
bool database_copy(struct database *db, const char *path, struct error *err);

/* SQLite's own checks of the file and of its references. */
bool database_check(struct database *db, struct error *err);

/* ---- For the files of this folder, which hold all the SQL. */

struct sql_value {
    enum {
        SQL_END,
        SQL_INTEGER,
        SQL_REAL,
        SQL_TEXT,
        SQL_BLOB,
        SQL_DIGEST
    } type;
    union {
        int64_t integer;
        double real;
        const char *text; /* NULL is SQL's NULL */
        struct {
            const void *bytes;
            size_t size_bytes;
        } blob;
        const struct digest *digest; /* stored as hex; NULL or all zeros is SQL's NULL */
    };
};

#define INTEGER(value)                                   \
    {                                                    \
        .type = SQL_INTEGER, .integer = (int64_t)(value) \
    }
#define REAL(value)                       \
    {                                     \
        .type = SQL_REAL, .real = (value) \
    }
#define TEXT(value)                       \
    {                                     \
        .type = SQL_TEXT, .text = (value) \
    }
#define BLOB(bytes, size_bytes)                            \
    {                                                      \
        .type = SQL_BLOB, .blob = {(bytes), (size_bytes) } \
    }
#define DIGEST(value)                         \
    {                                         \
        .type = SQL_DIGEST, .digest = (value) \
    }
#define BIND(...) ((const struct sql_value[]){__VA_ARGS__, {.type = SQL_END}})

void database_begin_read(struct database *db);
void database_begin_write(struct database *db);
bool database_finish(struct database *db, struct error *err);

/* `sql` is a string literal, prepared once. `values` is BIND(...) or NULL. */
sqlite3_stmt *database_query(struct database *db, const char *sql, const struct sql_value *values);
bool database_next(struct database *db, sqlite3_stmt *row);
void database_run(struct database *db, const char *sql, const struct sql_value *values);

/* The first column of the first row, or 0. */
int64_t database_integer(struct database *db, const char *sql, const struct sql_value *values);

/* The text lasts until the next row. */
const char *column_text(sqlite3_stmt *row, int column);
struct digest column_digest(sqlite3_stmt *row, int column);
