#include "formats/peft/config.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/files/file.h"
#include "base/files/other_formats.h"
#include "base/memory.h"
#include "base/size.h"
#include "base/text/cstring.h"

#define CONFIG_LIMIT_BYTES (4 * MIB)
#define MERGE_INSTEAD "merge it into its base with PEFT's merge_and_unload and serve that model"

// clang-format off
static const char *const known_keys[] = {
    /* Read here or in select.c. */
    "peft_type", "task_type", "r", "lora_alpha", "use_rslora", "use_dora", "lora_bias", "bias",
    "init_lora_weights", "ensure_weight_tying", "base_model_name_or_path", "revision",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "rank_pattern",
    "alpha_pattern", "modules_to_save", "trainable_token_indices", "target_parameters",
    /* Notes, and what PEFT derives afresh when it loads an adapter. */
    "peft_version", "auto_mapping", "inference_mode", "runtime_config", "fan_in_fan_out",
    "merge_weights", "modules_to_tie", "target_modules_to_tie",
    /* Training only, or idle unless a refused setting is on. */
    "lora_dropout", "eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config",
    "velora_config", "monteclora_config", "qalora_group_size", "megatron_core",
    /* Notes that trainers add: Unsloth, Axolotl and ms-swift. */
    "unsloth_training_method", "unsloth_load_in_4bit", "nvfp4_merge_aware", "lora_dtype",
    "lorap_lr_ratio", "lorap_emb_lr",
};
// clang-format on

static const struct refused_key {
    const char *key, *reason, *remedy;
} refused_keys[] = {
    {"layer_replication", "changes the stack of layers", MERGE_INSTEAD},
    {"kasa_config", "truncates the base's singular values", MERGE_INSTEAD},
    {"use_bdlora", "makes the factors block-diagonal", MERGE_INSTEAD},
    {"alora_invocation_tokens", "turns the adapter on in mid-prompt", "train it as plain LoRA"},
    {"use_qalora", "pools the inputs of each projection", "train it as plain LoRA"},
    {"arrow_config", "routes tokens among adapters", "import those adapters one by one"},
    {"megatron_config", "needs Megatron's parallel layers", "export it for transformers"},
};

/* Values of init_lora_weights that leave the base alone, and the starts of those that don't. */
static const char *const harmless_starts[] = {"gaussian", "eva", "orthogonal", "mica", "nora"};
static const char *const base_changing_starts[] = {"pissa", "olora", "corda", "astra", "lora_ga"};

static bool is_listed(const char *text, const char *const *list, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (strcmp(text, list[i]) == 0)
            return true;
    return false;
}

static bool is_empty(const json_t *value)
{
    if (json_is_number(value) || json_is_true(value))
        return false;
    return json_string_length(value) + json_array_size(value) + json_object_size(value) == 0;
}

static bool check_method(const json_t *root, struct error *err)
{
    const char *method = NULL, *task = "CAUSAL_LM";
    if (!json_read_string(root, "peft_type", &method, err) ||
        !json_read_string(root, "task_type", &task, err))
        return false;
    if (json_field(root, "lora_parameters") && (!method || json_field(root, "fine_tune_type")))
        return fail(err, ERR_UNSUPPORTED, MLX_ADVICE);
    if (!method)
        return fail(err, ERR_INVALID, "peft_type is missing: save the adapter with PEFT");
    if (strcasecmp(method, "LORA") != 0)
        return fail(
            err, ERR_UNSUPPORTED,
            "peft_type is '%s', and lorad serves LORA only: train it as LoRA, or " MERGE_INSTEAD,
            method);
    if (strcasecmp(task, "CAUSAL_LM") != 0 && strcasecmp(task, "SEQ_CLS") != 0 &&
        strcasecmp(task, "FEATURE_EXTRACTION") != 0)
        return fail(err, ERR_UNSUPPORTED,
                    "task_type is '%s', and lorad serves CAUSAL_LM, SEQ_CLS and "
                    "FEATURE_EXTRACTION: if the adapter was trained for one of those, say so there",
                    task);
    return true;
}

static bool check_initialisation(const json_t *root, struct error *err)
{
    const json_t *value = json_field(root, "init_lora_weights");
    if (!value || json_is_boolean(value))
        return true;
    const char *start = json_string_value(value);
    if (!start)
        return fail(err, ERR_INVALID, "init_lora_weights must be true, false or a string");
    for (size_t i = 0; i < COUNT_OF(harmless_starts); i++)
        if (strcasecmp(start, harmless_starts[i]) == 0)
            return true;
    for (size_t i = 0; i < COUNT_OF(base_changing_starts); i++)
        if (strncasecmp(start, base_changing_starts[i], strlen(base_changing_starts[i])) == 0)
            return fail(
                err, ERR_UNSUPPORTED,
                "init_lora_weights is '%s', which changed the base weights: convert the "
                "adapter with save_pretrained(path_initial_model_for_weight_conversion=...)",
                start);
    return fail(err, ERR_UNSUPPORTED,
                "init_lora_weights is '%s', which %s the base weights: serve the base as it was "
                "during training, and set init_lora_weights to true",
                start, strcmp(start, "loftq") == 0 ? "changed" : "may have changed");
}

static bool check_key(const char *key, const json_t *value, const struct peft_options *options,
                      struct peft_config *config, struct error *err)
{
    if (is_empty(value) || is_listed(key, known_keys, COUNT_OF(known_keys)))
        return true;
    for (size_t i = 0; i < COUNT_OF(refused_keys); i++)
        if (strcmp(key, refused_keys[i].key) == 0)
            return fail(err, ERR_UNSUPPORTED, "%s %s, which lorad does not support: %s", key,
                        refused_keys[i].reason, refused_keys[i].remedy);
    if (!is_listed(key, options->ignore_keys, options->ignore_key_count))
        return fail(err, ERR_UNSUPPORTED,
                    "the unknown key '%.100s' may change the adapter's answers; if it does not, "
                    "give --ignore-key %.100s to loractl or to lorad",
                    key, key);
    buffer_printf(&config->overruled_keys, "%s%s", config->overruled_keys.length ? ", " : "", key);
    return true;
}

static bool check_keys(const struct peft_options *options, struct peft_config *config,
                       struct error *err)
{
    const char *key = NULL;
    const json_t *value = NULL;
    json_object_foreach (config->root, key, value) {
        if (!check_key(key, value, options, config, err))
            return false;
    }
    return true;
}

/* The tensors say which biases were trained, and PEFT loads them whatever this key says. */
static bool check_bias(const json_t *root, struct error *err)
{
    static const char *const choices[] = {"none", "all", "lora_only"};
    const char *bias = "none";
    return json_read_string(root, "bias", &bias, err) &&
           (is_listed(bias, choices, COUNT_OF(choices)) ||
            fail(err, ERR_INVALID, "bias is '%s'; it must be none, all or lora_only", bias));
}

/* Python's NaN is parsed as null, and must not turn into the default. */
static bool check_not_null(const json_t *root, const char *key, struct error *err)
{
    return !json_is_null(json_object_get(root, key)) ||
           fail(err, ERR_INVALID, "%s must be a number", key);
}

static bool read_settings(struct peft_config *config, struct error *err)
{
    const json_t *root = config->root;
    if (!check_not_null(root, "r", err) || !check_not_null(root, "lora_alpha", err) ||
        !json_read_count(root, "r", 1, MAX_RANK, &config->rank, err) ||
        !json_read_number(root, "lora_alpha", -PEFT_MAX_ALPHA, PEFT_MAX_ALPHA, &config->alpha,
                          err) ||
        !json_read_bool(root, "use_rslora", &config->rslora, err) ||
        !json_read_bool(root, "use_dora", &config->dora, err) ||
        !json_read_bool(root, "lora_bias", &config->lora_bias, err) ||
        !json_read_bool(root, "ensure_weight_tying", &config->keep_tied, err) ||
        !json_read_string(root, "base_model_name_or_path", &config->declared_base, err) ||
        !json_read_string(root, "revision", &config->declared_revision, err))
        return false;
    const char *version = json_string_value(json_field(root, "peft_version"));
    config->ties_less = version && text_starts_with(version, "0.18.");
    if (config->declared_base && !*config->declared_base)
        config->declared_base = NULL;
    if (config->dora && config->lora_bias)
        return fail(err, ERR_INVALID, "use_dora and lora_bias are both set, which PEFT forbids");
    return true;
}

static json_t *parse_config(const char *folder, struct error *err)
{
    char *path = path_join(folder, PEFT_CONFIG_FILE);
    struct buffer text = {0};
    json_t *root = NULL;
    if (file_read(path, CONFIG_LIMIT_BYTES, &text, err))
        root = json_parse(text.data, text.length, PEFT_CONFIG_FILE, err);
    buffer_free(&text);
    free(path);
    return root;
}

bool peft_config_read(const char *folder, const struct peft_options *options,
                      struct peft_config *out, struct error *err)
{
    *out = (struct peft_config){.root = parse_config(folder, err), .rank = 8, .alpha = 8};
    if (!out->root)
        return false;
    if (!json_is_object(out->root))
        return fail(err, ERR_INVALID, PEFT_CONFIG_FILE " must hold a JSON object");
    out->task = peft_config_task(out->root, folder);
    bool ok = check_method(out->root, err) && check_initialisation(out->root, err) &&
              check_keys(options, out, err) && check_bias(out->root, err) &&
              read_settings(out, err);
    return ok || fail_context(err, PEFT_CONFIG_FILE);
}

enum task peft_folder_task(const char *folder)
{
    struct error ignored;
    json_t *root = parse_config(folder, &ignored);
    enum task task = peft_config_task(root, folder);
    json_decref(root);
    return task;
}

void peft_config_free(struct peft_config *config)
{
    json_decref(config->root);
    buffer_free(&config->overruled_keys);
}
