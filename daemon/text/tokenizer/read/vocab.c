/* vocab.c - vocab.json with merges.txt. How text is split is not in these files; it follows
 * from the tokenizer_class in tokenizer_config.json.
 */
#include <stdlib.h>

#include "base/files/file.h"
#include "base/files/lfs.h"
#include "base/size.h"
#include "base/text/utf8.h"
#include "text/tokenizer/config.h"
#include "text/tokenizer/parts.h"

#define MERGES_LIMIT_BYTES (64 * MIB)

static bool add_qwen_steps(struct tokenizer *tokenizer, bool add_prefix_space, struct error *err)
{
    struct step split = {
        .kind = STEP_SPLIT,
        .pattern = span_of("(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}"
                           "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"),
    };
    return steps_add(&tokenizer->normalizer, (struct step){.kind = STEP_NFC}, err) &&
           steps_add(&tokenizer->pre_tokenizer, split, err) &&
           steps_add_byte_level(&tokenizer->pre_tokenizer, add_prefix_space, false, err);
}

static bool add_steps(struct tokenizer *tokenizer, const char *folder, const json_t *config,
                      struct error *err)
{
    struct span class = span_of_json(json_field(config, "tokenizer_class"));
    bool add_prefix_space = json_is_true(json_field(config, "add_prefix_space"));
    if (span_starts_with(class, span_of("Qwen2Tokenizer")))
        return add_qwen_steps(tokenizer, add_prefix_space, err);
    if (span_starts_with(class, span_of("GPT2Tokenizer")))
        return steps_add_byte_level(&tokenizer->pre_tokenizer, add_prefix_space, true, err);
    return fail(err, ERR_UNSUPPORTED,
                "%s: vocab.json needs a tokenizer_class of GPT2Tokenizer or Qwen2Tokenizer in "
                "tokenizer_config.json, not '%s'; save the tokenizer as tokenizer.json instead",
                folder, class.data);
}

static bool read_vocab_file(struct tokenizer *tokenizer, const char *folder, struct error *err)
{
    char *path = path_join(folder, "vocab.json");
    json_t *ids = json_parse_file(path, err);
    bool ok = ids && (read_vocabulary(tokenizer, ids, err) || fail_context(err, "%s", path));
    json_decref(ids);
    free(path);
    return ok;
}

static bool read_merge_lines(struct tokenizer *tokenizer, struct span text, struct error *err)
{
    if (!utf8_is_valid(text.data, text.length))
        return fail(err, ERR_INVALID, "the file is not UTF-8");
    size_t start = span_starts_with(text, span_of("\xef\xbb\xbf")) ? 3 : 0;
    for (size_t end = 0; start < text.length; start = end + 1) {
        end = span_find(text, start, span_of("\n"));
        end = MIN(end, text.length);
        struct span line = span_part(text, start, end);
        if (line.length > 0 && line.data[line.length - 1] == '\r')
            line.length--;
        if (line.length > 0 && !span_starts_with(line, span_of("#version")) &&
            !bpe_add_merge_line(&tokenizer->bpe, &tokenizer->vocabulary, line, err))
            return false;
    }
    return true;
}

static bool read_merges_file(struct tokenizer *tokenizer, const char *folder, struct error *err)
{
    char *path = path_join(folder, "merges.txt");
    struct buffer text = {0};
    bool ok =
        file_read(path, MERGES_LIMIT_BYTES, &text, err) &&
        lfs_check_not_pointer(text.data, text.length, path, err) &&
        (read_merge_lines(tokenizer, span_of_buffer(&text), err) || fail_context(err, "%s", path));
    buffer_free(&text);
    free(path);
    return ok;
}

bool read_vocab_and_merges(struct tokenizer *tokenizer, const char *folder, struct error *err)
{
    tokenizer->decoding.byte_level = true;
    struct sidecar_defaults defaults = {.bos = NO_TOKEN, .eos = NO_TOKEN};
    json_t *config = tokenizer_config_load(folder, err);
    bool ok = config && add_steps(tokenizer, folder, config, err) &&
              read_vocab_file(tokenizer, folder, err) && read_merges_file(tokenizer, folder, err) &&
              read_sidecar(tokenizer, folder, config, defaults, err);
    json_decref(config);
    return ok;
}
