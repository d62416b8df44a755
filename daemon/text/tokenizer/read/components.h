/* components.h - the stages of tokenizer.json, each a table of the components that it may hold. */
#pragma once

#include "text/tokenizer/config.h"
#include "text/tokenizer/parts.h"

struct reader {
    struct tokenizer *tokenizer;
    bool fused; /* the decoders so far have joined the tokens into one text */
    struct error *err;
};

struct component {
    const char *type; /* NULL ends a table */
    bool (*read)(struct reader *reader, const json_t *settings);
};

extern const struct component normalizers[];
extern const struct component pre_tokenizers[];
extern const struct component decoders[];

/* What a file without a decoder does: it puts spaces between the tokens. */
bool decode_with_spaces(struct reader *reader);

static inline struct span text_of(const json_t *object, const char *key)
{
    return span_of_json(json_object_get(object, key));
}

static inline bool is_set(const json_t *object, const char *key)
{
    return json_is_true(json_object_get(object, key));
}

static inline bool is_not_cleared(const json_t *object, const char *key)
{
    return !json_is_false(json_object_get(object, key));
}

static inline bool refuse(struct reader *reader, const char *what)
{
    return fail(reader->err, ERR_UNSUPPORTED, "%s is not supported", what);
}

/* Replace, which normalizers and decoders share. */
bool add_replace(struct reader *reader, struct steps *steps, const json_t *settings);

/* Metaspace, which pre-tokenizers and decoders share. */
bool metaspace_prepends(const json_t *settings);
bool check_one_character(struct reader *reader, const json_t *settings, const char *key);

/* Appends a regular expression that matches just this text. */
void append_quoted(struct buffer *pattern, struct span text);
