/* encode.c - takes a text through a tokenizer's parts. All that changes lives in the encoder, which
 * belongs to one call.
 */
#include "base/size.h"
#include "base/text/utf8.h"
#include "text/tokenizer/parts.h"

#define TEXT_LIMIT_BYTES (64 * MIB)

/* Real steps write at most 8 bytes for one of input. With the text limit, this also keeps positions
 * within 32 bits. */
#define GROWTH_LIMIT 16

/* Items of a pattern tried and characters passed, for each byte of the text. */
#define WORK_LIMIT 512

struct encoder {
    const struct tokenizer *tokenizer;
    struct steps_run normalizer;
    struct steps_run pre_tokenizer;
    struct bpe_scratch scratch;
    struct token_list *out;
};

/* Emits the set's tokens, and gives what lies between them to the next stage. */
static bool cut_added(struct encoder *encoder, const struct added_set *set, struct piece piece,
                      struct steps_run *next, struct error *err)
{
    for (size_t done = 0; done < piece.text.length;) {
        struct added_match match = {piece.text.length, piece.text.length, NO_TOKEN};
        bool found = added_set_find(set, piece.text, done, &match);
        struct piece before = {span_part(piece.text, done, match.start),
                               piece.at_start && done == 0};
        if (!steps_run(next, before, err))
            return false;
        if (found)
            token_list_add(encoder->out, match.id);
        done = match.end;
    }
    return true;
}

static bool take_normalized(void *context, struct piece piece, struct error *err)
{
    struct encoder *encoder = context;
    return cut_added(encoder, &encoder->tokenizer->added_normalized, piece, &encoder->pre_tokenizer,
                     err);
}

static bool take_pre_tokenized(void *context, struct piece piece, struct error *err)
{
    (void)err;
    struct encoder *encoder = context;
    bpe_encode(&encoder->tokenizer->bpe, &encoder->tokenizer->vocabulary, piece.text,
               &encoder->scratch, encoder->out);
    return true;
}

static bool encode_text(const struct tokenizer *tokenizer, struct span text, struct token_list *out,
                        struct error *err)
{
    struct encoder encoder = {.tokenizer = tokenizer, .out = out};
    encoder.normalizer = (struct steps_run){
        .steps = &tokenizer->normalizer,
        .take = take_normalized,
        .context = &encoder,
        .allowance_bytes = GROWTH_LIMIT * text.length + KIB,
        .allowance_work = (int64_t)(WORK_LIMIT * (text.length + KIB)),
    };
    encoder.pre_tokenizer = encoder.normalizer;
    encoder.pre_tokenizer.steps = &tokenizer->pre_tokenizer;
    encoder.pre_tokenizer.take = take_pre_tokenized;

    bool ok = cut_added(&encoder, &tokenizer->added, (struct piece){text, true},
                        &encoder.normalizer, err);
    steps_run_free(&encoder.normalizer);
    steps_run_free(&encoder.pre_tokenizer);
    bpe_scratch_free(&encoder.scratch);
    return ok;
}

static void add_all(struct token_list *out, const struct token_list *ids)
{
    for (size_t i = 0; i < ids->count; i++)
        token_list_add(out, ids->ids[i]);
}

bool tokenizer_encode(const struct tokenizer *tokenizer, const char *text, size_t length,
                      bool add_special_tokens, struct token_list *out, struct error *err)
{
    if (length > TEXT_LIMIT_BYTES)
        return fail(err, ERR_TOO_LARGE, "the text is %s; at most %s can be tokenized",
                    size_text(length).text, size_text(TEXT_LIMIT_BYTES).text);
    if (!utf8_is_valid(text, length))
        return fail(err, ERR_INVALID, "the text is not UTF-8");

    size_t count_before = out->count;
    if (add_special_tokens)
        add_all(out, &tokenizer->prefix);
    if (!encode_text(tokenizer, (struct span){text, length}, out, err)) {
        out->count = count_before;
        return false;
    }
    if (add_special_tokens)
        add_all(out, &tokenizer->suffix);
    return true;
}

bool tokenizer_encode_pair(const struct tokenizer *tokenizer, struct span first, struct span second,
                           bool add_special_tokens, struct token_list *out, struct error *err)
{
    const struct span texts[] = {first, second};
    bool as_pair = add_special_tokens && tokenizer->has_pair;
    if (as_pair)
        add_all(out, &tokenizer->pair[0]);
    for (size_t i = 0; i < 2; i++) {
        if (!tokenizer_encode(tokenizer, texts[i].data, texts[i].length,
                              add_special_tokens && !as_pair, out, err))
            return false;
        if (as_pair)
            add_all(out, &tokenizer->pair[i + 1]);
    }
    return true;
}
