#include "text/grammar/numbers.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/size.h"

#define WHOLE_DIGITS 19
#define FRACTION_DIGITS 20
#define ALL_DIGITS (WHOLE_DIGITS + FRACTION_DIGITS)
#define TOO_LARGE 1e19L
#define LAST_PLACE 1e-20
#define MAX_MODULUS 1024
#define MAX_DIVISOR_DECIMALS 9

/* A magnitude with its point after WHOLE_DIGITS, so that memcmp compares two of them. */
struct decimal {
    char digits[ALL_DIGITS];
};

static struct decimal decimal_of(long double value, int fraction_digits)
{
    struct decimal decimal;
    memset(decimal.digits, value >= TOO_LARGE ? '9' : '0', ALL_DIGITS);
    if (value >= TOO_LARGE)
        return decimal;
    char text[ALL_DIGITS + 2];
    snprintf(text, sizeof text, "%#0*.*Lf", WHOLE_DIGITS + 1 + fraction_digits, fraction_digits,
             fabsl(value));
    memcpy(decimal.digits, text, WHOLE_DIGITS);
    memcpy(decimal.digits + WHOLE_DIGITS, text + WHOLE_DIGITS + 1, fraction_digits);
    return decimal;
}

/* The shortest decimal that a parser reads as the bound or, if that is too long, one that lies a
 * little `inward` (+1 or -1) of it. */
static struct decimal decimal_bound(long double bound, int inward)
{
    for (int digits = 0; digits <= FRACTION_DIGITS; digits++) {
        char text[ALL_DIGITS + 2];
        snprintf(text, sizeof text, "%.*Lf", digits, bound);
        if (bound == floorl(bound) || strtod(text, NULL) == bound)
            return decimal_of(bound, digits);
    }
    return decimal_of(fmaxl(bound + inward * LAST_PLACE * 0.6, 0), FRACTION_DIGITS);
}

struct digit_range {
    struct rules *rules;
    struct decimal low, high;
    int end;                        /* of the digits that may be written */
    const struct rule *const *free; /* [at]: any digits from there on */
};

static const struct rule *any_digits(struct rules *rules, uint32_t fewest, uint32_t most)
{
    return rule_repeat(rules, rule_bytes(rules, '0', '9'), fewest, most);
}

/* Each is built on the next, so that numbers which end alike share their states. */
static void make_free_digits(struct rules *rules, const struct rule **free, int end)
{
    const struct rule *digit = rule_bytes(rules, '0', '9');
    free[end] = rule_empty();
    for (int at = end; at-- > 0;) {
        free[at] = rule_then(rules, digit, free[at + 1]);
        if (at == WHOLE_DIGITS)
            free[at] = rule_then(rules, rule_text(rules, "."), free[at]);
        if (at >= WHOLE_DIGITS)
            free[at] = rule_optional(rules, free[at]);
    }
}

static bool rest_is(const struct digit_range *range, const struct decimal *bound, int at,
                    char digit)
{
    while (at < range->end && bound->digits[at] == digit)
        at++;
    return at == range->end;
}

/* The digits from `at` on, when those before it equal the low bound's, the high one's, or both. */
static const struct rule *digits_from(const struct digit_range *range, int at, bool on_low,
                                      bool on_high)
{
    struct rules *rules = range->rules;
    on_low = on_low && !rest_is(range, &range->low, at, '0');
    on_high = on_high && !rest_is(range, &range->high, at, '9');
    if (!on_low && !on_high)
        return range->free[at];

    int low = on_low ? range->low.digits[at] : '0', high = on_high ? range->high.digits[at] : '9';
    const struct rule *rule =
        rule_then(rules, rule_bytes(rules, low + on_low, high - on_high), range->free[at + 1]);
    bool on_both = on_low && on_high && low == high;
    if (on_low)
        rule = rule_either(rules, rule,
                           rule_then(rules, rule_bytes(rules, low, low),
                                     digits_from(range, at + 1, true, on_both)));
    if (on_high && !on_both)
        rule = rule_either(rules, rule,
                           rule_then(rules, rule_bytes(rules, high, high),
                                     digits_from(range, at + 1, false, true)));
    if (at == WHOLE_DIGITS)
        rule = rule_then(rules, rule_text(rules, "."), rule);
    return at >= WHOLE_DIGITS && !on_low ? rule_optional(rules, rule) : rule;
}

static const struct rule *magnitude_rule(struct rules *rules, long double lowest,
                                         long double highest, int end)
{
    if (lowest > highest || lowest >= TOO_LARGE)
        return NULL;
    struct decimal low = decimal_bound(lowest, +1), high = decimal_bound(highest, -1);
    const struct rule *rule = NULL, *free[ALL_DIGITS + 1];
    make_free_digits(rules, free, end);
    for (int start = 0; start < WHOLE_DIGITS; start++) {
        /* The numbers whose first digit is at `start`. */
        struct digit_range range = {.rules = rules, .end = end, .free = free};
        memset(range.low.digits, '0', ALL_DIGITS);
        range.high = range.low;
        range.low.digits[start] = start < WHOLE_DIGITS - 1 ? '1' : '0';
        memset(range.high.digits + start, '9', ALL_DIGITS - start);
        if (memcmp(&low, &range.low, end) > 0)
            range.low = low;
        if (memcmp(&high, &range.high, end) < 0)
            range.high = high;
        if (memcmp(&range.low, &range.high, end) <= 0)
            rule = rule_either(rules, rule, digits_from(&range, start, true, true));
    }
    return rule;
}

/* Zero has no sign: the negative numbers start at -`least`. */
static const struct rule *signed_rule(struct rules *rules, long double lowest, long double highest,
                                      long double least, int end)
{
    const struct rule *negative = magnitude_rule(rules, fmaxl(-highest, least), -lowest, end);
    return rule_either(rules, magnitude_rule(rules, fmaxl(lowest, 0), highest, end),
                       rule_then(rules, rule_text(rules, "-"), negative));
}

static const struct rule *any_integer(struct rules *rules)
{
    const struct rule *positive =
        rule_then(rules, rule_bytes(rules, '1', '9'), any_digits(rules, 0, WHOLE_DIGITS - 1));
    return rule_then(rules, rule_optional(rules, rule_text(rules, "-")),
                     rule_either(rules, rule_text(rules, "0"), positive));
}

static bool is_open(struct number_range range)
{
    return range.lowest == -INFINITY && range.highest == INFINITY;
}

const struct rule *integer_rule(struct rules *rules, struct number_range range)
{
    if (is_open(range))
        return any_integer(rules);
    return signed_rule(rules, range.above_lowest ? floorl(range.lowest) + 1 : ceill(range.lowest),
                       range.below_highest ? ceill(range.highest) - 1 : floorl(range.highest), 1,
                       WHOLE_DIGITS);
}

/* Readers round to a double, so a bound moves to the nearest double that is within it. */
static double double_within(long double bound, bool excluded, double inward)
{
    double nearest = (double)bound;
    bool outside = inward > 0 ? nearest < bound : nearest > bound;
    return outside || (excluded && nearest == bound) ? nextafter(nearest, inward) : nearest;
}

const struct rule *number_rule(struct rules *rules, struct number_range range)
{
    if (!is_open(range))
        return signed_rule(rules, double_within(range.lowest, range.above_lowest, INFINITY),
                           double_within(range.highest, range.below_highest, -INFINITY), LAST_PLACE,
                           ALL_DIGITS);
    const struct rule *fraction =
        rule_then(rules, rule_text(rules, "."), any_digits(rules, 1, FRACTION_DIGITS));
    const struct rule *sign = rule_either(rules, rule_text(rules, "+"), rule_text(rules, "-"));
    const struct rule *exponent =
        RULE_SERIES(rules, rule_either(rules, rule_text(rules, "e"), rule_text(rules, "E")),
                    rule_optional(rules, sign), any_digits(rules, 1, 2));
    return RULE_SERIES(rules, any_integer(rules), rule_optional(rules, fraction),
                       rule_optional(rules, exponent));
}

/* ---- Multiples, by the remainder of the digits so far */

/* modulus * 10^zeros / 10^decimals, where one of the two powers is 1. */
struct divisor {
    unsigned modulus, zeros, decimals;
};

static bool split_divisor(double value, struct divisor *out)
{
    double scale = 1;
    *out = (struct divisor){0};
    for (; out->decimals < MAX_DIVISOR_DECIMALS && round(value * scale) / scale != value;
         out->decimals++)
        scale *= 10;
    double digits = round(value * scale);
    if (digits / scale != value || digits < 1 || digits >= TOO_LARGE)
        return false;
    for (; fmod(digits, 10) == 0; out->zeros++)
        digits /= 10;
    out->modulus = (unsigned)fmin(digits, MAX_MODULUS + 1);
    return out->modulus <= MAX_MODULUS;
}

/* A digit, and then the rule that `next` has for the new remainder. */
static const struct rule *digit_after(struct rules *rules, unsigned remainder, unsigned modulus,
                                      const struct rule *const *next)
{
    const struct rule *rule = NULL;
    for (unsigned digit = 0; digit < 10; digit++)
        rule =
            rule_either(rules, rule,
                        rule_then(rules, rule_span(rules, (struct span){&"0123456789"[digit], 1}),
                                  next[(remainder * 10 + digit) % modulus]));
    return rule;
}

/* Sets what may follow the whole digits, for each of their remainders. */
static void make_endings(struct rules *rules, struct divisor divisor, const struct rule **endings)
{
    const struct rule *zero = rule_text(rules, "0"), *point = rule_text(rules, ".");
    const struct rule *later[MAX_MODULUS] = {rule_repeat(rules, zero, 0, UNBOUNDED)};
    endings[0] = rule_then(rules, rule_repeat(rules, zero, divisor.zeros, divisor.zeros),
                           rule_optional(rules, rule_then(rules, point, later[0])));
    uint64_t unwritten = 1; /* 10 to the number of decimals still to come */
    for (unsigned place = divisor.decimals; place-- > 0;) {
        unwritten *= 10;
        for (unsigned remainder = 0; remainder < divisor.modulus; remainder++) {
            const struct rule *more = digit_after(rules, remainder, divisor.modulus, later);
            more = place == 0 ? rule_then(rules, point, more) : more;
            bool may_end = remainder * unwritten % divisor.modulus == 0;
            endings[remainder] = may_end ? rule_optional(rules, more) : more;
        }
        memcpy(later, endings, divisor.modulus * sizeof *later);
    }
}

const struct rule *multiples_rule(struct rules *rules, double divisor)
{
    struct divisor split;
    if (!split_divisor(divisor, &split))
        return NULL;
    const struct rule *endings[MAX_MODULUS] = {0};
    struct rule *wholes[MAX_MODULUS] = {0};
    make_endings(rules, split, endings);
    for (unsigned i = 0; i < split.modulus; i++)
        wholes[i] = rule_alias(rules);
    for (unsigned i = 0; i < split.modulus && wholes[i]; i++)
        wholes[i]->first = rule_either(
            rules, endings[i], digit_after(rules, i, split.modulus, (const struct rule **)wholes));
    const struct rule *zeros = rule_repeat(rules, rule_text(rules, "0"), 1, UNBOUNDED);
    const struct rule *zero = rule_then(
        rules, zeros, rule_optional(rules, rule_then(rules, rule_text(rules, "."), zeros)));
    return rule_then(rules, rule_optional(rules, rule_text(rules, "-")),
                     rule_either(rules, wholes[0], zero));
}
