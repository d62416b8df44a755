/* marker_tokens.h - the tokens that spell the markers of reasoning, which may take one or several.
 *
 * Each array is indexed by how many bytes of its marker the output ends with.
 */
#pragma once

#include "text/grammar/grammar.h"
#include "text/output/reply_parser.h"

struct marker_tokens {
    struct token_list opening[MAX_MARKER_BYTES]; /* that go on with the opening marker */
    uint32_t closing[MAX_MARKER_BYTES]; /* the longest that goes on with the other; or UINT32_MAX */

    /* Those that end the block, and go on with bytes that the grammar does not start with. */
    struct token_list overrunning[MAX_MARKER_BYTES];
    struct token_list newline_led; /* that start with a newline */
};

/* It reads the whole vocabulary. The syntax must have reasoning. The grammar may be NULL. */
struct marker_tokens *marker_tokens_new(const struct tokenizer *tokenizer,
                                        const struct reply_syntax *syntax, struct grammar *grammar);

/* NULL is allowed. */
void marker_tokens_free(struct marker_tokens *tokens);
