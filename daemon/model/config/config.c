#include "model/config/config.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/files/file.h"
#include "base/json/json.h"
#include "base/memory.h"
#include "model/config/keys.h"
#include "model/config/quantization.h"
#include "model/config/rope.h"
#include "model/families/family.h"

static const struct family *find_family(const json_t *config, struct model_config *model,
                                        struct error *err)
{
    const char *name = NULL, *text_name = NULL;
    if (!json_read_string(config, "model_type", &name, err) ||
        !json_read_string(json_field(config, "text_config"), "model_type", &text_name, err))
        return NULL;
    if (!name) {
        fail(err, ERR_INVALID, "model_type is missing");
        return NULL;
    }
    const struct family *family = family_find(name, text_name, err);
    snprintf(model->family, sizeof model->family, "%s", name);
    model->wrappable = family && family->wrapper;
    model->wrapped = family && strcmp(name, family->name) != 0;
    return family;
}

/* Replaces a wrapper's config by the text model's, with what the wrapper says of the whole
 * checkpoint. An older one has no text_config, and holds the text model's keys itself.
 *
 * Either may tie the head. If the weights have a head of their own, it is untied again. */
static bool unwrap(json_t **config, const struct family *family, struct error *err)
{
    static const char *const shared_keys[] = {"quantization_config", "transformers_weights",
                                              "torch_dtype", "dtype"};
    json_t *text = json_field(*config, "text_config");
    if (!text)
        return true;
    if (!json_is_object(text))
        return fail(err, ERR_INVALID, "text_config must be an object");
    bool tied = family->wrapper_ties_head, tied_inside = false;
    if (!json_read_bool(*config, "tie_word_embeddings", &tied, err) ||
        !json_read_bool(text, "tie_word_embeddings", &tied_inside, err))
        return false;
    json_put(text, "tie_word_embeddings", json_boolean(tied || tied_inside));
    for (size_t i = 0; i < COUNT_OF(shared_keys); i++)
        if (json_field(*config, shared_keys[i]))
            json_object_set(text, shared_keys[i], json_field(*config, shared_keys[i]));
    json_incref(text);
    json_decref(*config);
    *config = text;
    return true;
}

static bool check_activation(const json_t *config, enum glu glu, struct error *err)
{
    bool is_gelu = glu == GLU_GELU_TANH;
    const char *key = is_gelu ? "hidden_activation" : "hidden_act";
    const char *usual = is_gelu ? "gelu_pytorch_tanh" : "silu", *stated = usual;
    return json_read_string(config, key, &stated, err) &&
           (strcmp(stated, usual) == 0 || strcmp(stated, is_gelu ? "gelu_new" : "swish") == 0 ||
            fail(err, ERR_UNSUPPORTED, "%s '%s' is not supported; lorad runs this family with %s",
                 key, stated, usual));
}

static bool check_supported(const json_t *config, const struct family *family, struct error *err)
{
    if (json_is_false(json_field(config, "is_causal")))
        return fail(err, ERR_UNSUPPORTED,
                    "is_causal is false, and lorad runs causal attention only");
    if (!family->reads_per_layer_config &&
        json_object_size(json_field(config, "per_layer_config")) > 0)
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

static bool read_shape(const json_t *config, const struct family *family, struct model_shape *shape,
                       struct error *err)
{
    shape->vocab = family->vocab;
    shape->heads = family->heads;
    if (!config_read_size(config, "num_hidden_layers", MAX_LAYERS, &shape->layers, err) ||
        !config_read_size(config, "hidden_size", MAX_HIDDEN, &shape->hidden, err) ||
        !config_read_size(config, "num_attention_heads", MAX_HEADS, &shape->heads, err) ||
        !config_read_size(config, "vocab_size", MAX_VOCAB, &shape->vocab, err))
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

/* MXFP4 is for gpt-oss's experts only. */
static bool takes_packing(const struct module_spec *spec, enum packing packing)
{
    return spec->quantizable && (packing != PACKING_MXFP4 || spec->interleaved);
}

static void quantize_projections(struct model_config *model)
{
    uint64_t bits = 0;
    for (uint32_t spec = 0; spec < model->spec_count; spec++)
        bits |= (uint64_t)takes_packing(&model->specs[spec], model->quantization.packing) << spec;
    for (uint32_t layer = 0; layer < model->shape.layers; layer++)
        model->quantization.specs[layer] = bits;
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
    return model->quantization.packing != PACKING_MXFP4 || model->quantization.specs[0] ||
           fail(err, ERR_UNSUPPORTED,
                "quantization_config: lorad takes quant_method mxfp4 for gpt_oss only; serve the "
                "unquantized model");
}

bool model_config_quantize(struct model_config *model, enum quant_type kind, struct error *err)
{
    struct quantization *own = &model->quantization;
    if (kind == QUANT_NONE || kind == own->quant.kind)
        return true;
    if (own->packing != PACKING_NONE)
        return fail(err, ERR_INVALID,
                    "--quantize %s: the model is already quantized to %s (%s); leave the flag out",
                    quant_type_name(kind), quant_type_name(own->quant.kind), own->method);
    own->quant = (struct quant_format){.kind = kind, .group = kind == QUANT_NF4 ? NF4_GROUP : 0};
    own->fp8_activations = kind == QUANT_FP8;
    quantize_projections(model);
    return true;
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

static bool read_model(const json_t *config, const struct family *family,
                       struct model_config *model, struct error *err)
{
    model->tied_head = family->tied_head;
    model->max_positions = family->max_positions;
    double epsilon = family->norm_epsilon;
    for (uint32_t layer = 0; layer < MAX_LAYERS; layer++)
        model->layers[layer].glu = family->glu;
    bool ok = check_activation(config, family->glu, err) && check_supported(config, family, err) &&
              read_shape(config, family, &model->shape, err) &&
              family->describe(config, model, err) && read_quantization(config, model, err) &&
              read_dtype(config, &model->stored_dtype, err) &&
              json_read_bool(config, "tie_word_embeddings", &model->tied_head, err) &&
              json_read_number(config, "rms_norm_eps", 1e-30, 1, &epsilon, err) &&
              json_read_count(config, "max_position_embeddings", 1, MAX_POSITIONS,
                              &model->max_positions, err);
    model->norm_epsilon = (float)epsilon;
    return ok;
}

static bool read_rope_override(const json_t *config, const char *text, const struct family *family,
                               struct model_config *model, struct error *err)
{
    json_t *override = json_parse(text, strlen(text), "--rope-scaling", err);
    if (!override)
        return false;
    bool ok = json_is_object(override) ? rope_read(config, override, family, model, err)
                                       : fail(err, ERR_INVALID, "give an object, as in %s",
                                              "{\"rope_type\": \"yarn\", \"factor\": 4}");
    json_decref(override);
    return ok || fail_context(err, "--rope-scaling");
}

static void add_default_rope(json_t *config, const struct family *family)
{
    if (family->rope_parameters && !json_field(config, "rope_parameters"))
        json_put(config, "rope_parameters", json_loads(family->rope_parameters, 0, NULL));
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
    const struct family *family = config ? find_family(config, out, err) : NULL;
    bool ok = family && (!out->wrapped || unwrap(&config, family, err));
    if (ok)
        add_default_rope(config, family);
    ok = ok && read_model(config, family, out, err) &&
         (rope_scaling || rope_read(config, NULL, family, out, err));
    if (config && !ok)
        fail_context(err, "%s", file);
    if (ok && rope_scaling)
        ok = read_rope_override(config, rope_scaling, family, out, err);
    json_decref(config);
    free(file);
    return ok;
}
