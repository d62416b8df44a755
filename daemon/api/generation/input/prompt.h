/* prompt.h - from a request's input to tokens, in any dialect.
 *
 * All of it can take long or read files, so call it off the event loop.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "api/generation/served_model.h"
#include "base/buffer.h"
#include "base/error.h"
#include "base/json/json.h"
#include "base/size.h"
#include "text/tokenizer/tokenizer.h"

#define MAX_PROMPT_BYTES (8 * MIB)
#define MAX_SPELLED_TOKENS (1U << 18)

/* Holds either prompts or messages. The JSON is owned. */
struct prompt_input {
    const char *field;     /* what the dialect calls it, for errors */
    json_t *prompts;       /* an array; each item is a string or an array of token ids */
    json_t *seconds;       /* or NULL; a string for each of `prompts`, to make a pair with it */
    json_t *conversations; /* or NULL; several in place of `messages`, and of `prompts` */

    json_t *messages; /* these five as in struct chat_input */
    json_t *tools;
    json_t *variables;
    bool add_generation_prompt;
    bool continue_final_message;
    bool needs_tools; /* the model is to choose among them, so the template has to show them */

    bool marks_images; /* "![](URL)" is an image to a base with a tower, as in LoRAX */
    bool add_special_tokens;
    const char *truncate_field; /* the dialect's name for `truncate` */
    uint32_t truncate; /* keep this many tokens, with all that the tokenizer adds; 0 for all */
    bool keep_start;   /* the first ones rather than the last */
};

size_t prompt_input_count(const struct prompt_input *input);

/* Sets the template's variables that the request left out, or gave as null or "auto". The defaults
 * may be NULL. */
void prompt_input_add_defaults(struct prompt_input *input, const json_t *defaults);
void prompt_input_free(struct prompt_input *input);

struct prompt {
    struct token_list tokens;
    const json_t *text; /* the input's string, if the tokens are all of it; else NULL */
};

/* Free `out->tokens` after a failure as well. */
bool prompt_encode(const struct prompt_input *input, size_t index, const struct served_model *model,
                   struct prompt *out, struct error *err);

/* Appends an array of ids, each below `vocab`. */
bool token_ids_read(const json_t *array, const char *field, uint32_t vocab, struct token_list *out,
                    struct error *err);
json_t *token_ids_json(const struct token_list *list);

/* For a reply that spells out each token, which takes hundreds of bytes for each. */
bool token_ids_check_spellable(const struct token_list *list, const char *field, struct error *err);

/* Fails, blaming the field, for a model that has none. */
bool served_model_check_tokenizer(const struct served_model *model, const char *field,
                                  struct error *err);
