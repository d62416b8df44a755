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
    char *text;
    size_t length;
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
    store->used_bytes -= entry->length + RESPONSE_ENTRY_BYTES;
    owner->used_bytes -= entry->length + RESPONSE_ENTRY_BYTES;
    if (TAILQ_EMPTY(&owner->entries))
        free(table_remove(&store->owners, &owner->digest, sizeof owner->digest));
    free(entry->id);
    free(entry->text);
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
                        const struct buffer *text, int64_t now_us)
{
    struct entry *entry = xmalloc(sizeof *entry);
    *entry = (struct entry){.id = xstrdup(id),
                            .text = xmemdup(buffer_text(text), text->length),
                            .length = text->length,
                            .added_us = now_us};
    pthread_mutex_lock(&store->lock);
    drop_added_until(store, now_us - LIFETIME_US);
    entry->owner = find_or_add_owner(store, owner);
    TAILQ_INSERT_TAIL(&store->entries, entry, in_store);
    TAILQ_INSERT_TAIL(&entry->owner->entries, entry, in_owner);
    table_put(&store->by_id, entry->id, strlen(entry->id), entry);
    store->used_bytes += entry->length + RESPONSE_ENTRY_BYTES;
    entry->owner->used_bytes += entry->length + RESPONSE_ENTRY_BYTES;
    while (store->used_bytes > store->size_bytes)
        drop(store, TAILQ_FIRST(&largest_owner(store)->entries));
    pthread_mutex_unlock(&store->lock);
}

bool response_store_get(struct response_store *store, const struct digest *owner, const char *id,
                        struct buffer *text, int64_t now_us)
{
    pthread_mutex_lock(&store->lock);
    drop_added_until(store, now_us - LIFETIME_US);
    const struct entry *entry = table_get(&store->by_id, id, strlen(id));
    bool found = entry && memcmp(&entry->owner->digest, owner, sizeof *owner) == 0;
    if (found)
        buffer_append(text, entry->text, entry->length);
    pthread_mutex_unlock(&store->lock);
    return found;
}
