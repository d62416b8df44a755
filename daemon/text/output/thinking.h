/* thinking.h - how each family marks its reasoning, and where an output stands among the marks.
 *
 * The parser of a reply and the constraint on its tokens each follow the output with one of these,
 * so they agree on which bytes are reasoning.
 *
 * A reply's first block may open anywhere before its first call. Another may open only directly
 * after a block, so that an answer can speak of the markers.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "text/chat/chat.h"
#include "text/span.h"

/* For --reasoning-parser, with vLLM's names. */
#define THINKING_FORMAT_NAMES "auto|none|qwen3|deepseek_r1|mistral|gemma4|openai_gptoss|granite"

#define MAX_MARKER_BYTES 48

struct thinking_format {
    const char *clue; /* what a template that teaches it holds; NULL if only a name chooses it */
    const char *open, *reopen;
    const char *close;           /* its first byte occurs only once in it */
    bool trims;                  /* newlines at the ends of a block are layout */
    uint8_t gap;                 /* so are up to this many after it */
    bool has_channels;           /* the rest of the reply is as channels.h reads it */
    const char *const *specials; /* the markers' parts that may be special tokens; ends with NULL */
};

/* The format that `named` counts to in THINKING_FORMAT_NAMES, or NULL. For "auto" it is the one
 * that the template teaches. The chat may be NULL. */
const struct thinking_format *thinking_format_choose(uint32_t named, const struct chat *chat);

enum thinking_place {
    THINKING_PAST, /* the rest is not reasoning */
    THINKING_BEFORE,
    THINKING_INSIDE,
    THINKING_JUST_AFTER,
};

/* It owns no memory. A zeroed struct takes everything for text. */
struct thinking {
    const struct thinking_format *format;
    const char *call_marker; /* or NULL */
    bool bound;              /* a grammar gives the answer, so a block can only come first */
    enum thinking_place place;
    uint32_t tokens; /* inside blocks so far, without those of the markers */

    /* The rest is private. */
    uint8_t matched; /* bytes of the marker that the place waits for */
    uint8_t call_matched;
    uint8_t gap_left;
    uint32_t doubtful_tokens; /* that may be the start of `close` */
};

/* Sets the place from the end of the prompt and the text of the message that the reply continues,
 * which is empty for a new one. */
void thinking_begin(struct thinking *thinking, struct span prompt_end, struct span continued);

struct thinking_step {
    /* Earlier bytes that were held and are no marker after all. They belong to the place that the
     * output was in, and come before this byte. */
    struct span released;
    enum {
        BYTE_TEXT,
        BYTE_THOUGHT,
        BYTE_GAP,
        BYTE_HELD,
        BYTE_OPENS,
        BYTE_CLOSES,
    } role;
};

struct thinking_step thinking_advance(struct thinking *thinking, char byte);

/* The bytes that are held now. */
struct span thinking_held(const struct thinking *thinking);

/* Advances by a token's bytes, and counts it. */
void thinking_add_token(struct thinking *thinking, struct span bytes);

/* The tokens inside blocks, with those that may yet turn out to be a marker's. */
uint32_t thinking_spent_tokens(const struct thinking *thinking);

/* How many more newlines would be taken for layout here. */
size_t thinking_gap_left(const struct thinking *thinking);
