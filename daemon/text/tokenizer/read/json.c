/* json.c - tokenizer.json, as the tokenizers library reads it.
 *
 * Truncation and padding are ignored: they are leftovers of training.
 */
#include <stdlib.h>
#include <string.h>

#include "base/files/file.h"
#include "text/tokenizer/read/components.h"

/* ---- Post-processors */

/* ByteLevel adjusts only offsets at this stage. */
static bool read_nothing(struct reader *reader, const json_t *settings)
{
    (void)reader;
    (void)settings;
    return true;
}

static bool read_template_ids(struct reader *reader, const json_t *ids, struct token_list *list)
{
    if (!json_is_array(ids))
        return fail(reader->err, ERR_INVALID, "post_processor uses a token that it does not list");
    for (size_t i = 0; i < json_array_size(ids); i++) {
        int64_t id = 0;
        if (!json_as_integer(json_array_get(ids, i), &id) || id < 0 ||
            id >= (int64_t)reader->tokenizer->vocabulary.count)
            return fail(reader->err, ERR_INVALID, "post_processor adds an id that no token has");
        token_list_add(list, (uint32_t)id);
    }
    return true;
}

/* Few models ever read a pair, so a faulty template for one is left unused. */
static void read_pair_template(struct reader *reader, const json_t *settings)
{
    struct tokenizer *tokenizer = reader->tokenizer;
    struct reader quiet = *reader;
    quiet.err = &(struct error){0};
    size_t texts = 0, i = 0;
    json_t *item = NULL;
    json_array_foreach (json_object_get(settings, "pair"), i, item) {
        const char *name = text_of(json_object_get(item, "SpecialToken"), "id").data;
        const json_t *token = json_object_get(json_object_get(settings, "special_tokens"), name);
        if (json_object_get(item, "Sequence"))
            texts++;
        else if (texts > 2 ||
                 !read_template_ids(&quiet, json_object_get(token, "ids"), &tokenizer->pair[texts]))
            return;
    }
    tokenizer->has_pair = texts == 2;
}

static bool read_template(struct reader *reader, const json_t *settings)
{
    struct tokenizer *tokenizer = reader->tokenizer;
    if (tokenizer->prefix.count + tokenizer->suffix.count > 0)
        return refuse(reader, "a second TemplateProcessing");
    size_t texts = 0;
    size_t i = 0;
    json_t *item = NULL;
    json_array_foreach (json_object_get(settings, "single"), i, item) {
        const char *name = text_of(json_object_get(item, "SpecialToken"), "id").data;
        const json_t *token = json_object_get(json_object_get(settings, "special_tokens"), name);
        if (json_object_get(item, "Sequence"))
            texts++;
        else if (!read_template_ids(reader, json_object_get(token, "ids"),
                                    texts ? &tokenizer->suffix : &tokenizer->prefix))
            return false;
    }
    read_pair_template(reader, settings);
    return texts == 1 || refuse(reader, "TemplateProcessing that does not use the text once");
}

static bool read_listed_id(struct reader *reader, const json_t *pair, struct token_list *list)
{
    json_t *ids = json_pack("[O?]", json_array_get(pair, 1));
    bool ok = read_template_ids(reader, ids, list);
    json_decref(ids);
    return ok;
}

/* Each of the two tokens is a pair of its spelling and its id. */
static bool read_cls_and_sep(struct reader *reader, const json_t *settings)
{
    struct tokenizer *tokenizer = reader->tokenizer;
    if (tokenizer->prefix.count + tokenizer->suffix.count > 0)
        return refuse(reader, "a second post_processor that adds tokens");
    const json_t *cls = json_object_get(settings, "cls"), *sep = json_object_get(settings, "sep");
    bool doubles_sep = span_is(text_of(settings, "type"), "RobertaProcessing");
    tokenizer->has_pair = true;
    return read_listed_id(reader, cls, &tokenizer->prefix) &&
           read_listed_id(reader, sep, &tokenizer->suffix) &&
           read_listed_id(reader, cls, &tokenizer->pair[0]) &&
           read_listed_id(reader, sep, &tokenizer->pair[1]) &&
           (!doubles_sep || read_listed_id(reader, sep, &tokenizer->pair[1])) &&
           read_listed_id(reader, sep, &tokenizer->pair[2]);
}

static const struct component post_processors[] = {
    {"BertProcessing", read_cls_and_sep},
    {"ByteLevel", read_nothing},
    {"RobertaProcessing", read_cls_and_sep},
    {"TemplateProcessing", read_template},
    {0},
};

/* ---- The file */

struct stage {
    const char *key;
    const char *sequence_key; /* where a Sequence keeps its members */
    const struct component *components;
};

static const struct stage normalizer = {"normalizer", "normalizers", normalizers};
static const struct stage pre_tokenizer = {"pre_tokenizer", "pretokenizers", pre_tokenizers};
static const struct stage post_processor = {"post_processor", "processors", post_processors};
static const struct stage decoder = {"decoder", "decoders", decoders};

static bool read_component(struct reader *reader, const struct stage *stage, const json_t *settings)
{
    struct span type = text_of(settings, "type");
    if (span_is(type, "Sequence")) {
        const json_t *members = json_object_get(settings, stage->sequence_key);
        for (size_t i = 0; i < json_array_size(members); i++)
            if (!read_component(reader, stage, json_array_get(members, i)))
                return false;
        return true;
    }
    for (const struct component *known = stage->components; known->type; known++)
        if (span_is(type, known->type))
            return known->read(reader, settings);
    return fail(reader->err, ERR_UNSUPPORTED, "%s '%s' is not supported", stage->key, type.data);
}

static bool read_stage(struct reader *reader, const struct stage *stage, const json_t *file)
{
    const json_t *settings = json_field(file, stage->key);
    return !settings || read_component(reader, stage, settings);
}

static bool read_decoder(struct reader *reader, const json_t *file)
{
    if (!json_field(file, decoder.key))
        return decode_with_spaces(reader);
    const struct decoding *decoding = &reader->tokenizer->decoding;
    return read_stage(reader, &decoder, file) &&
           (!decoding->byte_level || !(decoding->space_mark || decoding->byte_fallback) ||
            refuse(reader, "a decoder that is both byte-level and SentencePiece-style"));
}

static bool read_merges(struct reader *reader, const json_t *merges)
{
    struct bpe *bpe = &reader->tokenizer->bpe;
    const struct vocabulary *vocabulary = &reader->tokenizer->vocabulary;
    if (!json_is_array(merges))
        return fail(reader->err, ERR_INVALID, "model.merges must be an array");
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(merges); i++) {
        const json_t *merge = json_array_get(merges, i);
        if (json_array_size(merge) == 2)
            ok = bpe_add_spelled_merge(bpe, vocabulary, span_of_json(json_array_get(merge, 0)),
                                       span_of_json(json_array_get(merge, 1)), reader->err);
        else
            ok = bpe_add_merge_line(bpe, vocabulary, span_of_json(merge), reader->err);
    }
    return ok;
}

static bool check_model(struct reader *reader, const json_t *model)
{
    struct span type = text_of(model, "type");
    if (type.length > 0 && !span_is(type, "BPE"))
        return fail(reader->err, ERR_UNSUPPORTED, "model '%s' is not supported, only BPE",
                    type.data);
    if (json_number_value(json_object_get(model, "dropout")) != 0)
        return refuse(reader, "BPE with dropout");
    return true;
}

static bool read_affix(struct reader *reader, const json_t *model, const char *key, char *out)
{
    struct span affix = text_of(model, key);
    if (affix.length > AFFIX_LIMIT_BYTES || (affix.length > 0 && is_set(model, "byte_fallback")))
        return fail(reader->err, ERR_UNSUPPORTED,
                    "%s is not supported with byte_fallback or beyond %d bytes", key,
                    AFFIX_LIMIT_BYTES);
    memcpy(out, affix.data, affix.length);
    return true;
}

static bool read_model(struct reader *reader, const json_t *model)
{
    struct tokenizer *tokenizer = reader->tokenizer;
    if (!check_model(reader, model) ||
        !read_affix(reader, model, "continuing_subword_prefix", tokenizer->bpe.inner_prefix) ||
        !read_affix(reader, model, "end_of_word_suffix", tokenizer->bpe.last_suffix) ||
        !read_vocabulary(tokenizer, json_object_get(model, "vocab"), reader->err))
        return false;
    tokenizer->bpe.ignore_merges = is_set(model, "ignore_merges");
    tokenizer->bpe.byte_fallback = is_set(model, "byte_fallback");
    tokenizer->bpe.fuse_unknown = is_set(model, "fuse_unk");
    tokenizer->bpe.unknown =
        vocabulary_find_mergeable(&tokenizer->vocabulary, text_of(model, "unk_token"));
    return read_merges(reader, json_object_get(model, "merges"));
}

/* The library numbers added tokens itself, in the file's order, whatever ids the file gives them.
 * Its ids are the ones that a model was trained on. */
static bool read_added_tokens(struct reader *reader, const json_t *entries)
{
    const struct vocabulary *vocabulary = &reader->tokenizer->vocabulary;
    size_t next_id = vocabulary->by_spelling.count;
    for (size_t i = 0; i < json_array_size(entries); i++) {
        const json_t *entry = json_array_get(entries, i);
        const struct token *known = vocabulary_find(vocabulary, text_of(entry, "content"));
        size_t id = known ? known->id : next_id++;
        if (!read_added_token(reader->tokenizer, entry, (int64_t)id, reader->err))
            return false;
    }
    return true;
}

bool read_tokenizer_json(struct tokenizer *tokenizer, const char *folder, struct error *err)
{
    char *path = path_join(folder, "tokenizer.json");
    json_t *file = json_parse_file(path, err);
    struct reader reader = {.tokenizer = tokenizer, .err = err};
    bool ok = file && read_model(&reader, json_object_get(file, "model")) &&
              read_stage(&reader, &normalizer, file) && read_stage(&reader, &pre_tokenizer, file) &&
              read_added_tokens(&reader, json_object_get(file, "added_tokens")) &&
              read_stage(&reader, &post_processor, file) && read_decoder(&reader, file);
    if (file && !ok)
        fail_context(err, "%s", path);
    json_decref(file);
    free(path);
    return ok;
}
