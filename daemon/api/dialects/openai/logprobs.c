#include "api/dialects/openai/logprobs.h"

#include <math.h>
#include <stdio.h>

#include "base/text/utf8.h"

/* JSON has no minus infinity. */
#define LOWEST_LOGPROB (-9999.0F)

static json_t *logprob_json(float logprob)
{
    return isnan(logprob) ? json_null() : json_real(fmaxf(logprob, LOWEST_LOGPROB));
}

static const char *token_bytes(const struct generation *generation, uint32_t id, size_t *length)
{
    const struct tokenizer *tokenizer = generation->model.text.tokenizer;
    *length = 0;
    return tokenizer ? tokenizer_bytes(tokenizer, id, length) : "";
}

/* Names are keys in a completion's top_logprobs, so parts of characters are spelled out rather
 * than all replaced by U+FFFD, and a token with no text goes by its id. */
static json_t *token_name(const struct generation *generation, uint32_t id)
{
    size_t length;
    const char *bytes = token_bytes(generation, id, &length);
    if (generation->request.tokens_as_ids || length == 0)
        return json_sprintf("token_id:%u", id);
    if (utf8_is_valid(bytes, length))
        return json_stringn_nocheck(bytes, length);
    struct buffer spelled = {0};
    buffer_append_text(&spelled, "bytes:");
    for (size_t i = 0; i < length; i++)
        buffer_printf(&spelled, "\\x%02x", (unsigned char)bytes[i]);
    json_t *name = json_stringn_nocheck(spelled.data, spelled.length);
    buffer_free(&spelled);
    return name;
}

/* ---- Completions */

/* Of two tokens with one name, the likelier comes first and stays. */
static void add_alternative(const struct generation *generation, json_t *alternatives,
                            struct token_logprob token)
{
    json_t *name = token_name(generation, token.token);
    const char *key = json_string_value(name);
    if (!json_object_getn(alternatives, key, json_string_length(name)))
        json_object_setn_new(alternatives, key, json_string_length(name),
                             logprob_json(token.logprob));
    json_decref(name);
}

static json_t *completion_alternatives(const struct generation *generation,
                                       const struct choice *choice,
                                       const struct choice_token *token)
{
    if (isnan(token->logprob))
        return json_null();
    json_t *alternatives = json_object();
    for (uint32_t i = 0; i < token->top_count; i++)
        add_alternative(generation, alternatives, choice->tops[token->first_top + i]);
    add_alternative(generation, alternatives, (struct token_logprob){token->id, token->logprob});
    return alternatives;
}

json_t *openai_completion_logprobs(const struct generation *generation, const struct piece *piece)
{
    if (!generation->request.logprobs)
        return json_null();
    const struct choice *choice = piece->choice;
    json_t *names = json_array(), *logprobs = json_array(), *alternatives = json_array(),
           *offsets = json_array();
    for (size_t i = piece->first_token; i < choice->token_count; i++) {
        const struct choice_token *token = &choice->tokens[i];
        json_array_append_new(names, token_name(generation, token->id));
        json_array_append_new(logprobs, logprob_json(token->logprob));
        json_array_append_new(alternatives, completion_alternatives(generation, choice, token));
        json_array_append_new(offsets, json_integer(token->offset));
    }
    return json_pack("{s:o, s:o, s:o, s:o}", "tokens", names, "token_logprobs", logprobs,
                     "top_logprobs", alternatives, "text_offset", offsets);
}

/* ---- Chat */

static json_t *chat_entry(const struct generation *generation, struct token_logprob token)
{
    size_t length;
    const char *bytes = token_bytes(generation, token.token, &length);
    json_t *numbers = json_array();
    for (size_t i = 0; i < length; i++)
        json_array_append_new(numbers, json_integer((unsigned char)bytes[i]));
    return json_pack("{s:o, s:o, s:o}", "token", token_name(generation, token.token), "logprob",
                     logprob_json(token.logprob), "bytes", numbers);
}

json_t *openai_chat_logprobs(const struct generation *generation, const struct piece *piece)
{
    if (!generation->request.logprobs)
        return json_null();
    const struct choice *choice = piece->choice;
    json_t *content = json_array();
    for (size_t i = piece->first_token; i < choice->token_count; i++) {
        const struct choice_token *token = &choice->tokens[i];
        json_t *entry = chat_entry(generation, (struct token_logprob){token->id, token->logprob});
        json_t *alternatives = json_array();
        for (uint32_t top = 0; top < token->top_count; top++)
            json_array_append_new(alternatives,
                                  chat_entry(generation, choice->tops[token->first_top + top]));
        json_object_set_new(entry, "top_logprobs", alternatives);
        json_array_append_new(content, entry);
    }
    return json_pack("{s:o}", "content", content);
}

/* ---- By token id */

/* `rank` counts from 1. It is 0 for a token that is not among the alternatives. prime-rl
 * rejects a reply that does not also spell each id out in `token`. */
static json_t *id_entry(struct token_logprob token, uint32_t rank)
{
    return json_pack("{s:I, s:o, s:o, s:o}", "token_id", (json_int_t)token.token, "token",
                     json_sprintf("token_id:%u", token.token), "logprob",
                     logprob_json(token.logprob), "rank", rank ? json_integer(rank) : json_null());
}

/* As in vLLM, the alternatives start with the sampled token. */
static json_t *id_entry_with_alternatives(const struct choice *choice,
                                          const struct choice_token *token)
{
    struct token_logprob sampled = {token->id, token->logprob};
    json_t *alternatives = json_array();
    uint32_t rank = 0;
    for (uint32_t i = 0; i < token->top_count; i++) {
        struct token_logprob top = choice->tops[token->first_top + i];
        if (top.token == token->id)
            rank = i + 1;
        else
            json_array_append_new(alternatives, id_entry(top, i + 1));
    }
    json_array_insert_new(alternatives, 0, id_entry(sampled, rank));
    json_t *entry = id_entry(sampled, rank);
    json_object_set_new(entry, "top_logprobs", alternatives);
    return entry;
}

json_t *openai_token_logprobs(const struct generation *generation, const struct piece *piece)
{
    if (!generation->request.logprobs)
        return json_null();
    const struct choice *choice = piece->choice;
    json_t *content = json_array();
    for (size_t i = piece->first_token; i < choice->token_count; i++)
        json_array_append_new(content, id_entry_with_alternatives(choice, &choice->tokens[i]));
    return json_pack("{s:o}", "content", content);
}

/* ---- The prompt */

/* `rank` is 0 for a token that is not among the alternatives, and then unknown. */
static void add_ranked(const struct generation *generation, json_t *entries,
                       struct token_logprob token, uint32_t rank)
{
    char key[16];
    snprintf(key, sizeof key, "%u", token.token);
    json_object_set_new(entries, key,
                        json_pack("{s:o, s:o, s:o}", "logprob", logprob_json(token.logprob), "rank",
                                  rank ? json_integer(rank) : json_null(), "decoded_token",
                                  token_name(generation, token.token)));
}

json_t *openai_prompt_logprobs(const struct generation *generation, const struct choice *choice)
{
    const struct token_list *prompt = &choice->prompt->tokens;
    json_t *list = json_pack("[n]");
    for (size_t i = 1; i < prompt->count; i++) {
        const struct choice_token *token = &choice->prompt_scores[i];
        json_t *entries = json_object();
        add_ranked(generation, entries, (struct token_logprob){prompt->ids[i], token->logprob}, 0);
        for (uint32_t top = 0; top < token->top_count; top++)
            add_ranked(generation, entries, choice->tops[token->first_top + top], top + 1);
        json_array_append_new(list, entries);
    }
    return list;
}
