/* end_tokens.c - the tokens that end a reply, for config.h. */
#include <stdlib.h>

#include "base/files/file.h"
#include "base/json/json.h"
#include "model/config/config.h"

static bool read_ids(const json_t *file, uint32_t vocab, struct end_tokens *out, struct error *err)
{
    const json_t *value = json_field(file, "eos_token_id");
    if (!value)
        return true;
    size_t count = json_is_array(value) ? json_array_size(value) : 1;
    if (count > MAX_END_TOKENS)
        return fail(err, ERR_TOO_LARGE, "eos_token_id lists %zu tokens; the limit is %d", count,
                    MAX_END_TOKENS);
    out->count = 0;
    for (size_t i = 0; i < count; i++) {
        int64_t token = 0;
        if (!json_as_integer(json_is_array(value) ? json_array_get(value, i) : value, &token))
            return fail(err, ERR_INVALID, "eos_token_id must be an integer or a list of them");
        if (token >= 0 && token < vocab)
            out->ids[out->count++] = (uint32_t)token;
    }
    return true;
}

static bool read_file(const char *folder, const char *name, uint32_t vocab, struct end_tokens *out,
                      struct error *err)
{
    char *path = path_join(folder, name);
    json_t *file = path_exists(path) ? json_parse_file(path, err) : json_object();
    bool ok = file && ((read_ids(json_field(file, "text_config"), vocab, out, err) &&
                        read_ids(file, vocab, out, err)) ||
                       fail_context(err, "%s", name));
    json_decref(file);
    free(path);
    return ok;
}

bool end_tokens_read(const char *folder, uint32_t vocab, struct end_tokens *out, struct error *err)
{
    *out = (struct end_tokens){0};
    return read_file(folder, "config.json", vocab, out, err) &&
           read_file(folder, "generation_config.json", vocab, out, err);
}
