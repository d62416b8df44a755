/* translators.c - what the rows of flag_table.c do with their values. */
#include <stdlib.h>
#include <string.h>

#include "app/options/foreign/translation.h"
#include "base/json/json.h"
#include "base/memory.h"
#include "base/size.h"

/* A larger step only takes memory from the pool: a device is saturated long before. */
#define LARGEST_STEP_TOKENS 16384

struct synonym {
    const char *foreign, *own;
};

/* lorad's word for it, or the word itself if there is no synonym. */
static const char *own_word(const struct synonym *synonyms, const char *word)
{
    for (; synonyms->foreign; synonyms++)
        if (strcmp(synonyms->foreign, word) == 0)
            return synonyms->own;
    return word;
}

/* ---- The plain cases */

bool rename_flag(struct translation *translation, const struct foreign_flag *flag,
                 const char *value, struct error *err)
{
    (void)err;
    text_list_add(translation->native, "--%s=%s", flag->text, value);
    return true;
}

bool keep_part(struct translation *translation, const struct foreign_flag *flag, const char *value,
               struct error *err)
{
    translation->parts[flag->part] = value;
    return *value || fail(err, ERR_INVALID, "the value is empty");
}

/* The hub's settings are variables. No other thread exists yet. */
bool set_variable(struct translation *translation, const struct foreign_flag *flag,
                  const char *value, struct error *err)
{
    (void)translation;
    return setenv(flag->text, value, true) == 0 || fail_errno(err, "set %s", flag->text);
}

/* The flag asks explicitly for a token. With no value, it is the one that the hub's login saved. */
bool translate_hub_token(struct translation *translation, const struct foreign_flag *flag,
                         const char *value, struct error *err)
{
    unsetenv("HF_HUB_DISABLE_IMPLICIT_TOKEN");
    return strcasecmp(value, "true") == 0 || set_variable(translation, flag, value, err);
}

/* Once for a flag, however many values it has. */
static void explain(struct translation *translation, const struct foreign_flag *flag,
                    const char *verdict)
{
    char *notice = xasprintf("%s %s: %s", flag->name, verdict, flag->text);
    if (!text_list_has(translation->notices, notice))
        text_list_add(translation->notices, "%s", notice);
    free(notice);
}

bool not_needed(struct translation *translation, const struct foreign_flag *flag, const char *value,
                struct error *err)
{
    (void)value, (void)err;
    explain(translation, flag, "is not needed");
    return true;
}

/* A feature that lorad lacks, and that changes no answer. */
bool not_there(struct translation *translation, const struct foreign_flag *flag, const char *value,
               struct error *err)
{
    (void)value, (void)err;
    explain(translation, flag, "has no effect");
    return true;
}

bool not_supported(struct translation *translation, const struct foreign_flag *flag,
                   const char *value, struct error *err)
{
    (void)translation;
    return fail(err, ERR_UNSUPPORTED, "'%s' is not supported: %s", value, flag->text);
}

/* ---- Other words for the same thing */

bool translate_dtype(struct translation *translation, const struct foreign_flag *flag,
                     const char *value, struct error *err)
{
    static const struct synonym dtypes[] = {{"half", "f16"},      {"float16", "f16"},
                                            {"bfloat16", "bf16"}, {"float", "f32"},
                                            {"float32", "f32"},   {0}};
    (void)flag, (void)err;
    text_list_add(translation->native, "--dtype=%s", own_word(dtypes, value));
    return true;
}

/* With a scale for each token, E4M3 needs none of E5M2's range, and it is twice as exact. */
bool translate_kv_dtype(struct translation *translation, const struct foreign_flag *flag,
                        const char *value, struct error *err)
{
    static const struct synonym dtypes[] = {{"fp8_e4m3", "fp8"},           {"fp8_e5m2", "fp8"},
                                            {"fp8_per_token_head", "fp8"}, {"float16", "f16"},
                                            {"bfloat16", "bf16"},          {0}};
    (void)flag, (void)err;
    text_list_add(translation->native, "--kv-cache-dtype=%s", own_word(dtypes, value));
    return true;
}

bool translate_load_format(struct translation *translation, const struct foreign_flag *flag,
                           const char *value, struct error *err)
{
    static const struct synonym formats[] = {{"safetensors", "auto"},
                                             {"fastsafetensors", "auto"},
                                             {"runai_streamer", "auto"},
                                             {"bitsandbytes", "auto"},
                                             {0}};
    (void)flag, (void)err;
    text_list_add(translation->native, "--load-format=%s", own_word(formats, value));
    return true;
}

bool translate_log_level(struct translation *translation, const struct foreign_flag *flag,
                         const char *value, struct error *err)
{
    static const struct synonym levels[] = {
        {"critical", "error"}, {"CRITICAL", "error"}, {"trace", "debug"}, {0}};
    (void)flag, (void)err;
    text_list_add(translation->native, "--log-level=%s", own_word(levels, value));
    return true;
}

bool translate_quantization(struct translation *translation, const struct foreign_flag *flag,
                            const char *value, struct error *err)
{
    static const struct synonym modes[] = {
        {"none", "none"},
        {"int8", "int8"},
        {"eetq", "int8"},
        {"nf4", "nf4"},
        {"bitsandbytes-nf4", "nf4"},
        {"fp8", "fp8"},
        {0},
    };
    static const char *const stored[] = {
        "gptq", "gptq_marlin", "awq", "awq_marlin", "fbgemm_fp8", "compressed-tensors",
    };
    for (size_t i = 0; i < COUNT_OF(stored); i++) {
        if (strcmp(value, stored[i]) == 0) {
            text_list_add(translation->notices,
                          "%s %s is not needed: config.json says how a checkpoint is quantized",
                          flag->name, value);
            return true;
        }
    }
    /* The bare name of the library means 8 bits to LoRAX and 4 to vLLM. */
    const char *mode = strcmp(value, "bitsandbytes") == 0 ? flag->text : own_word(modes, value);
    if (mode == value)
        return fail(err, ERR_UNSUPPORTED,
                    "'%s' is not supported: lorad quantizes to int8, nf4 or fp8, and reads GPTQ, "
                    "AWQ, bitsandbytes and FP8 checkpoints",
                    value);
    if (strcmp(mode, value) != 0)
        text_list_add(translation->notices, "%s %s is served as --quantize %s", flag->name, value,
                      mode);
    text_list_add(translation->native, "--quantize=%s", mode);
    return true;
}

/* This is how vLLM is given a position scaling since it dropped --rope-scaling. */
bool translate_config_overrides(struct translation *translation, const struct foreign_flag *flag,
                                const char *value, struct error *err)
{
    (void)flag;
    const char *key;
    json_t *member, *overrides = json_parse(value, strlen(value), "the JSON", err);
    bool ok = overrides &&
              (json_is_object(overrides) || fail(err, ERR_INVALID, "the JSON must be an object"));
    json_object_foreach (overrides, key, member) {
        if (strcmp(key, "rope_scaling") != 0 && strcmp(key, "rope_parameters") != 0) {
            ok = fail(err, ERR_UNSUPPORTED, "'%s' is not supported; change it in config.json", key);
            break;
        }
        struct buffer scaling = {0};
        json_append(&scaling, member);
        text_list_add(translation->native, "--rope-scaling=%s", buffer_text(&scaling));
        buffer_free(&scaling);
    }
    json_decref(overrides);
    return ok;
}

/* Which library makes the masks changes no answer. Its other settings do. */
bool translate_structured_outputs(struct translation *translation, const struct foreign_flag *flag,
                                  const char *value, struct error *err)
{
    const char *key;
    json_t *member, *config = json_parse(value, strlen(value), "the JSON", err);
    bool ok =
        config && (json_is_object(config) || fail(err, ERR_INVALID, "the JSON must be an object"));
    json_object_foreach (config, key, member)
        if (ok && strcmp(key, "backend") != 0 && !json_is_false(member))
            ok = fail(err, ERR_UNSUPPORTED, "'%s' is not supported", key);
    json_decref(config);
    return ok && not_needed(translation, flag, value, err);
}

bool translate_device_ids(struct translation *translation, const struct foreign_flag *flag,
                          const char *value, struct error *err)
{
    (void)flag;
    text_list_add(translation->native, "--device=cuda:%s", value);
    return !value[strspn(value, "0123456789,")] ||
           fail(err, ERR_UNSUPPORTED,
                "'%s' is not supported: give numbers, or UUIDs in CUDA_VISIBLE_DEVICES", value);
}

/* LoRAX repeats its flag for each origin, where a repeat of lorad's option replaces the list. */
bool translate_origins(struct translation *translation, const struct foreign_flag *flag,
                       const char *value, struct error *err)
{
    (void)flag, (void)err;
    buffer_printf(&translation->origins, "%s,", value);
    text_list_add(translation->native, "--allowed-origins=%s", translation->origins.data);
    return true;
}

/* ---- Token counts */

/* vLLM reads 8k as 8000 and 8K as 8192. */
static bool parse_tokens(const char *text, double *out, struct error *err)
{
    static const char suffixes[] = "kKmM";
    static const double factors[] = {1e3, 0x1p10, 1e6, 0x1p20};
    char *end;
    *out = strtod(text, &end);
    const char *suffix = *end ? strchr(suffixes, *end) : NULL;
    if (suffix)
        *out *= factors[suffix - suffixes];
    return (end != text && !end[suffix != NULL]) ||
           fail(err, ERR_INVALID, "'%s' is not a whole number", text);
}

bool translate_context(struct translation *translation, const struct foreign_flag *flag,
                       const char *value, struct error *err)
{
    (void)flag;
    double tokens;
    if (!parse_tokens(value, &tokens, err))
        return false;
    text_list_add(translation->native, "--max-model-len=%.10g", tokens);
    return true;
}

bool translate_step_budget(struct translation *translation, const struct foreign_flag *flag,
                           const char *value, struct error *err)
{
    double tokens;
    if (!parse_tokens(value, &tokens, err))
        return false;
    if (tokens > LARGEST_STEP_TOKENS) {
        tokens = LARGEST_STEP_TOKENS;
        text_list_add(translation->notices,
                      "%s %s is lowered to %d: a prompt of any length goes in chunks", flag->name,
                      value, LARGEST_STEP_TOKENS);
    }
    text_list_add(translation->native, "--max-num-batched-tokens=%.10g", tokens);
    return true;
}

/* ---- Adapters */

bool translate_lora_module(struct translation *translation, const struct foreign_flag *flag,
                           const char *value, struct error *err)
{
    (void)flag;
    if (*value != '{') {
        text_list_add(translation->native, "--lora-modules=%s", value);
        return true;
    }
    const char *name = "", *path = "";
    json_t *module = json_parse(value, strlen(value), "the JSON", err);
    bool ok =
        module && json_read_string(module, "name", &name, err) &&
        json_read_string(module, "path", &path, err) &&
        ((*name && *path) || fail(err, ERR_INVALID, "give NAME=SOURCE, or a name and a path")) &&
        (!strchr(name, '=') || fail(err, ERR_INVALID, "a name can't hold '=' here"));
    if (ok)
        text_list_add(translation->native, "--lora-modules=%s=%s", name, path);
    json_decref(module);
    return ok;
}

/* LoRAX has an adapter's id where lorad has a name and a source. */
static void preload(struct translation *translation, const char *id, int length)
{
    int name_length = MIN((int)strcspn(id, "@"), length);
    char *module = xasprintf("--lora-modules=%.*s=%.*s", name_length, id, length, id);
    if (!text_list_has(translation->native, module)) {
        text_list_add(translation->native, "%s", module);
        text_list_add(translation->native, "--pin=%.*s", name_length, id);
        text_list_add(&translation->preloaded, "%.*s", length, id);
    }
    free(module);
}

bool translate_preloaded(struct translation *translation, const struct foreign_flag *flag,
                         const char *value, struct error *err)
{
    (void)flag, (void)err;
    while (*(value += strspn(value, ", "))) {
        int length = (int)strcspn(value, ",");
        preload(translation, value, length);
        value += length;
    }
    return true;
}

bool translate_default_adapter(struct translation *translation, const struct foreign_flag *flag,
                               const char *value, struct error *err)
{
    (void)flag, (void)err;
    if (*value) { /* LoRAX's default is an empty id. */
        preload(translation, value, (int)strlen(value));
        text_list_add(translation->native, "--default-adapter=%.*s", (int)strcspn(value, "@"),
                      value);
    }
    return true;
}

bool translate_adapter_source(struct translation *translation, const struct foreign_flag *flag,
                              const char *value, struct error *err)
{
    static const struct synonym reasons[] = {
        {"hub", "an id of the form ORG/NAME is on the hub"},
        {"s3", "an id of the form s3://BUCKET/PREFIX is in S3; a request for a new one needs "
               "--auto-import 's3://BUCKET/*'"},
        {"local", "a folder is known by its path; requests can name one once it is in "
                  "--preloaded-adapter-ids or --lora-modules PATH=PATH"},
        {0},
    };
    const char *reason = own_word(reasons, value);
    if (reason == value)
        return fail(err, ERR_UNSUPPORTED,
                    "'%s' is not supported: adapters come from the hub, S3 or a folder", value);
    text_list_add(translation->notices, "%s %s is not needed: %s", flag->name, value, reason);
    return keep_part(translation, flag, value, err);
}
