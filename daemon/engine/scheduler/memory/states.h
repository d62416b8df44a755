/* states.h - the recurrent states that one sequence holds, and which of them a step writes.
 *
 * A state can't be cut back to an earlier token. So a step's rows are cut into spans wherever a
 * state may be wanted again, and each span leaves its state in a block of its own:
 *
 *   - at a position where another request may resume, in a new block that is then published;
 *   - after the rows that are certain to count, in the sequence's own block;
 *   - after tentative rows, which are a draft or a row whose mask may be late, in a spare block.
 *
 * After the step the sequence goes on from the last span whose rows all counted.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "engine/scheduler/memory/prefix_cache.h"
#include "kernels/step.h"

/* The other two spans end after the certain rows and after the tentative ones. */
#define MAX_SAVES (MAX_SPANS - 2)

struct planned_span {
    uint32_t end; /* the position after its last row */
    uint32_t block;
    bool saves;
    bool is_guess;
};

/* Each block may be NO_PAGE. */
struct states {
    uint32_t own;
    uint32_t spare;
    uint32_t saved; /* only read; while there is one, the sequence's state is here and not in own */
    bool saved_is_guess;
    uint32_t span_count; /* of the step being planned or run */
    struct planned_span spans[MAX_SPANS];
};

#define NO_STATES ((struct states){.own = NO_PAGE, .spare = NO_PAGE, .saved = NO_PAGE})

/* How many blocks states_grow would take. They must be free. */
uint32_t states_lacking(const struct states *states, bool tentative);
void states_grow(struct states *states, struct prefix_cache *cache, bool tentative);

/* Goes on from a published state. */
void states_resume(struct states *states, struct prefix_cache *cache, uint32_t block);

/* A step's rows, as positions. */
struct state_rows {
    uint32_t first;
    uint32_t certain_end;
    uint32_t end;
};

struct state_save {
    uint32_t position;
    bool is_guess; /* so it is the first to be evicted, until a request resumes from it */
};

/* Cuts the rows into spans. `saves` are ascending positions in (first, end], and those are left
 * out for which the pool has no free or cached pages. */
void states_plan(struct states *states, struct prefix_cache *cache, struct state_rows rows,
                 const struct state_save *saves, uint32_t save_count);

/* For the sequence that the step has last. */
void states_write(const struct states *states, const struct prefix_cache *cache,
                  const struct step *step);

/* After a step from `first` whose rows before `end` counted: publishes the states that were saved
 * among those, under `keys`, and returns the position that the sequence's state is at. */
uint32_t states_advance(struct states *states, struct prefix_cache *cache,
                        const struct digest *keys, uint32_t first, uint32_t end);

void states_release_spare(struct states *states, struct prefix_cache *cache);
void states_release(struct states *states, struct prefix_cache *cache);
