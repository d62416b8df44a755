#include "engine/scheduler/memory/states.h"

#include <assert.h>

static void give_back(struct prefix_cache *cache, uint32_t *block)
{
    if (*block != NO_PAGE)
        prefix_cache_release(cache, *block);
    *block = NO_PAGE;
}

static void give_back_saved(struct states *states, struct prefix_cache *cache)
{
    if (states->saved != NO_PAGE)
        (states->saved_is_guess ? prefix_cache_release_cold : prefix_cache_release)(cache,
                                                                                    states->saved);
    states->saved = NO_PAGE;
    states->saved_is_guess = false;
}

uint32_t states_lacking(const struct states *states, bool tentative)
{
    return (states->own == NO_PAGE) + (tentative && states->spare == NO_PAGE);
}

void states_grow(struct states *states, struct prefix_cache *cache, bool tentative)
{
    if (states->own == NO_PAGE)
        states->own = prefix_cache_take(cache, CACHE_STATE);
    if (tentative && states->spare == NO_PAGE)
        states->spare = prefix_cache_take(cache, CACHE_STATE);
}

void states_resume(struct states *states, struct prefix_cache *cache, uint32_t block)
{
    prefix_cache_hold(cache, block);
    give_back_saved(states, cache);
    states->saved = block;
}

/* ---- A step */

/* Unless the rows before `end` are all in spans already. */
static void add_span(struct states *states, struct state_rows rows, struct planned_span span)
{
    uint32_t planned = states->span_count ? states->spans[states->span_count - 1].end : rows.first;
    if (span.end <= planned)
        return;
    assert(span.block != NO_PAGE && states->span_count < MAX_SPANS);
    states->spans[states->span_count++] = span;
}

void states_plan(struct states *states, struct prefix_cache *cache, struct state_rows rows,
                 const struct state_save *saves, uint32_t save_count)
{
    struct planned_span certain = {rows.certain_end, .block = states->own};
    for (uint32_t i = 0; i < save_count; i++) {
        uint32_t block = prefix_cache_try_take(cache, CACHE_STATE);
        if (block == NO_PAGE)
            break;
        if (saves[i].position > certain.end)
            add_span(states, rows, certain);
        add_span(states, rows,
                 (struct planned_span){saves[i].position, block, true, saves[i].is_guess});
    }
    add_span(states, rows, certain);
    add_span(states, rows, (struct planned_span){rows.end, .block = states->spare});
}

static uint32_t write_state(const struct prefix_cache *cache, uint32_t block,
                            const struct step *step)
{
    uint32_t first = step->counts->page_ids;
    prefix_cache_list_pages(cache, block, step->page_ids + first);
    step->counts->page_ids += cache->shape.block_pages[CACHE_STATE];
    return first;
}

void states_write(const struct states *states, const struct prefix_cache *cache,
                  const struct step *step)
{
    const struct step_sequence *sequence = &step->sequences[step->counts->sequences - 1];
    struct step_spans *out = &step->spans[step->counts->sequences - 1];
    uint32_t position = sequence->position;
    uint32_t block = states->saved != NO_PAGE ? states->saved : states->own;
    uint32_t from = position ? write_state(cache, block, step) : NO_STATE;
    out->count = states->span_count;
    for (uint32_t i = 0; i < states->span_count; i++) {
        const struct planned_span *span = &states->spans[i];
        out->items[i] = (struct step_span){
            .first_row = sequence->first_row + position - sequence->position,
            .rows = span->end - position,
            .from = from,
            .to = position && span->block == block ? from : write_state(cache, span->block, step),
        };
        position = span->end;
        block = span->block;
        from = out->items[i].to;
    }
}

uint32_t states_advance(struct states *states, struct prefix_cache *cache,
                        const struct digest *keys, uint32_t first, uint32_t end)
{
    uint32_t position = first;
    for (struct planned_span *span = states->spans; span < states->spans + states->span_count;
         span++) {
        if (span->end > end) {
            if (span->saves)
                give_back(cache, &span->block);
            continue;
        }
        position = span->end;
        give_back_saved(states, cache);
        if (span->saves) {
            const struct digest *key = &keys[position / cache->shape.block_tokens];
            if (!prefix_cache_publish(cache, span->block, key))
                prefix_cache_touch(cache, CACHE_STATE, key);
            states->saved = span->block;
            states->saved_is_guess = span->is_guess;
        } else if (span->block == states->spare) {
            states->spare = states->own;
            states->own = span->block;
        }
    }
    states->span_count = 0;
    return position;
}

/* ---- The end */

void states_release_spare(struct states *states, struct prefix_cache *cache)
{
    give_back(cache, &states->spare);
}

void states_release(struct states *states, struct prefix_cache *cache)
{
    for (uint32_t i = 0; i < states->span_count; i++)
        if (states->spans[i].saves)
            give_back(cache, &states->spans[i].block);
    states->span_count = 0;
    give_back_saved(states, cache);
    give_back(cache, &states->spare);
    give_back(cache, &states->own);
}
