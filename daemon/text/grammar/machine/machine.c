/* machine.c - measures a machine, and follows it with a count. build.c makes one. */
#include "text/grammar/machine/machine.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/size.h"

/* Going over an edge is this many times cheaper than a unit of work. */
#define EDGES_PER_WORK 16

static bool spend_pass(const struct machine *machine, int64_t *work_left)
{
    *work_left -= 1 + (machine->edge_count + machine->state_count) / EDGES_PER_WORK;
    return *work_left >= 0;
}

/* One more than the least distance among the state's targets. */
static uint32_t distance_by_edge(const struct machine *machine, uint32_t state,
                                 const uint32_t *distances)
{
    const struct machine_edge *edges = machine->edges + machine->states[state].first_edge;
    uint32_t least = UNBOUNDED;
    for (uint32_t i = 0; i < machine->states[state].edge_count; i++)
        least = MIN(least, distances[edges[i].target]);
    return least == UNBOUNDED ? least : least + 1;
}

/* Most edges lead to a later state, so passes go backwards. */
static void find_distances(struct machine *machine, int64_t *work_left)
{
    uint32_t *distances = machine->distances;
    for (uint32_t i = 0; i < machine->state_count; i++)
        distances[i] = machine->states[i].may_end ? 0 : UNBOUNDED;
    for (bool changed = true; changed && spend_pass(machine, work_left);) {
        changed = false;
        for (uint32_t i = machine->state_count; i-- > 0;) {
            uint32_t distance = distance_by_edge(machine, i, distances);
            changed |= distance < distances[i];
            distances[i] = MIN(distances[i], distance);
        }
    }
}

static uint32_t texts_from(const struct machine *machine, const struct machine_state *state)
{
    uint64_t texts = state->may_end;
    for (uint32_t i = 0; i < state->edge_count; i++) {
        const struct machine_edge *edge = &machine->edges[state->first_edge + i];
        uint64_t bytes = 0;
        for (size_t word = 0; word < COUNT_OF(edge->label->bytes.words); word++)
            bytes += __builtin_popcountll(edge->label->bytes.words[word]);
        texts += MAX(bytes, 1) * machine->states[edge->target].texts;
    }
    return (uint32_t)MIN(texts, MANY_TEXTS);
}

/* Counts start at MANY_TEXTS and fall, so a state that can reach a loop keeps that. */
static void count_texts(struct machine *machine, int64_t *work_left)
{
    for (uint32_t i = 0; i < machine->state_count; i++)
        machine->states[i].texts = machine->distances[i] == UNBOUNDED ? 0 : MANY_TEXTS;
    for (bool changed = true; changed && spend_pass(machine, work_left);) {
        changed = false;
        for (uint32_t i = machine->state_count; i-- > 0;) {
            uint32_t texts = texts_from(machine, &machine->states[i]);
            changed |= texts != machine->states[i].texts;
            machine->states[i].texts = texts;
        }
    }
}

void machine_measure(struct rules *rules, struct machine *machine, int64_t *work_left)
{
    machine->distances = rules_keep(rules, NULL, machine->state_count * sizeof *machine->distances);
    find_distances(machine, work_left);
    count_texts(machine, work_left);
}

/* ---- With a count */

/* Row k of a rule's `distances` has the shortest way to an end that takes at least k edges. */
static bool can_finish(const struct rule *rule, uint32_t state, uint32_t taken)
{
    size_t row = rule->fewest - MIN(taken, rule->fewest);
    uint32_t distance = rule->distances[row * rule->machine->state_count + state];
    return distance != UNBOUNDED && (uint64_t)taken + distance <= rule->most;
}

const struct rule *rule_machine(struct rules *rules, const struct machine *machine, uint32_t fewest,
                                uint32_t most, int64_t *work_left)
{
    if (!machine)
        return NULL;
    size_t states = machine->state_count;
    *work_left -= (int64_t)(fewest * (1 + states / 2 + machine->edge_count / EDGES_PER_WORK));
    if (*work_left < 0)
        return NULL;
    struct rule rule = {.kind = RULE_MACHINE,
                        .fewest = fewest,
                        .most = most,
                        .machine = machine,
                        .distances = machine->distances};
    if (fewest > 0) {
        uint32_t *rows = rules_keep(rules, NULL, (fewest + 1) * states * sizeof *rows);
        memcpy(rows, machine->distances, states * sizeof *rows);
        for (size_t row = 1; row <= fewest; row++)
            for (uint32_t i = 0; i < states; i++)
                rows[row * states + i] = distance_by_edge(machine, i, rows + (row - 1) * states);
        rule.distances = rows;
    }
    return can_finish(&rule, 0, 0) ? rules_add(rules, rule) : NULL;
}

const struct machine_state *machine_state_at(const struct rule *rule, size_t place)
{
    return &rule->machine->states[place % rule->machine->state_count];
}

bool machine_may_end(const struct rule *rule, size_t place)
{
    return machine_state_at(rule, place)->may_end &&
           place / rule->machine->state_count >= rule->fewest;
}

bool machine_follow(const struct rule *rule, size_t *place, const struct machine_edge *edge)
{
    uint32_t taken = (uint32_t)(*place / rule->machine->state_count) + 1;
    /* The count stops growing once it makes no difference, so that places repeat and their number
     * stays finite. */
    size_t kept = rule->most == UNBOUNDED ? MIN(taken, rule->fewest) : taken;
    *place = kept * rule->machine->state_count + edge->target;
    return can_finish(rule, edge->target, taken);
}
