/* parts.h - the inside of a tokenizer, which a reader for each file format fills.
 *
 * Encoding goes down the struct: cut out added tokens, normalize what lies between them, cut out
 * the added tokens that match normalized text, pre-tokenize the rest, and merge each piece.
 */
#pragma once

#include "base/json/json.h"
#include "text/tokenizer/added.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/steps.h"
#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/vocabulary.h"

struct tokenizer {
    struct added_set added;
    struct steps normalizer;
    struct added_set added_normalized;
    struct steps pre_tokenizer;
    struct bpe bpe;
    struct token_list prefix; /* the special tokens around a text */
    struct token_list suffix;
    bool has_pair;             /* else each text of a pair gets its own prefix and suffix */
    struct token_list pair[3]; /* the special tokens before, between and after the two */

    struct vocabulary vocabulary;
    struct steps decoder; /* rewrite each token's spelling, before `decoding` applies */
    struct decoding decoding;
    struct digest digest;
    struct digest file_digest;
    bool uses_added_tokens_file; /* it adds to what tokenizer.json has */
};

/* The readers. Each fills an empty tokenizer, which the caller frees on failure. */
bool read_tokenizer_json(struct tokenizer *tokenizer, const char *folder, struct error *err);
bool read_sentencepiece(struct tokenizer *tokenizer, const char *folder, struct error *err);
bool read_vocab_and_merges(struct tokenizer *tokenizer, const char *folder, struct error *err);

/* Amends what was read from tokenizer.json by the tokens that the files beside it name. */
bool read_configured_tokens(struct tokenizer *tokenizer, const char *folder, struct error *err);

/* ---- What the readers share */

/* Adds the mergeable tokens of an object from spellings to ids. */
bool read_vocabulary(struct tokenizer *tokenizer, const json_t *ids, struct error *err);

/* Adds an added token, as an object with "content" and flags describes it. The normalizer must be
 * complete. */
bool read_added_token(struct tokenizer *tokenizer, const json_t *entry, int64_t id,
                      struct error *err);

/* For the formats that hold only a vocabulary: takes added tokens from `config`, which is from
 * tokenizer_config_load, and from added_tokens.json. Then sets the prefix and suffix. */
struct sidecar_defaults {
    bool add_bos;
    uint32_t bos; /* or NO_TOKEN */
    uint32_t eos;
    bool match_raw_text; /* whatever a token's "normalized" says */
};
bool read_sidecar(struct tokenizer *tokenizer, const char *folder, const json_t *config,
                  struct sidecar_defaults defaults, struct error *err);
