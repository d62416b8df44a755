#include "model/config/config.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/files/file.h"
#include "base/json/json.h"
#include "base/memory.h"
#include "model/config/quantization.h"
#include "model/config/rope.h"

#define DEFAULT_WINDOW 4096
#define DEFAULT_FIRST_WINDOW_LAYER 28

enum window_rule {
    WINDOW_NEVER,
    WINDOW_ALL_LAYERS,
    WINDOW_IF_STATED,  /* on all layers whatever layer_types says, but none by default */
    WINDOW_ON_REQUEST, /* use_sliding_window, from layer max_window_layers on */
};

/* A family's defaults for absent keys, and which keys it heeds. */
static const struct family {
    const char *name;
    uint32_t kv_heads; /* 0: as many as there are heads */
    uint32_t head_dim; /* 0: hidden / heads */
    uint32_t max_positions;
    enum window_rule window;
    bool reads_attention_bias;
    bool reads_mlp_bias;
    bool qkv_bias;
    bool qk_norm;
    bool mixture;
} families[] = {
    {"llama", 0, 0, 2048, WINDOW_NEVER, .reads_attention_bias = true, .reads_mlp_bias = true},
    {"mistral", 8, 0, 131072, .window = WINDOW_ALL_LAYERS},
    {"ministral", 8, 0, 131072, .window = WINDOW_ALL_LAYERS},
    {"mixtral", 8, 0, 131072, WINDOW_IF_STATED, .mixture = true},
    {"qwen2", 32, 0, 32768, WINDOW_ON_REQUEST, .qkv_bias = true},
    {"qwen3", 32, 128, 32768, WINDOW_ON_REQUEST, .reads_attention_bias = true, .qk_norm = true},
};

static const struct family *find_family(const json_t *config, struct error *err)
{
    const char *name = NULL;
    if (!json_read_string(config, "model_type", &name, err))
        return NULL;
    if (!name) {
        fail(err, ERR_INVALID, "model_type is missing");
        return NULL;
    }
    for (size_t i = 0; i < COUNT_OF(families); i++)
        if (strcmp(name, families[i].name) == 0)
            return &families[i];
    fail(err, ERR_UNSUPPORTED,
         "model_type '%s' is not supported; lorad runs llama, mistral, ministral, mixtral, qwen2 "
         "and qwen3",
         name);
    return NULL;
}

static bool check_supported(const json_t *config, struct error *err)
{
    const char *activation = "silu";
    if (!json_read_string(config, "hidden_act", &activation, err))
        return false;
    if (strcmp(activation, "silu") != 0 && strcmp(activation, "swish") != 0)
        return fail(err, ERR_UNSUPPORTED, "hidden_act '%s' is not supported; lorad runs silu",
                    activation);
    if (json_is_false(json_field(config, "is_causal")))
        return fail(err, ERR_UNSUPPORTED,
                    "is_causal is false, and lorad runs causal attention only");
    if (json_object_size(json_field(config, "per_layer_config")) > 0)
        return fail(err, ERR_UNSUPPORTED,
                    "per_layer_config is set, and lorad needs layers that are alike");
    const char *weights = NULL;
    if (!json_read_string(config, "transformers_weights", &weights, err))
        return false;
    if (weights && strcmp(weights, "model.safetensors") != 0 &&
        strcmp(weights, "model.safetensors.index.json") != 0)
        return fail(err, ERR_UNSUPPORTED,
                    "transformers_weights names '%s', and lorad reads model.safetensors or its "
                    "index: rename the file, and remove the key",
                    weights);
    return true;
}

static bool read_required(const json_t *config, const char *key, uint32_t highest, uint32_t *out,
                          struct error *err)
{
    if (!json_field(config, key))
        return fail(err, ERR_INVALID, "%s is missing", key);
    return json_read_count(config, key, 1, highest, out, err);
}

static bool read_shape(const json_t *config, const struct family *family, struct model_shape *shape,
                       struct error *err)
{
    if (!read_required(config, "num_hidden_layers", MAX_LAYERS, &shape->layers, err) ||
        !read_required(config, "hidden_size", MAX_HIDDEN, &shape->hidden, err) ||
        !read_required(config, "intermediate_size", MAX_INTERMEDIATE, &shape->intermediate, err) ||
        !read_required(config, "num_attention_heads", MAX_HEADS, &shape->heads, err) ||
        !read_required(config, "vocab_size", MAX_VOCAB, &shape->vocab, err))
        return false;

    /* An explicit null means one for each head, whatever the family's default. */
    bool stated = json_object_get(config, "num_key_value_heads");
    shape->kv_heads = family->kv_heads && !stated ? family->kv_heads : shape->heads;
    shape->head_dim = family->head_dim ? family->head_dim : shape->hidden / shape->heads;
    if (!json_read_count(config, "num_key_value_heads", 1, MAX_HEADS, &shape->kv_heads, err) ||
        !json_read_count(config, "head_dim", 1, MAX_HIDDEN, &shape->head_dim, err))
        return false;
    if (shape->heads % shape->kv_heads != 0)
        return fail(err, ERR_INVALID,
                    "num_attention_heads (%u) must be a multiple of num_key_value_heads (%u)",
                    shape->heads, shape->kv_heads);
    if (shape->head_dim == 0 || shape->head_dim % 2 != 0 || shape->head_dim > MAX_HEAD_DIM)
        return fail(err, ERR_UNSUPPORTED, "head_dim is %u; it must be even, from 2 to %u",
                    shape->head_dim, MAX_HEAD_DIM);
    return true;
}

static bool read_experts(const json_t *config, struct model_shape *shape, struct error *err)
{
    shape->experts = 8;
    shape->active_experts = 2;
    return json_read_count(config, "num_local_experts", 1, MAX_EXPERTS, &shape->experts, err) &&
           json_read_count(config, "num_experts", 1, MAX_EXPERTS, &shape->experts, err) &&
           json_read_count(config, "num_experts_per_tok", 1, MAX_EXPERTS, &shape->active_experts,
                           err) &&
           (shape->active_experts <= shape->experts ||
            fail(err, ERR_INVALID, "num_experts_per_tok (%u) is more than num_local_experts (%u)",
                 shape->active_experts, shape->experts));
}

/* A router is tiny, and an error in it changes a token's experts, so it is left out. */
static void quantize_projections(struct model_config *model)
{
    for (uint32_t layer = 0; layer < model->shape.layers; layer++)
        model->quantization.sites[layer] = (1U << (SITE_DOWN + 1)) - 1;
}

static bool read_quantization(const json_t *config, struct model_config *model, struct error *err)
{
    const json_t *settings = json_field(config, "quantization_config");
    if (!settings)
        return true;
    if (!quantization_config_read(settings, &model->quantization, err))
        return false;
    if (model->quantization.packing != PACKING_NONE)
        quantize_projections(model);
    return true;
}

bool model_config_quantize(struct model_config *model, enum code_kind kind, struct error *err)
{
    struct quantization *own = &model->quantization;
    if (kind == CODES_NONE || kind == own->coding.kind)
        return true;
    if (own->packing != PACKING_NONE)
        return fail(err, ERR_INVALID,
                    "--quantize %s: the model is already quantized to %s (%s); leave the flag out",
                    code_kind_name(kind), code_kind_name(own->coding.kind), own->method);
    own->coding = (struct coding){.kind = kind, .group = kind == CODES_NF4 ? NF4_GROUP : 0};
    quantize_projections(model);
    return true;
}

static bool read_layer_types(const json_t *types, uint32_t window, struct model_config *model,
                             struct error *err)
{
    if (json_array_size(types) != model->shape.layers)
        return fail(err, ERR_INVALID, "layer_types must list all %u layers", model->shape.layers);
    for (uint32_t layer = 0; layer < model->shape.layers; layer++) {
        const char *type = json_string_value(json_array_get(types, layer));
        bool slides = type && strcmp(type, "sliding_attention") == 0;
        if (!slides && !(type && strcmp(type, "full_attention") == 0))
            return fail(err, ERR_UNSUPPORTED,
                        "layer_types holds '%s'; lorad runs full_attention and sliding_attention",
                        type ? type : "");
        if (slides && window == 0)
            return fail(err, ERR_INVALID,
                        "layer_types holds sliding_attention, but no sliding_window is in use");
        model->windows[layer] = slides ? window : 0;
    }
    return true;
}

static bool read_windows(const json_t *config, enum window_rule rule, struct model_config *model,
                         struct error *err)
{
    if (rule == WINDOW_NEVER)
        return true;
    bool used = rule != WINDOW_ON_REQUEST;
    uint32_t first = used ? 0 : DEFAULT_FIRST_WINDOW_LAYER;
    if (rule == WINDOW_ON_REQUEST &&
        (!json_read_bool(config, "use_sliding_window", &used, err) ||
         !json_read_count(config, "max_window_layers", 0, UINT32_MAX, &first, err)))
        return false;

    /* An explicit null turns the window off. */
    bool stated = rule == WINDOW_IF_STATED || json_object_get(config, "sliding_window");
    uint32_t window = used && !stated ? DEFAULT_WINDOW : 0;
    if (used && !json_read_count(config, "sliding_window", 1, INT32_MAX, &window, err))
        return false;
    const json_t *types = json_field(config, "layer_types");
    if (types && rule != WINDOW_IF_STATED)
        return read_layer_types(types, window, model, err);
    for (uint32_t layer = first; layer < model->shape.layers; layer++)
        model->windows[layer] = window;
    return true;
}

static bool read_biases(const json_t *config, const struct family *family,
                        struct model_config *model, struct error *err)
{
    if (family->reads_attention_bias &&
        !json_read_bool(config, "attention_bias", &model->o_bias, err))
        return false;
    model->qkv_bias = family->qkv_bias || model->o_bias;
    return !family->reads_mlp_bias || json_read_bool(config, "mlp_bias", &model->mlp_bias, err);
}

static bool read_dtype(const json_t *config, enum dtype *out, struct error *err)
{
    const char *name = "float32";
    if (!json_read_string(config, "torch_dtype", &name, err) ||
        !json_read_string(config, "dtype", &name, err))
        return false;
    *out = strcmp(name, "bfloat16") == 0  ? DTYPE_BF16
           : strcmp(name, "float16") == 0 ? DTYPE_F16
                                          : DTYPE_F32;
    return true;
}

static bool read_model(const json_t *config, struct model_config *model, struct error *err)
{
    const struct family *family = find_family(config, err);
    if (!family)
        return false;
    snprintf(model->family, sizeof model->family, "%s", family->name);
    model->max_positions = family->max_positions;
    model->qk_norm = family->qk_norm;
    double epsilon = family->mixture ? 1e-5 : 1e-6;
    bool ok =
        check_supported(config, err) && read_shape(config, family, &model->shape, err) &&
        (!family->mixture || read_experts(config, &model->shape, err)) &&
        read_quantization(config, model, err) && read_windows(config, family->window, model, err) &&
        read_biases(config, family, model, err) && read_dtype(config, &model->stored_dtype, err) &&
        json_read_bool(config, "tie_word_embeddings", &model->tied_head, err) &&
        json_read_number(config, "rms_norm_eps", 1e-30, 1, &epsilon, err) &&
        json_read_count(config, "max_position_embeddings", 1, MAX_POSITIONS, &model->max_positions,
                        err);
    model->norm_epsilon = (float)epsilon;
    return ok;
}

static bool read_rope_override(const json_t *config, const char *text, struct model_config *model,
                               struct error *err)
{
    json_t *override = json_parse(text, strlen(text), "--rope-scaling", err);
    if (!override)
        return false;
    bool ok = json_is_object(override) ? rope_read(config, override, model, err)
                                       : fail(err, ERR_INVALID, "give an object, as in %s",
                                              "{\"rope_type\": \"yarn\", \"factor\": 4}");
    json_decref(override);
    return ok || fail_context(err, "--rope-scaling");
}

static json_t *parse_config(const char *path, const char *file, struct error *err)
{
    char *adapter = path_join(path, "adapter_config.json");
    bool is_adapter = !path_is_file(file) && path_is_file(adapter);
    free(adapter);
    if (!is_adapter)
        return json_parse_file(file, err);
    fail(err, ERR_INVALID,
         "%s is an adapter, not a base model: give its base to --model and it to --lora-modules",
         path);
    return NULL;
}

bool model_config_read(const char *path, const char *rope_scaling, struct model_config *out,
                       struct error *err)
{
    memset(out, 0, sizeof *out);
    char *file = path_is_folder(path) ? path_join(path, "config.json") : xstrdup(path);
    json_t *config = parse_config(path, file, err);
    bool ok = config;
    if (ok &&
        !(read_model(config, out, err) && (rope_scaling || rope_read(config, NULL, out, err))))
        ok = fail_context(err, "%s", file);
    if (ok && rope_scaling)
        ok = read_rope_override(config, rope_scaling, out, err);
    json_decref(config);
    free(file);
    return ok;
}
