/* tokenizer.c - picks the file format, and answers questions about tokens. */
#include "text/tokenizer/tokenizer.h"

#include <stdlib.h>

#include "base/files/file.h"
#include "base/memory.h"
#include "text/tokenizer/parts.h"

const char *const tokenizer_file_names[] = {
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    NULL,
};

static const struct format {
    const char *file;
    const char *companion;
    bool (*read)(struct tokenizer *tokenizer, const char *folder, struct error *err);
    bool (*amend)(struct tokenizer *tokenizer, const char *folder, struct error *err);
} formats[] = {
    {"tokenizer.json", NULL, read_tokenizer_json, read_configured_tokens},
    {"tokenizer.model", NULL, read_sentencepiece, NULL},
    {"vocab.json", "merges.txt", read_vocab_and_merges, NULL},
};

void token_list_add(struct token_list *list, uint32_t id)
{
    list->ids = array_reserve(list->ids, &list->capacity, list->count + 1, sizeof *list->ids);
    list->ids[list->count++] = id;
}

void token_list_free(struct token_list *list)
{
    free(list->ids);
    *list = (struct token_list){0};
}

static bool folder_holds(const char *folder, const char *name)
{
    char *path = path_join(folder, name);
    bool found = path_exists(path);
    free(path);
    return found;
}

static const struct format *find_format(const char *folder)
{
    for (const struct format *format = formats; format < formats + COUNT_OF(formats); format++)
        if (folder_holds(folder, format->file) &&
            (!format->companion || folder_holds(folder, format->companion)))
            return format;
    return NULL;
}

bool tokenizer_exists(const char *folder)
{
    return find_format(folder) != NULL;
}

static void hash_ids(const struct token_list *list, struct hasher *hasher)
{
    hasher_add(hasher, &list->count, sizeof list->count);
    hasher_add(hasher, list->ids, list->count * sizeof *list->ids);
}

static void hash_vocabulary(const struct vocabulary *vocabulary, struct hasher *hasher)
{
    hasher_add(hasher, &vocabulary->by_spelling.count, sizeof vocabulary->by_spelling.count);
    for (uint32_t id = 0; id < vocabulary->count; id++) {
        const struct token *token = vocabulary_at(vocabulary, id);
        if (!token)
            continue;
        uint32_t fields[] = {id, token->special, token->mergeable, token->spelling.length};
        hasher_add(hasher, fields, sizeof fields);
        hasher_add(hasher, token->spelling.data, token->spelling.length);
    }
}

static struct digest digest_parts(const struct tokenizer *tokenizer)
{
    struct hasher *hasher = hasher_new();
    added_set_hash(&tokenizer->added, hasher);
    steps_hash(&tokenizer->normalizer, hasher);
    added_set_hash(&tokenizer->added_normalized, hasher);
    steps_hash(&tokenizer->pre_tokenizer, hasher);
    bpe_hash(&tokenizer->bpe, hasher);
    hash_ids(&tokenizer->prefix, hasher);
    hash_ids(&tokenizer->suffix, hasher);
    hash_vocabulary(&tokenizer->vocabulary, hasher);
    const struct decoding *decoding = &tokenizer->decoding;
    uint8_t fields[] = {decoding->byte_level, decoding->space_mark, decoding->byte_fallback,
                        decoding->strip};
    hasher_add(hasher, fields, sizeof fields);
    if (tokenizer->decoder.count > 0 || decoding->strip_last_space) {
        steps_hash(&tokenizer->decoder, hasher);
        hasher_add(hasher, &decoding->strip_last_space, sizeof decoding->strip_last_space);
    }
    return hasher_finish(hasher);
}

static struct digest sort_and_digest(struct tokenizer *tokenizer)
{
    added_set_finish(&tokenizer->added);
    added_set_finish(&tokenizer->added_normalized);
    return digest_parts(tokenizer);
}

static bool decode_tokens(struct tokenizer *tokenizer, struct error *err)
{
    struct vocabulary *vocabulary = &tokenizer->vocabulary;
    struct buffer spelling = {0};
    bool ok = true;
    for (size_t id = 0; ok && tokenizer->decoder.count > 0 && id < vocabulary->count; id++) {
        struct token *token = vocabulary->tokens[id];
        if (!token)
            continue;
        buffer_truncate(&spelling, 0);
        ok = steps_rewrite_token(&tokenizer->decoder,
                                 (token->decoded_as ? token->decoded_as : token)->spelling,
                                 &spelling, err);
        token_decode_as(token, span_of_buffer(&spelling));
    }
    buffer_free(&spelling);
    vocabulary_decode(vocabulary, &tokenizer->decoding);
    return ok;
}

static bool read_folder(struct tokenizer *tokenizer, const struct format *format,
                        const char *folder, struct error *err)
{
    if (!format->read(tokenizer, folder, err))
        return false;
    bpe_finish(&tokenizer->bpe, &tokenizer->vocabulary);
    tokenizer->digest = tokenizer->file_digest = sort_and_digest(tokenizer);
    if (format->amend) {
        if (!format->amend(tokenizer, folder, err))
            return false;
        tokenizer->digest = sort_and_digest(tokenizer);
    }
    return decode_tokens(tokenizer, err);
}

bool tokenizer_load(const char *folder, struct tokenizer **out, struct error *err)
{
    const struct format *format = find_format(folder);
    if (!format)
        return fail(err, ERR_NOT_FOUND,
                    "%s has no tokenizer: it needs tokenizer.json, tokenizer.model, or vocab.json "
                    "with merges.txt",
                    folder);
    struct tokenizer *tokenizer = xcalloc(1, sizeof *tokenizer);
    tokenizer->bpe.unknown = NO_TOKEN;
    if (!read_folder(tokenizer, format, folder, err)) {
        tokenizer_free(tokenizer);
        return false;
    }
    *out = tokenizer;
    return true;
}

void tokenizer_free(struct tokenizer *tokenizer)
{
    if (!tokenizer)
        return;
    added_set_free(&tokenizer->added);
    steps_free(&tokenizer->normalizer);
    added_set_free(&tokenizer->added_normalized);
    steps_free(&tokenizer->pre_tokenizer);
    steps_free(&tokenizer->decoder);
    bpe_free(&tokenizer->bpe);
    token_list_free(&tokenizer->prefix);
    token_list_free(&tokenizer->suffix);
    for (size_t i = 0; i < COUNT_OF(tokenizer->pair); i++)
        token_list_free(&tokenizer->pair[i]);
    vocabulary_free(&tokenizer->vocabulary);
    free(tokenizer);
}

void tokenizer_count_added(const struct tokenizer *tokenizer, size_t *before, size_t *after)
{
    *before = tokenizer->prefix.count;
    *after = tokenizer->suffix.count;
}

uint32_t tokenizer_count(const struct tokenizer *tokenizer)
{
    return (uint32_t)tokenizer->vocabulary.count;
}

const char *tokenizer_bytes(const struct tokenizer *tokenizer, uint32_t id, size_t *length)
{
    const struct token *token = vocabulary_at(&tokenizer->vocabulary, id);
    *length = token ? token->bytes.length : 0;
    return token ? token->bytes.data : "";
}

const char *tokenizer_spelling(const struct tokenizer *tokenizer, uint32_t id, size_t *length)
{
    const struct token *token = vocabulary_at(&tokenizer->vocabulary, id);
    *length = token ? token->spelling.length : 0;
    return token ? token->spelling.data : "";
}

bool tokenizer_is_special(const struct tokenizer *tokenizer, uint32_t id)
{
    const struct token *token = vocabulary_at(&tokenizer->vocabulary, id);
    return token && token->special;
}

bool tokenizer_find(const struct tokenizer *tokenizer, const char *spelling, size_t length,
                    uint32_t *id)
{
    const struct token *token =
        vocabulary_find(&tokenizer->vocabulary, (struct span){spelling, length});
    if (token)
        *id = token->id;
    return token != NULL;
}

const struct digest *tokenizer_digest(const struct tokenizer *tokenizer)
{
    return &tokenizer->digest;
}

const struct digest *tokenizer_identity(const struct tokenizer *tokenizer)
{
    return tokenizer->uses_added_tokens_file ? &tokenizer->digest : &tokenizer->file_digest;
}

const struct digest *tokenizer_file_digest(const struct tokenizer *tokenizer)
{
    return &tokenizer->file_digest;
}
