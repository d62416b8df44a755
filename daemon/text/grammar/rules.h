/* rules.h - a language of bytes, as a graph of rules that schemas and patterns compile to.
 *
 * The constructors take NULL for "no text at all" and pass it on, so an impossible part removes
 * itself from whatever holds it.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "text/unicode.h"

#define UNBOUNDED UINT32_MAX
#define MAX_RULES 400000
#define MAX_GRAMMAR_WORK 2000000 /* in compiling one schema or regex */

struct byte_set {
    uint64_t words[4];
};

static inline bool byte_set_has(const struct byte_set *set, uint8_t byte)
{
    return set->words[byte / 64] >> byte % 64 & 1;
}

enum rule_kind {
    RULE_EMPTY,
    RULE_BYTE,     /* one of `bytes` */
    RULE_SEQUENCE, /* `first`, then `second` */
    RULE_EITHER,
    RULE_REPEAT,  /* `first`, from `fewest` to `most` times */
    RULE_ALIAS,   /* `first`, which may be set later and lead back here */
    RULE_MACHINE, /* a text of `machine`, with `fewest` to `most` edges */
    RULE_SET,     /* different texts of `machine`, `fewest` to `most` but one at least, with `first`
                     between */

    /* Assertions take no byte. Only a machine can be made of them; an automaton can't follow them.
     */
    RULE_AT_START,
    RULE_AT_END,
    RULE_AHEAD, /* `first` matches from here */
    RULE_NOT_AHEAD,
};

struct rule {
    enum rule_kind kind;
    bool possible; /* some finite text matches; for recursive rules, known after rules_settle */
    bool in_free_character;
    bool has_assertions;
    bool in_automaton; /* it was made while following a set, and an automaton owns it */
    uint32_t fewest, most;
    uint32_t shortest, longest; /* in characters, for rules made of rule_character */
    const struct rule *first, *second;
    struct byte_set bytes;
    const struct characters *members; /* of a rule_character, in order */
    const struct machine *machine;
    const uint32_t *distances; /* see machine.c */
};

/* Owns its rules. A zeroed struct is ready for use. */
struct rules {
    struct rule **all;
    size_t count;
    size_t capacity;
    const struct rule *single_bytes[256];
    const struct rule *free_character; /* any character of a JSON string, once it was needed */
    bool has_sets;

    void **kept; /* what rules point to */
    size_t kept_count;
    size_t kept_capacity;
    size_t kept_bytes;
};

/* Past MAX_RULES the constructors give NULL, and what was built must not be used. */
static inline bool rules_are_full(const struct rules *rules)
{
    return rules->count >= MAX_RULES;
}

/* For kinds that have no constructor below. */
struct rule *rules_add(struct rules *rules, struct rule rule);

/* A copy of the bytes, or zeros for NULL, that lasts as long as the rules. */
void *rules_keep(struct rules *rules, const void *bytes, size_t size_bytes);

const struct rule *rule_empty(void);
const struct rule *rule_bytes(struct rules *rules, uint8_t lowest, uint8_t highest);
const struct rule *rule_span(struct rules *rules, struct span text);
const struct rule *rule_text(struct rules *rules, const char *text);
const struct rule *rule_then(struct rules *rules, const struct rule *a, const struct rule *b);
const struct rule *rule_either(struct rules *rules, const struct rule *a, const struct rule *b);
const struct rule *rule_optional(struct rules *rules, const struct rule *rule);
const struct rule *rule_repeat(struct rules *rules, const struct rule *rule, uint32_t fewest,
                               uint32_t most);

/* The rules given, one after another. */
#define RULE_SERIES(rules, ...)                                   \
    rule_series(rules, (const struct rule *const[]){__VA_ARGS__}, \
                sizeof((const struct rule *const[]){__VA_ARGS__}) / sizeof(const struct rule *))
const struct rule *rule_series(struct rules *rules, const struct rule *const *parts, size_t count);

/* Any one of the texts, which it sorts. Common prefixes are shared. */
const struct rule *rule_one_of(struct rules *rules, struct span *texts, size_t count);

/* Makes the spellings count as one character, which is among the members. */
const struct rule *rule_character(struct rules *rules, const struct rule *spellings,
                                  const struct characters *members);

/* A place for a rule that refers to itself. The caller sets `first` once it is built. */
struct rule *rule_alias(struct rules *rules);

/* Works out `possible` once every alias is set. False when that takes too much work. */
bool rules_settle(struct rules *rules);
void rules_free(struct rules *rules);
