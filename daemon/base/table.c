/* Open addressing with linear probing, at most half full. */
#include "base/table.h"

#include <assert.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/memory.h"

struct table_slot {
    const void *key;
    void *value; /* NULL in an empty slot */
    uint32_t key_bytes;
    uint32_t hash;
};

static uint32_t hash_of(const void *key, size_t key_bytes)
{
    /* The seed is the address of the process's AT_RANDOM bytes, which address-space randomization
     * makes different in each process. */
    return (uint32_t)XXH3_64bits_withSeed(key, key_bytes, getauxval(AT_RANDOM));
}

/* The slot that holds the key, or the empty one where it belongs. */
static struct table_slot *probe(const struct table *table, const void *key, size_t key_bytes,
                                uint32_t hash)
{
    for (size_t at = hash;; at++) {
        struct table_slot *slot = &table->slots[at & (table->capacity - 1)];
        if (!slot->value || (slot->hash == hash && slot->key_bytes == key_bytes &&
                             memcmp(slot->key, key, key_bytes) == 0))
            return slot;
    }
}

static void grow(struct table *table)
{
    struct table old = *table;
    table->capacity = old.capacity ? old.capacity * 2 : 16;
    table->slots = xcalloc(table->capacity, sizeof *table->slots);
    for (size_t i = 0; i < old.capacity; i++) {
        const struct table_slot *slot = &old.slots[i];
        if (slot->value)
            *probe(table, slot->key, slot->key_bytes, slot->hash) = *slot;
    }
    free(old.slots);
}

void *table_get(const struct table *table, const void *key, size_t key_bytes)
{
    return table->count ? probe(table, key, key_bytes, hash_of(key, key_bytes))->value : NULL;
}

void table_put(struct table *table, const void *key, size_t key_bytes, void *value)
{
    assert(value && key_bytes <= UINT32_MAX);
    if (2 * (table->count + 1) > table->capacity)
        grow(table);
    uint32_t hash = hash_of(key, key_bytes);
    struct table_slot *slot = probe(table, key, key_bytes, hash);
    table->count += !slot->value;
    *slot = (struct table_slot){key, value, (uint32_t)key_bytes, hash};
}

void *table_remove(struct table *table, const void *key, size_t key_bytes)
{
    if (!table->count)
        return NULL;
    struct table_slot *hole = probe(table, key, key_bytes, hash_of(key, key_bytes));
    void *value = hole->value;
    if (!value)
        return NULL;

    /* Move back each later entry that the hole would hide from a probe. */
    size_t mask = table->capacity - 1;
    size_t at = (size_t)(hole - table->slots);
    for (size_t next = (at + 1) & mask; table->slots[next].value; next = (next + 1) & mask) {
        if (((next - table->slots[next].hash) & mask) >= ((next - at) & mask)) {
            table->slots[at] = table->slots[next];
            at = next;
        }
    }
    table->slots[at].value = NULL;
    table->count--;
    return value;
}

void *table_next(const struct table *table, size_t *cursor)
{
    while (*cursor < table->capacity) {
        void *value = table->slots[(*cursor)++].value;
        if (value)
            return value;
    }
    return NULL;
}

void table_free(struct table *table)
{
    free(table->slots);
    *table = (struct table){0};
}
