/* family.h - the families of models, by config.json's model_type. Each has a file in this folder.
 */
#pragma once

#include "base/json/json.h"
#include "model/model.h"

struct family {
    const char *name;

    /* NULL, or the model_type that holds it as its text_config, beside a vision tower. */
    const char *wrapper;

    /* transformers' defaults for the keys that every family has. */
    uint32_t vocab;    /* 0: it must be stated */
    uint32_t heads;    /* the same */
    uint32_t kv_heads; /* 0: as many as there are heads */
    uint32_t head_dim; /* 0: hidden / heads */
    uint32_t max_positions;
    double norm_epsilon;
    double rope_theta;
    const char *rope_parameters; /* NULL, or as JSON */
    double sliding_rope_theta;   /* 0: sliding layers have the others' RoPE */
    double partial_rope;         /* partial_rotary_factor; 0: the family has no such key */
    uint32_t original_positions; /* unless 0, that key counts only outside the RoPE parameters */
    enum glu glu;
    bool tied_head;
    bool wrapper_ties_head;
    bool reads_per_layer_config;

    /* Reads the family's own keys, and fills in the layers and the module table. The shape is set,
     * but for the MLP's part of it. What the kernels can't run exactly is refused by its key. */
    bool (*describe)(const json_t *config, struct model_config *model, struct error *err);
};

extern const struct family llama_family, mistral_family, ministral_family, ministral3_family,
    mixtral_family, gemma3_family, gemma4_family, gemma4_unified_family, gpt_oss_family,
    granite_family, granite_hybrid_family, phi3_family, smollm3_family, qwen2_family,
    qwen2_5_vl_family, qwen3_family, qwen3_vl_family, qwen3_moe_family, qwen3_5_family,
    qwen3_5_moe_family;

/* By its name or its wrapper's. `text_name` is the model_type of text_config, or NULL. Returns
 * NULL, with a refusal that lists the families, if there is no such one. */
const struct family *family_find(const char *name, const char *text_name, struct error *err);
