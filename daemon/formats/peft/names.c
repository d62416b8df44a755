#include "formats/peft/names.h"

#include <string.h>

#include "base/buffer.h"
#include "base/memory.h"
#include "base/text/cstring.h"
#include "formats/peft/experts.h"
#include "model/module_path.h"

#define LINEAR (1U << MODULE_LINEAR)
#define TABLE (1U << MODULE_TABLE)
#define ANY (LINEAR | TABLE | 1U << MODULE_NORM)

/* The first spelling of a part is PEFT's own. */
static const struct {
    const char *name;
    enum peft_part part;
    unsigned kinds;
} spellings[] = {
    {"lora_A.weight", PART_A, LINEAR},
    {"lora_B.weight", PART_B, LINEAR},
    {"lora_embedding_A", PART_A, TABLE},
    {"lora_embedding_B", PART_B, TABLE},
    {"lora_B.bias", PART_B_BIAS, LINEAR},
    {"lora_magnitude_vector", PART_MAGNITUDE, LINEAR | TABLE},
    {"lora_magnitude_vector.weight", PART_MAGNITUDE, LINEAR | TABLE},
    {"token_adapter.trainable_tokens_delta", PART_TOKEN_ROWS, LINEAR | TABLE},
    {"weight", PART_WEIGHT, ANY},
    {"bias", PART_BIAS, LINEAR},
    {"original_module.weight", PART_ORIGINAL_WEIGHT, ANY},
};

/* Steps of a name that only say how the model was wrapped when it was saved: by torch.compile,
 * DDP, FSDP, activation checkpointing, or PEFT with its adapter's name left in. */
static const char *const wrappers[] = {
    "_orig_mod", "module",     "_fsdp_wrapped_module", "_checkpoint_wrapped_module",
    "default",   "base_layer", "modules_to_save",
};

/* Found in the names of tensors that inference does not use. */
static const char *const irrelevant[] = {
    ".lora_velora_embed",
    ".lora_monteclora_sampler.",
    ".original_module.bias",
    ".rotary_emb.inv_freq",
};

const char *peft_part_name(enum peft_part part, enum module_kind kind)
{
    for (size_t i = 0; i < COUNT_OF(spellings); i++)
        if (spellings[i].part == part && spellings[i].kinds & 1U << kind)
            return spellings[i].name;
    return NULL;
}

static bool is_wrapper(const char *step, size_t length)
{
    for (size_t i = 0; i < COUNT_OF(wrappers); i++)
        if (strlen(wrappers[i]) == length && memcmp(step, wrappers[i], length) == 0)
            return true;
    return false;
}

static bool is_irrelevant(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(irrelevant); i++)
        if (strstr(name, irrelevant[i]))
            return true;
    return false;
}

/* The name as transformers would start it. The result points into `scratch`. */
static const char *plain_name(const char *name, struct buffer *scratch)
{
    buffer_truncate(scratch, 0);
    while (*name) {
        size_t length = strcspn(name, ".");
        if (!is_wrapper(name, length))
            buffer_printf(scratch, "%s%.*s", scratch->length ? "." : "", (int)length, name);
        name += length + (name[length] == '.');
    }
    const char *unprefixed = text_after(buffer_text(scratch), "base_model.model.");
    return unprefixed ? unprefixed : buffer_text(scratch);
}

static bool find_part(const char *name, enum module_kind kind, enum peft_part *part)
{
    if (strcmp(name, "token_adapter.weight") == 0)
        name = "weight";
    for (size_t i = 0; i < COUNT_OF(spellings); i++) {
        *part = spellings[i].part;
        if (spellings[i].kinds & 1U << kind && strcmp(name, spellings[i].name) == 0)
            return true;
    }
    return false;
}

bool peft_are_copies(const struct tensor *a, const struct tensor *b)
{
    return !a->foreign_dtype && !b->foreign_dtype && a->dimensions == b->dimensions &&
           memcmp(a->shape, b->shape, sizeof a->shape) == 0 && tensors_agree(a, b, 0, a->count);
}

static bool sort_tensor(const struct tensor *tensor, const char *name,
                        const struct model_config *model, struct peft_parts *out, struct error *err)
{
    uint32_t module = 0;
    enum peft_part part = PART_COUNT;
    const char *rest = module_path_find(model, name, &module);
    if (!rest)
        return fail(
            err, ERR_INVALID,
            "tensor %.200s belongs to no module of the base, a %s model of %u layers: serve "
            "the base that the adapter was trained on",
            tensor->name, model->family, model->shape.layers);
    if (!find_part(rest, model_module(model, module).kind, &part))
        return fail(
            err, ERR_UNSUPPORTED,
            "tensor %.200s is not part of a LoRA adapter as PEFT saves it: save the adapter "
            "with save_pretrained",
            tensor->name);
    return peft_set_part(&out[module], part, tensor, err);
}

/* PEFT writes a saved module twice when it also saves the embeddings. */
bool peft_set_part(struct peft_parts *parts, enum peft_part part, const struct tensor *tensor,
                   struct error *err)
{
    const struct tensor *earlier = parts->of[part];
    if (earlier && !peft_are_copies(earlier, tensor))
        return fail(err, ERR_INVALID,
                    "tensors %.200s and %.200s are the same weight with different values: save "
                    "the adapter with save_pretrained",
                    earlier->name, tensor->name);
    parts->of[part] = tensor;
    return true;
}

bool peft_sort_tensors(struct tensor_file *file, const struct model_config *model,
                       const struct peft_selection *selections, struct peft_parts *out,
                       struct error *err)
{
    struct buffer scratch = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < file->count; i++) {
        const struct tensor *tensor = &file->tensors[i];
        const char *name = plain_name(tensor->name, &scratch);
        if (peft_is_fused(model, name))
            ok = peft_split_fused(file, tensor, name, model, selections, out, err);
        else if (!is_irrelevant(tensor->name))
            ok = sort_tensor(tensor, name, model, out, err);
    }
    buffer_free(&scratch);
    return ok;
}
