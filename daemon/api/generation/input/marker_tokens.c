#include "api/generation/input/marker_tokens.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

struct search {
    struct marker_tokens *found;
    const struct thinking_format *format;
    struct span open, close;
    struct grammar_cursor cursor; /* at the grammar's start, if there is one */
    size_t closing_bytes[MAX_MARKER_BYTES];
    bool has_whole_opening[MAX_MARKER_BYTES];
};

static void check_overrun(struct search *search, uint32_t token, size_t matched, struct span rest)
{
    for (size_t i = 0; i < search->format->gap && rest.length > 0 && *rest.data == '\n'; i++)
        rest = span_part(rest, 1, rest.length);
    if (search->cursor.grammar && !grammar_takes(&search->cursor, rest))
        token_list_add(&search->found->overrunning[matched], token);
}

static void try_closing(struct search *search, uint32_t token, struct span bytes)
{
    struct span close = search->close;
    size_t whole = bytes.length > close.length ? span_find(bytes, 0, close) : SIZE_MAX;
    if (whole != SIZE_MAX)
        check_overrun(search, token, 0, span_part(bytes, whole + close.length, bytes.length));
    for (size_t at = 0; at < close.length; at++) {
        if (close.data[at] != *bytes.data)
            continue;
        struct span left = span_part(close, at, close.length);
        if (span_starts_with(left, bytes) && bytes.length > search->closing_bytes[at]) {
            search->found->closing[at] = token;
            search->closing_bytes[at] = bytes.length;
        }
        if (at > 0 && span_starts_with(bytes, left))
            check_overrun(search, token, at, span_part(bytes, left.length, bytes.length));
    }
}

/* A marker, or a part of one, that has a token of its own is not spelled out in smaller ones. */
static void try_opening(struct search *search, uint32_t token, struct span bytes, bool is_special)
{
    for (size_t at = 0; at < search->open.length; at++) {
        if (search->open.data[at] != *bytes.data || search->has_whole_opening[at])
            continue;
        struct span left = span_part(search->open, at, search->open.length);
        if (!span_starts_with(left, bytes) && !span_starts_with(bytes, left))
            continue;
        search->has_whole_opening[at] = is_special || (at == 0 && bytes.length == left.length);
        if (search->has_whole_opening[at])
            search->found->opening[at].count = 0;
        token_list_add(&search->found->opening[at], token);
    }
}

struct marker_tokens *marker_tokens_new(const struct tokenizer *tokenizer,
                                        const struct reply_syntax *syntax, struct grammar *grammar)
{
    struct search search = {.found = xcalloc(1, sizeof *search.found),
                            .format = syntax->thinking,
                            .open = span_of(syntax->thinking->open),
                            .close = span_of(syntax->thinking->close)};
    memset(search.found->closing, 0xff, sizeof search.found->closing);
    if (grammar)
        search.cursor = grammar_start(grammar);
    for (uint32_t token = 0; token < tokenizer_count(tokenizer); token++) {
        struct span bytes;
        bytes.data = tokenizer_bytes(tokenizer, token, &bytes.length);
        bool is_special = tokenizer_is_special(tokenizer, token);
        if (bytes.length == 0 || (is_special && !reply_syntax_reads(syntax, bytes)))
            continue;
        if (*bytes.data == '\n')
            token_list_add(&search.found->newline_led, token);
        try_opening(&search, token, bytes, is_special);
        try_closing(&search, token, bytes);
    }
    grammar_stop(&search.cursor);
    return search.found;
}

void marker_tokens_free(struct marker_tokens *tokens)
{
    if (!tokens)
        return;
    for (size_t i = 0; i < MAX_MARKER_BYTES; i++) {
        token_list_free(&tokens->opening[i]);
        token_list_free(&tokens->overrunning[i]);
    }
    token_list_free(&tokens->newline_led);
    free(tokens);
}
