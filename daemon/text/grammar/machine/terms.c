#include "text/grammar/machine/terms.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/size.h"

/* A repeat of what may be empty opens without end, and so runs into this too. */
#define MAX_DEPTH 1000
#define NEW_TERM_WORK 4

/* An open term has a rule of one symbol in each TERM_THEN that is not inside another. */
enum term_kind {
    TERM_NOTHING,
    TERM_ANYTHING,
    TERM_END,  /* only the empty text */
    TERM_THEN, /* `rule`, with `repeats` done, and then its one part */
    TERM_OR,
    TERM_AND,
    TERM_NOT,
};

static bool holds_empty_text(const struct term *term)
{
    size_t ending = 0;
    for (size_t i = 0; i < term->key.count; i++)
        ending += term->parts[i]->may_end;
    switch (term->key.kind) {
    case TERM_OR:
        return ending > 0;
    case TERM_AND:
        return ending == term->key.count;
    case TERM_NOT:
        return ending == 0;
    default:
        return term->key.kind == TERM_ANYTHING || term->key.kind == TERM_END;
    }
}

static struct term *intern(struct terms *terms, struct term_key key, struct term *const *parts)
{
    size_t part_bytes = key.count * sizeof *parts;
    struct term *term = xcalloc(1, sizeof *term + part_bytes);
    term->key = key;
    if (parts)
        memcpy(term->parts, parts, part_bytes);
    struct term *known = table_get(&terms->all, &term->key, sizeof key + part_bytes);
    *terms->work_left -= (int64_t)(1 + key.count / 4 + (known ? 0 : NEW_TERM_WORK));
    if (known) {
        free(term);
        return known;
    }
    term->may_end = holds_empty_text(term);
    table_put(&terms->all, &term->key, sizeof key + part_bytes, term);
    return term;
}

static struct term *constant(struct terms *terms, enum term_kind kind)
{
    return intern(terms, (struct term_key){.kind = kind}, NULL);
}

static struct term *then(struct terms *terms, const struct rule *rule, size_t repeats,
                         struct term *rest)
{
    return rule ? intern(terms, (struct term_key){TERM_THEN, rule, repeats, 1}, &rest)
                : constant(terms, TERM_NOTHING);
}

static struct term *negate(struct terms *terms, struct term *term)
{
    if (term->key.kind == TERM_NOTHING || term->key.kind == TERM_ANYTHING)
        return constant(terms, term->key.kind == TERM_NOTHING ? TERM_ANYTHING : TERM_NOTHING);
    return intern(terms, (struct term_key){.kind = TERM_NOT, .count = 1}, &term);
}

static int by_address(const void *a, const void *b)
{
    uintptr_t left = (uintptr_t) * (struct term *const *)a;
    uintptr_t right = (uintptr_t) * (struct term *const *)b;
    return (left > right) - (left < right);
}

/* TERM_OR or TERM_AND. The parts are flattened and sorted, so that equal sets are one term. */
static struct term *join(struct terms *terms, enum term_kind kind, struct term *const *parts,
                         size_t count)
{
    enum term_kind neutral = kind == TERM_OR ? TERM_NOTHING : TERM_ANYTHING;
    enum term_kind deciding = kind == TERM_OR ? TERM_ANYTHING : TERM_NOTHING;
    size_t total = 0, kept = 0;
    for (size_t i = 0; i < count; i++) {
        if (parts[i]->key.kind == deciding)
            return parts[i];
        total += parts[i]->key.kind == kind ? parts[i]->key.count : 1;
    }
    *terms->work_left -= (int64_t)total / 4;
    if (*terms->work_left < 0)
        return constant(terms, TERM_NOTHING);
    struct term **flat = xcalloc(total + 1, sizeof *flat);
    total = 0;
    for (size_t i = 0; i < count; i++) {
        for (size_t j = 0; parts[i]->key.kind == kind && j < parts[i]->key.count; j++)
            flat[total++] = parts[i]->parts[j];
        if (parts[i]->key.kind != kind && parts[i]->key.kind != neutral)
            flat[total++] = parts[i];
    }
    qsort(flat, total, sizeof *flat, by_address);
    for (size_t i = 0; i < total; i++)
        if (kept == 0 || flat[kept - 1] != flat[i])
            flat[kept++] = flat[i];
    struct term *term = kept == 0 ? constant(terms, neutral) : flat[0];
    if (kept > 1)
        term = intern(terms, (struct term_key){.kind = kind, .count = kept}, flat);
    free(flat);
    return term;
}

static struct term *join_two(struct terms *terms, enum term_kind kind, struct term *a,
                             struct term *b)
{
    return join(terms, kind, (struct term *[]){a, b}, 2);
}

/* ---- Opening: expanding rules until a symbol comes first */

static struct term *open_term(struct terms *terms, struct term *term, bool at_start);

static struct term *open_rule(struct terms *terms, const struct rule *rule, struct term *rest,
                              bool at_start)
{
    return open_term(terms, then(terms, rule, 0, rest), at_start);
}

static struct term *open_repeat(struct terms *terms, const struct term *term, bool at_start)
{
    const struct rule *rule = term->key.rule;
    size_t done = term->key.repeats;
    struct term *ways[2];
    size_t count = 0;
    if (done >= rule->fewest)
        ways[count++] = open_term(terms, term->parts[0], at_start);
    if (done < rule->most) {
        size_t repeats = rule->most == UNBOUNDED ? MIN(done + 1, rule->fewest) : done + 1;
        struct term *again = then(terms, rule, repeats, term->parts[0]);
        ways[count++] = open_rule(terms, rule->first, again, at_start);
    }
    return join(terms, TERM_OR, ways, count);
}

static struct term *open_machine(struct terms *terms, const struct term *term)
{
    const struct rule *rule = term->key.rule;
    const struct machine_state *state = machine_state_at(rule, term->key.repeats);
    struct term *ways = machine_may_end(rule, term->key.repeats)
                            ? open_term(terms, term->parts[0], false)
                            : constant(terms, TERM_NOTHING);
    for (uint32_t i = 0; i < state->edge_count; i++) {
        const struct machine_edge *edge = &rule->machine->edges[state->first_edge + i];
        size_t place = term->key.repeats;
        if (machine_follow(rule, &place, edge)) {
            struct term *rest = then(terms, rule, place, term->parts[0]);
            ways = join_two(terms, TERM_OR, ways, open_rule(terms, edge->label, rest, false));
        }
    }
    return ways;
}

static struct term *open_assertion(struct terms *terms, const struct rule *rule, bool at_start)
{
    if (rule->kind == RULE_AT_START)
        return constant(terms, at_start ? TERM_ANYTHING : TERM_NOTHING);
    if (rule->kind == RULE_AT_END)
        return constant(terms, TERM_END);
    struct term *ahead = open_rule(terms, rule->first, constant(terms, TERM_ANYTHING), at_start);
    return rule->kind == RULE_AHEAD ? ahead : negate(terms, ahead);
}

static struct term *expand(struct terms *terms, struct term *term, bool at_start)
{
    const struct rule *rule = term->key.rule;
    struct term *rest = term->parts[0];
    if (rule->kind == RULE_BYTE || (rule->members && terms->over_characters))
        return term;
    switch (rule->kind) {
    case RULE_EMPTY:
        return open_term(terms, rest, at_start);
    case RULE_SEQUENCE:
        return open_rule(terms, rule->first, then(terms, rule->second, 0, rest), at_start);
    case RULE_EITHER:
        return join_two(terms, TERM_OR, open_rule(terms, rule->first, rest, at_start),
                        open_rule(terms, rule->second, rest, at_start));
    case RULE_REPEAT:
        return open_repeat(terms, term, at_start);
    case RULE_ALIAS:
        return open_rule(terms, rule->first, rest, at_start);
    case RULE_MACHINE:
        return open_machine(terms, term);
    default:
        return join_two(terms, TERM_AND, open_assertion(terms, rule, at_start),
                        open_term(terms, rest, at_start));
    }
}

static struct term *open_term(struct terms *terms, struct term *term, bool at_start)
{
    if (term->key.kind != TERM_THEN)
        return term;
    if (terms->depth == MAX_DEPTH)
        *terms->work_left = -1;
    if (*terms->work_left < 0)
        return constant(terms, TERM_NOTHING);
    terms->depth++;
    if (!term->opened[at_start])
        term->opened[at_start] = expand(terms, term, at_start);
    terms->depth--;
    return term->opened[at_start];
}

struct term *term_of_all(struct terms *terms, const struct rule *const *rules, size_t count)
{
    struct term *all = constant(terms, TERM_ANYTHING), *end = constant(terms, TERM_END);
    for (size_t i = 0; i < count; i++)
        all = join_two(terms, TERM_AND, all, open_rule(terms, rules[i], end, true));
    return all;
}

/* ---- Derivatives */

/* `lowest` must not fall. A move that starts where the last one did replaces it. */
static void add_move(struct term *term, size_t *capacity, int32_t lowest, struct term *target)
{
    if (term->move_count > 0 && term->moves[term->move_count - 1].lowest == lowest)
        term->move_count--;
    if (term->move_count > 0 && term->moves[term->move_count - 1].target == target)
        return;
    term->moves = array_reserve(term->moves, capacity, term->move_count + 1, sizeof *term->moves);
    term->moves[term->move_count++] = (struct move){lowest, target};
}

static void derive_symbol(struct terms *terms, struct term *term)
{
    const struct rule *rule = term->key.rule;
    struct term *nothing = constant(terms, TERM_NOTHING);
    struct term *rest = open_term(terms, term->parts[0], false);
    size_t capacity = 0;
    add_move(term, &capacity, 0, nothing);
    for (int32_t byte = 0; rule->kind == RULE_BYTE && byte <= UINT8_MAX + 1; byte++)
        add_move(term, &capacity, byte,
                 byte <= UINT8_MAX && byte_set_has(&rule->bytes, byte) ? rest : nothing);
    for (size_t i = 0; rule->members && i < rule->members->count; i++) {
        add_move(term, &capacity, rule->members->ranges[i].lowest, rest);
        add_move(term, &capacity, rule->members->ranges[i].highest + 1, nothing);
    }
    *terms->work_left -= (int64_t)term->move_count;
}

/* Sweeps over the symbols, stopping wherever the derivative of some part changes. */
static void derive_parts(struct terms *terms, struct term *term)
{
    size_t count = term->key.count, capacity = 0, *passed = xcalloc(count, sizeof *passed);
    struct term **targets = xcalloc(count, sizeof *targets);
    for (size_t i = 0; i < count; i++)
        term_derive(terms, term->parts[i]);
    for (int32_t lowest = 0, next; lowest != INT32_MAX && *terms->work_left >= 0; lowest = next) {
        next = INT32_MAX;
        for (size_t i = 0; i < count; i++) {
            const struct term *part = term->parts[i];
            if (passed[i] < part->move_count && part->moves[passed[i]].lowest == lowest)
                targets[i] = part->moves[passed[i]++].target;
            if (passed[i] < part->move_count)
                next = MIN(next, part->moves[passed[i]].lowest);
        }
        *terms->work_left -= (int64_t)(count + 4) / 8;
        add_move(term, &capacity, lowest,
                 term->key.kind == TERM_NOT ? negate(terms, targets[0])
                                            : join(terms, term->key.kind, targets, count));
    }
    free(passed);
    free(targets);
}

void term_derive(struct terms *terms, struct term *term)
{
    if (terms->depth == MAX_DEPTH)
        *terms->work_left = -1;
    if (term->move_count > 0 || *terms->work_left < 0)
        return;
    size_t capacity = 0;
    terms->depth++;
    if (term->key.kind == TERM_THEN)
        derive_symbol(terms, term);
    else if (term->key.count > 0)
        derive_parts(terms, term);
    else
        add_move(term, &capacity, 0,
                 term->key.kind == TERM_ANYTHING ? term : constant(terms, TERM_NOTHING));
    terms->depth--;
}

bool term_is_nothing(const struct term *term)
{
    return term->key.kind == TERM_NOTHING;
}

void terms_free(struct terms *terms)
{
    size_t cursor = 0;
    for (struct term *term; (term = table_next(&terms->all, &cursor));) {
        free(term->moves);
        free(term);
    }
    table_free(&terms->all);
}
