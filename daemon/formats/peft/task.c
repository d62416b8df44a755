/* task.c - adapters that classify or embed, which were trained on a model without lm_head.
 *
 * A classifier has a matrix called `score` in its place. Its rows become the adapter's own first
 * rows of the head, so its scores are the first logits, and no kernel knows of classifiers.
 */
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/memory.h"
#include "base/size.h"
#include "base/text/cstring.h"
#include "formats/head/folder.h"
#include "formats/peft/adapter.h"

#define SCORE "score"

static bool saves_score(const json_t *config)
{
    const json_t *saved = json_field(config, "modules_to_save");
    for (size_t i = 0; i < json_array_size(saved); i++) {
        const char *name = json_string_value(json_array_get(saved, i));
        if (name && strcmp(name, SCORE) == 0)
            return true;
    }
    return false;
}

/* Without a task_type, PEFT notes the model's class. */
static bool wraps_bare_model(const json_t *config)
{
    const json_t *mapping = json_field(config, "auto_mapping");
    const char *library = json_string_value(json_field(mapping, "parent_library"));
    const char *name = json_string_value(json_field(mapping, "base_model_class"));
    return library && name && text_starts_with(library, "transformers.models.") &&
           text_ends_with(name, "Model") && !text_ends_with(name, "LMHeadModel");
}

/* PEFT works without a task_type, and sentence-transformers with any, so the rest counts too. */
enum task peft_config_task(const json_t *config, const char *folder)
{
    const char *type = json_string_value(json_field(config, "task_type"));
    if (type && strcasecmp(type, "CAUSAL_LM") == 0)
        return TASK_GENERATE;
    if (saves_score(config) || (type && strcasecmp(type, "SEQ_CLS") == 0))
        return TASK_CLASSIFY;
    return type || wraps_bare_model(config) || head_has_pooling(folder) ? TASK_EMBED
                                                                        : TASK_GENERATE;
}

/* ---- Tensors */

static bool take_score(struct peft_adapter *adapter, const struct tensor *tensor, const char *part,
                       struct error *err)
{
    if (strcmp(part, "original_module.weight") == 0)
        return true;
    if (strcmp(part, "weight") != 0)
        return fail(err, ERR_UNSUPPORTED,
                    "tensor %.200s is not part of a classifier as transformers builds it, which is "
                    "one whole matrix without a bias: list score in modules_to_save",
                    tensor->name);
    if (adapter->score.name && !peft_are_copies(&adapter->score, tensor))
        return fail(err, ERR_INVALID,
                    "tensors %.200s and %.200s are the same weight with different values: save the "
                    "adapter with save_pretrained",
                    adapter->score.name, tensor->name);
    adapter->score = *tensor;
    return true;
}

/* Takes the heads' tensors out of the file's list. lm_head comes after all that counts here. */
static bool take_heads(struct peft_adapter *adapter, bool *is_bare, struct error *err)
{
    struct tensor_file *file = &adapter->weights;
    struct buffer scratch = {0};
    size_t kept = 0;
    bool ok = true;
    *is_bare = true;
    for (size_t i = 0; ok && i < file->count; i++) {
        const char *name = peft_plain_name(file->tensors[i].name, &scratch);
        if (adapter->config.task == TASK_CLASSIFY && text_starts_with(name, SCORE ".")) {
            ok = take_score(adapter, &file->tensors[i], text_after(name, SCORE "."), err);
        } else if (!text_starts_with(name, "lm_head.")) {
            *is_bare &= !module_prefix_of(adapter->model, name);
            file->tensors[kept++] = file->tensors[i];
        }
    }
    file->count = ok ? kept : file->count;
    buffer_free(&scratch);
    return ok;
}

/* AutoModel is what a causal model calls `model`, so its names lack that step. The wrappers
 * within a name stay, since they tell the parameters of fused experts apart. */
static void complete_names(struct peft_adapter *adapter)
{
    struct tensor_file *file = &adapter->weights;
    struct buffer scratch = {0};
    for (size_t i = 0; i < file->count; i++) {
        const char *name = file->tensors[i].name, *plain = peft_plain_name(name, &scratch);
        const char *path = memmem(name, strlen(name), plain, strcspn(plain, "."));
        file->tensors[i].name = tensor_file_adopt(file, xasprintf("model.%s", path ? path : name));
    }
    buffer_free(&scratch);
    adapter->config.prefix = text_after(peft_find_prefix(file, adapter->model), "model.");
}

static bool check_score(const struct peft_adapter *adapter, struct error *err)
{
    const struct tensor *score = &adapter->score;
    uint32_t most = MIN(adapter->model->shape.vocab, MAX_OUTPUT_VALUES);
    if (!score->name)
        return fail(err, ERR_INVALID,
                    "it is a classifier, but the tensor score.weight is missing, so its head was "
                    "not saved: train it with score in modules_to_save");
    if (!tensor_expect(score, score->shape[0], adapter->model->shape.hidden, err))
        return fail_context(err, "it was trained on another base");
    return (score->shape[0] >= 1 && score->shape[0] <= most) ||
           fail(err, ERR_TOO_LARGE, "tensor %s has shape %s; a classifier has 1 to %u outputs",
                score->name, tensor_shape_text(score).text, most);
}

bool peft_read_head(struct peft_adapter *adapter, const char *folder, struct error *err)
{
    struct peft_config *config = &adapter->config;
    uint32_t outputs = adapter->model->shape.hidden;
    bool is_bare = false;
    if (config->task == TASK_GENERATE)
        return true;
    if (!head_check_class(json_field(json_field(config->root, "auto_mapping"), "base_model_class"),
                          err) ||
        !take_heads(adapter, &is_bare, err) ||
        (config->task == TASK_CLASSIFY && !check_score(adapter, err)))
        return false;
    if (config->task == TASK_CLASSIFY)
        outputs = (uint32_t)adapter->score.shape[0];
    else if (outputs > MAX_OUTPUT_VALUES)
        return fail(err, ERR_TOO_LARGE, "its vectors have %u dimensions, and the limit is %d",
                    outputs, MAX_OUTPUT_VALUES);
    if (is_bare)
        complete_names(adapter);
    config->keep_tied = false;
    adapter->summary.head = head_read(folder, config->task, outputs, err);
    return adapter->summary.head != NULL;
}

/* ---- Modules */

void peft_deselect_head(struct peft_adapter *adapter)
{
    struct peft_selection *head = &adapter->selections[MODULE_HEAD];
    head->targeted = head->saved = false;
    head->trained_tokens = NULL;
    strcpy(head->info.path, SCORE);
}

void peft_bind_score(struct peft_adapter *adapter)
{
    struct peft_module *head = &adapter->modules[MODULE_HEAD];
    head->row_count = (uint32_t)adapter->score.shape[0];
    head->rows = xcalloc(head->row_count + 1, sizeof *head->rows);
    for (uint32_t i = 0; i < head->row_count; i++)
        head->rows[i] = (struct peft_row){i, &adapter->score, i};
}
