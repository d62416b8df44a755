/* A blend's only file is its packed copy, which is kept while a request uses it. The latest used
 * stay longer, but together take at most half of the room that the disk and --store-size leave.
 */
#include "adapters/merge/blend.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "adapters/catalog/state.h"
#include "adapters/pack/copy.h"
#include "base/memory.h"
#include "base/os/clock.h"
#include "base/size.h"

#define KEPT_BLENDS 32
#define ROOM_WAIT_US 5000000
#define ROOM_POLL_US 5000

struct kept {
    struct content *content; /* held */
    uint64_t file_bytes;
};

struct blends {
    struct catalog *catalog;

    /* Held to add or delete a file, and taken first. Making a blend takes every core anyway. */
    pthread_mutex_t making;
    uint64_t file_bytes; /* of all that are kept */

    pthread_mutex_t lock;
    struct kept *kept; /* the latest used last */
    size_t count, capacity;
};

struct blends *blends_new(struct catalog *catalog)
{
    struct blends *blends = xcalloc(1, sizeof *blends);
    blends->catalog = catalog;
    pthread_mutex_init(&blends->making, NULL);
    pthread_mutex_init(&blends->lock, NULL);
    return blends;
}

/* ---- Dropping. All of this is with `making` held. */

/* With the lock held too. */
static struct kept take_out(struct blends *blends, size_t place)
{
    struct kept taken = blends->kept[place];
    memmove(&blends->kept[place], &blends->kept[place + 1],
            (--blends->count - place) * sizeof taken);
    return taken;
}

/* False when requests are using all of them. */
static bool drop_oldest_idle(struct blends *blends)
{
    struct kept oldest = {0};
    pthread_mutex_lock(&blends->lock);
    for (size_t i = 0; !oldest.content && i < blends->count; i++)
        if (!internals_of(blends->kept[i].content)->selections)
            oldest = take_out(blends, i);
    pthread_mutex_unlock(&blends->lock);
    if (!oldest.content)
        return false;

    char *path = store_merge_path(blends->catalog->contents.store, &oldest.content->digest);
    unlink(path);
    free(path);
    blends->file_bytes -= oldest.file_bytes;
    internals_of(oldest.content)->roles[ROLE_SERVING]--;
    content_release(oldest.content);
    return true;
}

/* What there would be for blends if there were none. */
static uint64_t room_bytes(const struct blends *blends)
{
    struct store *store = blends->catalog->contents.store;
    uint64_t bound = blends->catalog->limits.store_bytes;
    if (bound)
        store_measure_if_due(store);
    struct store_space space = store_space(store);
    uint64_t on_disk = space.usable_bytes + blends->file_bytes;
    return bound ? MIN(on_disk, bound - MIN(space.stored_bytes, bound)) : on_disk;
}

static size_t kept_count(struct blends *blends)
{
    pthread_mutex_lock(&blends->lock);
    size_t count = blends->count;
    pthread_mutex_unlock(&blends->lock);
    return count;
}

static void drop_beyond(struct blends *blends, size_t count, uint64_t size_bytes)
{
    while ((kept_count(blends) > count || blends->file_bytes > size_bytes) &&
           drop_oldest_idle(blends))
        continue;
}

/* Blends that are in use may take all of the room, and this waits for their requests to end. */
static bool make_room(struct blends *blends, uint64_t size_bytes, int64_t deadline_us,
                      struct error *err)
{
    uint64_t room = room_bytes(blends), for_others = room / 2 - MIN(size_bytes, room / 2);
    if (size_bytes > room)
        return fail(err, ERR_DISK_FULL,
                    "the merge needs %s, which the disk or --store-size does not leave; a mix such "
                    "as 'a:0.7+b:0.3' needs none",
                    size_text(size_bytes).text);
    for (;;) {
        drop_beyond(blends, KEPT_BLENDS - 1, for_others);
        if (blends->file_bytes + size_bytes <= room)
            return true;
        if (clock_now_us() >= deadline_us)
            return fail(err, ERR_OVERLOADED,
                        "the merges of other requests take all the room for them");
        clock_sleep_us(ROOM_POLL_US);
    }
}

void blends_trim(struct blends *blends)
{
    if (pthread_mutex_trylock(&blends->making) != 0)
        return;
    size_t count = kept_count(blends);
    if (count > 0)
        drop_beyond(blends, KEPT_BLENDS, room_bytes(blends) / (count > 1 ? 2 : 1));
    pthread_mutex_unlock(&blends->making);
}

void blends_free(struct blends *blends)
{
    if (!blends)
        return;
    drop_beyond(blends, 0, 0);
    free(blends->kept);
    pthread_mutex_destroy(&blends->making);
    pthread_mutex_destroy(&blends->lock);
    free(blends);
}

/* ---- Finding and making */

/* The recipe decides the weights, so its digest can name them before they exist. */
static struct digest blend_digest(const struct blend *blend)
{
    struct hasher *hasher = hasher_new();
    hasher_add(hasher, "blend", strlen("blend"));
    hasher_add(hasher, &blend->recipe, sizeof blend->recipe);
    for (uint32_t i = 0; i < blend->count; i++) {
        hasher_add(hasher, &blend->parts[i].content->digest, sizeof(struct digest));
        hasher_add(hasher, &blend->parts[i].weight, sizeof(float));
    }
    return hasher_finish(hasher);
}

/* With the lock held. Returns its version, for blend_release. */
static struct content *use(struct blends *blends, struct kept kept)
{
    blends->kept = array_reserve(blends->kept, &blends->capacity, blends->count + 1, sizeof kept);
    blends->kept[blends->count++] = kept;
    internals_of(kept.content)->selections++;
    return content_hold(kept.content);
}

void blend_release(struct content *content)
{
    if (content)
        internals_of(content)->selections--;
    content_release(content);
}

struct content *blends_find(struct blends *blends, const struct blend *blend)
{
    struct digest digest = blend_digest(blend);
    struct content *found = NULL;
    pthread_mutex_lock(&blends->lock);
    for (size_t i = blends->count; !found && i-- > 0;)
        if (digest_equal(&blends->kept[i].content->digest, &digest))
            found = use(blends, take_out(blends, i));
    pthread_mutex_unlock(&blends->lock);
    return found;
}

static struct content *install(struct blends *blends, const struct binding *binding,
                               const char *folder, int64_t deadline_us, struct error *err)
{
    struct content_table *contents = &blends->catalog->contents;
    uint64_t file_bytes = copy_file_bytes(binding);
    char *staged = xasprintf("%s/%s", folder, STORE_PACKED);
    char *path = store_merge_path(contents->store, &binding->row.digest);
    bool ok = make_room(blends, file_bytes, deadline_us, err) &&
              copy_write(contents, binding, staged, err) &&
              (rename(staged, path) == 0 || fail_errno(err, "store the merge"));
    free(staged);
    free(path);
    if (!ok)
        return NULL;

    /* If it was made before and is still in memory, other threads are reading its fields. */
    struct content *content = content_table_get(contents, &binding->row, "@merged", 1);
    if (!content->merged)
        content->merged = true;
    internals_of(content)->roles[ROLE_SERVING]++;
    blends->file_bytes += file_bytes;
    pthread_mutex_lock(&blends->lock);
    use(blends, (struct kept){content, file_bytes});
    pthread_mutex_unlock(&blends->lock);
    return content;
}

static struct content *make(struct blends *blends, const struct blend *blend, int64_t deadline_us,
                            struct error *err)
{
    struct content_table *contents = &blends->catalog->contents;
    struct digest digest = blend_digest(blend);
    uint64_t seed;
    memcpy(&seed, &digest, sizeof seed);
    struct binding binding = {0};
    char *folder = store_staging_folder(contents->store, err);
    bool ok = folder && blend_write(contents, blend, seed, folder, err) &&
              binding_open(contents, folder, NULL, &binding, err) &&
              binding_pack(contents, &binding, err);
    binding.row.digest = digest;
    struct content *content = ok ? install(blends, &binding, folder, deadline_us, err) : NULL;
    binding_close(&binding);
    store_discard(folder);
    return content;
}

struct content *blends_make(struct blends *blends, const struct blend *blend, struct error *err)
{
    int64_t deadline_us = clock_now_us() + ROOM_WAIT_US;
    pthread_mutex_lock(&blends->making);
    struct content *content = blends_find(blends, blend);
    if (!content)
        content = make(blends, blend, deadline_us, err);
    pthread_mutex_unlock(&blends->making);
    return content;
}
