#include "engine/scheduler/memory/holding.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/size.h"
#include "engine/scheduler/memory/footprint.h"

/* A chat template may end a prompt with a few tokens that the next turn's prompt leaves out, such
 * as the opening of the reasoning. */
#define PROMPT_TAIL_TOKENS 8

/* Nothing is kept on a guess unless it would spare this many blocks. */
#define LEAST_GUESSED_PLACE 4

/* Prompts mostly part near their ends. So states are guessed this many blocks before a prompt's
 * mark, and then each this many times as far. */
#define NEAREST_GUESS 2
#define GUESS_SPACING 4

static bool has(const struct holding *holding, enum cache_group group)
{
    return holding->shape.block_pages[group] > 0;
}

/* Full KV alone can be resumed anywhere. */
static bool needs_marks(const struct holding *holding)
{
    return has(holding, CACHE_WINDOW) || has(holding, CACHE_STATE);
}

/* The first block of a group that a sequence needs in order to resume at a place. */
static uint32_t first_needed(const struct holding *holding, enum cache_group group, uint32_t place)
{
    return cache_first_block(&holding->shape, group, place * holding->shape.block_tokens);
}

static uint32_t find_kv(const struct holding *holding, const struct prefix_cache *cache,
                        enum cache_group group, uint32_t index)
{
    return prefix_cache_find(cache, group, &holding->keys[index + 1]);
}

/* Where a group's list ends if it starts at `first`. A window gets a step's worth at a time. */
static uint32_t end_for(const struct holding *holding, enum cache_group group, uint32_t first,
                        uint32_t tokens)
{
    uint32_t end = has(holding, group) ? divide_up(tokens, holding->shape.block_tokens) : 0;
    if (group == CACHE_WINDOW && end)
        return MIN(end, first + footprint_window_blocks(&holding->shape, holding->step_rows));
    return end;
}

void holding_init(struct holding *holding, const struct cache_shape *shape, uint32_t step_rows,
                  uint32_t prompt_tokens, uint32_t most_tokens)
{
    uint32_t blocks = divide_up(most_tokens, shape->block_tokens);
    *holding = (struct holding){
        .shape = *shape,
        .step_rows = step_rows,
        .keys = xreallocarray(NULL, blocks + 1, sizeof *holding->keys),
        .states = NO_STATES,
    };
    for (int group = 0; group < KV_GROUPS; group++)
        if (has(holding, group))
            holding->kv[group].blocks = xreallocarray(NULL, blocks, sizeof(uint32_t));
    if (needs_marks(holding) && prompt_tokens > PROMPT_TAIL_TOKENS)
        holding->marks[MARK_PROMPT] = (prompt_tokens - PROMPT_TAIL_TOKENS) / shape->block_tokens;
}

void holding_destroy(struct holding *holding)
{
    for (int group = 0; group < KV_GROUPS; group++)
        free(holding->kv[group].blocks);
    free(holding->keys);
}

void holding_mark_system_prompt(struct holding *holding, uint32_t tokens)
{
    uint32_t place = tokens / holding->shape.block_tokens;
    if (place >= LEAST_GUESSED_PLACE && place < holding->marks[MARK_PROMPT])
        holding->marks[MARK_SYSTEM] = place;
}

void holding_compute_keys(struct holding *holding, const uint32_t *tokens, uint32_t count)
{
    uint32_t each = holding->shape.block_tokens;
    while (holding->keyed_blocks < count / each) {
        uint32_t index = holding->keyed_blocks++;
        holding->keys[index + 1] =
            prefix_key(&holding->keys[index], tokens + (size_t)index * each, each);
    }
}

/* ---- The window */

/* Without full KV nothing shows where prompts part, so then any block may be wanted. */
static bool serves_a_mark(const struct holding *holding, uint32_t index)
{
    for (const uint32_t *mark = holding->marks; mark < holding->marks + MARK_COUNT; mark++)
        if (index < *mark && index >= first_needed(holding, CACHE_WINDOW, *mark))
            return true;
    return !has(holding, CACHE_FULL);
}

/* A long prompt passes many times its window. Those blocks must not push out likelier ones. */
static void slide_window(struct holding *holding, struct prefix_cache *cache, uint32_t place)
{
    struct kv_list *list = &holding->kv[CACHE_WINDOW];
    uint32_t first = first_needed(holding, CACHE_WINDOW, place);
    for (uint32_t index = list->first; index < MIN(first, list->end); index++)
        if (serves_a_mark(holding, index))
            prefix_cache_release(cache, list->blocks[index]);
        else
            prefix_cache_release_cold(cache, list->blocks[index]);
    list->first = first;
    list->end = MAX(list->end, first);
}

/* ---- Where it can resume */

struct match {
    uint32_t resumable; /* in every group */
    uint32_t known;     /* how far the full KV is cached; 0 without such a group */
};

/* The first block from which on the window's are cached up to `place`, or `from` if all are. */
static uint32_t window_cached_from(const struct holding *holding, const struct prefix_cache *cache,
                                   uint32_t from, uint32_t place)
{
    while (place > from && find_kv(holding, cache, CACHE_WINDOW, place - 1) != NO_PAGE)
        place--;
    return place;
}

/* For a sequence that has all it needs at the place `from`. */
static struct match find_match(const struct holding *holding, const struct prefix_cache *cache,
                               uint32_t from, uint32_t skippable)
{
    uint32_t place = MAX(skippable / holding->shape.block_tokens, from), known = 0;
    if (has(holding, CACHE_FULL)) {
        known = from;
        while (known < place && find_kv(holding, cache, CACHE_FULL, known) != NO_PAGE)
            known++;
        place = known;
    }
    for (; place > from; place--) {
        if (has(holding, CACHE_STATE) &&
            prefix_cache_find(cache, CACHE_STATE, &holding->keys[place]) == NO_PAGE)
            continue;
        if (!has(holding, CACHE_WINDOW))
            break;
        uint32_t needed = MAX(first_needed(holding, CACHE_WINDOW, place), from);
        uint32_t cached = window_cached_from(holding, cache, needed, place);
        if (cached == needed)
            break;
        place = cached; /* The places since the gap all need the block that is missing. */
    }
    return (struct match){place, known};
}

uint32_t holding_pages_needed(const struct holding *holding, const struct prefix_cache *cache,
                              uint32_t skippable, struct reach reach)
{
    uint32_t place = find_match(holding, cache, 0, skippable).resumable, pages = 0;
    for (int group = 0; group < KV_GROUPS; group++) {
        if (!has(holding, group))
            continue;
        uint32_t first = first_needed(holding, group, place);
        uint32_t blocks = end_for(holding, group, first, reach.tokens) - first;
        for (uint32_t index = first; index < place; index++)
            blocks -= cache->pages[find_kv(holding, cache, group, index)].holders > 0;
        pages += blocks * holding->shape.block_pages[group];
    }
    uint32_t states = states_lacking(&holding->states, reach.tentative);
    if (has(holding, CACHE_STATE) && place > 0)
        states +=
            cache->pages[prefix_cache_find(cache, CACHE_STATE, &holding->keys[place])].holders == 0;
    return pages + states * holding->shape.block_pages[CACHE_STATE];
}

/* Holds the cache's block in place of any that it has there. */
static void adopt(struct holding *holding, struct prefix_cache *cache, enum cache_group group,
                  uint32_t index)
{
    struct kv_list *list = &holding->kv[group];
    uint32_t block = find_kv(holding, cache, group, index);
    prefix_cache_hold(cache, block);
    if (index < list->end)
        prefix_cache_release(cache, list->blocks[index]);
    else
        list->end++;
    list->blocks[index] = block;
}

uint32_t holding_resume(struct holding *holding, struct prefix_cache *cache, uint32_t computed,
                        uint32_t skippable)
{
    uint32_t from = computed / holding->shape.block_tokens;
    struct match match = find_match(holding, cache, from, skippable);
    uint32_t place = match.resumable;
    /* Later, more cached KV only means that a sequence beside this one is ahead of it. */
    if (computed == 0 && match.known > place)
        holding->marks[MARK_PARTING] = MAX(holding->marks[MARK_PARTING], match.known);
    if (place == from)
        return computed;

    holding->marks[MARK_RESUMED] = needs_marks(holding) ? place : 0;
    slide_window(holding, cache, place);
    for (int group = 0; group < KV_GROUPS; group++)
        for (uint32_t index = MAX(holding->kv[group].first, from);
             has(holding, group) && index < place; index++)
            adopt(holding, cache, group, index);
    if (has(holding, CACHE_STATE))
        states_resume(&holding->states, cache,
                      prefix_cache_find(cache, CACHE_STATE, &holding->keys[place]));
    return place * holding->shape.block_tokens;
}

void holding_meet(struct holding *holding, struct holding *other, uint32_t other_computed)
{
    uint32_t passed = other_computed / holding->shape.block_tokens, place = passed;
    uint32_t most = MIN(holding->keyed_blocks, other->keyed_blocks);
    while (needs_marks(holding) && place < most &&
           digest_equal(&holding->keys[place + 1], &other->keys[place + 1]))
        place++;
    if (place == passed)
        return;
    holding->marks[MARK_PARTING] = MAX(holding->marks[MARK_PARTING], place);
    /* Those that part after its prompt's mark, as a request's choices do, resume there. */
    if (other->marks[MARK_PARTING] <= passed && place < other->marks[MARK_PROMPT])
        other->marks[MARK_PARTING] = place;
}

/* ---- Pages needed */

uint32_t holding_pages_lacking(const struct holding *holding, struct reach reach)
{
    const uint32_t *block_pages = holding->shape.block_pages;
    uint32_t pages = states_lacking(&holding->states, reach.tentative) * block_pages[CACHE_STATE];
    for (int group = 0; group < KV_GROUPS; group++) {
        const struct kv_list *list = &holding->kv[group];
        uint32_t end = end_for(holding, group, list->first, reach.tokens);
        pages += (end - MIN(list->end, end)) * block_pages[group];
    }
    return pages;
}

void holding_grow(struct holding *holding, struct prefix_cache *cache, struct reach reach)
{
    for (int group = 0; group < KV_GROUPS; group++) {
        struct kv_list *list = &holding->kv[group];
        for (uint32_t end = end_for(holding, group, list->first, reach.tokens); list->end < end;)
            list->blocks[list->end++] = prefix_cache_take(cache, group);
    }
    if (has(holding, CACHE_STATE))
        states_grow(&holding->states, cache, reach.tentative);
}

uint32_t holding_room(const struct holding *holding, uint32_t tokens, uint32_t pages)
{
    const struct cache_shape *shape = &holding->shape;
    uint32_t for_state = holding_pages_lacking(holding, (struct reach){tokens, true});
    if (pages < for_state)
        return 0;
    uint32_t each = MAX(shape->block_pages[CACHE_FULL] + shape->block_pages[CACHE_WINDOW], 1);
    uint64_t blocks = divide_up(tokens, shape->block_tokens) + (pages - for_state) / each;
    return MIN(blocks * shape->block_tokens - tokens, UINT32_MAX);
}

/* ---- A step */

static uint32_t state_step_pages(const struct holding *holding)
{
    return (1 + MAX_SPANS) * holding->shape.block_pages[CACHE_STATE];
}

uint32_t holding_step_pages(const struct holding *holding, uint32_t position, uint32_t rows)
{
    uint32_t pages = state_step_pages(holding);
    for (int group = 0; group < KV_GROUPS; group++)
        pages += cache_step_pages(&holding->shape, group, position, rows);
    return pages;
}

uint32_t holding_most_step_pages(const struct holding *holding, uint32_t tokens)
{
    uint32_t pages = state_step_pages(holding);
    for (int group = 0; group < KV_GROUPS; group++)
        pages += footprint_group_pages(&holding->shape, group, 1, tokens);
    return pages;
}

/* The mark of a reply that has reached `tokens`, or 0 if an earlier mark is as good. */
static uint32_t reply_place(const struct holding *holding, uint32_t tokens)
{
    uint32_t place = tokens / holding->shape.block_tokens;
    return place > MAX(holding->marks[MARK_PARTING], holding->marks[MARK_PROMPT]) ? place : 0;
}

struct save_list {
    struct state_rows rows;
    struct state_save items[MAX_SAVES];
    uint32_t count;
};

/* Keeps the list ascending. A place is left out if the rows don't pass it, if it has a state
 * already, or if the list is full. */
static void add_save(struct save_list *list, const struct holding *holding,
                     struct prefix_cache *cache, uint32_t place, bool is_guess)
{
    uint32_t position = place * holding->shape.block_tokens, at = 0;
    if (position <= list->rows.first || position > list->rows.end ||
        (place <= holding->keyed_blocks &&
         prefix_cache_touch(cache, CACHE_STATE, &holding->keys[place])))
        return;
    while (at < list->count && list->items[at].position < position)
        at++;
    if (list->count == MAX_SAVES || (at < list->count && list->items[at].position == position))
        return;
    memmove(list->items + at + 1, list->items + at, (list->count++ - at) * sizeof *list->items);
    list->items[at] = (struct state_save){position, is_guess};
}

/* Nobody knows where a reply will end, so its state is saved at the end of every block. */
void holding_plan(struct holding *holding, struct prefix_cache *cache, struct state_rows rows,
                  bool replies)
{
    if (!has(holding, CACHE_STATE))
        return;
    const uint32_t *marks = holding->marks;
    struct save_list list = {.rows = rows};
    add_save(&list, holding, cache, marks[MARK_PARTING], false);
    add_save(&list, holding, cache, marks[MARK_PROMPT], false);
    add_save(&list, holding, cache, marks[MARK_SYSTEM], false);
    add_save(&list, holding, cache, replies ? reply_place(holding, rows.end) : 0, false);

    uint32_t least = MAX(MAX(marks[MARK_PARTING], marks[MARK_SYSTEM]), LEAST_GUESSED_PLACE);
    for (uint32_t back = NEAREST_GUESS; least + back <= marks[MARK_PROMPT]; back *= GUESS_SPACING)
        add_save(&list, holding, cache, marks[MARK_PROMPT] - back, true);
    states_plan(&holding->states, cache, rows, list.items, list.count);
}

void holding_write(const struct holding *holding, const struct prefix_cache *cache,
                   const struct step *step)
{
    struct step_sequence *sequence = &step->sequences[step->counts->sequences - 1];
    sequence->first_page_id = step->counts->page_ids;
    uint32_t *out = step->page_ids + sequence->first_page_id;
    uint32_t end = divide_up(sequence->position + sequence->rows, holding->shape.block_tokens);
    for (int group = 0; group < KV_GROUPS; group++) {
        const uint32_t *blocks = holding->kv[group].blocks;
        uint32_t first = cache_first_block(&holding->shape, group, sequence->position);
        /* A step waits for this, and a block of one page needs no look at the cache. */
        if (holding->shape.block_pages[group] == 1)
            out = mempcpy(out, blocks + first, (end - first) * sizeof *out);
        else if (has(holding, group))
            for (uint32_t index = first; index < end; index++)
                out = prefix_cache_list_pages(cache, blocks[index], out);
    }
    step->counts->page_ids = (uint32_t)(out - step->page_ids);
    if (has(holding, CACHE_STATE))
        states_write(&holding->states, cache, step);
}

/* Each state of a reply replaces the one before it. */
static void move_reply_mark(struct holding *holding, struct prefix_cache *cache, uint32_t computed)
{
    uint32_t place = reply_place(holding, computed), before = holding->marks[MARK_REPLY];
    if (place <= before || !has(holding, CACHE_STATE) ||
        prefix_cache_find(cache, CACHE_STATE, &holding->keys[place]) == NO_PAGE)
        return;
    if (before)
        prefix_cache_withdraw(cache, CACHE_STATE, &holding->keys[before]);
    holding->marks[MARK_REPLY] = place;
}

uint32_t holding_advance(struct holding *holding, struct prefix_cache *cache, uint32_t computed,
                         uint32_t end)
{
    if (has(holding, CACHE_STATE))
        end = states_advance(&holding->states, cache, holding->keys, computed, end);
    uint32_t from = computed / holding->shape.block_tokens;
    uint32_t place = end / holding->shape.block_tokens;
    if (place == from)
        return end;
    /* Up to the parting it has computed KV again that the cache has. One copy is enough. */
    for (int group = 0; group < KV_GROUPS; group++)
        for (uint32_t index = from; has(holding, group) && index < place; index++)
            if (!prefix_cache_publish(cache, holding->kv[group].blocks[index],
                                      &holding->keys[index + 1]) &&
                index < holding->marks[MARK_PARTING])
                adopt(holding, cache, group, index);
    move_reply_mark(holding, cache, end);
    slide_window(holding, cache, place);
    return end;
}

/* ---- Giving back */

static void release_from(struct holding *holding, struct prefix_cache *cache, uint32_t place)
{
    for (struct kv_list *list = holding->kv + KV_GROUPS; list-- > holding->kv;)
        while (list->end > MAX(list->first, place))
            prefix_cache_release(cache, list->blocks[--list->end]);
}

void holding_cut_back(struct holding *holding, struct prefix_cache *cache, struct reach reach)
{
    release_from(holding, cache, divide_up(reach.tokens, holding->shape.block_tokens));
    if (!reach.tentative)
        states_release_spare(&holding->states, cache);
}

static uint32_t last_mark_before(const struct holding *holding, uint32_t place)
{
    uint32_t last = 0;
    for (const uint32_t *mark = holding->marks; mark < holding->marks + MARK_COUNT; mark++)
        last = *mark < place ? MAX(last, *mark) : last;
    return last;
}

/* What lies at a mark is of no use without the full KV before it, so it is evicted just before. */
void holding_release(struct holding *holding, struct prefix_cache *cache, uint32_t computed)
{
    states_release(&holding->states, cache);
    for (uint32_t place = computed / holding->shape.block_tokens + 1;
         (place = last_mark_before(holding, place)) > 0;) {
        release_from(holding, cache, place);
        prefix_cache_touch(cache, CACHE_STATE, &holding->keys[place]);
        for (uint32_t index = place;
             has(holding, CACHE_WINDOW) && index-- > first_needed(holding, CACHE_WINDOW, place);)
            prefix_cache_touch(cache, CACHE_WINDOW, &holding->keys[index + 1]);
    }
    release_from(holding, cache, 0);
    holding->kv[CACHE_WINDOW].first = holding->kv[CACHE_WINDOW].end = 0;
}
