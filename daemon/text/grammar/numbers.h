/* numbers.h - the JSON numbers within a range, as rules.
 *
 * A number has at most 19 digits before its point and 20 after it, so that it has to end. One with
 * a bound has no exponent.
 */
#pragma once

#include "text/grammar/rules.h"

/* Long doubles hold both JSON's integers and its reals exactly. An open end is infinite. */
struct number_range {
    long double lowest, highest;
    bool above_lowest, below_highest; /* the bound itself is excluded */
};

const struct rule *integer_rule(struct rules *rules, struct number_range range);
const struct rule *number_rule(struct rules *rules, struct number_range range);

/* Digits whose decimal value is a multiple of the divisor, for intersecting with one of the above:
 * alone it matches more than JSON's numbers. NULL for a divisor with too many digits. */
const struct rule *multiples_rule(struct rules *rules, double divisor);
