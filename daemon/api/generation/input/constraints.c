#include "api/generation/input/constraints.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

/* How long a step waits for a mask. All masks are started when the last step ends, so these waits
 * overlap with each other and with the forward pass. */
#define PATIENCE_US 2000

/* ---- Preparing */

static void allow_free_text(struct constraints *out, const struct generation_request *request)
{
    out->has_free_text = true;
    out->skips_specials = request->skip_special_tokens;
    out->marker = json_string_value(json_field(request->grammar.value, "marker"));
    for (uint32_t id = 0; id < tokenizer_count(out->tokenizer); id++)
        if (tokenizer_is_special(out->tokenizer, id))
            token_list_add(&out->specials, id);
}

static bool get_grammar(struct constraints *out, const struct generation_request *request,
                        struct grammar_cache *cache, struct error *err)
{
    const char *field = request->grammar_field;
    if (request->grammar.kind == GRAMMAR_MARKED)
        allow_free_text(out, request);
    if (!out->has_free_text && (request->ignore_eos || request->min_tokens > 0)) {
        const char *other = request->ignore_eos ? "ignore_eos" : "min_tokens";
        return fail_field(err, other,
                          "%s can't be used with %s, which decides where the output ends", other,
                          field);
    }
    if (!out->has_free_text && out->stop_tokens->count == 0)
        return fail_field(err, field,
                          "%s needs an end token, and the model names none; "
                          "give one in stop_token_ids",
                          field);
    out->grammar = grammar_get(cache, request->grammar, out->tokenizer,
                               !generation_request_continues_text(request), err);
    return out->grammar || fail_field(err, field, "%s: %s", field, err->message);
}

/* As in vLLM, a word is banned as it is spelled alone and, if that takes no more tokens, as it is
 * after a space. */
static bool add_bad_word(struct constraints *out, const char *word, struct error *err)
{
    struct token_list *alone = &out->bad_words[out->bad_word_count++], *spaced = alone + 1;
    char *text = xasprintf(" %s", word + strspn(word, " "));
    bool ok = tokenizer_encode(out->tokenizer, text + 1, strlen(text + 1), false, alone, err) &&
              tokenizer_encode(out->tokenizer, text, strlen(text), false, spaced, err);
    free(text);
    if (ok && spaced->count == alone->count)
        out->bad_word_count++;
    else
        token_list_free(spaced);
    return ok;
}

static bool read_bad_words(struct constraints *out, const json_t *words, struct error *err)
{
    size_t count = json_array_size(words);
    if (!json_is_array(words) || count > MAX_BAD_WORDS)
        return fail_field(err, "bad_words", "bad_words must be an array of at most %d strings",
                          MAX_BAD_WORDS);
    out->bad_words = xcalloc(2 * count + 1, sizeof *out->bad_words);
    for (size_t i = 0; i < count; i++) {
        const json_t *word = json_array_get(words, i);
        size_t length = json_string_length(word);
        if (length == 0 || length > MAX_BAD_WORD_BYTES || strlen(json_string_value(word)) != length)
            return fail_field(err, "bad_words", "bad_words[%zu] must be text of 1 to %d bytes", i,
                              MAX_BAD_WORD_BYTES);
        if (!add_bad_word(out, json_string_value(word), err))
            return false;
    }
    return true;
}

bool constraints_prepare(struct constraints *out, const struct generation_request *request,
                         const struct served_model *model, const struct token_list *stop_tokens,
                         struct grammar_cache *cache, struct error *err)
{
    *out = (struct constraints){.tokenizer = model->text.tokenizer, .stop_tokens = stop_tokens};
    if (json_array_size(request->bad_words) > 0 &&
        !served_model_check_tokenizer(model, "bad_words", err))
        return false;
    if (request->bad_words && !read_bad_words(out, request->bad_words, err))
        return false;
    return request->grammar.kind == GRAMMAR_NONE ||
           (served_model_check_tokenizer(model, request->grammar_field, err) &&
            get_grammar(out, request, cache, err));
}

void constraints_free(struct constraints *constraints)
{
    grammar_release(constraints->grammar);
    token_list_free(&constraints->specials);
    for (size_t i = 0; i < constraints->bad_word_count; i++)
        token_list_free(&constraints->bad_words[i]);
    free(constraints->bad_words);
}

/* ---- One choice, on the engine's thread */

struct follower {
    struct constraint constraint; /* first, so that a pointer to it can be cast to this struct */
    const struct constraints *shared;
    struct grammar_cursor cursor;
    struct token_list output;
    struct token_list allowed_specials; /* for narrow_mask */
    bool gave_up;
};

static bool is_hidden(const struct constraints *shared, uint32_t token, const char *bytes)
{
    return shared->skips_specials && tokenizer_is_special(shared->tokenizer, token) &&
           strcmp(bytes, shared->marker) != 0;
}

static void accept_token(struct constraint *constraint, uint32_t token)
{
    struct follower *follower = (struct follower *)constraint;
    if (follower->shared->bad_word_count > 0)
        token_list_add(&follower->output, token);
    if (follower->shared->grammar) {
        size_t length;
        const char *bytes = tokenizer_bytes(follower->shared->tokenizer, token, &length);
        if (!is_hidden(follower->shared, token, bytes))
            grammar_advance(&follower->cursor, bytes, length);
    }
}

static void set_allowed(uint32_t *mask, uint32_t words, uint32_t token, bool allowed)
{
    if (token / 32 < words)
        mask[token / 32] = (mask[token / 32] & ~(1U << token % 32)) | (uint32_t)allowed
                                                                          << token % 32;
}

/* Whether the output ends with all of the word but its last token. */
static bool is_about_to_say(const struct token_list *output, const struct token_list *word)
{
    if (word->count == 0 || word->count - 1 > output->count)
        return false;
    size_t before = word->count - 1;
    return before == 0 ||
           memcmp(output->ids + output->count - before, word->ids, before * sizeof *word->ids) == 0;
}

static bool narrow_by_grammar(struct follower *follower, uint32_t *mask, uint32_t words)
{
    const struct constraints *shared = follower->shared;
    struct token_list *specials = &follower->allowed_specials;
    bool may_end = grammar_is_complete(&follower->cursor);
    specials->count = 0;
    for (size_t i = 0; i < shared->specials.count && may_end; i++) {
        uint32_t token = shared->specials.ids[i];
        if (token / 32 < words && mask[token / 32] >> token % 32 & 1)
            token_list_add(specials, token);
    }
    if (!grammar_narrow(&follower->cursor, PATIENCE_US, mask, words))
        return false;
    follower->gave_up = grammar_gave_up(&follower->cursor);
    for (size_t i = 0; i < specials->count && !follower->gave_up; i++)
        set_allowed(mask, words, specials->ids[i], true);
    for (size_t i = 0; i < shared->stop_tokens->count && !follower->gave_up; i++)
        if (!may_end || !shared->has_free_text)
            set_allowed(mask, words, shared->stop_tokens->ids[i], may_end);
    return true;
}

static bool narrow_mask(struct constraint *constraint, uint32_t *mask, uint32_t words)
{
    struct follower *follower = (struct follower *)constraint;
    const struct constraints *shared = follower->shared;
    if (shared->grammar && !narrow_by_grammar(follower, mask, words))
        return false;
    for (size_t i = 0; i < shared->bad_word_count; i++) {
        const struct token_list *word = &shared->bad_words[i];
        if (is_about_to_say(&follower->output, word))
            set_allowed(mask, words, word->ids[word->count - 1], false);
    }
    return true;
}

struct constraint *constraint_new(const struct constraints *constraints)
{
    if (!constraints->grammar && constraints->bad_word_count == 0)
        return NULL;
    struct follower *follower = xmalloc(sizeof *follower);
    *follower = (struct follower){.constraint = {accept_token, narrow_mask}, .shared = constraints};
    if (constraints->grammar)
        follower->cursor = grammar_start(constraints->grammar);
    return &follower->constraint;
}

struct error constraint_explain(const struct constraint *constraint,
                                const struct generation_request *request, struct error failure)
{
    const struct follower *follower = (const struct follower *)constraint;
    const char *field = request->grammar_field;
    if (follower && follower->gave_up)
        error_set(&failure, ERR_INVALID, field,
                  "%s is too ambiguous: finding the tokens that may come next passed the limit on "
                  "work. Avoid repeats and alternatives that can match the same text",
                  field);
    return failure;
}

void constraint_free(struct constraint *constraint)
{
    struct follower *follower = (struct follower *)constraint;
    if (!follower)
        return;
    grammar_stop(&follower->cursor);
    token_list_free(&follower->output);
    token_list_free(&follower->allowed_specials);
    free(follower);
}
