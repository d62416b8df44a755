#include "api/access/keys.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "api/access/allowance.h"
#include "base/memory.h"
#include "base/os/clock.h"
#include "base/table.h"
#include "db/catalog_tables.h"

#define SETTING_HAD_KEYS "had-keys"

struct key {
    struct key_row row;
    uint32_t in_flight;
    uint64_t requests, refused;
    struct allowance allowance;
};

struct keys {
    struct database *db;
    struct history *history;
    pthread_mutex_t changing; /* held throughout a change, and enough to read the rows */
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

bool keys_open(struct store *store, struct history *history, struct keys **out, struct error *err)
{
    struct keys *keys = *out = xcalloc(1, sizeof *keys);
    keys->db = store_database(store);
    keys->history = history;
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

/* ---- Listing */

static json_t *limit_json(uint32_t limit)
{
    return limit ? json_integer(limit) : json_null();
}

struct globs_text {
    char text[sizeof(struct key_row){0}.adapters];
};

static struct globs_text globs_text(const struct key_row *row)
{
    struct globs_text globs;
    memcpy(globs.text, row->adapters, sizeof globs.text);
    for (char *end = globs.text; (end = strchr(end, '\n'));)
        *end = ',';
    return globs;
}

/* Of a copy. */
static json_t *key_json(struct key *key)
{
    const struct key_row *row = &key->row;
    allowance_refill(&key->allowance, row->tokens_per_minute, clock_now_us());
    json_int_t left = (json_int_t)(row->tokens_per_minute - key->allowance.spent);
    return json_pack("{s:o, s:o, s:o, s:o, s:I, s:I, s:I, s:I, s:o}", "name", json_text(row->name),
                     "adapters", json_text(globs_text(row).text), "max_concurrent",
                     limit_json(row->max_concurrent), "tokens_per_minute",
                     limit_json(row->tokens_per_minute), "added_ms", (json_int_t)row->added_ms,
                     "in_flight", (json_int_t)key->in_flight, "requests", (json_int_t)key->requests,
                     "refused", (json_int_t)key->refused, "tokens_left",
                     row->tokens_per_minute ? json_integer(left) : json_null());
}

static json_t *manifest_entry(struct key *key)
{
    const struct key_row *row = &key->row;
    json_t *globs = json_array();
    for (const char *glob = row->adapters; *glob; glob += *glob == '\n') {
        size_t length = strcspn(glob, "\n");
        json_array_append_new(globs, json_bytes(glob, length));
        glob += length;
    }
    return json_pack("{s:o, s:s, s:o, s:o, s:o}", "name", json_text(row->name), "digest",
                     digest_text(&row->secret_digest).text, "adapters", globs, "max_concurrent",
                     limit_json(row->max_concurrent), "tokens_per_minute",
                     limit_json(row->tokens_per_minute));
}

static int by_name(const void *left, const void *right)
{
    const struct key *a = left, *b = right;
    return strcmp(a->row.name, b->row.name);
}

static json_t *list_keys(struct keys *keys, json_t *(*spell)(struct key *copy))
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
        json_array_append_new(list, spell(&copies[i]));
    free(copies);
    return list;
}

json_t *keys_list(struct keys *keys)
{
    return list_keys(keys, key_json);
}

static void put_unless_empty(json_t *manifest, const char *member, json_t *array)
{
    if (json_array_size(array))
        json_object_set(manifest, member, array);
    json_decref(array);
}

bool keys_export(struct keys *keys, json_t *manifest, struct error *err)
{
    pthread_mutex_lock(&keys->changing);
    put_unless_empty(manifest, "keys", list_keys(keys, manifest_entry));
    database_begin_read(keys->db);
    put_unless_empty(manifest, "revoked_keys", db_revoked_keys(keys->db));
    bool ok = database_finish(keys->db, err);
    pthread_mutex_unlock(&keys->changing);
    return ok;
}

/* ---- Changing. The static functions need `changing`. */

static struct key *key_named(const struct keys *keys, const char *name)
{
    size_t cursor = 0;
    struct key *key;
    while ((key = table_next(&keys->by_secret, &cursor)) && strcmp(key->row.name, name) != 0)
        continue;
    return key;
}

static struct key *require_key(const struct keys *keys, const char *name, struct error *err)
{
    struct key *key = key_named(keys, name);
    if (!key)
        error_set(err, ERR_NOT_FOUND, "", "no key has that name; `loractl key ls` lists them");
    return key;
}

static bool fill_row(struct key_row *row, const struct key_order *order, struct error *err)
{
    if (order->max_concurrent != LIMIT_UNSET)
        row->max_concurrent = order->max_concurrent;
    if (order->tokens_per_minute != LIMIT_UNSET)
        row->tokens_per_minute = order->tokens_per_minute;
    for (size_t i = 0, length = 0; i < json_array_size(order->globs); i++) {
        length +=
            (size_t)snprintf(row->adapters + length, sizeof row->adapters - length, "%s%s",
                             i ? "\n" : "", json_string_value(json_array_get(order->globs, i)));
        if (length >= sizeof row->adapters)
            return fail_field(err, "adapters", "a key's globs can have at most %zu bytes in all",
                              sizeof row->adapters - 1);
    }
    return true;
}

static bool commit_row(struct keys *keys, const struct key_row *row, const char *verb,
                       struct error *err)
{
    database_begin_write(keys->db);
    db_put_key(keys->db, row);
    if (!database_finish(keys->db, err))
        return false;
    struct buffer limits = {0};
    if (row->max_concurrent)
        buffer_printf(&limits, "%u requests at once, ", row->max_concurrent);
    if (row->tokens_per_minute)
        buffer_printf(&limits, "%u tokens a minute, ", row->tokens_per_minute);
    history_name_event(keys->history, EVENT_CHANGE, NULL, "%s the key %s%s%sfor %s", verb,
                       row->name, limits.length ? ": " : " ", buffer_text(&limits),
                       globs_text(row).text);
    buffer_free(&limits);
    return true;
}

static bool read_revoked(struct keys *keys, const struct digest *secret_digest, bool *revoked,
                         struct error *err)
{
    database_begin_read(keys->db);
    *revoked = db_key_is_revoked(keys->db, secret_digest);
    return database_finish(keys->db, err);
}

static bool add_key(struct keys *keys, const struct key_row *row, struct error *err)
{
    const struct key *twin =
        table_get(&keys->by_secret, &row->secret_digest, sizeof(struct digest));
    bool revoked;
    if (!read_revoked(keys, &row->secret_digest, &revoked, err))
        return false;
    if (revoked)
        return fail(err, ERR_CONFLICT, "that secret was revoked, and stays so; make a new key");
    if (key_named(keys, row->name))
        return fail(err, ERR_CONFLICT,
                    "there is a key named '%s'; remove it or choose another name", row->name);
    if (twin)
        return fail(err, ERR_CONFLICT, "that is the secret of the key '%s'", twin->row.name);
    if (!commit_row(keys, row, "Added", err))
        return false;
    remember(keys, row);
    return true;
}

json_t *keys_add(struct keys *keys, const struct key_order *order,
                 const struct digest *secret_digest, struct error *err)
{
    struct key key = {.row.added_ms = clock_wall_ms()};
    struct digest random;
    if (!key_name_check(order->name, err) || !fill_row(&key.row, order, err) ||
        (getrandom(&random, sizeof random, 0) != sizeof random &&
         !fail_errno(err, "make a secret")))
        return NULL;
    char secret[64];
    snprintf(secret, sizeof secret, KEY_PREFIX "%.48s", digest_text(&random).text);
    snprintf(key.row.name, sizeof key.row.name, "%s", order->name);
    key.row.secret_digest = secret_digest ? *secret_digest : digest_of(secret, strlen(secret));

    pthread_mutex_lock(&keys->changing);
    json_t *reply = add_key(keys, &key.row, err) ? key_json(&key) : NULL;
    pthread_mutex_unlock(&keys->changing);
    if (reply && !secret_digest)
        json_object_set_new(reply, "key", json_string(secret));
    return reply;
}

static json_t *change_key(struct keys *keys, struct key *key, const struct key_order *order,
                          struct error *err)
{
    struct key_row row = key->row;
    if (!fill_row(&row, order, err))
        return NULL;
    bool changes = strcmp(row.adapters, key->row.adapters) != 0 ||
                   row.max_concurrent != key->row.max_concurrent ||
                   row.tokens_per_minute != key->row.tokens_per_minute;
    if (changes && !commit_row(keys, &row, "Changed", err))
        return NULL;
    pthread_mutex_lock(&keys->lock);
    allowance_refill(&key->allowance, key->row.tokens_per_minute, clock_now_us());
    key->row = row;
    struct key copy = *key;
    pthread_mutex_unlock(&keys->lock);
    return key_json(&copy);
}

json_t *keys_change(struct keys *keys, const struct key_order *order, struct error *err)
{
    pthread_mutex_lock(&keys->changing);
    struct key *key = require_key(keys, order->name, err);
    json_t *reply = key ? change_key(keys, key, order, err) : NULL;
    pthread_mutex_unlock(&keys->changing);
    return reply;
}

static bool revoke_secret(struct keys *keys, struct digest secret_digest, struct error *err)
{
    database_begin_write(keys->db);
    db_revoke_key(keys->db, &secret_digest, clock_wall_ms());
    db_put_setting(keys->db, SETTING_HAD_KEYS, "true");
    if (!database_finish(keys->db, err))
        return false;
    keys->ever = true;
    pthread_mutex_lock(&keys->lock);
    struct key *key = table_remove(&keys->by_secret, &secret_digest, sizeof secret_digest);
    pthread_mutex_unlock(&keys->lock);
    if (key)
        history_name_event(keys->history, EVENT_CHANGE, NULL, "Removed the key %s", key->row.name);
    else
        history_name_event(keys->history, EVENT_CHANGE, NULL, "Revoked the key sha256:%.12s",
                           digest_text(&secret_digest).text);
    free(key);
    return true;
}

bool keys_revoke(struct keys *keys, const char *name, struct error *err)
{
    pthread_mutex_lock(&keys->changing);
    const struct key *key = require_key(keys, name, err);
    bool ok = key && revoke_secret(keys, key->row.secret_digest, err);
    pthread_mutex_unlock(&keys->changing);
    return ok;
}

bool keys_revoke_digest(struct keys *keys, const struct digest *secret_digest, struct error *err)
{
    bool revoked;
    pthread_mutex_lock(&keys->changing);
    bool ok = read_revoked(keys, secret_digest, &revoked, err) &&
              (revoked || revoke_secret(keys, *secret_digest, err));
    pthread_mutex_unlock(&keys->changing);
    return ok;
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

static bool check_seats(const struct key *key, struct error *err)
{
    const struct key_row *row = &key->row;
    return !row->max_concurrent || key->in_flight < row->max_concurrent ||
           fail(err, ERR_OVERLOADED,
                "the key '%s' has %u requests under way, which is its --max-concurrent", row->name,
                row->max_concurrent);
}

static bool check_tokens(struct key *key, uint64_t tokens, uint32_t *wait_s, struct error *err)
{
    uint32_t per_minute = key->row.tokens_per_minute;
    allowance_refill(&key->allowance, per_minute, clock_now_us());
    *wait_s = allowance_wait_s(&key->allowance, per_minute, tokens);
    return *wait_s == 0 ||
           fail(err, ERR_OVERLOADED,
                "the key '%s' has reached its limit of %u tokens a minute; retry in %u s",
                key->row.name, per_minute, *wait_s);
}

bool keys_enter(struct keys *keys, const struct key_row *row, struct error *err)
{
    struct key *key = lock_and_find(keys, &row->secret_digest);
    bool ok = !key || check_seats(key, err);
    if (key) {
        key->in_flight += ok;
        key->requests += ok;
        key->refused += !ok;
    }
    pthread_mutex_unlock(&keys->lock);
    return ok;
}

void keys_leave(struct keys *keys, const struct key_row *row)
{
    struct key *key = lock_and_find(keys, &row->secret_digest);
    if (key)
        key->in_flight--;
    pthread_mutex_unlock(&keys->lock);
}

bool keys_spend_prompt(struct keys *keys, const struct key_row *row, uint64_t tokens,
                       uint32_t *wait_s, struct error *err)
{
    if (!row->tokens_per_minute)
        return true;
    struct key *key = lock_and_find(keys, &row->secret_digest);
    bool ok = !key || check_tokens(key, tokens, wait_s, err);
    if (key && ok) {
        allowance_spend(&key->allowance, (int64_t)tokens);
    } else if (key) {
        key->requests--;
        key->refused++;
    }
    pthread_mutex_unlock(&keys->lock);
    return ok;
}

void keys_spend(struct keys *keys, const struct key_row *row, int64_t tokens)
{
    if (!row->tokens_per_minute)
        return;
    struct key *key = lock_and_find(keys, &row->secret_digest);
    if (key) {
        allowance_refill(&key->allowance, key->row.tokens_per_minute, clock_now_us());
        allowance_spend(&key->allowance, tokens);
    }
    pthread_mutex_unlock(&keys->lock);
}
