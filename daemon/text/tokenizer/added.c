#include "text/tokenizer/added.h"

#include <stdlib.h>

#include "base/memory.h"

void added_set_add(struct added_set *set, struct added_token token)
{
    if (token.pattern.length == 0)
        return;
    token.pattern.data = xmemdup(token.pattern.data, token.pattern.length);
    set->tokens = array_reserve(set->tokens, &set->capacity, set->count + 1, sizeof *set->tokens);
    set->tokens[set->count++] = token;
    set->starts[(uint8_t)token.pattern.data[0]] = true;
}

void added_set_drop_outdated(struct added_set *set, const struct vocabulary *vocabulary)
{
    size_t kept = 0;
    for (size_t i = 0; i < set->count; i++) {
        struct added_token token = set->tokens[i];
        if (token.serial == vocabulary_at(vocabulary, token.id)->times_added)
            set->tokens[kept++] = token;
        else
            free((char *)token.pattern.data);
    }
    set->count = kept;
}

static int compare_tokens(const void *first, const void *second)
{
    const struct added_token *a = first;
    const struct added_token *b = second;
    int order = span_compare(a->pattern, b->pattern);
    return order ? order : (a->id > b->id) - (a->id < b->id);
}

void added_set_finish(struct added_set *set)
{
    if (set->count)
        qsort(set->tokens, set->count, sizeof *set->tokens, compare_tokens);
}

/* Of patterns that agree on `depth` bytes, the first whose next byte is at least `byte`. */
static size_t first_from(const struct added_set *set, size_t low, size_t high, size_t depth,
                         unsigned byte)
{
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        struct span pattern = set->tokens[middle].pattern;
        if (pattern.length <= depth || (uint8_t)pattern.data[depth] < byte)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* The sorted array serves as a trie: each byte narrows the range of patterns still possible. */
static const struct added_token *longest_prefix(const struct added_set *set, struct span text)
{
    const struct added_token *longest = NULL;
    size_t low = 0;
    size_t high = set->count;
    for (size_t depth = 0; depth < text.length && low < high; depth++) {
        unsigned byte = (uint8_t)text.data[depth];
        low = first_from(set, low, high, depth, byte);
        high = first_from(set, low, high, depth, byte + 1);
        if (low < high && set->tokens[low].pattern.length == depth + 1)
            longest = &set->tokens[low];
    }
    return longest;
}

static bool touches_word(struct span text, size_t start, size_t end)
{
    return (start > 0 && unicode_is_word(unicode_previous(text, &start))) ||
           (end < text.length && unicode_is_word(unicode_next(text, &end)));
}

static void swallow_space(const struct added_token *token, struct span text, size_t from,
                          struct added_match *match)
{
    size_t at = match->start;
    while (token->strip_left && at > from && unicode_is_space(unicode_previous(text, &at)))
        match->start = at;
    at = match->end;
    while (token->strip_right && at < text.length && unicode_is_space(unicode_next(text, &at)))
        match->end = at;
}

bool added_set_find(const struct added_set *set, struct span text, size_t from,
                    struct added_match *match)
{
    for (size_t start = from, end = 0; start < text.length; start = end) {
        const struct added_token *token = NULL;
        if (set->starts[(uint8_t)text.data[start]])
            token = longest_prefix(set, span_part(text, start, text.length));
        end = start + (token ? token->pattern.length : 1);
        if (token && !(token->single_word && touches_word(text, start, end))) {
            *match = (struct added_match){start, end, token->id};
            swallow_space(token, text, from, match);
            return true;
        }
    }
    return false;
}

void added_set_hash(const struct added_set *set, struct hasher *hasher)
{
    hasher_add(hasher, &set->count, sizeof set->count);
    for (size_t i = 0; i < set->count; i++) {
        const struct added_token *token = &set->tokens[i];
        uint32_t fields[] = {token->id, token->single_word, token->strip_left, token->strip_right};
        hasher_add(hasher, fields, sizeof fields);
    }
}

void added_set_free(struct added_set *set)
{
    for (size_t i = 0; i < set->count; i++)
        free((char *)set->tokens[i].pattern.data);
    free(set->tokens);
}
