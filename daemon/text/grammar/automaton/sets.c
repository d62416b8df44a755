/* sets.c - the items of an array with uniqueItems.
 *
 * An item is a text of a machine over bytes, in which each value has one spelling. A place in a set
 * remembers the items used so far, and which of them the present one could still become. A byte may
 * come next if the machine has more texts after it than are used.
 *
 * A place does not remember the present item itself, or each token tried for a mask would make new
 * states. So only the step that a real output takes can add an item. A step for a mask goes on
 * blind past an item's end, and takes only the bytes that are safe whatever the item was.
 */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/size.h"
#include "text/grammar/automaton/parts.h"
#include "text/grammar/machine/machine.h"
#include "text/grammar/schema/notation.h"

/* Places are told apart by their bytes, so this has no padding. */
struct set_place {
    const char *used; /* the items in order of bytes, each ending in a NUL, and one more NUL */
    size_t used_bytes;
    size_t count;      /* of items before this one */
    size_t state;      /* of the machine */
    size_t first_like; /* the offset of the first used item that starts as this one does */
    size_t length;     /* of this item so far; 0 once no used one is like it */
    size_t blind;
};

static const void *keep(struct automaton *automaton, const void *bytes, size_t size_bytes)
{
    void *kept = table_get(&automaton->kept, bytes, size_bytes);
    if (!kept) {
        kept = xmemdup(bytes, size_bytes);
        table_put(&automaton->kept, kept, size_bytes, kept);
        automaton_charge(automaton, size_bytes + 2 * sizeof(struct stack));
    }
    return kept;
}

static const struct rule *bytes_rule(struct automaton *automaton, struct byte_set bytes)
{
    struct rule rule;
    /* The rule's bytes are a table's key, so its padding has to be zero too. */
    memset(&rule, 0, sizeof rule);
    rule.kind = RULE_BYTE;
    rule.possible = rule.in_automaton = true;
    rule.bytes = bytes;
    return keep(automaton, &rule, sizeof rule);
}

static void go_to(struct automaton *automaton, struct stack_key top, const struct rule *by,
                  struct set_place place)
{
    top.place = keep(automaton, &place, sizeof place);
    automaton_go_on(automaton, by, automaton_push(automaton, top));
}

struct stack_key set_adopt(struct automaton *automaton, struct stack_key foreign)
{
    if (foreign.rule->in_automaton)
        foreign.rule = bytes_rule(automaton, foreign.rule->bytes);
    if (foreign.rule->kind == RULE_SET && foreign.place) {
        struct set_place place = *foreign.place;
        place.used = keep(automaton, place.used, place.used_bytes);
        foreign.place = keep(automaton, &place, sizeof place);
    }
    return foreign;
}

/* ---- The end of an item */

/* The string, number or word with which the output ends. In JSON's string, a quote follows a
 * backslash. Gemma's can't hold its quote. */
static struct span last_scalar(struct span output)
{
    size_t start = output.length - 1;
    if (output.data[start] == '>') {
        start = output.length - 2 * strlen(GEMMA_QUOTE);
        while (memcmp(output.data + start, GEMMA_QUOTE, strlen(GEMMA_QUOTE)) != 0)
            start--;
    } else if (output.data[start] == '"') {
        do
            start--;
        while (output.data[start] != '"' || output.data[start - 1] == '\\');
    } else {
        while (!strchr("[, \t\n", output.data[start - 1]))
            start--;
    }
    return span_part(output, start, output.length);
}

static void add_used(struct automaton *automaton, struct set_place *place, struct span item)
{
    const char *after = place->used;
    while (*after && span_compare(span_of(after), item) < 0)
        after += strlen(after) + 1;
    struct buffer used = {0};
    buffer_append(&used, place->used, after - place->used);
    buffer_append(&used, item.data, item.length);
    buffer_append_byte(&used, '\0');
    buffer_append(&used, after, place->used + place->used_bytes - after);
    place->used = keep(automaton, used.data, used.length);
    place->used_bytes = used.length;
    buffer_free(&used);
}

static void end_item(struct automaton *automaton, struct stack_key top, struct set_place place)
{
    const struct rule *set = top.rule;
    struct set_place next = {place.used, place.used_bytes, .count = place.count + 1};
    if (next.count >= set->fewest)
        automaton_go_on(automaton, rule_empty(), top.below);
    if (next.count >= MIN(set->most, set->machine->states[0].texts))
        return;
    if (automaton->output.length > 0)
        add_used(automaton, &next, last_scalar(automaton->output));
    else
        next = (struct set_place){keep(automaton, "", 1), 1, .count = next.count, .blind = true};
    go_to(automaton, top, set->first, next);
}

/* ---- Inside an item */

/* The used items that start as the present one does, by their next byte. 0 is for the end. */
struct likes {
    uint32_t counts[UINT8_MAX + 1];
    size_t firsts[UINT8_MAX + 1];
};

static void find_likes(const struct set_place *place, struct likes *likes)
{
    const char *first = place->used + place->first_like;
    for (const char *item = first; *item && strncmp(item, first, place->length) == 0;
         item += strlen(item) + 1) {
        uint8_t byte = item[place->length];
        if (likes->counts[byte]++ == 0)
            likes->firsts[byte] = item - place->used;
    }
}

static void take_edge(struct automaton *automaton, struct stack_key top, struct set_place place,
                      const struct machine_edge *edge, const struct likes *likes)
{
    uint32_t texts = top.rule->machine->states[edge->target].texts;
    if (texts <= (place.blind ? place.count : 0))
        return;
    struct byte_set others = edge->label->bytes;
    place.state = edge->target;
    place.length++;
    for (unsigned byte = 1; byte <= UINT8_MAX; byte++) {
        if (likes->counts[byte] == 0 || !byte_set_has(&others, byte))
            continue;
        struct byte_set one = {0};
        one.words[byte / 64] = 1ULL << byte % 64;
        others.words[byte / 64] &= ~one.words[byte / 64];
        place.first_like = likes->firsts[byte];
        if (texts > likes->counts[byte])
            go_to(automaton, top, bytes_rule(automaton, one), place);
    }
    place.first_like = place.used_bytes - 1;
    place.length = 0;
    if (others.words[0] | others.words[1] | others.words[2] | others.words[3])
        go_to(automaton, top, bytes_rule(automaton, others), place);
}

void set_expand(struct automaton *automaton, struct stack_key top)
{
    const struct machine *machine = top.rule->machine;
    struct set_place place =
        top.place ? *top.place : (struct set_place){keep(automaton, "", 1), .used_bytes = 1};
    const struct machine_state *state = &machine->states[place.state];
    struct likes likes = {0};
    find_likes(&place, &likes);
    if (state->may_end && !place.blind && likes.counts[0] == 0)
        end_item(automaton, top, place);
    for (uint32_t i = 0; i < state->edge_count; i++)
        take_edge(automaton, top, place, &machine->edges[state->first_edge + i], &likes);
}
