/* grammar.h - which tokens may come next, for output that has to follow a schema or a pattern.
 *
 * A grammar is compiled once for each source and tokenizer, and shared by the requests that use it.
 * It keeps the mask of every state that they reach, so a mask is worked out once, on the cache's
 * threads, and is a lookup ever after.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/json/json.h"
#include "base/size.h"
#include "text/span.h"
#include "text/tokenizer/tokenizer.h"

#define MAX_GRAMMAR_BYTES MIB

enum grammar_kind {
    GRAMMAR_NONE,
    GRAMMAR_SCHEMA, /* a JSON schema */
    GRAMMAR_REGEX,  /* a string */
    GRAMMAR_CHOICE, /* an array of strings */

    /* {open, separator, close, several, items: [{name, before, schema, after}]}: between the texts
     * `open` and `close`, one item, or any number from one if `several`. Both kinds of items may
     * have a `notation` for the schemas, and a regex `middle` for what follows `before`.
     * The regex `lead` comes before `open`. With the schema `answer`, the text may instead be such
     * a value, after the regex `answer_lead`. */
    GRAMMAR_LIST,

    /* {marker, closer, filler, opening, items, other}: free text, in which `marker` is followed by
     * items. Each starts with a text that matches the regex `opening`. Between them may be `closer`
     * and bytes of `filler`. With an empty marker, items can only start the text, and an object
     * there that is no item must satisfy the schema `other`. With `each_marked`, every item needs
     * the marker. An `other_marker` counts as the marker, and shares only its first byte. */
    GRAMMAR_MARKED,
};

struct grammar_source {
    enum grammar_kind kind;
    json_t *value;
    const char *lead; /* a regex for what comes first; or NULL */
};

struct grammar_cache;
struct grammar;

struct grammar_cache *grammar_cache_new(void);

/* Every grammar must have been released. NULL is allowed. */
void grammar_cache_free(struct grammar_cache *cache);

/* Compiles it unless the cache has it, so call it off the event loop. `starts_text` says that the
 * output is not joined to a prompt. NULL with ERR_INVALID for what can't be enforced. */
struct grammar *grammar_get(struct grammar_cache *cache, struct grammar_source source,
                            const struct tokenizer *tokenizer, bool starts_text, struct error *err);

/* NULL is allowed. */
void grammar_release(struct grammar *grammar);

/* Whether the first token may have an extra space, for the detokenizer to drop. */
bool grammar_allows_padding(const struct grammar *grammar);

/* One output's place in a grammar, which must outlive it. The fields are private. */
struct grammar_cursor {
    struct grammar *grammar;
    struct atlas *atlas;
    struct state *state; /* NULL once the output has left the grammar */
    int64_t moved_us;
    struct buffer output; /* kept only if the grammar has sets */
};

struct grammar_cursor grammar_start(struct grammar *grammar);

/* A zeroed cursor is allowed. */
void grammar_stop(struct grammar_cursor *cursor);

/* Takes a token's bytes, and has the next mask worked out if it is not known. */
void grammar_advance(struct grammar_cursor *cursor, const char *bytes, size_t length);

/* Whether the bytes may come next. This is how to ask about a special token. */
bool grammar_takes(struct grammar_cursor *cursor, struct span bytes);

/* Whether the output may end here. */
bool grammar_is_complete(const struct grammar_cursor *cursor);

/* Clears the bits of the tokens that can't come next, special ones included. False, with the mask
 * untouched, if that is still unknown `patience_us` after the cursor moved. */
bool grammar_narrow(const struct grammar_cursor *cursor, int64_t patience_us, uint32_t *mask,
                    uint32_t words);

/* Once grammar_narrow has answered, for a cursor that took only tokens which it allowed: whether it
 * cleared every bit because the mask is too much work or memory to find. */
bool grammar_gave_up(const struct grammar_cursor *cursor);
