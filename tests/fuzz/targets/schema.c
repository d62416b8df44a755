/* schema.c - a `schema`, `regex` or `choice`, followed through the tokens that `walk` picks. */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/text/utf8.h"
#include "tests/fuzz/input.h"
#include "text/grammar/grammar.h"

#define MOST_STEPS 24
#define PATIENCE_US 600000000 /* libFuzzer's own limit comes first */

static const struct tokenizer *tiny_tokenizer(void)
{
    static struct tokenizer *tokenizer;
    if (!tokenizer) {
        char *folder = run_path("model");
        struct error err;
        require(tokenizer_load(folder, &tokenizer, &err));
        free(folder);
    }
    return tokenizer;
}

/* The first allowed token from `start` on and round again, or UINT32_MAX. */
static uint32_t pick_token(const struct grammar_cursor *cursor, uint32_t start)
{
    uint32_t count = tokenizer_count(tiny_tokenizer()), words = (count + 31) / 32;
    uint32_t *mask = memset(xcalloc(words, sizeof *mask), 0xff, words * sizeof *mask);
    require(grammar_narrow(cursor, PATIENCE_US, mask, words));
    uint32_t picked = UINT32_MAX;
    for (uint32_t i = 0; i < count && picked == UINT32_MAX; i++) {
        uint32_t token = (start + i) % count;
        if (mask[token / 32] >> token % 32 & 1)
            picked = token;
    }
    free(mask);
    return picked;
}

/* Numbers may be too large for jansson, and keys may hold NUL. */
static bool is_json(const struct buffer *text)
{
    json_error_t problem;
    json_t *value =
        json_loadb(buffer_text(text), text->length, JSON_DECODE_ANY | JSON_ALLOW_NUL, &problem);
    json_decref(value);
    return value || json_error_code(&problem) == json_error_numeric_overflow ||
           json_error_code(&problem) == json_error_null_byte_in_key;
}

static void walk(struct grammar *grammar, enum grammar_kind kind, struct span picks)
{
    struct grammar_cursor cursor = grammar_start(grammar);
    struct buffer output = {0};
    for (size_t i = 0; i < MIN(picks.length, MOST_STEPS); i++) {
        uint32_t token = pick_token(&cursor, (uint8_t)picks.data[i]);
        if (token == UINT32_MAX)
            break;
        size_t length;
        const char *bytes = tokenizer_bytes(tiny_tokenizer(), token, &length);
        grammar_advance(&cursor, bytes, length);
        buffer_append(&output, bytes, length);
        require(cursor.state);
        if (grammar_is_complete(&cursor))
            require(kind == GRAMMAR_SCHEMA ? is_json(&output)
                                           : utf8_is_valid(output.data, output.length));
    }
    buffer_free(&output);
    grammar_stop(&cursor);
}

static struct grammar_source read_source(const struct input *input)
{
    struct span regex = input_part(input, "regex");
    if (regex.data)
        return (struct grammar_source){.kind = GRAMMAR_REGEX,
                                       .value = json_bytes(regex.data, regex.length)};
    if (input_part(input, "choice").data)
        return (struct grammar_source){.kind = GRAMMAR_CHOICE,
                                       .value = input_json(input, "choice")};
    return (struct grammar_source){.kind = GRAMMAR_SCHEMA, .value = input_json(input, "schema")};
}

void fuzz(const struct input *input)
{
    struct grammar_source source = read_source(input);
    if (!source.value)
        return;
    /* A cache of its own, so that a finding needs no earlier input and a leak shows at once. */
    struct grammar_cache *cache = grammar_cache_new();
    struct error err = {0};
    struct grammar *grammar = grammar_get(cache, source, tiny_tokenizer(), true, &err);
    if (explained(grammar, &err))
        walk(grammar, source.kind, input_part(input, "walk"));
    grammar_release(grammar);
    grammar_cache_free(cache);
    json_decref(source.value);
}
