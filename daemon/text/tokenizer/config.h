/* config.h - the settings saved beside a vocabulary. */
#pragma once

#include "base/error.h"
#include "base/json/json.h"
#include "text/unicode.h"

/* The object in folder/name, or an empty one when there is no such file. NULL on an error. */
json_t *tokenizer_config_read_file(const char *folder, const char *name, struct error *err);

/* tokenizer_config.json combined with special_tokens_map.json; either may be missing. */
json_t *tokenizer_config_load(const char *folder, struct error *err);

/* The text of a token, which is saved as a string or as an object with "content". Else NULL. */
json_t *tokenizer_config_token(const json_t *value);

/* Whether a key names one special token, as "eos_token" does. */
bool tokenizer_config_is_token_key(const char *key);

/* The bytes of a JSON string; none for any other value. */
struct span span_of_json(const json_t *value);
