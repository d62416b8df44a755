#include "api/access/keys.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "base/memory.h"
#include "base/os/clock.h"
#include "base/table.h"
#include "db/catalog_tables.h"

#define SETTING_HAD_KEYS "had-keys"

#define NAME_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"

struct key {
    struct key_row row;
    uint32_t in_flight;
    uint64_t requests;
};

struct keys {
    struct database *db;
    pthread_mutex_t changing; /* held throughout a change, and enough to read the table */
    pthread_mutex_t lock;     /* never held across a commit */
    struct table by_secret;   /* by its digest */
    atomic_bool ever;
};

static void remember(void *context, const struct key_row *row)
{
    struct keys *keys = context;
    struct key *key = xcalloc(1, sizeof *key);
    key->row = *row;
    keys->ever = true;
    pthread_mutex_lock(&keys->lock);
    table_put(&keys->by_secret, &key->row.secret_digest, sizeof(struct digest), key);
    pthread_mutex_unlock(&keys->lock);
}

bool keys_open(struct store *store, struct keys **out, struct error *err)
{
    struct keys *keys = *out = xcalloc(1, sizeof *keys);
    keys->db = store_database(store);
    pthread_mutex_init(&keys->changing, NULL);
    pthread_mutex_init(&keys->lock, NULL);
    database_begin_read(keys->db);
    char *had_keys = db_setting(keys->db, SETTING_HAD_KEYS);
    keys->ever = had_keys != NULL;
    free(had_keys);
    db_each_key(keys->db, remember, keys);
    return database_finish(keys->db, err);
}

void keys_close(struct keys *keys)
{
    if (!keys)
        return;
    size_t cursor = 0;
    for (struct key *key; (key = table_next(&keys->by_secret, &cursor));)
        free(key);
    table_free(&keys->by_secret);
    pthread_mutex_destroy(&keys->changing);
    pthread_mutex_destroy(&keys->lock);
    free(keys);
}

/* ---- The operator's side */

static json_t *key_json(const struct key *key)
{
    const struct key_row *row = &key->row;
    char globs[sizeof row->adapters];
    memcpy(globs, row->adapters, sizeof globs);
    for (char *end = globs; (end = strchr(end, '\n'));)
        *end = ',';
    return json_pack("{s:o, s:o, s:o, s:I, s:I, s:I}", "name", json_text(row->name), "adapters",
                     json_text(globs), "max_concurrent",
                     row->max_concurrent ? json_integer(row->max_concurrent) : json_null(),
                     "added_ms", (json_int_t)row->added_ms, "in_flight", (json_int_t)key->in_flight,
                     "requests", (json_int_t)key->requests);
}

static struct key *key_named(const struct keys *keys, const char *name)
{
    size_t cursor = 0;
    struct key *key;
    while ((key = table_next(&keys->by_secret, &cursor)) && strcmp(key->row.name, name) != 0)
        continue;
    return key;
}

static bool store_key(struct keys *keys, const struct key_row *row, struct error *err)
{
    if (key_named(keys, row->name))
        return fail(err, ERR_CONFLICT,
                    "there is a key named '%s'; remove it or choose another name", row->name);
    database_begin_write(keys->db);
    db_add_key(keys->db, row);
    if (!database_finish(keys->db, err))
        return false;
    remember(keys, row);
    return true;
}

static bool fill_row(struct key_row *row, const char *name, const json_t *globs, struct error *err)
{
    if (strlen(name) >= sizeof row->name || name[strspn(name, NAME_LETTERS)])
        return fail_field(err, "name",
                          "a key's name is up to %zu letters, digits, '.', '_' and '-'",
                          sizeof row->name - 1);
    snprintf(row->name, sizeof row->name, "%s", name);
    for (size_t i = 0, length = 0; i < json_array_size(globs); i++) {
        length += (size_t)snprintf(row->adapters + length, sizeof row->adapters - length, "%s%s",
                                   i ? "\n" : "", json_string_value(json_array_get(globs, i)));
        if (length >= sizeof row->adapters)
            return fail_field(err, "adapters", "a key's globs can have at most %zu bytes in all",
                              sizeof row->adapters - 1);
    }
    return true;
}

json_t *keys_add(struct keys *keys, const char *name, const json_t *globs, uint32_t max_concurrent,
                 struct error *err)
{
    struct key key = {.row = {.max_concurrent = max_concurrent, .added_ms = clock_wall_ms()}};
    struct digest random;
    if (!fill_row(&key.row, name, globs, err) ||
        (getrandom(&random, sizeof random, 0) != sizeof random &&
         !fail_errno(err, "make a secret")))
        return NULL;
    char secret[64];
    snprintf(secret, sizeof secret, KEY_PREFIX "%.48s", digest_text(&random).text);
    key.row.secret_digest = digest_of(secret, strlen(secret));

    pthread_mutex_lock(&keys->changing);
    json_t *reply = store_key(keys, &key.row, err) ? key_json(&key) : NULL;
    pthread_mutex_unlock(&keys->changing);
    if (reply)
        json_object_set_new(reply, "key", json_string(secret));
    return reply;
}

static bool remove_key(struct keys *keys, const char *name, struct error *err)
{
    struct key *key = key_named(keys, name);
    if (!key)
        return fail(err, ERR_NOT_FOUND, "no key has that name; `loractl key ls` lists them");
    database_begin_write(keys->db);
    db_remove_key(keys->db, name);
    db_put_setting(keys->db, SETTING_HAD_KEYS, "true");
    if (!database_finish(keys->db, err))
        return false;
    pthread_mutex_lock(&keys->lock);
    free(table_remove(&keys->by_secret, &key->row.secret_digest, sizeof(struct digest)));
    pthread_mutex_unlock(&keys->lock);
    return true;
}

bool keys_remove(struct keys *keys, const char *name, struct error *err)
{
    pthread_mutex_lock(&keys->changing);
    bool ok = remove_key(keys, name, err);
    pthread_mutex_unlock(&keys->changing);
    return ok;
}

static int by_name(const void *left, const void *right)
{
    const struct key *a = left, *b = right;
    return strcmp(a->row.name, b->row.name);
}

json_t *keys_list(struct keys *keys)
{
    pthread_mutex_lock(&keys->lock);
    size_t count = keys->by_secret.count, cursor = 0;
    struct key *copies = xcalloc(count + 1, sizeof *copies);
    for (size_t i = 0; i < count; i++)
        copies[i] = *(struct key *)table_next(&keys->by_secret, &cursor);
    pthread_mutex_unlock(&keys->lock);

    qsort(copies, count, sizeof *copies, by_name);
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append_new(list, key_json(&copies[i]));
    free(copies);
    return list;
}

/* ---- The requests' side */

bool keys_ever(struct keys *keys)
{
    return keys->ever;
}

/* Takes the lock. */
static struct key *lock_and_find(struct keys *keys, const struct digest *secret_digest)
{
    pthread_mutex_lock(&keys->lock);
    return table_get(&keys->by_secret, secret_digest, sizeof *secret_digest);
}

bool keys_find(struct keys *keys, const char *secret, struct key_row *out)
{
    struct digest digest = digest_of(secret, strlen(secret));
    const struct key *key = lock_and_find(keys, &digest);
    if (key)
        *out = key->row;
    pthread_mutex_unlock(&keys->lock);
    return key != NULL;
}

bool keys_enter(struct keys *keys, const struct key_row *row, struct error *err)
{
    struct key *key = lock_and_find(keys, &row->secret_digest);
    bool full = key && row->max_concurrent && key->in_flight >= row->max_concurrent;
    if (key && !full) {
        key->in_flight++;
        key->requests++;
    }
    pthread_mutex_unlock(&keys->lock);
    return !full || fail(err, ERR_OVERLOADED,
                         "the key '%s' has %u requests under way, which is its --max-concurrent",
                         row->name, row->max_concurrent);
}

void keys_leave(struct keys *keys, const struct key_row *row)
{
    struct key *key = lock_and_find(keys, &row->secret_digest);
    if (key)
        key->in_flight--;
    pthread_mutex_unlock(&keys->lock);
}
