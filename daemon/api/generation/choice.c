#include "api/generation/choice.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/output/stop.h"
#include "text/tokenizer/config.h"
#include "text/unicode.h"

/* Enough for a marker of one token a byte, and the blanks after it. */
#define PROMPT_END_TOKENS 64

static uint32_t count_characters(const struct buffer *text)
{
    return (uint32_t)unicode_count(span_of_buffer(text));
}

static struct choice_token *append_token(struct choice *choice, uint32_t id)
{
    choice->tokens = array_reserve(choice->tokens, &choice->token_capacity, choice->token_count + 1,
                                   sizeof *choice->tokens);
    struct choice_token *token = &choice->tokens[choice->token_count++];
    *token = (struct choice_token){
        .id = id, .logprob = NAN, .offset = choice->characters, .first_byte = choice->text.length};
    return token;
}

static void score(struct choice *choice, struct choice_token *token,
                  const struct request_token *scores)
{
    token->logprob = scores->chosen.logprob;
    /* Sampling may have left fewer candidates than were asked for. */
    token->top_count = 0;
    while (token->top_count < scores->top_count && scores->top[token->top_count].token != NO_TOKEN)
        token->top_count++;
    token->first_top = choice->top_count;
    if (token->top_count == 0)
        return;
    choice->top_count += token->top_count;
    choice->tops =
        array_reserve(choice->tops, &choice->top_capacity, choice->top_count, sizeof *choice->tops);
    memcpy(choice->tops + token->first_top, scores->top, token->top_count * sizeof *scores->top);
}

/* ---- The echoed prompt */

/* The tokenizer may have added tokens, such as BOS, that the client's text does not spell. */
static bool was_added(const struct prompt *prompt, const struct tokenizer *tokenizer, uint32_t id,
                      size_t at_byte)
{
    if (!prompt->text || !tokenizer_is_special(tokenizer, id))
        return false;
    size_t length, text_length = json_string_length(prompt->text);
    const char *bytes = tokenizer_bytes(tokenizer, id, &length);
    return at_byte + length > text_length ||
           memcmp(json_string_value(prompt->text) + at_byte, bytes, length) != 0;
}

static void echo_prompt(struct choice *choice, const struct tokenizer *tokenizer)
{
    const struct prompt *prompt = choice->prompt;
    struct detokenizer detokenizer = detokenizer_start(tokenizer, (struct detokenizer_options){0});
    struct buffer part = {0};
    for (size_t i = 0; i < prompt->tokens.count; i++) {
        uint32_t id = prompt->tokens.ids[i];
        if (choice->request->logprobs)
            append_token(choice, id);
        if (!tokenizer || was_added(prompt, tokenizer, id, choice->text.length))
            continue;
        buffer_truncate(&part, 0);
        detokenizer_add(&detokenizer, id, &part);
        choice->characters += count_characters(&part);
        buffer_append(&choice->text, buffer_text(&part), part.length);
    }
    buffer_free(&part);
    detokenizer_flush(&detokenizer, &choice->text);
    if (prompt->text) {
        /* Decoding the tokens need not give the client's text back, so that text is used. */
        buffer_truncate(&choice->text, 0);
        buffer_append(&choice->text, json_string_value(prompt->text),
                      json_string_length(prompt->text));
    }
    choice->characters = count_characters(&choice->text);
    choice->echoed_tokens = choice->token_count;
}

void choice_score_prompt(struct choice *choice, const struct request_token *token)
{
    const struct generation_request *request = choice->request;
    struct request_token scores = *token;
    if (choice->echoed_tokens > 0) {
        scores.top_count = MIN(token->top_count, request->top_logprobs);
        score(choice, &choice->tokens[token->index], &scores);
    }
    if (choice->prompt_scores) {
        scores.top_count = MIN(token->top_count, request->prompt_top_logprobs);
        score(choice, &choice->prompt_scores[token->index], &scores);
    }
}

/* ---- The output */

/* A template may open the block of reasoning itself, or close it so that the model does not think.
 */
static struct thinking thinking_after_prompt(const struct choice *choice,
                                             const struct tokenizer *tokenizer)
{
    if (!choice->syntax->thinking)
        return (struct thinking){0};
    const struct prompt_input *input = &choice->request->input;
    const struct token_list *tokens = &choice->prompt->tokens;
    size_t count = MIN(tokens->count, PROMPT_END_TOKENS);
    struct buffer end = {0};
    detokenize(tokenizer, tokens->ids + tokens->count - count, count,
               (struct detokenizer_options){0}, &end);
    const json_t *last = json_array_get(input->messages, json_array_size(input->messages) - 1);
    struct thinking start = reply_syntax_start(
        choice->syntax, span_of_buffer(&end),
        input->continue_final_message ? span_of_json(json_field(last, "content")) : span_of(""));
    buffer_free(&end);
    return start;
}

void choice_start(struct choice *choice, const struct tokenizer *tokenizer,
                  const struct constraints *constraints, const struct reply_syntax *syntax)
{
    const struct generation_request *request = choice->request;
    struct detokenizer_options options = {
        .skip_special_tokens = request->skip_special_tokens,
        .continues_text = constraints->grammar && !constraints->has_free_text
                              ? !grammar_allows_padding(constraints->grammar)
                              : generation_request_continues_text(request),
    };
    choice->detokenizer = detokenizer_start(tokenizer, options);
    choice->has_tokenizer = tokenizer != NULL;
    choice->syntax = syntax;
    choice->counter = thinking_after_prompt(choice, tokenizer);
    choice->constraint = constraint_new(constraints, choice->counter);
    choice->parser = reply_parser_start(syntax, choice->counter);
    if (request->prompt_logprobs)
        choice->prompt_scores =
            xcalloc(choice->prompt->tokens.count, sizeof *choice->prompt_scores);
    choice->stops = stop_matcher_new(request->include_stop);
    for (size_t i = 0; !request->stop_at_token_ends && i < json_array_size(request->stop_strings);
         i++) {
        const json_t *stop = json_array_get(request->stop_strings, i);
        stop_matcher_add(choice->stops, json_string_value(stop), json_string_length(stop));
    }
    if (request->echo)
        echo_prompt(choice, tokenizer);
}

uint32_t choice_generated_tokens(const struct choice *choice)
{
    return (uint32_t)(choice->token_count - choice->echoed_tokens);
}

/* Adds text that the search for stop strings has let through, and frees it. */
static void show_text(struct choice *choice, struct buffer *shown)
{
    struct reply_cursor before = reply_cursor_at_end(&choice->reply);
    reply_parser_feed(&choice->parser, span_of_buffer(shown), &choice->reply);
    reply_join(&choice->reply, before, PART_TEXT, &choice->text);
    buffer_free(shown);
}

static void end_reply(struct choice *choice)
{
    struct reply_cursor before = reply_cursor_at_end(&choice->reply);
    reply_parser_end(&choice->parser, &choice->reply);
    reply_join(&choice->reply, before, PART_TEXT, &choice->text);
}

/* Frees `decoded`. The text of the first min_tokens tokens is not searched for stop strings. */
static void pass_text(struct choice *choice, struct buffer *decoded)
{
    const struct generation_request *request = choice->request;
    struct buffer shown = {0};
    choice->characters += count_characters(decoded);
    if (choice_generated_tokens(choice) <= request->min_tokens) {
        buffer_append(&shown, buffer_text(decoded), decoded->length);
    } else if (stop_matcher_feed(choice->stops, buffer_text(decoded), decoded->length, &shown)) {
        choice->finish = FINISH_STOP_STRING;
        choice->stop_string =
            json_array_get(request->stop_strings, stop_matcher_matched(choice->stops));
    }
    buffer_free(decoded);
    show_text(choice, &shown);
    if (choice->finish)
        end_reply(choice);
}

void choice_finish(struct choice *choice, enum finish finish)
{
    struct buffer decoded = {0};
    detokenizer_flush(&choice->detokenizer, &decoded);
    pass_text(choice, &decoded);
    if (choice->finish)
        return;
    struct buffer held = {0};
    stop_matcher_flush(choice->stops, &held);
    show_text(choice, &held);
    end_reply(choice);
    choice->finish = finish;
}

static bool is_listed(const json_t *ids, uint32_t id)
{
    for (size_t i = 0; i < json_array_size(ids); i++)
        if (json_number_value(json_array_get(ids, i)) == id)
            return true;
    return false;
}

static void stop_if_text_ends_so(struct choice *choice)
{
    const struct buffer *text = &choice->text;
    for (size_t i = 0; i < json_array_size(choice->request->stop_strings); i++) {
        const json_t *stop = json_array_get(choice->request->stop_strings, i);
        size_t length = json_string_length(stop);
        if (length > 0 && length <= text->length &&
            memcmp(text->data + text->length - length, json_string_value(stop), length) == 0) {
            choice->finish = FINISH_STOP_STRING;
            choice->stop_string = stop;
        }
    }
    if (choice->finish)
        end_reply(choice);
}

static void add_text(struct choice *choice, uint32_t id, bool stops)
{
    const struct tokenizer *tokenizer = choice->detokenizer.tokenizer;
    struct span bytes;
    bytes.data = tokenizer_bytes(tokenizer, id, &bytes.length);
    /* A marker may be a special token, and the parser has to see it all the same. */
    bool is_hidden = choice->request->skip_special_tokens && tokenizer_is_special(tokenizer, id) &&
                     !reply_syntax_reads(choice->syntax, bytes);
    if (!stops)
        thinking_add_token(&choice->counter, is_hidden ? span_of("") : bytes);
    choice->reasoning_tokens = choice->counter.tokens;

    struct buffer decoded = {0};
    choice->detokenizer.skip_special_tokens = is_hidden;
    detokenizer_add(&choice->detokenizer, id, &decoded);
    pass_text(choice, &decoded);
}

void choice_add(struct choice *choice, const struct request_token *token)
{
    const struct generation_request *request = choice->request;
    uint32_t id = token->chosen.token;
    score(choice, append_token(choice, id), token);
    if (choice->has_tokenizer && (!token->stops || request->include_stop))
        add_text(choice, id, token->stops);
    if (request->stop_at_token_ends)
        stop_if_text_ends_so(choice);
    if (choice->finish)
        return;
    if (token->stops)
        choice_finish(choice, is_listed(request->stop_token_ids, id) ? FINISH_STOP_TOKEN
                                                                     : FINISH_END_TOKEN);
    else if (choice_generated_tokens(choice) == choice->max_tokens)
        choice_finish(choice, FINISH_LENGTH);
    else if (repetition_add(&choice->repetition, request->repetition, id) &&
             choice_generated_tokens(choice) >= request->min_tokens)
        choice_finish(choice, FINISH_REPETITION);
}

struct piece choice_take_piece(struct choice *choice)
{
    struct piece piece = {
        .choice = choice,
        .first = !choice->any_taken,
        .text = buffer_text(&choice->text) + choice->taken_bytes,
        .text_length = choice->text.length - choice->taken_bytes,
        .first_token = choice->taken_tokens,
        .parts = choice->taken_parts,
    };
    choice->taken_parts = reply_cursor_at_end(&choice->reply);
    choice->any_taken = true;
    choice->taken_bytes = choice->text.length;
    choice->taken_tokens = choice->token_count;
    return piece;
}

void choice_free(struct choice *choice)
{
    constraint_free(choice->constraint);
    reply_free(&choice->reply);
    reply_parser_free(&choice->parser);
    repetition_free(&choice->repetition);
    free(choice->prompt_scores);
    stop_matcher_free(choice->stops);
    buffer_free(&choice->text);
    free(choice->tokens);
    free(choice->tops);
    free(choice->values);
}
