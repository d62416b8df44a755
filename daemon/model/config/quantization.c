#include "model/config/quantization.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/memory.h"
#include "base/text/cstring.h"
#include "model/config/config.h"

#define INSTEAD "; serve the unquantized model, with --quantize if it is too large"

/* Whether an unset key's default, or else its value, is this word in any case. */
static bool is_word(const json_t *config, const char *key, const char *unset, const char *word)
{
    const json_t *value = json_field(config, key);
    const char *text = value ? json_string_value(value) : unset;
    return text && strcasecmp(text, word) == 0;
}

/* Passes when `supported`; else names the key with its value, and what lorad takes there. */
static bool require(bool supported, const json_t *config, const char *key, const char *taken,
                    struct error *err)
{
    if (supported)
        return true;
    struct buffer value = {0};
    if (json_field(config, key))
        json_append(&value, json_field(config, key));
    fail(err, ERR_UNSUPPORTED, "%s is %.100s, and lorad takes %s" INSTEAD, key,
         value.length ? buffer_text(&value) : "unset", taken);
    buffer_free(&value);
    return false;
}

static bool require_word(const json_t *config, const char *key, const char *unset, const char *word,
                         struct error *err)
{
    return require(is_word(config, key, unset, word), config, key, word, err);
}

static bool require_bits(const json_t *config, const char *key, int64_t wanted, struct error *err)
{
    int64_t bits = 0;
    return require(json_as_integer(json_field(config, key), &bits) && bits == wanted, config, key,
                   wanted == 4 ? "4" : "8", err);
}

static bool require_unset(const json_t *config, const char *key, struct error *err)
{
    const json_t *value = json_field(config, key);
    bool is_empty = json_is_false(value) || (json_is_object(value) && json_object_size(value) == 0);
    return require(!value || is_empty, config, key, "none", err);
}

static bool is_group_size(int64_t columns)
{
    return columns > 0 && columns <= MAX_INTERMEDIATE && columns % GROUP_UNIT == 0;
}

static bool read_group_size(const json_t *config, struct quantization *out, struct error *err)
{
    int64_t size = 128;
    if (!json_read_integer(config, "group_size", INT32_MIN, INT32_MAX, &size, err))
        return false;
    out->quant.group = size < 0 ? 0 : size;
    return require(size == -1 || is_group_size(size), config, "group_size",
                   "-1 or a multiple of 16", err);
}

/* The rows and columns that share a scale. */
static bool read_tile(const json_t *config, const char *key, struct quantization *out,
                      struct error *err)
{
    const json_t *tile = json_field(config, key);
    int64_t rows = 0, columns = 0;
    bool valid = json_array_size(tile) == 2 && json_as_integer(json_array_get(tile, 0), &rows) &&
                 json_as_integer(json_array_get(tile, 1), &columns) && rows > 0 &&
                 rows <= MAX_INTERMEDIATE && is_group_size(columns);
    out->scale_rows = rows;
    out->quant.group = columns;
    return require(valid, config, key, "[rows, a multiple of 16]", err);
}

/* GPTQModel's `dynamic` maps patterns of modules to their own settings. With "-:" before it, a
 * pattern names modules to skip. */
static bool check_overrides(const json_t *config, struct error *err)
{
    static const char *const keys[] = {"bits", "group_size"};
    const char *pattern = NULL;
    const json_t *own = NULL;
    json_object_foreach (json_field(config, "dynamic"), pattern, own) {
        for (size_t i = 0; !text_starts_with(pattern, "-:") && i < COUNT_OF(keys); i++)
            if (json_field(own, keys[i]) &&
                !json_equal(json_field(own, keys[i]), json_field(config, keys[i])))
                return fail(err, ERR_UNSUPPORTED,
                            "dynamic gives '%.100s' its own %s, and lorad takes one for the whole "
                            "model" INSTEAD,
                            pattern, keys[i]);
    }
    return true;
}

/* GPTQModel writes these with any method. A rotation transforms inputs at run time, and an adapter
 * corrects the weights from another file. */
static bool check_additions(const json_t *config, struct error *err)
{
    return require_unset(config, "rotation", err) && require_unset(config, "adapter", err) &&
           check_overrides(config, err);
}

/* ---- One function for each quant_method, which amends the defaults in its row of the table. */

static bool read_gptq(const json_t *config, struct quantization *out, struct error *err)
{
    const char *key = json_field(config, "checkpoint_format") ? "checkpoint_format" : "format";
    if (is_word(config, key, NULL, "gptq_v2"))
        out->packing = PACKING_GPTQ_V2;
    else if (!require(is_word(config, key, "gptq", "gptq"), config, key, "gptq or gptq_v2", err))
        return false;
    bool ok =
        require_bits(config, "bits", 4, err) && read_group_size(config, out, err) &&
        require_word(config, "pack_dtype", "int32", "int32", err) &&
        require(!json_is_true(json_field(config, "is_marlin_format")), config, "is_marlin_format",
                "false", err) &&
        require(!json_is_true(json_field(config, "lm_head")), config, "lm_head", "false", err) &&
        json_read_bool(config, "desc_act", &out->quant.permuted, err);
    out->quant.permuted &= out->quant.group != 0;
    return ok;
}

static bool read_awq(const json_t *config, struct quantization *out, struct error *err)
{
    return require_bits(config, "bits", 4, err) &&
           require_word(config, "version", "gemm", "gemm", err) &&
           require_word(config, "format", "gemm", "gemm", err) &&
           require(!is_word(config, "backend", NULL, "llm-awq"), config, "backend", "autoawq",
                   err) &&
           require(!json_is_false(json_field(config, "zero_point")), config, "zero_point", "true",
                   err) &&
           read_group_size(config, out, err);
}

static bool read_bitsandbytes(const json_t *config, struct quantization *out, struct error *err)
{
    if (!json_is_true(json_field(config, "load_in_8bit")))
        return require_word(config, "bnb_4bit_quant_type", "fp4", "nf4", err);
    out->packing = PACKING_BNB_INT8;
    out->quant = (struct quant_format){.kind = QUANT_INT8};
    return true;
}

/* GPTQModel, which alone writes weight_scale_semantics, divides by the scales. */
static bool read_fp8(const json_t *config, struct quantization *out, struct error *err)
{
    out->fp8_activations = true; /* these methods have no scheme without them */
    return require_word(config, "fmt", "e4m3", "e4m3", err) &&
           require_unset(config, "weight_scale_semantics", err) &&
           (!json_field(config, "weight_block_size") ||
            read_tile(config, "weight_block_size", out, err));
}

static bool read_compressed_weights(const json_t *weights, struct quantization *out,
                                    struct error *err)
{
    if (!is_word(weights, "type", "int", "float"))
        out->quant.kind = QUANT_INT8;
    if (!require_bits(weights, "num_bits", 8, err) ||
        !require(!json_is_false(json_field(weights, "symmetric")), weights, "symmetric", "true",
                 err))
        return false;
    if (is_word(weights, "strategy", json_field(weights, "group_size") ? "group" : NULL, "group"))
        return read_group_size(weights, out, err);
    if (is_word(weights, "strategy", NULL, "block"))
        return read_tile(weights, "block_structure", out, err);
    return require(is_word(weights, "strategy", "tensor", "tensor") ||
                       is_word(weights, "strategy", NULL, "channel"),
                   weights, "strategy", "tensor, channel, group or block", err);
}

/* A group's own format wins over the config's, which is "mixed-precision" if the groups differ. */
static bool read_compressed_group(const json_t *config, const json_t *group,
                                  struct quantization *out, struct error *err)
{
    const json_t *owner = json_field(group, "format") ? group : config;
    bool whole_bytes = is_word(owner, "format", NULL, "float-quantized") ||
                       is_word(owner, "format", NULL, "int-quantized") ||
                       is_word(owner, "format", NULL, "naive-quantized");
    const json_t *inputs = json_field(group, "input_activations");
    out->fp8_activations = is_word(inputs, "type", NULL, "float");
    return require(whole_bytes, owner, "format", "float-quantized or int-quantized", err) &&
           read_compressed_weights(json_field(group, "weights"), out, err);
}

static bool is_same_format(const struct quantization *a, const struct quantization *b)
{
    return a->quant.kind == b->quant.kind && a->quant.group == b->quant.group &&
           a->scale_rows == b->scale_rows;
}

/* A group without weights quantizes only activations or attention, and there may be no other. */
static bool read_compressed(const json_t *config, struct quantization *out, struct error *err)
{
    const struct quantization defaults = *out;
    bool has_weights = false;
    const char *name = NULL;
    const json_t *group = NULL;
    json_object_foreach (json_field(config, "config_groups"), name, group) {
        struct quantization own = defaults;
        if (json_is_object(group) && !json_field(group, "weights"))
            continue;
        if (!read_compressed_group(config, group, &own, err) ||
            !require(json_is_object(group) && (!has_weights || is_same_format(&own, out)), config,
                     "config_groups", "groups that spell out one scheme for weights", err))
            return false;
        own.fp8_activations &= !has_weights || out->fp8_activations;
        *out = own;
        has_weights = true;
    }
    if (!has_weights) {
        out->packing = PACKING_NONE;
        out->quant = (struct quant_format){0};
    }
    return require_unset(config, "transform_config", err);
}

static const struct method {
    const char *name;
    bool (*read)(const json_t *config, struct quantization *out, struct error *err);
    enum packing packing;
    struct quant_format quant;
} methods[] = {
    {"gptq", read_gptq, PACKING_GPTQ, {.kind = QUANT_UINT4}},
    {"awq", read_awq, PACKING_AWQ, {.kind = QUANT_UINT4}},
    {"bitsandbytes", read_bitsandbytes, PACKING_BNB_NF4, {.kind = QUANT_NF4, .group = NF4_GROUP}},
    {"fp8", read_fp8, PACKING_BYTES, {.kind = QUANT_FP8}},
    {"fbgemm_fp8", read_fp8, PACKING_BYTES, {.kind = QUANT_FP8}},
    {"compressed-tensors", read_compressed, PACKING_BYTES, {.kind = QUANT_FP8}},
    {"mxfp4", NULL, PACKING_MXFP4, {.kind = QUANT_MXFP4, .group = MXFP4_GROUP}},
};

bool quantization_config_read(const json_t *config, struct quantization *out, struct error *err)
{
    /* Early saves of bitsandbytes name no method. */
    bool loads_in_bits = json_is_true(json_field(config, "load_in_4bit")) ||
                         json_is_true(json_field(config, "load_in_8bit"));
    const char *implied = loads_in_bits ? "bitsandbytes" : NULL;
    for (const struct method *method = methods; method < methods + COUNT_OF(methods); method++) {
        if (!is_word(config, "quant_method", implied, method->name))
            continue;
        snprintf(out->method, sizeof out->method, "%s", method->name);
        out->packing = method->packing;
        out->quant = method->quant;
        out->scale_rows = 1;
        return (check_additions(config, err) &&
                (!method->read || method->read(config, out, err))) ||
               fail_context(err, "quantization_config (%s)", method->name);
    }
    require(false, config, "quant_method",
            "gptq, awq, bitsandbytes, fp8, fbgemm_fp8, compressed-tensors or mxfp4", err);
    return fail_context(err, "quantization_config");
}
