#include "api/dialects/responses/store.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "base/memory.h"
#include "base/table.h"

#define LIFETIME_US (RESPONSE_STORE_HOURS * INT64_C(3600000000))

struct entry {
    char *id;
    char *texts[STORED_TEXTS];
    size_t lengths[STORED_TEXTS];
    uint64_t size_bytes; /* that it counts for */
    int64_t added_us;
    struct owner *owner;
    TAILQ_ENTRY(entry) in_store, in_owner;
};

/* The oldest is first. */
TAILQ_HEAD(entries, entry);

/* It exists while it has entries. */
struct owner {
    struct digest digest;
    uint64_t used_bytes;
    struct entries entries;
};

struct response_store {
    pthread_mutex_t lock;
    uint64_t size_bytes;
    uint64_t used_bytes;
    struct entries entries;
    struct table by_id;
    struct table owners;
};

struct response_store *response_store_new(uint64_t size_bytes)
{
    struct response_store *store = xcalloc(1, sizeof *store);
    pthread_mutex_init(&store->lock, NULL);
    store->size_bytes = size_bytes;
    TAILQ_INIT(&store->entries);
    return store;
}

static void drop(struct response_store *store, struct entry *entry)
{
    struct owner *owner = entry->owner;
    TAILQ_REMOVE(&store->entries, entry, in_store);
    TAILQ_REMOVE(&owner->entries, entry, in_owner);
    table_remove(&store->by_id, entry->id, strlen(entry->id));
    store->used_bytes -= entry->size_bytes;
    owner->used_bytes -= entry->size_bytes;
    if (TAILQ_EMPTY(&owner->entries))
        free(table_remove(&store->owners, &owner->digest, sizeof owner->digest));
    free(entry->id);
    for (size_t i = 0; i < STORED_TEXTS; i++)
        free(entry->texts[i]);
    free(entry);
}

static void drop_added_until(struct response_store *store, int64_t until_us)
{
    struct entry *entry = TAILQ_FIRST(&store->entries);
    while (entry && entry->added_us <= until_us) {
        struct entry *next = TAILQ_NEXT(entry, in_store);
        drop(store, entry);
        entry = next;
    }
}

void response_store_free(struct response_store *store)
{
    if (!store)
        return;
    drop_added_until(store, INT64_MAX);
    table_free(&store->by_id);
    table_free(&store->owners);
    pthread_mutex_destroy(&store->lock);
    free(store);
}

static struct owner *find_or_add_owner(struct response_store *store, const struct digest *digest)
{
    struct owner *owner = table_get(&store->owners, digest, sizeof *digest);
    if (owner)
        return owner;
    owner = xcalloc(1, sizeof *owner);
    owner->digest = *digest;
    TAILQ_INIT(&owner->entries);
    table_put(&store->owners, &owner->digest, sizeof owner->digest, owner);
    return owner;
}

static struct owner *largest_owner(const struct response_store *store)
{
    size_t cursor = 0;
    struct owner *largest = table_next(&store->owners, &cursor);
    for (struct owner *owner; (owner = table_next(&store->owners, &cursor));)
        if (owner->used_bytes > largest->used_bytes)
            largest = owner;
    return largest;
}

void response_store_put(struct response_store *store, const struct digest *owner, const char *id,
                        const struct buffer texts[STORED_TEXTS], int64_t now_us)
{
    struct entry *entry = xmalloc(sizeof *entry);
    *entry =
        (struct entry){.id = xstrdup(id), .size_bytes = RESPONSE_ENTRY_BYTES, .added_us = now_us};
    for (size_t i = 0; i < STORED_TEXTS; i++) {
        entry->texts[i] = xmemdup(buffer_text(&texts[i]), texts[i].length);
        entry->lengths[i] = texts[i].length;
        entry->size_bytes += texts[i].length;
    }
    pthread_mutex_lock(&store->lock);
    drop_added_until(store, now_us - LIFETIME_US);
    entry->owner = find_or_add_owner(store, owner);
    TAILQ_INSERT_TAIL(&store->entries, entry, in_store);
    TAILQ_INSERT_TAIL(&entry->owner->entries, entry, in_owner);
    table_put(&store->by_id, entry->id, strlen(entry->id), entry);
    store->used_bytes += entry->size_bytes;
    entry->owner->used_bytes += entry->size_bytes;
    while (store->used_bytes > store->size_bytes)
        drop(store, TAILQ_FIRST(&largest_owner(store)->entries));
    pthread_mutex_unlock(&store->lock);
}

/* With the lock held. */
static struct entry *find(struct response_store *store, const struct digest *owner, const char *id,
                          int64_t now_us)
{
    drop_added_until(store, now_us - LIFETIME_US);
    struct entry *entry = table_get(&store->by_id, id, strlen(id));
    return entry && memcmp(&entry->owner->digest, owner, sizeof *owner) == 0 ? entry : NULL;
}

bool response_store_get(struct response_store *store, const struct digest *owner, const char *id,
                        enum stored_text which, struct buffer *text, int64_t now_us)
{
    pthread_mutex_lock(&store->lock);
    const struct entry *entry = find(store, owner, id, now_us);
    bool found = entry != NULL;
    if (found)
        buffer_append(text, entry->texts[which], entry->lengths[which]);
    pthread_mutex_unlock(&store->lock);
    return found;
}

bool response_store_delete(struct response_store *store, const struct digest *owner, const char *id,
                           int64_t now_us)
{
    pthread_mutex_lock(&store->lock);
    struct entry *entry = find(store, owner, id, now_us);
    bool found = entry != NULL;
    if (found)
        drop(store, entry);
    pthread_mutex_unlock(&store->lock);
    return found;
}
