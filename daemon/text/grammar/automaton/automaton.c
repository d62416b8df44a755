#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/size.h"
#include "text/grammar/automaton/parts.h"
#include "text/grammar/machine/machine.h"

#define FULL_BYTES (256 * MIB)

/* A very ambiguous grammar keeps only the ways found within this much work. Each of them still
 * leads to a valid text. */
#define MAX_EXPANSIONS 20000

/* What a step takes where the text can be read in one way only. It is not counted, so that a long
 * list of choices is not taken for an ambiguous one; the vocabulary bounds the number of steps. */
#define PLAIN_STEP_WORK 8

struct automaton *automaton_new(const struct rules *rules)
{
    struct automaton *automaton = xcalloc(1, sizeof *automaton);
    automaton->rules = rules;
    pthread_mutex_init(&automaton->lock, NULL);
    return automaton;
}

static void free_values(struct table *table)
{
    size_t cursor = 0;
    for (void *value; (value = table_next(table, &cursor));)
        free(value);
    table_free(table);
}

void automaton_free(struct automaton *automaton)
{
    if (!automaton)
        return;
    free_values(&automaton->stacks);
    free_values(&automaton->states);
    free_values(&automaton->kept);
    free(automaton->pending.items);
    free(automaton->ways.items);
    pthread_mutex_destroy(&automaton->lock);
    free(automaton);
}

void automaton_charge(struct automaton *automaton, size_t size_bytes)
{
    automaton->size_bytes += size_bytes;
}

size_t automaton_bytes(const struct automaton *automaton)
{
    return automaton->size_bytes;
}

/* ---- Stacks */

static void append(struct stack_list *list, const struct stack *stack)
{
    list->items = array_reserve(list->items, &list->capacity, list->count + 1, sizeof *list->items);
    list->items[list->count++] = stack;
}

const struct stack *automaton_push(struct automaton *automaton, struct stack_key top)
{
    struct stack key = {.top = top};
    struct stack *stack = table_get(&automaton->stacks, &key.top, sizeof key.top);
    if (!stack) {
        stack = xmemdup(&key, sizeof key);
        table_put(&automaton->stacks, &stack->top, sizeof stack->top, stack);
        automaton_charge(automaton, 3 * sizeof *stack); /* with its slots in the table */
    }
    return stack;
}

static const struct stack *push(struct automaton *automaton, const struct rule *rule,
                                size_t repeats, const struct stack *below)
{
    return automaton_push(automaton, (struct stack_key){rule, below, {repeats}});
}

void automaton_go_on(struct automaton *automaton, const struct rule *rule,
                     const struct stack *below)
{
    if (rule->possible)
        append(&automaton->pending, push(automaton, rule, 0, below));
}

static void expand_repeat(struct automaton *automaton, struct stack_key top)
{
    const struct rule *rule = top.rule;
    bool bounded = rule->most != UNBOUNDED;
    if (top.repeats >= rule->fewest)
        append(&automaton->pending, top.below);
    if (top.repeats == rule->most)
        return;
    if (rule->first == automaton->rules->free_character)
        automaton->free_characters =
            MAX(automaton->free_characters, bounded ? rule->most - top.repeats : UNBOUNDED);
    /* The count stops growing once it makes no difference, so that states repeat and their number
     * stays finite. */
    size_t repeats = bounded ? top.repeats + 1 : MIN(top.repeats + 1, rule->fewest);
    automaton_go_on(automaton, rule->first, push(automaton, rule, repeats, top.below));
}

static void expand_machine(struct automaton *automaton, struct stack_key top)
{
    const struct machine_state *state = machine_state_at(top.rule, top.repeats);
    if (machine_may_end(top.rule, top.repeats))
        append(&automaton->pending, top.below);
    for (uint32_t i = 0; i < state->edge_count; i++) {
        const struct machine_edge *edge = &top.rule->machine->edges[state->first_edge + i];
        size_t place = top.repeats;
        if (machine_follow(top.rule, &place, edge))
            automaton_go_on(automaton, edge->label, push(automaton, top.rule, place, top.below));
    }
}

static void expand(struct automaton *automaton, const struct stack *stack)
{
    const struct rule *rule = stack->top.rule;
    const struct stack *below = stack->top.below;
    switch (rule->kind) {
    case RULE_EMPTY:
        append(&automaton->pending, below);
        break;
    case RULE_BYTE:
        append(&automaton->ways, stack);
        break;
    case RULE_SEQUENCE:
        automaton_go_on(automaton, rule->first, push(automaton, rule->second, 0, below));
        break;
    case RULE_EITHER:
        automaton_go_on(automaton, rule->first, below);
        automaton_go_on(automaton, rule->second, below);
        break;
    case RULE_REPEAT:
        expand_repeat(automaton, stack->top);
        break;
    case RULE_ALIAS:
        automaton_go_on(automaton, rule->first, below);
        break;
    case RULE_MACHINE:
        expand_machine(automaton, stack->top);
        break;
    case RULE_SET:
        set_expand(automaton, stack->top);
        break;
    /* Assertions never get here: rules that have them were compiled to machines. */
    default:
        break;
    }
}

/* Turns the pending stacks into ways: stacks with a byte on top, and NULL if the text may end.
 * Returns the work that it took. */
static size_t find_ways(struct automaton *automaton)
{
    struct stack_list *pending = &automaton->pending;
    bool complete = false;
    automaton->visit++;
    automaton->ways.count = 0;
    automaton->free_characters = 0;
    size_t work = 0;
    for (; pending->count > 0 && work < MAX_EXPANSIONS; work++) {
        struct stack *stack = (struct stack *)pending->items[--pending->count];
        complete |= !stack;
        if (stack && stack->visit != automaton->visit) {
            stack->visit = automaton->visit;
            expand(automaton, stack);
        }
    }
    if (pending->count > 0)
        /* The work ran out, so some ways are missing, and the shortcut for free text may no longer
         * hold. */
        automaton->free_characters = 0;
    pending->count = 0;
    if (complete)
        append(&automaton->ways, NULL);
    /* The work ran out before any way was found. A way that takes no byte marks the state as a dead
     * end. */
    if (automaton->ways.count == 0)
        append(&automaton->ways, push(automaton, rule_empty(), 0, NULL));
    return work;
}

/* ---- States */

static int by_address(const void *a, const void *b)
{
    uintptr_t left = (uintptr_t) * (const void *const *)a,
              right = (uintptr_t) * (const void *const *)b;
    return (left > right) - (left < right);
}

static void describe(struct state *state)
{
    struct byte_set others = {0};
    for (size_t i = 0; i < state->way_count; i++) {
        const struct rule *rule = state->ways[i] ? state->ways[i]->top.rule : NULL;
        state->complete |= !rule;
        for (size_t word = 0; rule && word < COUNT_OF(others.words); word++) {
            state->next_bytes.words[word] |= rule->bytes.words[word];
            others.words[word] |= rule->in_free_character ? 0 : rule->bytes.words[word];
        }
    }
    others.words['"' / 64] &= ~(1ULL << '"' % 64);
    others.words['\\' / 64] &= ~(1ULL << '\\' % 64);
    state->only_free = !(others.words[0] | others.words[1] | others.words[2] | others.words[3]);
}

static struct state *state_of_ways(struct automaton *automaton)
{
    const struct stack_list *ways = &automaton->ways;
    size_t key_bytes = ways->count * sizeof *ways->items;
    qsort(ways->items, ways->count, sizeof *ways->items, by_address);
    struct state *state = table_get(&automaton->states, ways->items, key_bytes);
    if (state)
        return state;
    state = xcalloc(1, sizeof *state + key_bytes);
    state->way_count = ways->count;
    state->free_characters = automaton->free_characters;
    memcpy(state->ways, ways->items, key_bytes);
    describe(state);
    table_put(&automaton->states, state->ways, key_bytes, state);
    automaton_charge(automaton, sizeof *state + key_bytes);
    return state;
}

struct state *automaton_start(struct automaton *automaton, const struct rule *rule)
{
    pthread_mutex_lock(&automaton->lock);
    automaton_go_on(automaton, rule, NULL);
    find_ways(automaton);
    struct state *state = state_of_ways(automaton);
    pthread_mutex_unlock(&automaton->lock);
    return state;
}

struct state *automaton_adopt(struct automaton *automaton, const struct state *foreign)
{
    struct stack_list *levels = &automaton->pending;
    pthread_mutex_lock(&automaton->lock);
    automaton->ways.count = 0;
    automaton->free_characters = foreign->free_characters;
    for (size_t i = 0; i < foreign->way_count; i++) {
        for (const struct stack *level = foreign->ways[i]; level; level = level->top.below)
            append(levels, level);
        const struct stack *own = NULL;
        while (levels->count > 0) {
            struct stack_key top = set_adopt(automaton, levels->items[--levels->count]->top);
            top.below = own;
            own = automaton_push(automaton, top);
        }
        append(&automaton->ways, own);
    }
    struct state *state = state_of_ways(automaton);
    pthread_mutex_unlock(&automaton->lock);
    return state;
}

static bool takes(const struct stack *way, uint8_t byte)
{
    return way && byte_set_has(&way->top.rule->bytes, byte);
}

struct state *automaton_explore(struct automaton *automaton, struct state *state, uint8_t byte,
                                int64_t *work_left)
{
    if (automaton->size_bytes > FULL_BYTES)
        *work_left = -1;
    if (*work_left < 0)
        return NULL;
    struct byte_set alike = state->next_bytes; /* the bytes that the same ways take */
    pthread_mutex_lock(&automaton->lock);
    for (size_t i = 0; i < state->way_count; i++) {
        const struct stack *way = state->ways[i];
        uint64_t flip = takes(way, byte) ? 0 : UINT64_MAX;
        for (size_t word = 0; way && word < COUNT_OF(alike.words); word++)
            alike.words[word] &= way->top.rule->bytes.words[word] ^ flip;
        if (takes(way, byte))
            append(&automaton->pending, way->top.below);
    }
    size_t work = state->way_count + find_ways(automaton);
    *work_left -= (int64_t)(work - MIN(work, PLAIN_STEP_WORK));
    struct state *next = state_of_ways(automaton);
    pthread_mutex_unlock(&automaton->lock);
    for (unsigned other = 0; other < COUNT_OF(state->next); other++)
        if (byte_set_has(&alike, other))
            atomic_store_explicit(&state->next[other], next, memory_order_release);
    return next;
}

struct state *automaton_follow(struct automaton *automaton, struct state *state, struct span text)
{
    int64_t work_left = INT64_MAX;
    for (size_t i = 0; i < text.length && state; i++)
        state = automaton_step(automaton, state, text.data[i], &work_left);
    return state;
}

struct state *automaton_extend(struct automaton *automaton, struct state *state, struct span output,
                               size_t known)
{
    pthread_mutex_lock(&automaton->lock);
    for (size_t at = known; at < output.length && state; at++) {
        for (size_t i = 0; i < state->way_count; i++)
            if (takes(state->ways[i], output.data[at]))
                append(&automaton->pending, state->ways[i]->top.below);
        state = NULL;
        if (automaton->pending.count > 0) {
            automaton->output = span_part(output, 0, at + 1);
            find_ways(automaton);
            state = state_of_ways(automaton);
        }
    }
    automaton->output = (struct span){0};
    pthread_mutex_unlock(&automaton->lock);
    return state;
}
