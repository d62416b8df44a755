/* tokenizer.c - a tokenizer's files, with which the part `text` is encoded and decoded. */
#include "text/tokenizer/tokenizer.h"

#include "base/size.h"
#include "base/text/utf8.h"
#include "tests/fuzz/input.h"
#include "text/chat/chat.h"
#include "text/grammar/token_index.h"
#include "text/output/detokenizer.h"

#define MOST_LISTED_TOKENS 1024

static void decode(const struct tokenizer *tokenizer, const struct token_list *tokens, bool variant)
{
    struct buffer text = {0};
    struct detokenizer_options options = {.skip_special_tokens = variant,
                                          .continues_text = variant};
    detokenize(tokenizer, tokens->ids, tokens->count, options, &text);
    require(utf8_is_valid(buffer_text(&text), text.length));
    buffer_free(&text);
}

static void encode(const struct tokenizer *tokenizer, struct span bytes, bool variant)
{
    struct buffer text = {0};
    utf8_append_repaired(&text, bytes.data ? bytes.data : "", bytes.length);
    struct token_list tokens = {0};
    struct error err = {0};
    if (explained(
            tokenizer_encode(tokenizer, buffer_text(&text), text.length, variant, &tokens, &err),
            &err)) {
        for (size_t i = 0; i < tokens.count; i++)
            require(tokens.ids[i] < tokenizer_count(tokenizer));
        decode(tokenizer, &tokens, variant);
    }
    token_list_free(&tokens);
    buffer_free(&text);
}

/* From one past the last id downwards, which joins tokens that no text would. */
static void decode_vocabulary(const struct tokenizer *tokenizer)
{
    struct token_list tokens = {0};
    uint32_t count = tokenizer_count(tokenizer);
    for (uint32_t i = 0; i <= MIN(count, MOST_LISTED_TOKENS); i++)
        token_list_add(&tokens, count - i);
    decode(tokenizer, &tokens, false);
    token_list_free(&tokens);
}

void fuzz(const struct input *input)
{
    struct tokenizer *tokenizer = NULL;
    struct chat *chat = NULL;
    struct error err = {0};
    scratch_put_parts(input, tokenizer_file_names);
    scratch_put_parts(input, (const char *[]){"chat_template.jinja", NULL});
    if (explained(tokenizer_load(scratch_folder(), &tokenizer, &err), &err)) {
        struct span text = input_part(input, "text");
        encode(tokenizer, text, text.length % 2);
        decode_vocabulary(tokenizer);
        if (tokenizer_count(tokenizer) <= MOST_LISTED_TOKENS)
            token_index_free(token_index_new(tokenizer));
    }
    err = (struct error){0};
    if (explained(chat_load(scratch_folder(), NULL, &chat, &err), &err))
        explained(chat_check(chat, &err), &err);
    chat_free(chat);
    tokenizer_free(tokenizer);
}
