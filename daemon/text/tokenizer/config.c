#include "text/tokenizer/config.h"

#include <stdlib.h>

#include "base/files/file.h"
#include "base/text/cstring.h"

json_t *tokenizer_config_read_file(const char *folder, const char *name, struct error *err)
{
    char *path = path_join(folder, name);
    json_t *object = path_exists(path) ? json_parse_file(path, err) : json_object();
    free(path);
    return object;
}

json_t *tokenizer_config_load(const char *folder, struct error *err)
{
    json_t *config = tokenizer_config_read_file(folder, "tokenizer_config.json", err);
    json_t *map =
        config ? tokenizer_config_read_file(folder, "special_tokens_map.json", err) : NULL;
    if (!map) {
        json_decref(config);
        return NULL;
    }
    /* The map is the authority only in saves from before added_tokens_decoder. */
    if (json_field(config, "added_tokens_decoder"))
        json_object_update_missing(config, map);
    else
        json_object_update(config, map);
    json_decref(map);
    return config;
}

json_t *tokenizer_config_token(const json_t *value)
{
    const json_t *text = json_is_object(value) ? json_object_get(value, "content") : value;
    return json_is_string(text) ? (json_t *)text : NULL;
}

bool tokenizer_config_is_token_key(const char *key)
{
    return text_ends_with(key, "_token");
}

struct span span_of_json(const json_t *value)
{
    if (!json_is_string(value))
        return span_of("");
    return (struct span){json_string_value(value), json_string_length(value)};
}
