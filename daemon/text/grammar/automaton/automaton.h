/* automaton.h - follows rules a byte at a time, through states that are made when first reached.
 *
 * A state is the set of ways in which the text so far can go on, each a stack of rules still to
 * match. Stacks and states are shared, so equal situations are one state however they came about,
 * and what is known about a state is worked out once. Every state can still reach an end.
 *
 * Any number of threads may step at once. A step that was taken before needs no lock.
 */
#pragma once

#include <stdatomic.h>

#include "text/grammar/rules.h"

struct automaton;

struct state {
    struct byte_set next_bytes;
    bool complete; /* the text may end here */

    /* Inside a JSON string: any text of this many characters may follow, and, if `only_free`,
     * nothing else but the closing quote. */
    uint32_t free_characters;
    bool only_free;

    /* For the automaton's user. */
    _Atomic(const uint32_t *) mask;
    atomic_bool mask_ordered;

    _Atomic(struct state *) next[256];
    size_t way_count;
    const struct stack *ways[];
};

/* It borrows the rules. */
struct automaton *automaton_new(const struct rules *rules);
void automaton_free(struct automaton *automaton);

/* The rule must be possible. */
struct state *automaton_start(struct automaton *automaton, const struct rule *rule);

/* The equal of a state of another automaton with the same rules. */
struct state *automaton_adopt(struct automaton *automaton, const struct state *foreign);

/* For automaton_step. */
struct state *automaton_explore(struct automaton *automaton, struct state *state, uint8_t byte,
                                int64_t *work_left);

/* A step that is new takes from *work_left: one for each rule that it looks at. NULL when the byte
 * can't come next, and also, with *work_left negative, when the work or the memory has run out. */
static inline struct state *automaton_step(struct automaton *automaton, struct state *state,
                                           uint8_t byte, int64_t *work_left)
{
    if (!byte_set_has(&state->next_bytes, byte))
        return NULL;
    struct state *next = atomic_load_explicit(&state->next[byte], memory_order_acquire);
    return next ? next : automaton_explore(automaton, state, byte, work_left);
}

/* Takes and passes on NULL. */
struct state *automaton_follow(struct automaton *automaton, struct state *state, struct span text);

/* automaton_follow for a real output under rules with sets, which note its items. The state is
 * that after the first `known` bytes. */
struct state *automaton_extend(struct automaton *automaton, struct state *state, struct span output,
                               size_t known);

/* Counts memory that its user keeps for states towards the point where it is full. */
void automaton_charge(struct automaton *automaton, size_t size_bytes);
size_t automaton_bytes(const struct automaton *automaton);
