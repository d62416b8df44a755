/* sampling_defaults.h - the settings of generation_config.json that fill a request's unset fields.
 *
 * They come in layers: the base's file, then the adapter's, then --override-generation-config.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "base/json/json.h"

enum sampling_key {
    KEY_TEMPERATURE,
    KEY_TOP_P,
    KEY_TOP_K, /* 0 for no limit */
    KEY_MIN_P,
    KEY_REPETITION_PENALTY,
    KEY_PRESENCE_PENALTY,
    KEY_FREQUENCY_PENALTY,
    KEY_MAX_NEW_TOKENS,
    KEY_SKIP_SPECIAL_TOKENS, /* 0 or 1 */
    SAMPLING_KEY_COUNT,
};

/* A zeroed struct sets nothing. */
struct sampling_defaults {
    bool is_set[SAMPLING_KEY_COUNT];
    double values[SAMPLING_KEY_COUNT];
};

const char *sampling_key_name(enum sampling_key key);

/* From a folder's generation_config.json, which may be missing and may have any other keys. If some
 * of those steer transformers' generate(), a sentence that names them is added to the array
 * `warnings`, which may be NULL. */
bool sampling_defaults_read(const char *folder, struct sampling_defaults *out, json_t *warnings,
                            struct error *err);

/* From an object, or the text of one, that has no other key. */
bool sampling_defaults_from_json(const json_t *object, struct sampling_defaults *out,
                                 struct error *err);
bool sampling_defaults_parse(const char *text, struct sampling_defaults *out, struct error *err);

/* A JSON object. Catalogs store and compare this text, so its spelling must never change. */
struct sampling_text {
    char text[512];
};
struct sampling_text sampling_defaults_text(const struct sampling_defaults *defaults);

/* The same as a new value. */
json_t *sampling_defaults_json(const struct sampling_defaults *defaults);

/* What `upper` sets replaces what `defaults` has. */
void sampling_defaults_overlay(struct sampling_defaults *defaults,
                               const struct sampling_defaults *upper);
