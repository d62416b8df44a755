/* terms.h - languages as Brzozowski derivatives of rules, from which machines are built.
 *
 * A term is a set of texts. Its derivative by a symbol is what may follow that symbol, which is a
 * term again. Equal terms are one object, so the derivatives come round, and are a machine's
 * states. "And" and "not" pass straight through a derivative, which gives intersection and
 * lookahead.
 */
#pragma once

#include "base/table.h"
#include "text/grammar/machine/machine.h"

/* The symbols from `lowest` up to the next move's have this derivative. */
struct move {
    int32_t lowest;
    struct term *target;
};

struct term {
    bool may_end;       /* it holds the empty text */
    uint32_t state;     /* for the user; starts at 0 */
    struct move *moves; /* after term_derive; the first starts at 0 */
    size_t move_count;
    struct term *opened[2]; /* private, as is the rest: within a text, and at its start */
    struct term_key {
        size_t kind;
        const struct rule *rule;
        size_t repeats;
        size_t count;
    } key;
    struct term *parts[]; /* the rest of the key */
};

/* Set the first two members, and leave the rest zero. */
struct terms {
    bool over_characters; /* else the symbols are bytes */
    int64_t *work_left;   /* once it is negative, terms are no longer right */
    struct table all;
    unsigned depth;
};

/* The whole texts that match all of the rules. */
struct term *term_of_all(struct terms *terms, const struct rule *const *rules, size_t count);
void term_derive(struct terms *terms, struct term *term);

/* Whether it is plainly empty. Others may be empty too. */
bool term_is_nothing(const struct term *term);
void terms_free(struct terms *terms);
