#include "formats/peft/names.h"

#include <string.h>

#include "base/buffer.h"
#include "base/files/towers.h"
#include "base/memory.h"
#include "base/text/cstring.h"
#include "formats/peft/experts.h"
#include "formats/peft/tinker.h"
#include "model/module_path.h"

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

const char *peft_plain_name(const char *name, struct buffer *scratch)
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

static bool is_in_tower(const struct model_config *model, const char *name)
{
    return model->wrappable && is_tower_tensor(name);
}

const char *peft_find_prefix(const struct tensor_file *file, const struct model_config *model)
{
    struct buffer scratch = {0};
    const char *prefix = NULL;
    for (size_t i = 0; !prefix && i < file->count; i++) {
        const char *name = peft_plain_name(file->tensors[i].name, &scratch);
        if (!is_in_tower(model, name))
            prefix = module_prefix_of(model, name);
    }
    buffer_free(&scratch);
    return prefix ? prefix : module_usual_prefix(model);
}

struct peft_idle_tensors peft_find_idle_tensors(const struct tensor_file *file,
                                                const struct model_config *model)
{
    struct buffer scratch = {0};
    struct peft_idle_tensors idle = {0};
    for (size_t i = 0; i < file->count; i++) {
        const char *name = peft_plain_name(file->tensors[i].name, &scratch);
        if (is_in_tower(model, name) && idle.in_towers.count++ == 0)
            idle.in_towers.example = file->tensors[i].name;
        if (module_is_unused(model, name) && idle.unused.count++ == 0)
            idle.unused.example = file->tensors[i].name;
    }
    buffer_free(&scratch);
    return idle;
}

/* A vector such as A_log, or a convolution's weight. The rest is from module_path_find. */
static bool is_base_parameter(const struct model_config *model, const char *name, const char *rest,
                              uint32_t module)
{
    if (rest)
        return strcmp(rest, "weight") == 0 &&
               model_module(model, module).kind == MODULE_CONVOLUTION;
    return module_path_is(model, name, &module) &&
           model_module(model, module).kind == MODULE_PARAMETER;
}

static bool sort_tensor(const struct tensor *tensor, const char *name,
                        const struct model_config *model, struct peft_parts *out, struct error *err)
{
    uint32_t module = 0;
    enum peft_part part = PART_COUNT;
    const char *rest = module_path_find(model, name, &module);
    if (is_base_parameter(model, name, rest, module))
        return fail(err, ERR_UNSUPPORTED,
                    "tensor %.200s replaces a parameter of the base, and lorad takes "
                    "modules_to_save only for embeddings, the head and norms: merge the adapter "
                    "into its base and serve that model",
                    tensor->name);
    if (!rest)
        return module_is_unused(model, name) ||
               fail(
                   err, ERR_INVALID,
                   "tensor %.200s belongs to no module of the base, a %s model of %u layers: serve "
                   "the base that the adapter was trained on",
                   tensor->name, model->family, model->shape.layers);
    if (!peft_find_part(rest, model_module(model, module).kind, &part))
        return fail(
            err, ERR_UNSUPPORTED,
            "tensor %.200s is not part of a LoRA adapter as PEFT saves it: save the adapter "
            "with save_pretrained",
            tensor->name);
    return peft_set_part(&out[module], part, tensor, err);
}

bool peft_sort_tensors(struct tensor_file *file, const struct model_config *model,
                       const struct peft_selection *selections, struct peft_parts *out,
                       bool *by_tinker, struct error *err)
{
    struct buffer scratch = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < file->count; i++) {
        const struct tensor *tensor = &file->tensors[i];
        const char *name = peft_plain_name(tensor->name, &scratch);
        if (peft_is_fused(model, name)) {
            ok = peft_split_fused(file, tensor, name, model, selections, out, err);
        } else if (tinker_has_name(model, name)) {
            ok = tinker_sort_tensor(file, tensor, name, model, out, err);
            *by_tinker = true;
        } else if (!is_irrelevant(tensor->name) && !is_in_tower(model, name)) {
            ok = sort_tensor(tensor, name, model, out, err);
        }
    }
    buffer_free(&scratch);
    return ok;
}
