/* generation_config.c - end tokens and sampling defaults, for model_config.h. */
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"
#include "formats/model_config.h"

struct generation_config generation_config_neutral(void)
{
    return (struct generation_config){.temperature = 1, .top_p = 1, .repetition_penalty = 1};
}

static bool read_end_tokens(const json_t *file, uint32_t vocab, struct generation_config *config,
                            struct error *err)
{
    const json_t *value = json_field(file, "eos_token_id");
    if (!value)
        return true;
    size_t count = json_is_array(value) ? json_array_size(value) : 1;
    if (count > MAX_END_TOKENS)
        return fail(err, ERR_TOO_LARGE, "eos_token_id lists %zu tokens; the limit is %d", count,
                    MAX_END_TOKENS);
    config->end_token_count = 0;
    for (size_t i = 0; i < count; i++) {
        int64_t token = 0;
        if (!json_as_integer(json_is_array(value) ? json_array_get(value, i) : value, &token))
            return fail(err, ERR_INVALID, "eos_token_id must be an integer or a list of them");
        if (token >= 0 && token < vocab)
            config->end_tokens[config->end_token_count++] = (uint32_t)token;
    }
    return true;
}

static bool read_float(const json_t *file, const char *key, double lowest, double highest,
                       float *out, struct error *err)
{
    double value = *out;
    bool ok = json_read_number(file, key, lowest, highest, &value, err);
    *out = (float)value;
    return ok;
}

static bool read_sampling(const json_t *file, struct generation_config *config, struct error *err)
{
    int64_t top_k = config->top_k;
    bool ok = read_float(file, "temperature", 0, 100, &config->temperature, err) &&
              read_float(file, "top_p", 0, 1, &config->top_p, err) &&
              read_float(file, "min_p", 0, 1, &config->min_p, err) &&
              read_float(file, "repetition_penalty", 1e-3, 100, &config->repetition_penalty, err) &&
              json_read_integer(file, "top_k", -1, INT32_MAX, &top_k, err);
    config->top_k = top_k > 0 ? (uint32_t)top_k : 0;
    return ok;
}

bool generation_config_override(const char *text, struct generation_config *config,
                                struct error *err)
{
    static const char *const keys[] = {"temperature", "top_p", "min_p", "repetition_penalty",
                                       "top_k"};
    json_t *object = json_parse(text, strlen(text), "the JSON", err);
    bool ok = object &&
              (json_is_object(object) || fail(err, ERR_INVALID, "the JSON must be an object")) &&
              read_sampling(object, config, err);
    for (size_t i = 0; ok && i < COUNT_OF(keys); i++)
        json_object_del(object, keys[i]);
    if (ok && json_object_size(object) > 0)
        ok = fail(err, ERR_UNSUPPORTED, "'%s' is not supported; send it in requests",
                  json_object_iter_key(json_object_iter(object)));
    json_decref(object);
    return ok;
}

static bool read_file(const char *folder, const char *name, bool with_sampling, uint32_t vocab,
                      struct generation_config *config, struct error *err)
{
    char *path = path_join(folder, name);
    bool ok = true;
    if (path_exists(path)) {
        json_t *file = json_parse_file(path, err);
        ok = file && ((read_end_tokens(file, vocab, config, err) &&
                       (!with_sampling || read_sampling(file, config, err))) ||
                      fail_context(err, "%s", name));
        json_decref(file);
    }
    free(path);
    return ok;
}

bool generation_config_read(const char *folder, uint32_t vocab, struct generation_config *config,
                            struct error *err)
{
    return read_file(folder, "config.json", false, vocab, config, err) &&
           read_file(folder, "generation_config.json", true, vocab, config, err);
}
