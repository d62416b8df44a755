#include "text/grammar/rules.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/size.h"

#define MAX_SETTLE_VISITS 20000000

/* Past this many forks, texts stop sharing their prefixes, which bounds the recursion. */
#define MAX_FORK_DEPTH 64

static bool is_possible(const struct rule *rule)
{
    switch (rule->kind) {
    case RULE_SEQUENCE:
        return rule->first->possible && rule->second->possible;
    case RULE_EITHER:
        return rule->first->possible || rule->second->possible;
    case RULE_REPEAT:
        return rule->fewest == 0 || rule->first->possible;
    case RULE_ALIAS:
        return rule->first && rule->first->possible;
    default:
        return true;
    }
}

struct rule *rules_add(struct rules *rules, struct rule rule)
{
    if (rules_are_full(rules))
        return NULL;
    rule.possible = is_possible(&rule);
    rule.has_assertions |=
        (rule.first && rule.first->has_assertions) || (rule.second && rule.second->has_assertions);
    rules->all = array_reserve(rules->all, &rules->capacity, rules->count + 1, sizeof *rules->all);
    return rules->all[rules->count++] = xmemdup(&rule, sizeof rule);
}

void *rules_keep(struct rules *rules, const void *bytes, size_t size_bytes)
{
    rules->kept = array_reserve(rules->kept, &rules->kept_capacity, rules->kept_count + 1,
                                sizeof *rules->kept);
    rules->kept_bytes += size_bytes;
    return rules->kept[rules->kept_count++] =
               bytes ? xmemdup(bytes, size_bytes) : xcalloc(1, size_bytes + 1);
}

static uint32_t saturate(uint64_t count)
{
    return (uint32_t)MIN(count, UNBOUNDED);
}

const struct rule *rule_empty(void)
{
    static const struct rule empty = {.kind = RULE_EMPTY, .possible = true};
    return &empty;
}

const struct rule *rule_bytes(struct rules *rules, uint8_t lowest, uint8_t highest)
{
    struct rule rule = {.kind = RULE_BYTE};
    for (unsigned byte = lowest; byte <= highest; byte++)
        rule.bytes.words[byte / 64] |= 1ULL << byte % 64;
    return lowest <= highest ? rules_add(rules, rule) : NULL;
}

const struct rule *rule_span(struct rules *rules, struct span text)
{
    const struct rule *rule = rule_empty();
    for (size_t at = text.length; at-- > 0 && rule;) {
        uint8_t byte = text.data[at];
        if (!rules->single_bytes[byte])
            rules->single_bytes[byte] = rule_bytes(rules, byte, byte);
        rule = rule_then(rules, rules->single_bytes[byte], rule);
    }
    return rule;
}

const struct rule *rule_text(struct rules *rules, const char *text)
{
    return rule_span(rules, span_of(text));
}

const struct rule *rule_then(struct rules *rules, const struct rule *a, const struct rule *b)
{
    if (!a || !b)
        return NULL;
    if (a->kind == RULE_EMPTY || b->kind == RULE_EMPTY)
        return a->kind == RULE_EMPTY ? b : a;
    return rules_add(rules, (struct rule){.kind = RULE_SEQUENCE,
                                          .first = a,
                                          .second = b,
                                          .shortest = saturate((uint64_t)a->shortest + b->shortest),
                                          .longest = saturate((uint64_t)a->longest + b->longest)});
}

const struct rule *rule_series(struct rules *rules, const struct rule *const *parts, size_t count)
{
    const struct rule *rule = rule_empty();
    while (count > 0)
        rule = rule_then(rules, parts[--count], rule);
    return rule;
}

const struct rule *rule_either(struct rules *rules, const struct rule *a, const struct rule *b)
{
    if (!a || !b)
        return a ? a : b;
    struct rule rule = {.kind = RULE_EITHER, .first = a, .second = b};
    if (a->kind == RULE_BYTE && b->kind == RULE_BYTE) {
        rule = *a;
        for (size_t i = 0; i < COUNT_OF(rule.bytes.words); i++)
            rule.bytes.words[i] |= b->bytes.words[i];
    }
    rule.shortest = MIN(a->shortest, b->shortest);
    rule.longest = MAX(a->longest, b->longest);
    return rules_add(rules, rule);
}

const struct rule *rule_optional(struct rules *rules, const struct rule *rule)
{
    return rule_either(rules, rule_empty(), rule);
}

const struct rule *rule_repeat(struct rules *rules, const struct rule *rule, uint32_t fewest,
                               uint32_t most)
{
    if (fewest > most)
        return NULL;
    if (!rule || most == 0)
        return fewest == 0 ? rule_empty() : NULL;
    return rules_add(rules, (struct rule){.kind = RULE_REPEAT,
                                          .first = rule,
                                          .fewest = fewest,
                                          .most = most,
                                          .shortest = saturate((uint64_t)rule->shortest * fewest),
                                          .longest = saturate((uint64_t)rule->longest * most)});
}

static int by_bytes(const void *a, const void *b)
{
    return span_compare(*(const struct span *)a, *(const struct span *)b);
}

/* What follows the first `at` bytes, which the sorted texts share. */
static const struct rule *endings(struct rules *rules, const struct span *texts, size_t count,
                                  size_t at, unsigned depth)
{
    const struct rule *rule = NULL;
    for (size_t start = 0, end = 1; start < count; start = end++) {
        struct span first = texts[start];
        while (end < count && depth < MAX_FORK_DEPTH && first.length > at &&
               texts[end].data[at] == first.data[at])
            end++;
        size_t shared = at;
        while (shared < first.length && first.data[shared] == texts[end - 1].data[shared])
            shared++;
        const struct rule *rest =
            end - start == 1 ? rule_empty()
                             : endings(rules, texts + start, end - start, shared, depth + 1);
        rule = rule_either(rules, rule,
                           rule_then(rules, rule_span(rules, span_part(first, at, shared)), rest));
    }
    return rule;
}

const struct rule *rule_one_of(struct rules *rules, struct span *texts, size_t count)
{
    qsort(texts, count, sizeof *texts, by_bytes);
    return endings(rules, texts, count, 0, 0);
}

const struct rule *rule_character(struct rules *rules, const struct rule *spellings,
                                  const struct characters *members)
{
    struct rule rule = {
        .kind = RULE_ALIAS, .first = spellings, .shortest = 1, .longest = 1, .members = members};
    return spellings ? rules_add(rules, rule) : NULL;
}

struct rule *rule_alias(struct rules *rules)
{
    return rules_add(rules, (struct rule){.kind = RULE_ALIAS});
}

bool rules_settle(struct rules *rules)
{
    for (size_t visits = 0; visits < MAX_SETTLE_VISITS; visits += rules->count) {
        bool changed = false;
        for (size_t i = 0; i < rules->count; i++) {
            struct rule *rule = rules->all[i];
            if (!rule->possible && is_possible(rule))
                rule->possible = changed = true;
        }
        if (!changed)
            return true;
    }
    return false;
}

void rules_free(struct rules *rules)
{
    for (size_t i = 0; i < rules->count; i++)
        free(rules->all[i]);
    free(rules->all);
    for (size_t i = 0; i < rules->kept_count; i++)
        free(rules->kept[i]);
    free(rules->kept);
}
