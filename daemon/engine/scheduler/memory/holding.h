/* holding.h - the blocks that one sequence holds in each cache group.
 *
 * The scheduler asks four things, and this file answers each for all groups together: where the
 * sequence can resume, how many pages it needs, what a step's rows change, and what is given back
 * when some of them don't count.
 *
 * Full KV can be resumed at the end of any block. A window can where the blocks before that end are
 * still cached, and a state where it was saved. Those are kept at the sequence's marks: the places
 * where a later request is likely to start. Places count in blocks.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "engine/scheduler/memory/prefix_cache.h"
#include "engine/scheduler/memory/states.h"
#include "kernels/step.h"

enum mark {
    MARK_PARTING, /* where its prompt parts from another that has been seen */
    MARK_SYSTEM,  /* the end of its first message, which is mostly a system prompt */
    MARK_PROMPT,  /* just before the end of its prompt */
    MARK_REPLY,   /* the last whole block of its reply so far */
    MARK_RESUMED, /* where it resumed */
    MARK_COUNT,
};

/* It holds blocks[first] up to blocks[end]. */
struct kv_list {
    uint32_t *blocks;
    uint32_t first;
    uint32_t end;
};

struct holding {
    struct cache_shape shape;
    uint32_t step_rows;    /* the most that a step gives it */
    uint32_t keyed_blocks; /* at least the prompt's, and all that were ever computed */
    struct digest *keys;   /* keys[0] starts the chain, and keys[b + 1] is full block b's */
    struct kv_list kv[KV_GROUPS];
    struct states states;
    uint32_t marks[MARK_COUNT]; /* 0 for none */
};

/* The caller sets keys[0]. */
void holding_init(struct holding *holding, const struct cache_shape *shape, uint32_t step_rows,
                  uint32_t prompt_tokens, uint32_t most_tokens);
void holding_destroy(struct holding *holding);

/* For a prompt whose first message has this many tokens. */
void holding_mark_system_prompt(struct holding *holding, uint32_t tokens);

/* Hashes the blocks that the tokens have filled since the last call. */
void holding_compute_keys(struct holding *holding, const uint32_t *tokens, uint32_t count);

/* What a sequence has to have pages for. */
struct reach {
    uint32_t tokens;
    bool tentative; /* some rows of its next step may not count */
};

/* ---- Where it can resume. Only the first `skippable` tokens may be left uncomputed. */

/* For one without blocks: how many free or cached pages it would use up to resume and grow. */
uint32_t holding_pages_needed(const struct holding *holding, const struct prefix_cache *cache,
                              uint32_t skippable, struct reach reach);

/* Skips ahead as far as the cache allows, giving up its own blank blocks for the cache's. Returns
 * how many tokens are computed then. */
uint32_t holding_resume(struct holding *holding, struct prefix_cache *cache, uint32_t computed,
                        uint32_t skippable);

/* Marks where the prompts of two sequences part, if `other` has not got there yet. */
void holding_meet(struct holding *holding, struct holding *other, uint32_t other_computed);

/* ---- Pages needed */

/* How many pages holding_grow would take. They must be free. */
uint32_t holding_pages_lacking(const struct holding *holding, struct reach reach);
void holding_grow(struct holding *holding, struct prefix_cache *cache, struct reach reach);

/* For one that has grown to `tokens`: how many tentative ones it could add with `pages` more. */
uint32_t holding_room(const struct holding *holding, uint32_t tokens, uint32_t pages);

/* ---- A step */

/* The most page ids that `rows` rows from `position` on take in a step. */
uint32_t holding_step_pages(const struct holding *holding, uint32_t position, uint32_t rows);

/* The same for any one row of its first `tokens`. */
uint32_t holding_most_step_pages(const struct holding *holding, uint32_t tokens);

/* Decides where the step saves states. `replies` if its rows reach the newest token. */
void holding_plan(struct holding *holding, struct prefix_cache *cache, struct state_rows rows,
                  bool replies);

/* Writes the pages and spans of the sequence that the step has last. */
void holding_write(const struct holding *holding, const struct prefix_cache *cache,
                   const struct step *step);

/* After a step from `computed` whose rows before `end` counted, and have keys: publishes what they
 * filled, and lets go of what lies behind the window. Returns how many tokens are computed, which
 * is less than `end` if no state was kept there. */
uint32_t holding_advance(struct holding *holding, struct prefix_cache *cache, uint32_t computed,
                         uint32_t end);

/* ---- Giving back */

/* What only a draft needed. */
void holding_cut_back(struct holding *holding, struct prefix_cache *cache, struct reach reach);
void holding_release(struct holding *holding, struct prefix_cache *cache, uint32_t computed);
