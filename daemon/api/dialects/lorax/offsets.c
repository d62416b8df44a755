/* offsets.c - LoRAX's /tokenize, which says where in the text each token lies.
 *
 * The tokenizer keeps no offsets, so the tokens' bytes are laid along the text. That is exact
 * unless a normalizer changed the text's length. A token's span includes its spaces.
 */
#include <string.h>

#include "api/dialects/lorax/lorax.h"
#include "api/dialects/lorax/parameters.h"

struct cursor {
    const char *rest;
    size_t rest_bytes;
    json_int_t characters; /* that start before `rest` */
};

static bool is_continuation(char byte)
{
    return (byte & 0xc0) == 0x80;
}

static bool comes_next(const struct cursor *cursor, const char *bytes, size_t length)
{
    return length <= cursor->rest_bytes && memcmp(cursor->rest, bytes, length) == 0;
}

/* A token that is part of a character spans that character. One that the tokenizer added has an
 * empty span.
 */
static json_t *place_token(const struct tokenizer *tokenizer, uint32_t id, struct cursor *cursor)
{
    size_t length;
    const char *bytes = tokenizer_bytes(tokenizer, id, &length);
    bool spelled = comes_next(cursor, bytes, length);
    json_int_t start = 0, stop = 0;
    if (spelled || !tokenizer_is_special(tokenizer, id)) {
        length -= !spelled && *bytes == ' '; /* SentencePiece puts a space before a text. */
        start = cursor->characters - is_continuation(*cursor->rest);
        for (; length > 0 && cursor->rest_bytes > 0; length--, cursor->rest_bytes--)
            cursor->characters += !is_continuation(*cursor->rest++);
        stop = cursor->characters;
    }
    const char *spelling = tokenizer_spelling(tokenizer, id, &length);
    return json_pack("{s:i, s:o, s:I, s:I}", "id", (int)id, "text", json_bytes(spelling, length),
                     "start", start, "stop", stop);
}

json_t *lorax_tokenize(const struct inference *inference, const struct caller *caller,
                       const json_t *body, struct error *err)
{
    struct served_model model = {0};
    struct prompt_input input = {0};
    struct prompt prompt = {0};
    json_t *reply = NULL;
    if (served_model_resolve(&inference->models, &(struct model_query){.caller = caller}, &model,
                             err) &&
        lorax_read_inputs(body, &input, err) && prompt_encode(&input, 0, &model, &prompt, err) &&
        token_ids_check_spellable(&prompt.tokens, input.field, err)) {
        struct cursor cursor = {json_string_value(prompt.text), json_string_length(prompt.text), 0};
        reply = json_array();
        for (size_t i = 0; i < prompt.tokens.count; i++)
            json_array_append_new(reply,
                                  place_token(model.text.tokenizer, prompt.tokens.ids[i], &cursor));
    }
    token_list_free(&prompt.tokens);
    prompt_input_free(&input);
    served_model_free(&model);
    return reply;
}
