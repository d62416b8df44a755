#include "text/grammar/characters.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/memory.h"
#include "base/size.h"

void characters_add(struct characters *set, int32_t lowest, int32_t highest)
{
    set->ranges = array_reserve(set->ranges, &set->capacity, set->count + 1, sizeof *set->ranges);
    set->ranges[set->count++] = (struct character_range){lowest, highest};
}

static int by_lowest(const void *a, const void *b)
{
    return ((const struct character_range *)a)->lowest -
           ((const struct character_range *)b)->lowest;
}

void characters_invert(struct characters *set)
{
    struct characters gaps = {0};
    int32_t next = 0;
    characters_add(set, LAST_CODE_POINT + 1, LAST_CODE_POINT + 1);
    qsort(set->ranges, set->count, sizeof *set->ranges, by_lowest);
    for (size_t i = 0; i < set->count; i++) {
        if (set->ranges[i].lowest > next)
            characters_add(&gaps, next, set->ranges[i].lowest - 1);
        next = MAX(next, set->ranges[i].highest + 1);
    }
    free(set->ranges);
    *set = gaps;
}

/* For code points of one encoded length. The range is split until each byte ranges freely. */
static const struct rule *utf8_rule(struct rules *rules, int32_t lowest, int32_t highest)
{
    uint8_t low[4], high[4];
    int length = (int)utf8proc_encode_char(lowest, low);
    utf8proc_encode_char(highest, high);
    for (int trailing = 1; trailing < length; trailing++) {
        int32_t bits = (1 << 6 * trailing) - 1;
        if ((lowest & ~bits) == (highest & ~bits) || (!(lowest & bits) && (highest & bits) == bits))
            continue;
        int32_t split = lowest & bits ? (lowest | bits) + 1 : highest & ~bits;
        return rule_either(rules, utf8_rule(rules, lowest, split - 1),
                           utf8_rule(rules, split, highest));
    }
    const struct rule *rule = rule_empty();
    while (length-- > 0)
        rule = rule_then(rules, rule_bytes(rules, low[length], high[length]), rule);
    return rule;
}

static const struct rule *wide_rule(struct rules *rules, struct character_range range)
{
    static const struct character_range lengths[] = {
        {0x80, 0x7ff}, {0x800, 0xd7ff}, {0xe000, 0xffff}, {0x10000, LAST_CODE_POINT}};
    const struct rule *rule = NULL;
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        int32_t lowest = MAX(range.lowest, lengths[i].lowest);
        int32_t highest = MIN(range.highest, lengths[i].highest);
        if (lowest <= highest)
            rule = rule_either(rules, rule, utf8_rule(rules, lowest, highest));
    }
    return rule;
}

static bool needs_escape(int32_t character, enum spelling spelling)
{
    return spelling == SPELLING_JSON && (character < ' ' || character == '"' || character == '\\');
}

/* What follows the backslash. */
static struct span escape_of(int32_t character, char text[static 8])
{
    static const char named[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    const char *found = character ? strchr(named, character) : NULL;
    if (found)
        return (struct span){letters + (found - named), 1};
    snprintf(text, 8, "u%04x", (unsigned)character);
    return span_of(text);
}

static const struct rule *ascii_rule(struct rules *rules, const bool *members,
                                     enum spelling spelling)
{
    char texts[128][8];
    struct span escapes[128];
    size_t escape_count = 0;
    const struct rule *rule = NULL;
    for (int32_t start = 0, end = 1; start < 128; start = end++) {
        if (members[start] && needs_escape(start, spelling)) {
            escapes[escape_count++] = escape_of(start, texts[start]);
        } else if (members[start]) {
            while (end < 128 && members[end] && !needs_escape(end, spelling))
                end++;
            rule = rule_either(rules, rule, rule_bytes(rules, start, end - 1));
        }
    }
    return rule_either(
        rules, rule,
        rule_then(rules, rule_text(rules, "\\"), rule_one_of(rules, escapes, escape_count)));
}

/* Frees the set. Inverting it twice puts its ranges in order, and joins those that overlap. */
static const struct characters *keep_members(struct rules *rules, struct characters *set)
{
    characters_invert(set);
    characters_invert(set);
    struct characters *kept = rules_keep(rules, set, sizeof *set);
    kept->ranges = rules_keep(rules, set->ranges, set->count * sizeof *set->ranges);
    free(set->ranges);
    *set = (struct characters){0};
    return kept;
}

const struct rule *characters_rule(struct rules *rules, struct characters *set,
                                   enum spelling spelling)
{
    bool ascii[128] = {0};
    const struct rule *wide = NULL;
    for (size_t i = 0; i < set->count; i++) {
        for (int32_t at = set->ranges[i].lowest; at <= MIN(set->ranges[i].highest, 127); at++)
            ascii[at] = true;
        wide = rule_either(rules, wide, wide_rule(rules, set->ranges[i]));
    }
    return rule_character(rules, rule_either(rules, ascii_rule(rules, ascii, spelling), wide),
                          keep_members(rules, set));
}

static const struct rule *byte_among(struct rules *rules, const char *bytes)
{
    const struct rule *rule = NULL;
    for (; *bytes; bytes++)
        rule = rule_either(rules, rule, rule_bytes(rules, *bytes, *bytes));
    return rule;
}

/* The four digits of a \u escape, or both halves of a surrogate pair. */
static const struct rule *code_unit_rule(struct rules *rules)
{
    const struct rule *hex = byte_among(rules, "0123456789abcdefABCDEF");
    const struct rule *d = byte_among(rules, "dD"), *two = rule_then(rules, hex, hex);
    const struct rule *pair =
        RULE_SERIES(rules, byte_among(rules, "89abAB"), two, rule_text(rules, "\\u"), d,
                    byte_among(rules, "cdefCDEF"), two);
    const struct rule *below_pairs = rule_then(rules, byte_among(rules, "01234567"), two);
    return rule_either(rules,
                       RULE_SERIES(rules, byte_among(rules, "0123456789abcefABCEF"), hex, two),
                       rule_then(rules, d, rule_either(rules, below_pairs, pair)));
}

static const struct rule *free_character_rule(struct rules *rules)
{
    struct characters set = {0}, all = {0};
    characters_invert(&all);
    characters_add(&set, 0, ' ' - 1);
    characters_add(&set, '"', '"');
    characters_add(&set, '\\', '\\');
    characters_invert(&set);
    const struct rule *escape =
        rule_either(rules, byte_among(rules, "\"\\/bfnrt"),
                    rule_then(rules, rule_text(rules, "u"), code_unit_rule(rules)));
    return rule_character(rules,
                          rule_either(rules, characters_rule(rules, &set, SPELLING_PLAIN),
                                      rule_then(rules, rule_text(rules, "\\"), escape)),
                          keep_members(rules, &all));
}

const struct rule *any_character_rule(struct rules *rules, enum spelling spelling)
{
    if (spelling == SPELLING_PLAIN) {
        struct characters all = {0};
        characters_invert(&all);
        return characters_rule(rules, &all, spelling);
    }
    if (!rules->free_character) {
        /* Other rules share the bytes of "\u", so they are made first and stay unmarked below. */
        rule_text(rules, "\\u");
        size_t first = rules->count;
        rules->free_character = free_character_rule(rules);
        for (size_t i = first; i < rules->count; i++)
            rules->all[i]->in_free_character = true;
    }
    return rules->free_character;
}
