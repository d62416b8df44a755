/* masks.c - moves cursors, and gets the masks of the states that they reach.
 *
 * Counted items and nesting make ever new states, so what is known about them would grow with the
 * output. An atlas that has grown large is therefore replaced by an empty one. Each cursor moves
 * over at its next token, and the last to leave frees the old one.
 */
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/memory.h"
#include "base/os/clock.h"
#include "text/grammar/parts.h"

#define RENEW_BYTES (64 * MIB)

/* In place of the mask of a state that is too ambiguous. */
static const uint32_t given_up[1];

struct atlas {
    atomic_size_t holders;
    struct jobs *jobs;
    struct automaton *automaton;
    struct state *start;

    pthread_mutex_t lock;
    pthread_cond_t mask_found;
    struct table masks; /* by content: most states share theirs with others */
};

struct atlas *atlas_new(const struct grammar *grammar)
{
    struct atlas *atlas = xcalloc(1, sizeof *atlas);
    atlas->holders = 1;
    atlas->jobs = grammar->jobs;
    atlas->automaton = automaton_new(&grammar->rules);
    atlas->start = automaton_start(atlas->automaton, grammar->root);
    pthread_mutex_init(&atlas->lock, NULL);
    pthread_cond_init(&atlas->mask_found, NULL);
    return atlas;
}

static void free_atlas(void *context)
{
    struct atlas *atlas = context;
    size_t cursor = 0;
    for (void *mask; (mask = table_next(&atlas->masks, &cursor));)
        free(mask);
    table_free(&atlas->masks);
    automaton_free(atlas->automaton);
    pthread_cond_destroy(&atlas->mask_found);
    pthread_mutex_destroy(&atlas->lock);
    free(atlas);
}

void atlas_release(struct atlas *atlas)
{
    /* Freeing takes milliseconds, and this may be the engine's thread. */
    if (atlas && --atlas->holders == 0)
        jobs_add(atlas->jobs, free_atlas, atlas);
}

static bool is_large(const struct atlas *atlas)
{
    return automaton_bytes(atlas->automaton) > RENEW_BYTES;
}

static struct atlas *hold_atlas(struct grammar *grammar)
{
    pthread_mutex_lock(&grammar->lock);
    if (is_large(grammar->atlas)) {
        atlas_release(grammar->atlas);
        grammar->atlas = atlas_new(grammar);
    }
    struct atlas *atlas = grammar->atlas;
    atlas->holders++;
    pthread_mutex_unlock(&grammar->lock);
    return atlas;
}

size_t grammar_bytes(struct grammar *grammar)
{
    pthread_mutex_lock(&grammar->lock);
    size_t size_bytes = automaton_bytes(grammar->atlas->automaton);
    pthread_mutex_unlock(&grammar->lock);
    return size_bytes + grammar->rules.count * sizeof(struct rule) + grammar->rules.kept_bytes;
}

/* ---- Masks */

/* Takes the mask. With the atlas's lock held. */
static const uint32_t *share_mask(struct atlas *atlas, uint32_t *mask, size_t size_bytes)
{
    const uint32_t *known = table_get(&atlas->masks, mask, size_bytes);
    if (known) {
        free(mask);
        return known;
    }
    table_put(&atlas->masks, mask, size_bytes, mask);
    automaton_charge(atlas->automaton, size_bytes);
    return mask;
}

/* A state has no way to go on only if making it took too much work. */
static bool is_dead_end(const struct state *state)
{
    static const struct byte_set none;
    return !state->complete && memcmp(&state->next_bytes, &none, sizeof none) == 0;
}

/* Takes a copy of a cursor, which holds its grammar and atlas. */
static void find_mask(void *context)
{
    struct grammar_cursor *place = context;
    struct atlas *atlas = place->atlas;
    size_t size_bytes = token_index_words(place->grammar->index) * sizeof(uint32_t);
    uint32_t *mask = xcalloc(1, size_bytes);
    bool found = !is_dead_end(place->state) &&
                 token_index_find(place->grammar->index, atlas->automaton, place->state, mask);
    if (!found)
        free(mask); /* Some tokens were missed, so fail rather than mislead. */

    pthread_mutex_lock(&atlas->lock);
    place->state->mask = found ? share_mask(atlas, mask, size_bytes) : given_up;
    pthread_cond_broadcast(&atlas->mask_found);
    pthread_mutex_unlock(&atlas->lock);

    atlas_release(atlas);
    grammar_release(place->grammar);
    free(place);
}

static void order_mask(struct grammar_cursor *cursor)
{
    if (!cursor->state || cursor->state->mask)
        return;
    cursor->moved_us = clock_now_us();
    if (atomic_exchange(&cursor->state->mask_ordered, true))
        return;
    cursor->grammar->holders++;
    cursor->atlas->holders++;
    jobs_add(cursor->grammar->jobs, find_mask, xmemdup(cursor, sizeof *cursor));
}

static const uint32_t *await_mask(const struct grammar_cursor *cursor, int64_t until_us)
{
    struct atlas *atlas = cursor->atlas;
    struct timespec until = {until_us / 1000000, until_us % 1000000 * 1000};
    pthread_mutex_lock(&atlas->lock);
    while (!cursor->state->mask &&
           pthread_cond_clockwait(&atlas->mask_found, &atlas->lock, CLOCK_MONOTONIC, &until) == 0)
        continue;
    pthread_mutex_unlock(&atlas->lock);
    return cursor->state->mask;
}

/* ---- Cursors */

struct grammar_cursor grammar_start(struct grammar *grammar)
{
    struct grammar_cursor cursor = {.grammar = grammar, .atlas = hold_atlas(grammar)};
    cursor.state = cursor.atlas->start;
    order_mask(&cursor);
    return cursor;
}

void grammar_stop(struct grammar_cursor *cursor)
{
    atlas_release(cursor->atlas);
    buffer_free(&cursor->output);
    *cursor = (struct grammar_cursor){0};
}

void grammar_advance(struct grammar_cursor *cursor, const char *bytes, size_t length)
{
    if (cursor->state && is_large(cursor->atlas)) {
        struct atlas *old = cursor->atlas;
        cursor->atlas = hold_atlas(cursor->grammar);
        cursor->state = automaton_adopt(cursor->atlas->automaton, cursor->state);
        atlas_release(old);
    }
    struct automaton *automaton = cursor->atlas->automaton;
    if (cursor->grammar->rules.has_sets) {
        buffer_append(&cursor->output, bytes, length);
        cursor->state = automaton_extend(automaton, cursor->state, span_of_buffer(&cursor->output),
                                         cursor->output.length - length);
    } else {
        cursor->state = automaton_follow(automaton, cursor->state, (struct span){bytes, length});
    }
    order_mask(cursor);
}

bool grammar_takes(struct grammar_cursor *cursor, struct span bytes)
{
    struct automaton *automaton = cursor->atlas->automaton;
    if (!cursor->grammar->rules.has_sets)
        return automaton_follow(automaton, cursor->state, bytes) != NULL;
    size_t known = cursor->output.length;
    buffer_append(&cursor->output, bytes.data, bytes.length);
    bool takes = automaton_extend(automaton, cursor->state, span_of_buffer(&cursor->output), known);
    buffer_truncate(&cursor->output, known);
    return takes;
}

bool grammar_narrow(const struct grammar_cursor *cursor, int64_t patience_us,
                    uint32_t *restrict mask, uint32_t words)
{
    size_t shared = 0;
    if (cursor->state) {
        const uint32_t *allowed = cursor->state->mask;
        if (!allowed && !(allowed = await_mask(cursor, cursor->moved_us + patience_us)))
            return false;
        shared = allowed == given_up ? 0 : MIN(words, token_index_words(cursor->grammar->index));
        size_t at = 0;
        for (; at + 8 <= shared; at += 8) /* in a form that -O2 vectorizes */
            for (size_t i = 0; i < 8; i++)
                mask[at + i] &= allowed[at + i];
        for (; at < shared; at++)
            mask[at] &= allowed[at];
    }
    memset(mask + shared, 0, (words - shared) * sizeof *mask);
    return true;
}

bool grammar_gave_up(const struct grammar_cursor *cursor)
{
    return !cursor->state || cursor->state->mask == given_up;
}

bool grammar_is_complete(const struct grammar_cursor *cursor)
{
    return cursor->state && cursor->state->complete;
}

bool grammar_allows_padding(const struct grammar *grammar)
{
    return grammar->allows_padding;
}
