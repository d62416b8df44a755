/* numbers.c - numbers by their bounds and multipleOf. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "text/grammar/schema/parts.h"

/* `inward` is +1 for a lower bound and -1 for an upper one. */
static const struct bound {
    const char *keyword;
    int inward;
    bool exclusive;
} bounds[] = {
    {"minimum", +1, false},
    {"exclusiveMinimum", +1, true},
    {"maximum", -1, false},
    {"exclusiveMaximum", -1, true},
};

bool is_number(const json_t *value)
{
    double number;
    return json_as_number(value, &number) && !isnan(number);
}

long double exact_number(const json_t *number)
{
    if (json_wide_number(number))
        return strtold(json_wide_number(number), NULL);
    return json_is_integer(number) ? (long double)json_integer_value(number)
                                   : json_real_value(number);
}

int compare_numbers(const json_t *a, const json_t *b)
{
    if (json_wide_integer(a) && json_wide_integer(b))
        return json_compare_digits(json_wide_integer(a), json_wide_integer(b));
    return (exact_number(a) > exact_number(b)) - (exact_number(a) < exact_number(b));
}

static struct number_range range_of(const struct demand *demand)
{
    struct number_range range = {.lowest = -INFINITY, .highest = INFINITY};
    for (uint32_t part = 0; part < demand->count; part++)
        for (const struct bound *bound = bounds; bound < bounds + COUNT_OF(bounds); bound++) {
            const json_t *value = json_field(demand->parts[part], bound->keyword);
            long double *limit = bound->inward > 0 ? &range.lowest : &range.highest;
            bool *excluded = bound->inward > 0 ? &range.above_lowest : &range.below_highest;
            if (!value || bound->inward * exact_number(value) < bound->inward * *limit)
                continue;
            *excluded = bound->exclusive || (*excluded && exact_number(value) == *limit);
            *limit = exact_number(value);
        }
    return range;
}

/* The numbers of the rule that are multiples of all that the demand names. */
static const struct rule *keep_multiples(struct compiler *compiler, const struct demand *demand,
                                         const struct rule *rule)
{
    for (uint32_t part = 0; part < demand->count && !demand->rough && rule; part++) {
        const json_t *divisor = json_field(demand->parts[part], "multipleOf");
        if (!divisor)
            continue;
        struct rules scratch = {0};
        const struct rule *multiples = multiples_rule(&scratch, (double)exact_number(divisor));
        if (!multiples)
            refuse(compiler, "multipleOf must be above 0, with at most three significant digits");
        compiler_spend(compiler, scratch.count);
        rule = both_rule(compiler, rule, multiples);
        rules_free(&scratch);
    }
    return rule;
}

const struct rule *numeric_rule(struct compiler *compiler, const struct demand *demand,
                                bool fractions)
{
    return keep_multiples(
        compiler, demand,
        (fractions ? number_rule : integer_rule)(compiler->rules, range_of(demand)));
}

bool demand_allows_number(struct compiler *compiler, const struct demand *demand,
                          const json_t *number, struct span spelling)
{
    for (uint32_t part = 0; part < demand->count; part++)
        for (const struct bound *bound = bounds; bound < bounds + COUNT_OF(bounds); bound++) {
            const json_t *limit = json_field(demand->parts[part], bound->keyword);
            int inside = limit ? bound->inward * compare_numbers(number, limit) : 1;
            if (inside < 0 || (inside == 0 && bound->exclusive))
                return false;
        }
    return keep_multiples(compiler, demand, rule_span(compiler->rules, spelling)) != NULL;
}
