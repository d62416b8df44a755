#include "formats/peft/tinker.h"

#include "base/memory.h"
#include "model/module_path.h"

static bool parse_name(const struct model_config *model, const char *name, uint32_t *module,
                       enum peft_part *part)
{
    const char *rest = module_alias_find(model, name, module);
    return rest && peft_find_part(rest, MODULE_LINEAR, part) &&
           (*part == PART_A || *part == PART_B);
}

bool tinker_has_name(const struct model_config *model, const char *name)
{
    uint32_t module = 0;
    enum peft_part part = PART_COUNT;
    return parse_name(model, name, &module, &part);
}

static bool check_stack(const struct tensor *tensor, uint32_t experts, struct error *err)
{
    if (tensor->foreign_dtype)
        return tensor_expect(tensor, 0, 0, err);
    if (tensor->dimensions == 3 && (tensor->shape[0] == 1 || tensor->shape[0] == experts))
        return true;
    return fail(err, ERR_INVALID,
                "tensor %.200s has shape %s, where one matrix for all experts or one for each of "
                "%u is expected: it was trained on another base",
                tensor->name, tensor_shape_text(tensor).text, experts);
}

bool tinker_sort_tensor(struct tensor_file *file, const struct tensor *tensor, const char *name,
                        const struct model_config *model, struct peft_parts *out, struct error *err)
{
    uint32_t module = 0;
    enum peft_part part = PART_COUNT;
    parse_name(model, name, &module, &part);
    struct module_info info = model_module(model, module);
    const struct module_spec *spec = &model->specs[info.spec];
    /* Tinker's own exports put it on the embedding too, though its name says otherwise. */
    if (module == MODULE_HEAD && model->tied_head)
        return fail(err, ERR_UNSUPPORTED,
                    "tensor %.200s adapts a head that is tied to the embedding, and Tinker's files "
                    "don't say whether that changes too: train with train_unembed=False or, to "
                    "adapt the head alone, rename it to lm_head and list the target_modules",
                    tensor->name);
    if (!spec->per_expert)
        return peft_set_part(&out[module], part, tensor, err);
    if (!check_stack(tensor, model->shape.experts, err))
        return false;
    uint64_t rows = tensor->shape[1], columns = tensor->shape[2];
    for (uint32_t expert = 0; model_find_module(model, spec, info.layer, expert, &module);
         expert++) {
        uint64_t first = tensor->shape[0] == 1 ? 0 : expert * rows * columns;
        struct tensor own = tensor_matrix(tensor, tensor_at(tensor, first), rows, columns);
        if (!peft_set_part(&out[module], part, tensor_file_adopt(file, xmemdup(&own, sizeof own)),
                           err))
            return false;
    }
    return true;
}

bool tinker_has_parts_apart(const struct model_config *model, const struct peft_parts *parts)
{
    for (uint32_t module = 0; module < module_count(&model->shape); module++) {
        if (!parts[module].of[PART_A] && !parts[module].of[PART_B])
            continue;
        const struct module_spec *spec = &model->specs[model_module(model, module).spec];
        if (spec_is_part(spec) && spec->first_row)
            return true;
    }
    return false;
}

void tinker_set_targets(struct peft_config *config, const struct model_config *model,
                        const struct peft_parts *parts)
{
    uint32_t count = module_count(&model->shape);
    bool trained[MAX_SPECS] = {0};
    for (uint32_t module = 0; module < count; module++)
        if (parts[module].of[PART_A])
            trained[model_module(model, module).spec] = true;
    json_t *targets = json_array();
    for (uint32_t module = 0; module < count; module++) {
        struct module_info info = model_module(model, module);
        if (trained[info.spec])
            json_array_append_new(targets, json_string(info.path));
    }
    json_object_set_new(config->root, "target_modules", targets);
}
