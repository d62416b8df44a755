/* machine.h - deterministic finite automata, for what rules can't say by themselves.
 *
 * Rules have no "and", no lookahead and no count across their parts. A machine is built from rules
 * that all have to match, and then stands among them as a RULE_MACHINE. It knows how far each state
 * is from an end, so that a text never gets where it can't be finished within its length.
 */
#pragma once

#include "text/grammar/characters.h"

#define MANY_TEXTS UINT32_MAX

/* What one edge takes. */
struct alphabet {
    bool characters; /* else bytes */
    enum spelling spelling;
};

struct machine_edge {
    const struct rule *label; /* a RULE_BYTE, or a character */
    uint32_t target;
};

struct machine_state {
    uint32_t first_edge, edge_count;
    uint32_t texts; /* how many lead from here to an end, up to MANY_TEXTS */
    bool may_end;
};

/* It starts in state 0. */
struct machine {
    uint32_t state_count, edge_count;
    struct machine_state *states;
    struct machine_edge *edges;
    uint32_t *distances; /* from each state to the nearest end, or UNBOUNDED */
};

/* Each function below takes its work from *work_left, and gives NULL once that is negative. */

/* The texts that all the parts match. No part may hold a set. `rules` owns the result. */
const struct machine *machine_new(struct rules *rules, const struct rule *const *parts,
                                  size_t count, struct alphabet alphabet, int64_t *work_left);

/* For machine_new: fills in `distances` and `texts`. */
void machine_measure(struct rules *rules, struct machine *machine, int64_t *work_left);

/* The machine's texts of `fewest` to `most` edges. The machine may be NULL. */
const struct rule *rule_machine(struct rules *rules, const struct machine *machine, uint32_t fewest,
                                uint32_t most, int64_t *work_left);

/* A place in a RULE_MACHINE is a state and the count of edges taken. It starts at 0. */
const struct machine_state *machine_state_at(const struct rule *rule, size_t place);
bool machine_may_end(const struct rule *rule, size_t place);

/* Moves along an edge of the place's state. False if no end could be reached from there. */
bool machine_follow(const struct rule *rule, size_t *place, const struct machine_edge *edge);
