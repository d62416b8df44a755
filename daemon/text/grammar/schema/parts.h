/* parts.h - the inside of the schema compiler.
 *
 * What gets compiled is a demand: all the schemas that one value has to satisfy at once. $ref and
 * allOf add to a demand, anyOf and oneOf split it, and each member or item gets a demand drawn from
 * every part. So keywords combine exactly wherever they stand.
 *
 *   demand.c       reading keywords, and gathering demands
 *   schema.c              alternatives, enums and the choice of type
 *   strings.c      lengths, patterns and formats
 *   numbers.c      bounds and multiples
 *   containers.c   objects and arrays
 *   notation.c     the types of a member, which decide how XML writes it
 *   sets.c         arrays with uniqueItems
 */
#pragma once

#include "base/table.h"
#include "text/grammar/machine/machine.h"
#include "text/grammar/numbers.h"
#include "text/grammar/schema/schema.h"

#define MAX_DEMAND_PARTS 32

/* Its bytes up to the last part are a table's key. */
struct demand {
    /* The rules may match more than is valid, but are impossible only if nothing is valid. That
     * is how two branches of a oneOf are shown not to overlap. */
    uint8_t rough;
    uint8_t impossible;
    uint16_t notation;
    uint32_t count;
    uint32_t any_of_chosen, one_of_chosen; /* a bit for each part whose branch has been added */
    const json_t *parts[MAX_DEMAND_PARTS];
};

/* What two branches of a oneOf have in common, which must turn out impossible. */
struct overlap {
    const struct rule *rule;
    const char *path;
};

/* After the first error its functions return NULL or do nothing. */
struct compiler {
    struct rules *rules;
    const json_t *root;
    struct error error;
    int64_t *work_left;
    unsigned depth;
    struct buffer path;    /* of the property being compiled, as "order.items[].id" */
    char *unsatisfied;     /* the path of the first required property that can have no value */
    struct table machines; /* of strings, by their patterns */
    struct table compiled; /* by demand */
    json_t *made_up;       /* keeps the schemas that the compiler wrote itself */
    struct overlap *overlaps;
    size_t overlap_count;
    size_t overlap_capacity;
    const struct rule *space;
};

/* Sets the error, naming the present property, unless there is one already. */
void refuse(struct compiler *compiler, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* machine_new at the compiler's cost. */
const struct machine *compiler_machine(struct compiler *compiler, const struct rule *const *parts,
                                       size_t count, struct alphabet alphabet);

/* The texts that both match. Neither may be of arrays or objects. */
const struct rule *both_rule(struct compiler *compiler, const struct rule *a, const struct rule *b);

/* Counts steps of work. False once there has been an error, such as too much of it. */
bool compiler_spend(struct compiler *compiler, size_t steps);

/* What a $ref points to, or NULL. */
const json_t *schema_resolve(const json_t *root, const json_t *reference);

/* The type with this name, or 0. */
unsigned type_named(const json_t *name);

/* NULL adds nothing. */
void demand_add(struct compiler *compiler, struct demand *demand, const json_t *schema);

/* Takes the reference to a schema of the compiler's own. */
void demand_add_new(struct compiler *compiler, struct demand *demand, json_t *schema);

/* The types that `type` allows, and those that some other keyword speaks of. */
unsigned demand_types(struct compiler *compiler, const struct demand *demand);
unsigned demand_described_types(const struct demand *demand);

/* The tightest of a pair of keywords such as minItems and maxItems. */
struct count_range {
    uint32_t fewest, most;
};
struct count_range demand_counts(const struct demand *demand, const char *minimum,
                                 const char *maximum);

/* Wide numbers count, but for NaN. A long double is exact up to 2^64. */
bool is_number(const json_t *value);
long double exact_number(const json_t *number);
int compare_numbers(const json_t *a, const json_t *b);
bool demand_allows_number(struct compiler *compiler, const struct demand *demand,
                          const json_t *number, struct span spelling);

const struct rule *demand_rule(struct compiler *compiler, const struct demand *demand);
const struct rule *string_rule(struct compiler *compiler, const struct demand *demand);
const struct rule *numeric_rule(struct compiler *compiler, const struct demand *demand,
                                bool fractions);

/* One or more different items, with the separator between them. */
const struct rule *set_items_rule(struct compiler *compiler, struct demand item,
                                  struct count_range count, const struct rule *separator);
const struct rule *array_rule(struct compiler *compiler, const struct demand *demand);
const struct rule *object_rule(struct compiler *compiler, const struct demand *demand);
