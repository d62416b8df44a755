/* token_index.h - a vocabulary arranged for finding all the tokens that a state allows.
 *
 * Tokens lie in tries, so that one refused byte rules out every token that starts that way. Inside
 * a JSON string hardly any is refused, so the short tokens of plain text, which are nearly all,
 * have a trie of their own and ready-made masks by length that stand in for it.
 */
#pragma once

#include "text/grammar/automaton/automaton.h"
#include "text/tokenizer/tokenizer.h"

struct token_index;

/* It does not need the tokenizer afterwards. Special tokens are left out. */
struct token_index *token_index_new(const struct tokenizer *tokenizer);
void token_index_free(struct token_index *index);

/* The size of a mask. */
uint32_t token_index_words(const struct token_index *index);

/* Sets the bit of each token whose bytes can all come next, in a mask that starts clear. False,
 * with some tokens missed, when that is too much work. */
bool token_index_find(const struct token_index *index, struct automaton *automaton,
                      struct state *state, uint32_t *mask);
