#include "model/config/sampling_defaults.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/files/file.h"
#include "base/memory.h"
#include "base/size.h"

#define FILE_NAME "generation_config.json"

static const struct {
    const char *name;
    double lowest, highest;
} keys[SAMPLING_KEY_COUNT] = {
    [KEY_TEMPERATURE] = {"temperature", 0, 100},
    [KEY_TOP_P] = {"top_p", 0, 1},
    [KEY_TOP_K] = {"top_k", -1, INT32_MAX},
    [KEY_MIN_P] = {"min_p", 0, 1},
    [KEY_REPETITION_PENALTY] = {"repetition_penalty", 1e-3, 100},
    [KEY_PRESENCE_PENALTY] = {"presence_penalty", -2, 2},
    [KEY_FREQUENCY_PENALTY] = {"frequency_penalty", -2, 2},
    [KEY_MAX_NEW_TOKENS] = {"max_new_tokens", 1, INT32_MAX},
    [KEY_SKIP_SPECIAL_TOKENS] = {"skip_special_tokens", 0, 1},
};

const char *sampling_key_name(enum sampling_key key)
{
    return keys[key].name;
}

static bool read_value(const json_t *object, enum sampling_key key, double *out, struct error *err)
{
    const char *name = keys[key].name;
    bool flag = false, ok = false;
    int64_t count = 0;
    switch (key) {
    case KEY_SKIP_SPECIAL_TOKENS:
        ok = json_read_bool(object, name, &flag, err);
        *out = flag;
        return ok;
    case KEY_TOP_K:
    case KEY_MAX_NEW_TOKENS:
        ok = json_read_integer(object, name, (int64_t)keys[key].lowest, (int64_t)keys[key].highest,
                               &count, err);
        *out = (double)MAX(count, 0);
        return ok;
    default:
        return json_read_number(object, name, keys[key].lowest, keys[key].highest, out, err);
    }
}

static bool read_values(const json_t *object, struct sampling_defaults *out, struct error *err)
{
    *out = (struct sampling_defaults){0};
    for (enum sampling_key key = 0; key < SAMPLING_KEY_COUNT; key++) {
        out->is_set[key] = json_field(object, keys[key].name);
        if (!read_value(object, key, &out->values[key], err))
            return false;
    }
    return true;
}

/* vLLM does not apply these either. */
static void warn_of_unapplied(const json_t *file, json_t *warnings)
{
    static const struct {
        const char *name;
        double neutral;
    } others[] = {
        {"do_sample", 1},
        {"num_beams", 1},
        {"typical_p", 1},
        {"guidance_scale", 1},
        {"encoder_repetition_penalty", 1},
        {"top_h", 0},
        {"epsilon_cutoff", 0},
        {"eta_cutoff", 0},
        {"penalty_alpha", 0},
        {"no_repeat_ngram_size", 0},
        {"min_length", 0},
        {"min_new_tokens", 0},
        {"stop_strings", 0},
        {"bad_words_ids", 0},
        {"sequence_bias", 0},
        {"suppress_tokens", 0},
        {"begin_suppress_tokens", 0},
        {"forced_bos_token_id", -1},
        {"forced_eos_token_id", -1},
        {"exponential_decay_length_penalty", 0},
        {"watermarking_config", 0},
    };
    struct buffer names = {0};
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        const json_t *value = json_field(file, others[i].name);
        double number = json_is_number(value)  ? json_number_value(value)
                        : json_is_array(value) ? (double)json_array_size(value)
                                               : !json_is_false(value);
        if (value && number != others[i].neutral)
            buffer_printf(&names, "%s%s", names.length ? ", " : "", others[i].name);
    }
    if (names.length)
        json_array_append_new(warnings, json_sprintf(FILE_NAME " sets %s, which lorad does not "
                                                               "apply; requests set their own",
                                                     buffer_text(&names)));
    buffer_free(&names);
}

bool sampling_defaults_read(const char *folder, struct sampling_defaults *out, json_t *warnings,
                            struct error *err)
{
    *out = (struct sampling_defaults){0};
    char *path = path_join(folder, FILE_NAME);
    json_t *file = path_exists(path) ? json_parse_file(path, err) : json_object();
    bool ok = file && (read_values(file, out, err) || fail_context(err, FILE_NAME));
    if (ok)
        warn_of_unapplied(file, warnings);
    else
        err->field[0] = '\0'; /* A key of the file is no field of the caller's request. */
    json_decref(file);
    free(path);
    return ok;
}

static bool is_key(const char *name)
{
    for (enum sampling_key key = 0; key < SAMPLING_KEY_COUNT; key++)
        if (strcmp(name, keys[key].name) == 0)
            return true;
    return false;
}

bool sampling_defaults_from_json(const json_t *object, struct sampling_defaults *out,
                                 struct error *err)
{
    if (!json_is_object(object))
        return fail(err, ERR_INVALID, "the JSON must be an object");
    const char *name;
    const json_t *value;
    json_object_foreach ((json_t *)object, name, value)
        if (!is_key(name))
            return fail(err, ERR_UNSUPPORTED, "'%.80s' is not supported; send it in requests",
                        name);
    return read_values(object, out, err);
}

bool sampling_defaults_parse(const char *text, struct sampling_defaults *out, struct error *err)
{
    json_t *object = json_parse(text, strlen(text), "the JSON", err);
    bool ok = object && sampling_defaults_from_json(object, out, err);
    json_decref(object);
    return ok;
}

struct sampling_text sampling_defaults_text(const struct sampling_defaults *defaults)
{
    struct sampling_text out = {"{"};
    size_t length = 1;
    for (enum sampling_key key = 0; key < SAMPLING_KEY_COUNT; key++) {
        if (!defaults->is_set[key])
            continue;
        char value[32];
        if (key == KEY_SKIP_SPECIAL_TOKENS)
            snprintf(value, sizeof value, "%s", defaults->values[key] != 0 ? "true" : "false");
        else
            snprintf(value, sizeof value, "%.10g", defaults->values[key] + 0.0); /* not -0 */
        length += snprintf(out.text + length, sizeof out.text - length, "%s\"%s\":%s",
                           length > 1 ? "," : "", keys[key].name, value);
    }
    out.text[length] = '}';
    return out;
}

json_t *sampling_defaults_json(const struct sampling_defaults *defaults)
{
    return json_loads(sampling_defaults_text(defaults).text, 0, NULL);
}

void sampling_defaults_overlay(struct sampling_defaults *defaults,
                               const struct sampling_defaults *upper)
{
    for (enum sampling_key key = 0; key < SAMPLING_KEY_COUNT; key++)
        if (upper->is_set[key]) {
            defaults->is_set[key] = true;
            defaults->values[key] = upper->values[key];
        }
}
