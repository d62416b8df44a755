/* build.c - numbers the derivatives of a term as states, and their moves as edges. */
#include <stdlib.h>

#include "base/memory.h"
#include "base/size.h"
#include "text/grammar/machine/terms.h"

struct builder {
    struct rules *rules;
    struct alphabet alphabet;
    struct terms terms;
    struct machine machine;
    size_t state_capacity, edge_capacity;
    struct term **found; /* by state; a term's own `state` is one more than its index here */
    size_t found_capacity;
    struct table labels; /* by their ranges */
};

static uint32_t state_of(struct builder *builder, struct term *term)
{
    struct machine *machine = &builder->machine;
    if (term->state == 0) {
        term->state = ++machine->state_count;
        builder->found = array_reserve(builder->found, &builder->found_capacity,
                                       machine->state_count, sizeof *builder->found);
        builder->found[term->state - 1] = term;
    }
    return term->state - 1;
}

/* Frees the set. NULL if nothing in it can be spelled. */
static const struct rule *label_of(struct builder *builder, struct characters *set)
{
    size_t key_bytes = set->count * sizeof *set->ranges;
    const struct rule *label = table_get(&builder->labels, set->ranges, key_bytes);
    if (!label) {
        const void *key = rules_keep(builder->rules, set->ranges, key_bytes);
        if (builder->alphabet.characters)
            label = characters_rule(builder->rules, set, builder->alphabet.spelling);
        for (size_t i = 0; i < set->count && set->ranges[i].lowest <= UINT8_MAX; i++)
            label = rule_either(builder->rules, label,
                                rule_bytes(builder->rules, set->ranges[i].lowest,
                                           MIN(set->ranges[i].highest, UINT8_MAX)));
        if (label)
            table_put(&builder->labels, key, key_bytes, (void *)label);
    }
    free(set->ranges);
    return label;
}

/* The symbols of all the moves to the target of move `first`; none if an earlier move has it. */
static struct characters symbols_to(const struct term *term, size_t first)
{
    struct characters set = {0};
    for (size_t i = 0; i < term->move_count; i++) {
        if (term->moves[i].target != term->moves[first].target)
            continue;
        if (i < first)
            break;
        int32_t highest =
            i + 1 < term->move_count ? term->moves[i + 1].lowest - 1 : LAST_CODE_POINT;
        if (term->moves[i].lowest <= highest)
            characters_add(&set, term->moves[i].lowest, highest);
    }
    return set;
}

static void add_state(struct builder *builder, uint32_t index)
{
    struct machine *machine = &builder->machine;
    struct term *term = builder->found[index];
    struct machine_state state = {.first_edge = machine->edge_count, .may_end = term->may_end};
    term_derive(&builder->terms, term);
    *builder->terms.work_left -= (int64_t)(term->move_count * term->move_count / 256);
    for (size_t i = 0; i < term->move_count && *builder->terms.work_left >= 0; i++) {
        struct term *target = term->moves[i].target;
        struct characters set =
            term_is_nothing(target) ? (struct characters){0} : symbols_to(term, i);
        const struct rule *label = set.count > 0 ? label_of(builder, &set) : NULL;
        if (!label)
            continue;
        machine->edges = array_reserve(machine->edges, &builder->edge_capacity,
                                       machine->edge_count + 1, sizeof *machine->edges);
        machine->edges[machine->edge_count++] =
            (struct machine_edge){label, state_of(builder, target)};
        state.edge_count++;
    }
    machine->states =
        array_reserve(machine->states, &builder->state_capacity, index + 1, sizeof state);
    machine->states[index] = state;
}

const struct machine *machine_new(struct rules *rules, const struct rule *const *parts,
                                  size_t count, struct alphabet alphabet, int64_t *work_left)
{
    struct builder builder = {
        .rules = rules,
        .alphabet = alphabet,
        .terms = {.over_characters = alphabet.characters, .work_left = work_left},
    };
    struct machine *built = &builder.machine, *kept = NULL;
    state_of(&builder, term_of_all(&builder.terms, parts, count));
    for (uint32_t i = 0; i < built->state_count && *work_left >= 0; i++)
        add_state(&builder, i);
    if (*work_left >= 0) {
        kept = rules_keep(rules, built, sizeof *built);
        kept->states = rules_keep(rules, built->states, built->state_count * sizeof *built->states);
        kept->edges = rules_keep(rules, built->edges, built->edge_count * sizeof *built->edges);
        machine_measure(rules, kept, work_left);
    }
    free(built->states);
    free(built->edges);
    free(builder.found);
    table_free(&builder.labels);
    terms_free(&builder.terms);
    return *work_left >= 0 ? kept : NULL;
}
