#include "api/generation/input/constraints.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

/* How long a step waits for a mask. All masks are started when the last step ends, so these waits
 * overlap with each other and with the forward pass. */
#define PATIENCE_US 2000

/* ---- Preparing */

static struct span bytes_of(const struct constraints *constraints, uint32_t token)
{
    struct span bytes;
    bytes.data = tokenizer_bytes(constraints->tokenizer, token, &bytes.length);
    return bytes;
}

static void list_specials(struct constraints *out)
{
    const struct reply_syntax *syntax = out->syntax;
    const struct tool_format *tools = syntax->tools.format;
    bool in_grammar =
        (tools && tools->specials) || (syntax->thinking && syntax->thinking->has_channels);
    for (uint32_t id = 0;
         (in_grammar || out->has_free_text) && id < tokenizer_count(out->tokenizer); id++) {
        if (!tokenizer_is_special(out->tokenizer, id))
            continue;
        if (in_grammar && reply_syntax_reads(syntax, bytes_of(out, id)))
            token_list_add(&out->syntax_specials, id);
        else if (out->has_free_text)
            token_list_add(&out->specials, id);
    }
}

static bool get_grammar(struct constraints *out, const struct generation_request *request,
                        struct grammar_cache *cache, struct error *err)
{
    const char *field = request->grammar_field;
    out->has_free_text = request->grammar.kind == GRAMMAR_MARKED;
    list_specials(out);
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
    bool starts_text = !generation_request_continues_text(request) && !out->syntax->thinking;
    out->grammar = grammar_get(cache, request->grammar, out->tokenizer, starts_text, err);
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
                         const struct served_model *model, const struct reply_syntax *syntax,
                         const struct token_list *stop_tokens, struct grammar_cache *cache,
                         struct error *err)
{
    *out = (struct constraints){
        .tokenizer = model->text.tokenizer,
        .stop_tokens = stop_tokens,
        .syntax = syntax,
        .skips_specials = request->skip_special_tokens,
        .reasoning_budget = request->limits_reasoning ? request->reasoning_budget : UINT32_MAX,
        .min_tokens = request->min_tokens,
        .has_allowed_tokens = request->allowed_token_ids != NULL,
    };
    if (json_array_size(request->bad_words) > 0 &&
        !served_model_check_tokenizer(model, "bad_words", err))
        return false;
    if (request->bad_words && !read_bad_words(out, request->bad_words, err))
        return false;
    if (request->grammar.kind &&
        !(served_model_check_tokenizer(model, request->grammar_field, err) &&
          get_grammar(out, request, cache, err)))
        return false;
    if (syntax->thinking && (out->grammar || request->limits_reasoning))
        out->markers = marker_tokens_new(out->tokenizer, syntax, out->grammar);
    return true;
}

void constraints_free(struct constraints *constraints)
{
    grammar_release(constraints->grammar);
    token_list_free(&constraints->specials);
    token_list_free(&constraints->syntax_specials);
    marker_tokens_free(constraints->markers);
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
    struct thinking thinking;
    struct token_list spared; /* for narrow_mask: tokens that the grammar's mask must not remove */
    uint32_t generated;
    bool gave_up;
    bool left_nothing; /* in its last mask */
};

/* The grammar sees a marker that may open a block, since it may yet turn out to be text. It starts
 * afresh when the block closes. */
static void follow_grammar(struct follower *follower, struct span bytes)
{
    struct thinking thinking = follower->thinking;
    size_t from = 0;
    for (size_t i = 0; i < bytes.length && thinking.place != THINKING_PAST; i++) {
        struct thinking_step step = thinking_advance(&thinking, bytes.data[i]);
        if (step.role == BYTE_CLOSES) {
            grammar_stop(&follower->cursor);
            follower->cursor = grammar_start(follower->shared->grammar);
        }
        if (step.role == BYTE_CLOSES || step.role == BYTE_GAP)
            from = i + 1;
    }
    if (thinking.place != THINKING_INSIDE)
        grammar_advance(&follower->cursor, bytes.data + from, bytes.length - from);
}

static void accept_token(struct constraint *constraint, uint32_t token)
{
    struct follower *follower = (struct follower *)constraint;
    const struct constraints *shared = follower->shared;
    follower->generated++;
    if (shared->bad_word_count > 0)
        token_list_add(&follower->output, token);
    struct span bytes = bytes_of(shared, token);
    if (shared->skips_specials && tokenizer_is_special(shared->tokenizer, token) &&
        !reply_syntax_reads(shared->syntax, bytes))
        bytes = span_of("");
    if (shared->grammar)
        follow_grammar(follower, bytes);
    thinking_add_token(&follower->thinking, bytes);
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

static void set_all_allowed(uint32_t *mask, uint32_t words, const struct token_list *tokens,
                            bool allowed)
{
    for (size_t i = 0; i < tokens->count; i++)
        set_allowed(mask, words, tokens->ids[i], allowed);
}

static void spare(struct follower *follower, const uint32_t *mask, uint32_t words, uint32_t token)
{
    if (token / 32 < words && mask[token / 32] >> token % 32 & 1)
        token_list_add(&follower->spared, token);
}

/* Where a grammar gives the answer, the model may still open a block first, and end it with the
 * usual newlines. True if it is in the middle of that marker. */
static bool spare_markers(struct follower *follower, uint32_t *mask, uint32_t words)
{
    const struct constraints *shared = follower->shared;
    const struct thinking *thinking = &follower->thinking;
    size_t matched = thinking_held(thinking).length, gap = thinking_gap_left(thinking);
    if (!shared->markers || !thinking->bound)
        return false;
    for (size_t i = 0; gap > 0 && i < shared->markers->newline_led.count; i++) {
        uint32_t token = shared->markers->newline_led.ids[i];
        struct span bytes = bytes_of(shared, token);
        if (bytes.length <= gap && bytes.data[bytes.length - 1] == '\n')
            spare(follower, mask, words, token);
        set_allowed(mask, words, token, false);
    }
    if (thinking->place != THINKING_BEFORE)
        return false;
    const struct token_list *opening = &shared->markers->opening[matched];
    for (size_t i = 0; i < opening->count; i++)
        spare(follower, mask, words, opening->ids[i]);
    return matched > 0;
}

static bool narrow_by_grammar(struct follower *follower, uint32_t *mask, uint32_t words)
{
    const struct constraints *shared = follower->shared;
    bool may_end = grammar_is_complete(&follower->cursor);
    follower->spared.count = 0;
    for (size_t i = 0; i < shared->specials.count && may_end; i++)
        spare(follower, mask, words, shared->specials.ids[i]);
    for (size_t i = 0; i < shared->syntax_specials.count; i++)
        if (grammar_takes(&follower->cursor, bytes_of(shared, shared->syntax_specials.ids[i])))
            spare(follower, mask, words, shared->syntax_specials.ids[i]);
    bool opens_block = spare_markers(follower, mask, words);
    if (!grammar_narrow(&follower->cursor, PATIENCE_US, mask, words))
        return false;
    follower->gave_up = grammar_gave_up(&follower->cursor) && !opens_block;
    if (follower->gave_up)
        return true;
    set_all_allowed(mask, words, &follower->spared, true);
    if (!may_end || !shared->has_free_text)
        set_all_allowed(mask, words, shared->stop_tokens, may_end);
    return true;
}

/* Leaves only the next token of the closing marker. False if the vocabulary has none. */
static bool force_close(const struct follower *follower, uint32_t *mask, uint32_t words)
{
    uint32_t token = follower->shared->markers->closing[thinking_held(&follower->thinking).length];
    if (token / 32 >= words)
        return false;
    memset(mask, 0, words * sizeof *mask);
    set_allowed(mask, words, token, true);
    return true;
}

static bool is_empty(const uint32_t *mask, uint32_t words)
{
    for (uint32_t i = 0; i < words; i++)
        if (mask[i])
            return false;
    return true;
}

static bool narrow_mask(struct constraint *constraint, uint32_t *mask, uint32_t words)
{
    struct follower *follower = (struct follower *)constraint;
    const struct constraints *shared = follower->shared;
    const struct thinking *thinking = &follower->thinking;
    bool thinks = shared->markers && thinking->place == THINKING_INSIDE;
    follower->left_nothing = false;
    if (thinks && thinking_spent_tokens(thinking) >= shared->reasoning_budget &&
        force_close(follower, mask, words))
        return true;
    if (thinks && thinking->bound) /* The answer is still to come. */
        set_all_allowed(mask, words, shared->stop_tokens, false);
    if (!thinks && shared->grammar && !narrow_by_grammar(follower, mask, words))
        return false;
    if (shared->markers && thinking->place != THINKING_PAST) {
        size_t matched = thinks ? thinking_held(thinking).length : 0;
        set_all_allowed(mask, words, &shared->markers->overrunning[0], false);
        set_all_allowed(mask, words, &shared->markers->overrunning[matched], false);
    }
    for (size_t i = 0; i < shared->bad_word_count; i++) {
        const struct token_list *word = &shared->bad_words[i];
        if (is_about_to_say(&follower->output, word))
            set_allowed(mask, words, word->ids[word->count - 1], false);
    }
    if (follower->generated < shared->min_tokens) /* as the engine does, so that the mask tells */
        set_all_allowed(mask, words, shared->stop_tokens, false);
    follower->left_nothing = is_empty(mask, words);
    return true;
}

struct constraint *constraint_new(const struct constraints *constraints, struct thinking start)
{
    if (!constraints->grammar && !constraints->markers && constraints->bad_word_count == 0 &&
        !(constraints->has_allowed_tokens && constraints->min_tokens > 0))
        return NULL;
    struct follower *follower = xmalloc(sizeof *follower);
    *follower = (struct follower){
        .constraint = {accept_token, narrow_mask, .may_be_late = constraints->grammar != NULL},
        .shared = constraints,
        .thinking = start,
    };
    if (constraints->grammar)
        follower->cursor = grammar_start(constraints->grammar);
    return &follower->constraint;
}

static void explain_dead_end(const struct follower *follower,
                             const struct generation_request *request, struct error *err)
{
    const struct constraints *shared = follower->shared;
    const char *fields[] = {
        shared->has_allowed_tokens ? "allowed_token_ids" : NULL,
        shared->bad_word_count > 0 ? "bad_words" : NULL,
        follower->generated < shared->min_tokens ? "min_tokens" : NULL,
        shared->grammar ? request->grammar_field : NULL,
    };
    const char *first = "";
    struct buffer names = {0};
    for (size_t i = 0; i < COUNT_OF(fields); i++) {
        if (!fields[i])
            continue;
        buffer_printf(&names, "%s%s", *first ? " and " : "", fields[i]);
        first = *first ? first : fields[i];
    }
    error_set(err, ERR_INVALID, first, "no token is left for output token %u under %s",
              follower->generated + 1, buffer_text(&names));
    buffer_free(&names);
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
    else if (follower && follower->left_nothing && failure.code == ERR_INTERNAL)
        explain_dead_end(follower, request, &failure);
    return failure;
}

void constraint_free(struct constraint *constraint)
{
    struct follower *follower = (struct follower *)constraint;
    if (!follower)
        return;
    grammar_stop(&follower->cursor);
    token_list_free(&follower->output);
    token_list_free(&follower->spared);
    free(follower);
}
