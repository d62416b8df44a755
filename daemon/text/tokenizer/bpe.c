#include "text/tokenizer/bpe.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

#define NO_SYMBOL UINT32_MAX

/* One token of the piece being merged, in a list linked by position. */
struct symbol {
    uint32_t id;
    uint32_t previous;
    uint32_t next;
    const struct merge *merge; /* with the next symbol; NULL if none, or once this one is gone */
};

/* ---- Building */

void bpe_add_merge(struct bpe *bpe, struct merge merge)
{
    bpe->merges =
        array_reserve(bpe->merges, &bpe->merge_capacity, bpe->merge_count + 1, sizeof *bpe->merges);
    bpe->merges[bpe->merge_count++] = merge;
}

bool bpe_add_spelled_merge(struct bpe *bpe, const struct vocabulary *vocabulary, struct span left,
                           struct span right, struct error *err)
{
    struct merge merge = {
        .left = vocabulary_find_mergeable(vocabulary, left),
        .right = vocabulary_find_mergeable(vocabulary, right),
        .rank = (uint32_t)bpe->merge_count,
        .result = NO_TOKEN,
    };
    size_t skipped = strlen(bpe->inner_prefix);
    if (merge.left != NO_TOKEN && merge.right != NO_TOKEN && right.length >= skipped) {
        char joined[2 * SPELLING_LIMIT_BYTES];
        struct span rest = span_part(right, skipped, right.length);
        memcpy(mempcpy(joined, left.data, left.length), rest.data, rest.length);
        merge.result =
            vocabulary_find_mergeable(vocabulary, (struct span){joined, left.length + rest.length});
    }
    if (merge.result == NO_TOKEN)
        return fail(err, ERR_INVALID,
                    "the merge of '%.*s' and '%.*s' needs a token that is not in the vocabulary",
                    (int)left.length, left.data, (int)right.length, right.data);
    bpe_add_merge(bpe, merge);
    return true;
}

bool bpe_add_merge_line(struct bpe *bpe, const struct vocabulary *vocabulary, struct span line,
                        struct error *err)
{
    size_t space = span_find(line, 0, span_of(" "));
    if (space == SIZE_MAX)
        return fail(err, ERR_INVALID, "merge %zu is not two tokens with a space between them",
                    bpe->merge_count + 1);
    return bpe_add_spelled_merge(bpe, vocabulary, span_part(line, 0, space),
                                 span_part(line, space + 1, line.length), err);
}

/* By pair. Of a pair that is listed twice the later rank counts, so that one sorts first. */
static int compare_merges(const void *first, const void *second)
{
    const struct merge *a = first;
    const struct merge *b = second;
    if (a->left != b->left)
        return a->left < b->left ? -1 : 1;
    if (a->right != b->right)
        return a->right < b->right ? -1 : 1;
    return (a->rank < b->rank) - (a->rank > b->rank);
}

void bpe_finish(struct bpe *bpe, const struct vocabulary *vocabulary)
{
    if (bpe->merge_count)
        qsort(bpe->merges, bpe->merge_count, sizeof *bpe->merges, compare_merges);
    bpe->first_merge = xcalloc(vocabulary->count + 1, sizeof *bpe->first_merge);
    for (size_t i = 0; i < bpe->merge_count; i++)
        bpe->first_merge[bpe->merges[i].left + 1]++;
    for (size_t id = 0; id < vocabulary->count; id++)
        bpe->first_merge[id + 1] += bpe->first_merge[id];

    for (unsigned byte = 0; byte < COUNT_OF(bpe->byte_ids); byte++) {
        char spelling[8];
        snprintf(spelling, sizeof spelling, "<0x%02X>", byte);
        const struct token *token = vocabulary_find(vocabulary, span_of(spelling));
        bpe->byte_ids[byte] = token && bpe->byte_fallback ? token->id : NO_TOKEN;
    }

    struct buffer spelling = {0};
    for (size_t character = 0; character < COUNT_OF(bpe->character_ids); character++) {
        buffer_truncate(&spelling, 0);
        unicode_append(&spelling, (int32_t)character);
        bpe->character_ids[character] =
            vocabulary_find_mergeable(vocabulary, span_of_buffer(&spelling));
    }
    buffer_free(&spelling);
}

void bpe_hash(const struct bpe *bpe, struct hasher *hasher)
{
    uint64_t settings[] = {bpe->ignore_merges, bpe->byte_fallback, bpe->unknown,
                           bpe->fuse_unknown && bpe->unknown != NO_TOKEN, bpe->merge_count};
    hasher_add(hasher, settings, sizeof settings);
    hasher_add(hasher, bpe->merges, bpe->merge_count * sizeof *bpe->merges);
    if (*bpe->inner_prefix || *bpe->last_suffix) {
        hasher_add(hasher, bpe->inner_prefix, sizeof bpe->inner_prefix);
        hasher_add(hasher, bpe->last_suffix, sizeof bpe->last_suffix);
    }
}

void bpe_free(struct bpe *bpe)
{
    free(bpe->merges);
    free(bpe->first_merge);
}

/* ---- The candidate merges: a min-heap of rank << 32 | position */

static void heap_push(struct bpe_scratch *scratch, uint64_t key)
{
    size_t at = scratch->heap_count++;
    for (; at > 0 && scratch->heap[(at - 1) / 2] > key; at = (at - 1) / 2)
        scratch->heap[at] = scratch->heap[(at - 1) / 2];
    scratch->heap[at] = key;
}

static uint64_t heap_pop(struct bpe_scratch *scratch)
{
    uint64_t *heap = scratch->heap;
    uint64_t lowest = heap[0];
    uint64_t last = heap[--scratch->heap_count];
    size_t at = 0;
    for (size_t child = 1; child < scratch->heap_count; at = child, child = 2 * at + 1) {
        child += child + 1 < scratch->heap_count && heap[child + 1] < heap[child];
        if (heap[child] >= last)
            break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return lowest;
}

/* ---- Encoding */

static const struct merge *find_merge(const struct bpe *bpe, uint32_t left, uint32_t right)
{
    uint32_t low = bpe->first_merge[left];
    uint32_t end = bpe->first_merge[left + 1];
    for (uint32_t high = end; low < high;) {
        uint32_t middle = low + (high - low) / 2;
        if (bpe->merges[middle].right < right)
            low = middle + 1;
        else
            high = middle;
    }
    return low < end && bpe->merges[low].right == right ? &bpe->merges[low] : NULL;
}

static void add_symbol(struct bpe_scratch *scratch, uint32_t id)
{
    uint32_t at = (uint32_t)scratch->symbol_count++;
    scratch->symbols[at] = (struct symbol){id, at ? at - 1 : NO_SYMBOL, NO_SYMBOL, NULL};
    if (at)
        scratch->symbols[at - 1].next = at;
}

static bool add_bytes(const struct bpe *bpe, struct span character, struct bpe_scratch *scratch)
{
    for (size_t i = 0; i < character.length; i++)
        if (bpe->byte_ids[(uint8_t)character.data[i]] == NO_TOKEN)
            return false;
    for (size_t i = 0; i < character.length; i++)
        add_symbol(scratch, bpe->byte_ids[(uint8_t)character.data[i]]);
    return true;
}

static uint32_t find_with_affixes(const struct bpe *bpe, const struct vocabulary *vocabulary,
                                  struct span piece, size_t start, size_t end)
{
    char spelling[2 * AFFIX_LIMIT_BYTES + 5];
    char *at = stpcpy(spelling, start > 0 ? bpe->inner_prefix : "");
    at = mempcpy(at, piece.data + start, end - start);
    at = stpcpy(at, end == piece.length ? bpe->last_suffix : "");
    return vocabulary_find_mergeable(vocabulary, (struct span){spelling, (size_t)(at - spelling)});
}

static void add_characters(const struct bpe *bpe, const struct vocabulary *vocabulary,
                           struct span piece, struct bpe_scratch *scratch)
{
    bool after_unknown = false, has_affixes = *bpe->inner_prefix || *bpe->last_suffix;
    for (size_t start = 0, end = 0; start < piece.length; start = end) {
        size_t character = (size_t)unicode_next(piece, &end);
        struct span spelling = span_part(piece, start, end);
        uint32_t id = has_affixes ? find_with_affixes(bpe, vocabulary, piece, start, end)
                      : character < COUNT_OF(bpe->character_ids)
                          ? bpe->character_ids[character]
                          : vocabulary_find_mergeable(vocabulary, spelling);
        bool unknown = id == NO_TOKEN && !add_bytes(bpe, spelling, scratch);
        if (unknown && !(after_unknown && bpe->fuse_unknown))
            id = bpe->unknown;
        if (id != NO_TOKEN)
            add_symbol(scratch, id);
        after_unknown = unknown;
    }
}

/* Looks up the merge of a symbol with its next, and makes it a candidate. */
static void propose(const struct bpe *bpe, struct bpe_scratch *scratch, uint32_t at)
{
    struct symbol *symbol = &scratch->symbols[at];
    symbol->merge = symbol->next == NO_SYMBOL
                        ? NULL
                        : find_merge(bpe, symbol->id, scratch->symbols[symbol->next].id);
    if (symbol->merge)
        heap_push(scratch, (uint64_t)symbol->merge->rank << 32 | at);
}

static void merge_symbols(const struct bpe *bpe, struct bpe_scratch *scratch)
{
    for (uint32_t at = 0; at < scratch->symbol_count; at++)
        propose(bpe, scratch, at);

    while (scratch->heap_count > 0) {
        uint64_t key = heap_pop(scratch);
        uint32_t at = (uint32_t)key;
        struct symbol *symbol = &scratch->symbols[at];
        if (!symbol->merge || symbol->merge->rank != key >> 32)
            continue; /* one of the pair has changed since */

        struct symbol *absorbed = &scratch->symbols[symbol->next];
        absorbed->merge = NULL;
        symbol->id = symbol->merge->result;
        symbol->next = absorbed->next;
        if (symbol->next != NO_SYMBOL)
            scratch->symbols[symbol->next].previous = at;
        propose(bpe, scratch, at);
        if (symbol->previous != NO_SYMBOL)
            propose(bpe, scratch, symbol->previous);
    }
}

void bpe_encode(const struct bpe *bpe, const struct vocabulary *vocabulary, struct span piece,
                struct bpe_scratch *scratch, struct token_list *out)
{
    uint32_t whole = bpe->ignore_merges ? vocabulary_find_mergeable(vocabulary, piece) : NO_TOKEN;
    if (whole != NO_TOKEN) {
        token_list_add(out, whole);
        return;
    }

    /* A byte is at most one symbol, and a merge takes one candidate and adds at most two. */
    scratch->symbols = array_reserve(scratch->symbols, &scratch->symbol_capacity, piece.length,
                                     sizeof *scratch->symbols);
    scratch->heap = array_reserve(scratch->heap, &scratch->heap_capacity, 2 * piece.length,
                                  sizeof *scratch->heap);
    scratch->symbol_count = 0;
    add_characters(bpe, vocabulary, piece, scratch);
    merge_symbols(bpe, scratch);
    for (size_t at = 0; at < scratch->symbol_count; at = scratch->symbols[at].next)
        token_list_add(out, scratch->symbols[at].id);
}

void bpe_scratch_free(struct bpe_scratch *scratch)
{
    free(scratch->symbols);
    free(scratch->heap);
}
