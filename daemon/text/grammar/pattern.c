#include "text/grammar/pattern.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/memory.h"
#include "base/size.h"
#include "base/text/cstring.h"

#define MAX_PATTERN_BYTES 8192
#define MAX_GROUP_DEPTH 64
#define MAX_REPEAT 1000000
#define NOT_ONE (-1) /* in place of a character: a whole class was added, or it failed */

struct reader {
    struct rules *rules;
    enum spelling spelling;
    const char *at, *end; /* a NUL follows the end */
    unsigned depth;
    const char *problem; /* the first */
};

static void complain(struct reader *reader, const char *problem)
{
    if (!reader->problem)
        reader->problem = problem;
    reader->at = reader->end;
}

static bool take(struct reader *reader, const char *text)
{
    bool found = text_starts_with(reader->at, text);
    reader->at += found ? strlen(text) : 0;
    return found;
}

static int32_t take_character(struct reader *reader)
{
    int32_t character = NOT_ONE;
    ptrdiff_t length =
        utf8proc_iterate((const uint8_t *)reader->at, reader->end - reader->at, &character);
    if (length > 0)
        reader->at += length;
    else
        complain(reader, "it ends too early");
    return character;
}

/* ---- Characters */

static bool add_shorthand(struct characters *set, int32_t letter)
{
    static const struct {
        int32_t letter, lowest, highest;
    } ranges[] = {
        {'d', '0', '9'},       {'w', '0', '9'},       {'w', 'A', 'Z'},       {'w', 'a', 'z'},
        {'w', '_', '_'},       {'s', '\t', '\r'},     {'s', ' ', ' '},       {'s', 0xa0, 0xa0},
        {'s', 0x1680, 0x1680}, {'s', 0x2000, 0x200a}, {'s', 0x2028, 0x2029}, {'s', 0x202f, 0x202f},
        {'s', 0x205f, 0x205f}, {'s', 0x3000, 0x3000}, {'s', 0xfeff, 0xfeff},
    };
    struct characters own = {0};
    for (size_t i = 0; i < COUNT_OF(ranges); i++)
        if (ranges[i].letter == tolower(letter))
            characters_add(&own, ranges[i].lowest, ranges[i].highest);
    if (own.count == 0)
        return false;
    if (isupper(letter))
        characters_invert(&own);
    for (size_t i = 0; i < own.count; i++)
        characters_add(set, own.ranges[i].lowest, own.ranges[i].highest);
    free(own.ranges);
    return true;
}

static int32_t read_hex(struct reader *reader, size_t digits)
{
    char text[5] = {0};
    if (strspn(reader->at, "0123456789abcdefABCDEF") < digits) {
        complain(reader, "\\x takes two hex digits and \\u four");
        return NOT_ONE;
    }
    memcpy(text, reader->at, digits);
    reader->at += digits;
    int32_t character = (int32_t)strtol(text, NULL, 16);
    if (!utf8proc_codepoint_valid(character))
        complain(reader, "surrogates are not supported; write the character itself");
    return character;
}

/* Returns one character, or adds a class such as \d to the set. */
static int32_t read_member(struct reader *reader, struct characters *set)
{
    static const char letters[] = "fnrtv", controls[] = "\f\n\r\t\v";
    bool escaped = take(reader, "\\");
    int32_t character = take_character(reader);
    if (!escaped || character == NOT_ONE || character > 127 || !isalnum(character))
        return character;
    if (character == 'x' || character == 'u')
        return read_hex(reader, character == 'x' ? 2 : 4);
    const char *letter = strchr(letters, character);
    if (letter)
        return controls[letter - letters];
    if (!add_shorthand(set, character))
        complain(reader, "back references, \\b, \\p and other such escapes are not supported");
    return NOT_ONE;
}

static void read_class(struct reader *reader, struct characters *set)
{
    bool inverted = take(reader, "^");
    do {
        int32_t lowest = read_member(reader, set), highest = lowest;
        if (lowest == NOT_ONE)
            continue;
        if (reader->at[0] == '-' && reader->at[1] != ']' && take(reader, "-"))
            highest = read_member(reader, set);
        if (highest < lowest)
            complain(reader, "a range in a class is out of order");
        else
            characters_add(set, lowest, highest);
    } while (!reader->problem && !take(reader, "]"));
    if (inverted)
        characters_invert(set);
}

static const struct rule *read_characters(struct reader *reader)
{
    struct characters set = {0};
    if (take(reader, "[")) {
        read_class(reader, &set);
    } else if (take(reader, ".")) {
        characters_add(&set, '\n', '\n');
        characters_add(&set, '\r', '\r');
        characters_add(&set, 0x2028, 0x2029);
        characters_invert(&set);
    } else {
        int32_t character = read_member(reader, &set);
        if (character != NOT_ONE)
            characters_add(&set, character, character);
    }
    return characters_rule(reader->rules, &set, reader->spelling);
}

/* ---- Structure */

static const struct rule *read_alternatives(struct reader *reader);

static const struct rule *assertion(struct reader *reader, enum rule_kind kind,
                                    const struct rule *ahead)
{
    return rules_add(reader->rules,
                     (struct rule){.kind = kind, .first = ahead, .has_assertions = true});
}

static const struct rule *read_group(struct reader *reader)
{
    if (take(reader, "?<=") || take(reader, "?<!"))
        complain(reader, "lookbehind is not supported");
    enum rule_kind kind = take(reader, "?=")   ? RULE_AHEAD
                          : take(reader, "?!") ? RULE_NOT_AHEAD
                                               : RULE_ALIAS;
    if (take(reader, "?P<") || take(reader, "?<")) {
        reader->at += strcspn(reader->at, ">");
        take(reader, ">");
    } else if (!take(reader, "?:") && *reader->at == '?') {
        complain(reader, "flags and special groups are not supported");
    }
    if (++reader->depth > MAX_GROUP_DEPTH)
        complain(reader, "its groups are nested too deeply");
    const struct rule *rule = read_alternatives(reader);
    reader->depth--;
    if (!take(reader, ")"))
        complain(reader, "a group is not closed");
    return kind == RULE_ALIAS ? rule : assertion(reader, kind, rule);
}

static uint32_t read_count(struct reader *reader, uint32_t fallback)
{
    if (!isdigit((unsigned char)*reader->at))
        return fallback;
    char *end;
    unsigned long count = strtoul(reader->at, &end, 10);
    reader->at = end;
    if (count > MAX_REPEAT)
        complain(reader, "a repeat count is too large");
    return (uint32_t)count;
}

static const struct rule *read_quantifier(struct reader *reader, const struct rule *rule)
{
    uint32_t fewest = 0, most = UNBOUNDED;
    if (take(reader, "+")) {
        fewest = 1;
    } else if (take(reader, "?")) {
        most = 1;
    } else if (reader->at[0] == '{' && (isdigit((uint8_t)reader->at[1]) || reader->at[1] == ',')) {
        reader->at++;
        fewest = read_count(reader, 0);
        most = take(reader, ",") ? read_count(reader, UNBOUNDED) : fewest;
        if (!take(reader, "}") || fewest > most)
            complain(reader, "a repeat count is malformed");
    } else if (!take(reader, "*")) {
        return rule;
    }
    take(reader, "?"); /* A lazy repeat matches the same texts. */
    return rule_repeat(reader->rules, rule, fewest, most);
}

static bool ends_alternative(const struct reader *reader, const char *at)
{
    return at == reader->end || *at == '|' || *at == ')';
}

/* What may lie beyond an end of the pattern. */
static const struct rule *margin(struct reader *reader, bool anchored)
{
    if (anchored || reader->depth > 0 || reader->spelling == SPELLING_PLAIN)
        return rule_empty();
    return rule_repeat(reader->rules, any_character_rule(reader->rules, reader->spelling), 0,
                       UNBOUNDED);
}

static const struct rule *read_sequence(struct reader *reader)
{
    bool outermost = reader->depth == 0, anchored = false;
    const struct rule *rule = margin(reader, outermost && take(reader, "^"));
    while (!ends_alternative(reader, reader->at)) {
        char next = *reader->at;
        if (next == '$' && outermost && ends_alternative(reader, reader->at + 1)) {
            anchored = take(reader, "$");
        } else if (next == '^' || next == '$') {
            reader->at++;
            rule = rule_then(reader->rules, rule,
                             assertion(reader, next == '^' ? RULE_AT_START : RULE_AT_END, NULL));
        } else if (next == '*' || next == '+' || next == '?') {
            complain(reader, "a quantifier has nothing to repeat");
        } else {
            const struct rule *atom =
                take(reader, "(") ? read_group(reader) : read_characters(reader);
            rule = rule_then(reader->rules, rule, read_quantifier(reader, atom));
        }
    }
    return rule_then(reader->rules, rule, margin(reader, anchored));
}

static const struct rule *read_alternatives(struct reader *reader)
{
    const struct rule *rule = read_sequence(reader);
    while (take(reader, "|"))
        rule = rule_either(reader->rules, rule, read_sequence(reader));
    return rule;
}

bool pattern_compile(struct rules *rules, struct span pattern, enum spelling spelling,
                     const struct rule **out, struct error *err)
{
    if (pattern.length > MAX_PATTERN_BYTES)
        return fail(err, ERR_INVALID, "a pattern can have at most %d bytes", MAX_PATTERN_BYTES);
    char *text = xmemdup(pattern.data, pattern.length);
    struct reader reader = {rules, spelling, text, text + pattern.length, 0, NULL};
    *out = read_alternatives(&reader);
    if (reader.at != reader.end)
        complain(&reader, "a ) closes no group");
    if (reader.problem)
        error_set(err, ERR_INVALID, "", "the pattern '%.100s' can't be enforced: %s", text,
                  reader.problem);
    free(text);
    return !reader.problem;
}

/* ---- Lengths */

static bool has_one_length(const struct rule *rule)
{
    return rule->shortest == rule->longest;
}

static bool limit_sequence(struct rules *rules, const struct rule **pattern, uint32_t shortest,
                           uint32_t longest)
{
    const struct rule *parts[] = {(*pattern)->first, (*pattern)->second};
    size_t varying = has_one_length(parts[0]);
    const struct rule *fixed = parts[1 - varying];
    if (!has_one_length(fixed) ||
        !pattern_limit_length(rules, &parts[varying], shortest - MIN(shortest, fixed->shortest),
                              longest == UNBOUNDED ? longest : longest - fixed->shortest))
        return false;
    *pattern = rule_then(rules, parts[0], parts[1]);
    return true;
}

bool pattern_limit_length(struct rules *rules, const struct rule **pattern, uint32_t shortest,
                          uint32_t longest)
{
    const struct rule *rule = *pattern;
    if (rule && rule->has_assertions)
        return false;
    if (!rule || (rule->shortest >= shortest && rule->longest <= longest))
        return true;
    if (rule->shortest > longest || rule->longest < shortest) {
        *pattern = NULL;
        return true;
    }
    if (rule->kind == RULE_SEQUENCE)
        return limit_sequence(rules, pattern, shortest, longest);
    const struct rule *first = rule->first, *second = rule->second;
    if (rule->kind == RULE_REPEAT) {
        uint32_t each = first->longest;
        *pattern =
            rule_repeat(rules, first, MAX(rule->fewest, ((uint64_t)shortest + each - 1) / each),
                        longest == UNBOUNDED ? rule->most : MIN(rule->most, longest / each));
        return has_one_length(first);
    }
    bool ok = pattern_limit_length(rules, &first, shortest, longest) &&
              pattern_limit_length(rules, &second, shortest, longest);
    *pattern = rule_either(rules, first, second);
    return ok;
}
