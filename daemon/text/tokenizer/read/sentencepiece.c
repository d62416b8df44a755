/* sentencepiece.c - tokenizer.model, a protocol buffer.
 *
 * SentencePiece has no list of merges. It joins the neighbours whose concatenation has the highest
 * score, so every way to cut a piece into two others is a merge, ranked by that piece's score.
 */
#include <stdlib.h>
#include <string.h>

#include "base/files/file.h"
#include "base/files/lfs.h"
#include "base/memory.h"
#include "base/size.h"
#include "base/text/utf8.h"
#include "text/tokenizer/config.h"
#include "text/tokenizer/parts.h"

#define MODEL_LIMIT_BYTES (64 * MIB)

/* Field numbers and values, from sentencepiece_model.proto. */
enum {
    MODEL_PIECE = 1,
    MODEL_TRAINER = 2,
    MODEL_NORMALIZER = 3,
};
enum {
    PIECE_TEXT = 1,
    PIECE_SCORE = 2,
    PIECE_TYPE = 3,
};
enum {
    TYPE_NORMAL = 1,
    TYPE_UNKNOWN = 2,
    TYPE_CONTROL = 3,
    TYPE_USER_DEFINED = 4,
};
enum {
    TRAINER_ALGORITHM = 3,
    TRAINER_SPACE_AS_SUFFIX = 24,
    TRAINER_BYTE_FALLBACK = 35,
    TRAINER_BOS = 41,
    TRAINER_EOS = 42,
};
enum {
    ALGORITHM_UNIGRAM = 1,
    ALGORITHM_BPE = 2,
};
enum {
    NORMALIZER_CHARACTER_MAP = 2,
    NORMALIZER_DUMMY_PREFIX = 3,
    NORMALIZER_SQUEEZE = 4,
    NORMALIZER_MARK_SPACES = 5,
};

/* ---- Protocol buffers */

struct field {
    uint64_t number;
    uint64_t value;    /* of a number */
    struct span bytes; /* of a string or a message */
};

struct model {
    struct tokenizer *tokenizer;
    struct span trainer;
    struct span normalizer;
    uint32_t *ranks; /* by id */
    size_t rank_capacity;
    bool damaged;
};

static bool take_bytes(struct span *message, uint64_t length, struct span *bytes)
{
    if (length > message->length)
        return false;
    *bytes = span_part(*message, 0, length);
    *message = span_part(*message, length, message->length);
    return true;
}

static bool take_varint(struct span *message, uint64_t *value)
{
    *value = 0;
    struct span byte;
    for (unsigned shift = 0; shift < 64 && take_bytes(message, 1, &byte); shift += 7) {
        *value |= (uint64_t)(byte.data[0] & 0x7f) << shift;
        if (!(byte.data[0] & 0x80))
            return true;
    }
    return false;
}

static bool take_payload(struct span *message, unsigned wire_type, struct field *field)
{
    enum {
        VARINT = 0,
        FIXED_64 = 1,
        DELIMITED = 2,
        FIXED_32 = 5,
    };
    if (wire_type == VARINT)
        return take_varint(message, &field->value);
    if (wire_type == DELIMITED)
        return take_varint(message, &field->value) &&
               take_bytes(message, field->value, &field->bytes);
    if ((wire_type != FIXED_32 && wire_type != FIXED_64) ||
        !take_bytes(message, wire_type == FIXED_32 ? 4 : 8, &field->bytes))
        return false;
    memcpy(&field->value, field->bytes.data, field->bytes.length);
    return true;
}

/* False at the message's end, and when it is damaged, which the model then remembers. */
static bool take_field(struct model *model, struct span *message, struct field *field)
{
    if (message->length == 0)
        return false;
    *field = (struct field){.bytes = span_of("")};
    uint64_t tag = 0;
    bool ok = take_varint(message, &tag) && take_payload(message, tag & 7, field);
    field->number = tag >> 3;
    model->damaged |= !ok;
    return ok;
}

/* The last field of that number; without one, the fallback and no bytes. */
static struct field find_field(struct model *model, struct span message, uint64_t number,
                               uint64_t fallback)
{
    struct field found = {number, fallback, span_of("")};
    for (struct field field; take_field(model, &message, &field);)
        if (field.number == number)
            found = field;
    return found;
}

/* ---- The model */

/* Orders a float's bits so that the highest score has the lowest rank. */
static uint32_t rank_of_score(uint32_t bits)
{
    const uint32_t sign = UINT32_C(1) << 31;
    return bits & sign ? bits : sign - bits;
}

static bool read_piece(struct model *model, struct span piece, struct error *err)
{
    struct tokenizer *tokenizer = model->tokenizer;
    struct span text = find_field(model, piece, PIECE_TEXT, 0).bytes;
    uint64_t type = find_field(model, piece, PIECE_TYPE, TYPE_NORMAL).value;
    size_t id = tokenizer->vocabulary.count;
    if (text.length == 0 || !utf8_is_valid(text.data, text.length))
        return fail(err, ERR_INVALID, "piece %zu is empty or not UTF-8", id);
    struct token *token = vocabulary_add(&tokenizer->vocabulary, text, (int64_t)id, err);
    if (!token)
        return false;

    token->mergeable = type == TYPE_NORMAL;
    token->special = type == TYPE_UNKNOWN || type == TYPE_CONTROL;
    if (type == TYPE_UNKNOWN)
        tokenizer->bpe.unknown = token->id;
    if (type == TYPE_USER_DEFINED)
        added_set_add(&tokenizer->added_normalized,
                      (struct added_token){.pattern = text, .id = token->id});
    model->ranks = array_reserve(model->ranks, &model->rank_capacity, id + 1, sizeof *model->ranks);
    model->ranks[id] = rank_of_score((uint32_t)find_field(model, piece, PIECE_SCORE, 0).value);
    return true;
}

static bool read_fields(struct model *model, struct span message, struct error *err)
{
    for (struct field field; take_field(model, &message, &field);) {
        if (field.number == MODEL_TRAINER)
            model->trainer = field.bytes;
        else if (field.number == MODEL_NORMALIZER)
            model->normalizer = field.bytes;
        else if (field.number == MODEL_PIECE && !read_piece(model, field.bytes, err))
            return false;
    }
    if (model->damaged || !model->ranks || !model->trainer.data)
        return fail(err, ERR_INVALID,
                    "this is not a whole SentencePiece model; it may be cut off, "
                    "or a tiktoken file. Download it again, or supply tokenizer.json");
    return true;
}

static bool check_settings(struct model *model, struct error *err)
{
    uint64_t algorithm =
        find_field(model, model->trainer, TRAINER_ALGORITHM, ALGORITHM_UNIGRAM).value;
    const char *refused = NULL;
    if (algorithm != ALGORITHM_BPE)
        refused = algorithm == ALGORITHM_UNIGRAM ? "a Unigram model" : "a word or character model";
    else if (find_field(model, model->trainer, TRAINER_SPACE_AS_SUFFIX, false).value)
        refused = "treat_whitespace_as_suffix";
    else if (find_field(model, model->normalizer, NORMALIZER_CHARACTER_MAP, 0).bytes.length > 0)
        refused = "a precompiled character map (any normalization rule but identity)";
    else if (!find_field(model, model->normalizer, NORMALIZER_MARK_SPACES, true).value)
        refused = "turning off escape_whitespaces";
    return !refused || fail(err, ERR_UNSUPPORTED, "%s is not supported", refused);
}

static void derive_merges(struct model *model, const struct token *token)
{
    const struct vocabulary *vocabulary = &model->tokenizer->vocabulary;
    struct span text = token->spelling;
    for (size_t cut = 1; token->mergeable && cut < text.length; cut++) {
        uint32_t left = vocabulary_find_mergeable(vocabulary, span_part(text, 0, cut));
        if (left == NO_TOKEN)
            continue;
        uint32_t right = vocabulary_find_mergeable(vocabulary, span_part(text, cut, text.length));
        if (right != NO_TOKEN)
            bpe_add_merge(&model->tokenizer->bpe,
                          (struct merge){left, right, model->ranks[token->id], token->id});
    }
}

/* In transformers' legacy mode the text after a special token gets the dummy prefix too. */
static bool add_steps(struct model *model, const json_t *config, struct error *err)
{
    struct tokenizer *tokenizer = model->tokenizer;
    bool squeeze = find_field(model, model->normalizer, NORMALIZER_SQUEEZE, true).value;
    bool prefix = find_field(model, model->normalizer, NORMALIZER_DUMMY_PREFIX, true).value &&
                  !json_is_false(json_field(config, "add_prefix_space"));
    struct step prepend = {
        .kind = STEP_PREPEND,
        .text = span_of(SPACE_MARK),
        .only_at_start = json_is_false(json_field(config, "legacy")),
    };
    struct step replace = {
        .kind = STEP_REPLACE,
        .pattern = span_of(" "),
        .text = span_of(SPACE_MARK),
    };
    tokenizer->decoding.strip = prefix ? STRIP_ONE_SPACE : STRIP_NOTHING;
    struct steps *steps = &tokenizer->normalizer;
    return (!squeeze || steps_add(steps, (struct step){.kind = STEP_SQUEEZE_SPACES}, err)) &&
           (!prefix || steps_add(steps, prepend, err)) && steps_add(steps, replace, err);
}

static bool read_model(struct model *model, struct span file, const json_t *config,
                       struct error *err)
{
    if (!read_fields(model, file, err) || !check_settings(model, err))
        return false;
    struct tokenizer *tokenizer = model->tokenizer;
    for (size_t id = 0; id < tokenizer->vocabulary.count; id++)
        derive_merges(model, tokenizer->vocabulary.tokens[id]);
    tokenizer->bpe.fuse_unknown = true;
    tokenizer->bpe.byte_fallback =
        find_field(model, model->trainer, TRAINER_BYTE_FALLBACK, 0).value;
    tokenizer->decoding.byte_fallback = tokenizer->bpe.byte_fallback;
    tokenizer->decoding.space_mark = true;
    return add_steps(model, config, err);
}

/* An id of -1, for none, narrows to NO_TOKEN. */
static struct sidecar_defaults defaults_of(struct model *model)
{
    return (struct sidecar_defaults){
        .add_bos = true,
        .bos = (uint32_t)find_field(model, model->trainer, TRAINER_BOS, 1).value,
        .eos = (uint32_t)find_field(model, model->trainer, TRAINER_EOS, 2).value,
        .match_raw_text = true,
    };
}

bool read_sentencepiece(struct tokenizer *tokenizer, const char *folder, struct error *err)
{
    char *path = path_join(folder, "tokenizer.model");
    struct buffer file = {0};
    struct model model = {.tokenizer = tokenizer};
    json_t *config = tokenizer_config_load(folder, err);
    bool ok =
        config && file_read(path, MODEL_LIMIT_BYTES, &file, err) &&
        lfs_check_not_pointer(file.data, file.length, path, err) &&
        (read_model(&model, span_of_buffer(&file), config, err) || fail_context(err, "%s", path)) &&
        read_sidecar(tokenizer, folder, config, defaults_of(&model), err);
    json_decref(config);
    free(model.ranks);
    buffer_free(&file);
    free(path);
    return ok;
}
