#include "formats/peft/experts.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/text/cstring.h"

bool peft_parameter_path(const struct model_config *model, const struct module_info *info,
                         char path[MODULE_PATH_BYTES])
{
    static const char *const names[SITE_ROUTER + 1] = {
        [SITE_GATE] = "experts.gate_up_proj",
        [SITE_UP] = "experts.gate_up_proj",
        [SITE_DOWN] = "experts.down_proj",
        [SITE_ROUTER] = "gate.weight",
    };
    if (!model->shape.experts || info->kind != MODULE_LINEAR || !names[info->site])
        return false;
    snprintf(path, MODULE_PATH_BYTES, "model.layers.%u.mlp.%s", info->layer, names[info->site]);
    return true;
}

struct fused_name {
    uint32_t layer;
    bool of_router;
    enum peft_part part;
};

static bool parse_name(const struct model_config *model, const char *name, struct fused_name *out)
{
    const char *number = text_after(name, "model.layers.");
    if (!model->shape.experts || !number)
        return false;
    char *rest = NULL;
    unsigned long layer = strtoul(number, &rest, 10);
    const char *of_router = text_after(rest, ".mlp.gate.");
    const char *factor = of_router ? of_router : text_after(rest, ".mlp.experts.");
    if (rest == number || layer >= model->shape.layers || !factor)
        return false;
    bool is_a = strcmp(factor, "lora_A.weight") == 0;
    *out = (struct fused_name){layer, of_router != NULL, is_a ? PART_A : PART_B};
    return is_a || strcmp(factor, "lora_B.weight") == 0;
}

bool peft_is_fused(const struct model_config *model, const char *name)
{
    struct fused_name unused;
    return parse_name(model, name, &unused);
}

/* A matrix of the tensor's type and name, for the caller to give its data. */
static struct tensor *new_part(struct tensor_file *file, const struct tensor *whole, uint64_t rows,
                               uint64_t columns)
{
    struct tensor *part = tensor_file_adopt(file, xmemdup(whole, sizeof *whole));
    part->shape[0] = rows;
    part->shape[1] = columns;
    part->count = rows * columns;
    part->size_bytes = part->count * dtype_bytes(part->dtype);
    return part;
}

/* A is [experts][rank][inputs]. */
static const struct tensor *cut_a(struct tensor_file *file, const struct tensor *a,
                                  uint32_t experts, uint32_t expert)
{
    struct tensor *part = new_part(file, a, a->shape[0] / experts, a->shape[1]);
    part->data = tensor_at(a, expert * part->count);
    return part;
}

/* B is [outputs][rank][experts], with the gate's outputs before the up projection's. */
static const struct tensor *cut_b(struct tensor_file *file, const struct tensor *b,
                                  uint32_t experts, uint32_t expert, const struct module_info *info)
{
    struct tensor *part = new_part(file, b, info->outputs, b->shape[1] / experts);
    char *values = tensor_file_adopt(file, xmalloc(part->size_bytes + 1));
    uint64_t first = info->stacked ? part->count : 0, item_bytes = dtype_bytes(b->dtype);
    for (uint64_t i = 0; i < part->count; i++)
        memcpy(values + i * item_bytes, tensor_at(b, (first + i) * experts + expert), item_bytes);
    part->data = values;
    return part;
}

static bool check_stack(const struct tensor *tensor, enum peft_part part,
                        const struct model_config *model, uint32_t module, struct error *err)
{
    uint64_t ranks = round_up(tensor->shape[part == PART_B], model->shape.experts);
    bool fits = part == PART_A
                    ? tensor_expect(tensor, ranks, model_module(model, module).inputs, err)
                    : tensor_expect(tensor, model_stacked_outputs(model, module), ranks, err);
    return (fits &&
            (tensor->count || fail(err, ERR_INVALID, "tensor %s is empty", tensor->name))) ||
           fail_context(err, "it was trained on another base, or saved by PEFT 0.18 or older, "
                             "which swaps the experts' inputs and outputs");
}

bool peft_split_fused(struct tensor_file *file, const struct tensor *tensor, const char *name,
                      const struct model_config *model, const struct peft_selection *selections,
                      struct peft_parts *out, struct error *err)
{
    const struct model_shape *shape = &model->shape;
    struct fused_name fused = {0};
    parse_name(model, name, &fused);
    if (fused.of_router)
        return peft_set_part(&out[router_module(shape, fused.layer)], fused.part, tensor, err);

    /* With both stacks adapted, down_proj's wrapper holds gate_up_proj's as its base layer. */
    bool is_down = selections[expert_module(shape, fused.layer, 0, SITE_DOWN)].fused &&
                   !strstr(tensor->name, ".experts.base_layer.");
    enum site first = is_down ? SITE_DOWN : SITE_GATE, last = is_down ? SITE_DOWN : SITE_UP;
    if (!check_stack(tensor, fused.part, model, expert_module(shape, fused.layer, 0, first), err))
        return false;
    for (uint32_t expert = 0; expert < shape->experts; expert++) {
        for (enum site site = first; site <= last; site++) {
            uint32_t module = expert_module(shape, fused.layer, expert, site);
            const struct tensor *part =
                fused.part == PART_A
                    ? cut_a(file, tensor, shape->experts, expert)
                    : cut_b(file, tensor, shape->experts, expert, &selections[module].info);
            if (!peft_set_part(&out[module], fused.part, part, err))
                return false;
        }
    }
    return true;
}
