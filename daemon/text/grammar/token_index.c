#include "text/grammar/token_index.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/size.h"
#include "base/text/utf8.h"

#define MAX_PLAIN_CHARACTERS 24
#define MAX_TOKEN_BYTES 1024 /* longer ones are never allowed */
#define NOT_A_TOKEN UINT32_MAX

/* For one mask. A choice among 40,000 words takes a quarter of it. */
#define MAX_MASK_WORK 500000

/* In depth-first order. Tokens with equal bytes each get a last node of their own. */
struct trie_node {
    uint32_t token; /* that ends here, or NOT_A_TOKEN */
    uint32_t after; /* the first node that is not below this one */
    uint16_t depth; /* bytes before this one */
    uint8_t byte;
};

struct trie {
    struct trie_node *nodes;
    size_t count;
    size_t capacity;
};

struct token_index {
    uint32_t words;
    struct trie plain, others;
    uint32_t *plain_up_to[MAX_PLAIN_CHARACTERS + 1]; /* masks, by the most characters */
};

struct entry {
    struct span bytes;
    uint32_t token;
};

static int by_bytes(const void *a, const void *b)
{
    return span_compare(((const struct entry *)a)->bytes, ((const struct entry *)b)->bytes);
}

static void build_trie(struct trie *trie, struct entry *entries, size_t count)
{
    uint32_t path[MAX_TOKEN_BYTES];
    size_t depth = 0;
    qsort(entries, count, sizeof *entries, by_bytes);
    for (size_t i = 0; i < count; i++) {
        struct span bytes = entries[i].bytes;
        size_t shared = 0;
        while (shared < MIN(depth, bytes.length - 1) &&
               entries[i - 1].bytes.data[shared] == bytes.data[shared])
            shared++;
        while (depth > shared)
            trie->nodes[path[--depth]].after = trie->count;
        trie->nodes = array_reserve(trie->nodes, &trie->capacity, trie->count + bytes.length,
                                    sizeof *trie->nodes);
        for (; depth < bytes.length; depth++) {
            path[depth] = trie->count;
            trie->nodes[trie->count++] = (struct trie_node){
                .token = depth + 1 == bytes.length ? entries[i].token : NOT_A_TOKEN,
                .depth = depth,
                .byte = bytes.data[depth],
            };
        }
    }
    while (depth > 0)
        trie->nodes[path[--depth]].after = trie->count;
}

/* Its characters, if they are whole and a JSON string takes them as they are. */
static size_t plain_length(struct span bytes)
{
    size_t characters = 0;
    for (size_t i = 0; i < bytes.length; i++) {
        uint8_t byte = bytes.data[i];
        if (byte < ' ' || byte == '"' || byte == '\\')
            return SIZE_MAX;
        characters += (byte & 0xc0) != 0x80;
    }
    return utf8_is_valid(bytes.data, bytes.length) ? characters : SIZE_MAX;
}

struct token_index *token_index_new(const struct tokenizer *tokenizer)
{
    struct token_index *index = xcalloc(1, sizeof *index);
    uint32_t count = tokenizer_count(tokenizer);
    index->words = (count + 31) / 32;
    for (size_t i = 0; i <= MAX_PLAIN_CHARACTERS; i++)
        index->plain_up_to[i] = xcalloc(index->words, sizeof(uint32_t));

    struct entry *entries = xcalloc(count, sizeof *entries);
    size_t plain_end = 0, others_start = count;
    for (uint32_t token = 0; token < count; token++) {
        struct entry entry = {.token = token};
        entry.bytes.data = tokenizer_bytes(tokenizer, token, &entry.bytes.length);
        if (entry.bytes.length == 0 || entry.bytes.length > MAX_TOKEN_BYTES ||
            tokenizer_is_special(tokenizer, token))
            continue;
        size_t characters = plain_length(entry.bytes);
        entries[characters <= MAX_PLAIN_CHARACTERS ? plain_end++ : --others_start] = entry;
        for (; characters <= MAX_PLAIN_CHARACTERS; characters++)
            index->plain_up_to[characters][token / 32] |= 1U << token % 32;
    }
    build_trie(&index->plain, entries, plain_end);
    build_trie(&index->others, entries + others_start, count - others_start);
    free(entries);
    return index;
}

void token_index_free(struct token_index *index)
{
    for (size_t i = 0; i <= MAX_PLAIN_CHARACTERS; i++)
        free(index->plain_up_to[i]);
    free(index->plain.nodes);
    free(index->others.nodes);
    free(index);
}

uint32_t token_index_words(const struct token_index *index)
{
    return index->words;
}

static void walk(const struct trie *trie, struct automaton *automaton, struct state *start,
                 uint32_t *mask, int64_t *work_left)
{
    struct state *path[MAX_TOKEN_BYTES + 1] = {start};
    for (size_t at = 0; at < trie->count && *work_left >= 0;) {
        const struct trie_node *node = &trie->nodes[at];
        struct state *state = automaton_step(automaton, path[node->depth], node->byte, work_left);
        path[node->depth + 1] = state;
        at = state ? at + 1 : node->after;
        if (state && node->token != NOT_A_TOKEN)
            mask[node->token / 32] |= 1U << node->token % 32;
    }
}

bool token_index_find(const struct token_index *index, struct automaton *automaton,
                      struct state *state, uint32_t *mask)
{
    int64_t work_left = MAX_MASK_WORK;
    uint32_t room = MIN(state->free_characters, MAX_PLAIN_CHARACTERS);
    if (room == MAX_PLAIN_CHARACTERS || (room > 0 && state->only_free))
        memcpy(mask, index->plain_up_to[room], index->words * sizeof *mask);
    else
        walk(&index->plain, automaton, state, mask, &work_left);
    walk(&index->others, automaton, state, mask, &work_left);
    return work_left >= 0;
}
