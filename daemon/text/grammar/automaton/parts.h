/* parts.h - the inside of an automaton, which sets.c shares. */
#pragma once

#include <pthread.h>

#include "base/table.h"
#include "text/grammar/automaton/automaton.h"

/* `rule`, then `below`. NULL is the empty stack. */
struct stack {
    struct stack_key {
        const struct rule *rule;
        const struct stack *below;
        union {
            size_t repeats;                /* done so far, or the place in a RULE_MACHINE */
            const struct set_place *place; /* in a RULE_SET; NULL at its start */
        };
    } top;
    uint64_t visit;
};

struct stack_list {
    const struct stack **items;
    size_t count;
    size_t capacity;
};

struct automaton {
    const struct rules *rules;
    atomic_size_t size_bytes;
    pthread_mutex_t lock; /* for all below */
    struct table stacks;
    struct table states;
    struct table kept; /* what sets remember, by content */

    /* The state being made. */
    uint64_t visit;
    struct stack_list pending;
    struct stack_list ways;
    uint32_t free_characters;
    struct span output; /* up to this state, when it is made for one output alone; else empty */
};

const struct stack *automaton_push(struct automaton *automaton, struct stack_key top);

/* Adds to the pending stacks. */
void automaton_go_on(struct automaton *automaton, const struct rule *rule,
                     const struct stack *below);

void set_expand(struct automaton *automaton, struct stack_key top);

/* Makes a level of another automaton's stack point to this one's memory. */
struct stack_key set_adopt(struct automaton *automaton, struct stack_key foreign);
