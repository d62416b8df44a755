#include "formats/peft/peft.h"

#include <stdlib.h>
#include <string.h>

#include "base/files/file.h"
#include "base/memory.h"
#include "base/text/cstring.h"
#include "formats/peft/adapter.h"
#include "formats/peft/tinker.h"
#include "formats/tensors/safetensors.h"
#include "formats/tensors/torch_zip.h"

static bool open_weights(struct peft_adapter *adapter, const char *folder, const char *name,
                         struct error *err)
{
    char *path = path_join(folder, name);
    bool ok = text_ends_with(name, ".bin") ? torch_zip_open(path, &adapter->weights, err)
                                           : safetensors_open(path, &adapter->weights, err);
    free(path);
    if (ok && adapter->weights.count == 0)
        return fail(err, ERR_INVALID,
                    "%s holds no tensors: save the adapter again, from a training checkpoint",
                    name);
    adapter->config.prefix = ok ? peft_find_prefix(&adapter->weights, adapter->model) : NULL;
    return ok;
}

/* A target such as gate_proj names a shared expert's projection and the other experts' alike.
 * Where PEFT passes those over, the tensors show whether this trainer did. */
static void drop_optional_targets(struct peft_adapter *adapter)
{
    bool trained[MAX_SPECS] = {0};
    for (uint32_t i = 0; i < adapter->module_count; i++)
        trained[adapter->selections[i].info.spec] |= adapter->parts[i].of[PART_A] != NULL;
    for (uint32_t i = 0; i < adapter->module_count; i++) {
        struct peft_selection *selection = &adapter->selections[i];
        const struct module_spec *spec = &adapter->model->specs[selection->info.spec];
        if ((spec->optional_target && !selection->fused && !trained[selection->info.spec]) ||
            spec->kind == MODULE_PARAMETER)
            selection->targeted = false;
    }
}

static bool sort_tensors(struct peft_adapter *adapter, struct error *err)
{
    bool by_tinker = false;
    if (!peft_sort_tensors(&adapter->weights, adapter->model, adapter->selections, adapter->parts,
                           &by_tinker, err))
        return false;
    if (!by_tinker)
        return true;
    adapter->config.parts_apart = tinker_has_parts_apart(adapter->model, adapter->parts);
    tinker_set_targets(&adapter->config, adapter->model, adapter->parts);
    return peft_select(&adapter->config, adapter->model, adapter->selections, err);
}

static bool lists_saved(const struct peft_config *config, const char *name)
{
    const json_t *saved = json_field(config->root, "modules_to_save");
    for (size_t i = 0; i < json_array_size(saved); i++)
        if (strcmp(json_string_value(json_array_get(saved, i)), name) == 0)
            return true;
    return false;
}

/* Whether the file holds what a PEFT that ties the embedding and the head would have saved. */
static bool shows_tying(const struct peft_adapter *adapter)
{
    const struct peft_parts *table = &adapter->parts[MODULE_EMBEDDING],
                            *head = &adapter->parts[MODULE_HEAD];
    const struct peft_selection *both = &adapter->selections[MODULE_HEAD];
    if (both->saved)
        return table->of[PART_WEIGHT] && head->of[PART_WEIGHT] &&
               peft_are_copies(table->of[PART_WEIGHT], head->of[PART_WEIGHT]);
    return !table->of[PART_A] == !head->of[PART_A];
}

/* PEFT 0.18 heeds ensure_weight_tying only when modules_to_save lists embed_tokens and not lm_head.
 * Its development builds already tie as later versions do, so the tensors decide. */
static bool settle_tying(struct peft_adapter *adapter, struct error *err)
{
    struct peft_config *config = &adapter->config;
    if (!config->keep_tied || !config->ties_less || shows_tying(adapter) ||
        (lists_saved(config, "embed_tokens") && !lists_saved(config, "lm_head")))
        return true;
    config->keep_tied = false;
    return peft_select(config, adapter->model, adapter->selections, err);
}

/* The layers go first: their shapes are the plainest sign of another base. */
static bool bind_modules(struct peft_adapter *adapter, uint32_t max_added_tokens, struct error *err)
{
    if (adapter->summary.head)
        peft_deselect_head(adapter);
    drop_optional_targets(adapter);
    for (uint32_t module = MODULE_FIRST_LAYER; module < adapter->module_count; module++)
        if (!peft_bind_module(adapter, module, err))
            return false;
    if (!peft_find_vocab(adapter, max_added_tokens, err))
        return false;
    for (uint32_t module = 0; module < MODULE_FIRST_LAYER; module++)
        if (!peft_bind_module(adapter, module, err))
            return false;
    return peft_bind_rows(adapter, err);
}

struct peft_adapter *peft_open(const char *folder, const struct peft_options *options,
                               struct error *err)
{
    struct peft_adapter *adapter = xcalloc(1, sizeof *adapter);
    adapter->base = options->base;
    adapter->model = options->base ? checkpoint_model(options->base) : options->model;
    adapter->module_count = module_count(&adapter->model->shape);
    adapter->selections = xcalloc(adapter->module_count, sizeof *adapter->selections);
    adapter->parts = xcalloc(adapter->module_count, sizeof *adapter->parts);
    adapter->modules = xcalloc(adapter->module_count, sizeof *adapter->modules);

    const char *weights = peft_choose_weights(folder, exists_in_folder, (void *)folder, err);
    if (!weights || !peft_config_read(folder, options, &adapter->config, err) ||
        !open_weights(adapter, folder, weights, err) || !peft_read_head(adapter, folder, err) ||
        !peft_select(&adapter->config, adapter->model, adapter->selections, err) ||
        !sort_tensors(adapter, err) || !settle_tying(adapter, err) ||
        !bind_modules(adapter, options->max_added_tokens, err)) {
        err->field[0] = '\0'; /* a key of the config is no field of the caller's request */
        peft_close(adapter);
        return NULL;
    }
    peft_split_parts(adapter);
    peft_summarize(adapter, options->base_name);
    return adapter;
}

void peft_close(struct peft_adapter *adapter)
{
    if (!adapter)
        return;
    peft_summary_free(&adapter->summary);
    free(adapter->modules[MODULE_EMBEDDING].rows);
    free(adapter->modules[MODULE_HEAD].rows);
    free(adapter->modules);
    free(adapter->split);
    free(adapter->parts);
    free(adapter->selections);
    tensor_file_close(&adapter->weights);
    peft_config_free(&adapter->config);
    free(adapter);
}

const struct peft_summary *peft_summary(const struct peft_adapter *adapter)
{
    return &adapter->summary;
}

const struct peft_module *peft_module(const struct peft_adapter *adapter, uint32_t module)
{
    return &adapter->split[module];
}

const struct peft_module *peft_whole_module(const struct peft_adapter *adapter, uint32_t module)
{
    return &adapter->modules[module];
}

const struct model_config *peft_model(const struct peft_adapter *adapter)
{
    return adapter->model;
}

const struct checkpoint *peft_base(const struct peft_adapter *adapter)
{
    return adapter->base;
}
