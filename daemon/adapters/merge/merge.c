#include "adapters/merge/merge.h"

#include <stdlib.h>
#include <string.h>

#include "adapters/catalog/state.h"
#include "adapters/import/files.h"
#include "adapters/pack/binding.h"
#include "base/files/file.h"
#include "base/memory.h"
#include "base/size.h"
#include "formats/checkpoint.h"
#include "formats/peft/peft.h"
#include "formats/peft/write.h"

struct merge {
    const struct selection *mix;
    const struct model_config *model;
    struct binding bindings[MAX_MIX_TERMS];
    uint32_t module_count;
    uint32_t largest_rank;
    bool lora_bias; /* PEFT has it on every projection or on none */
    bool trained_bias;
};

static const struct peft_module *term_module(const struct merge *merge, uint32_t term,
                                             uint32_t module)
{
    return peft_whole_module(merge->bindings[term].peft, module);
}

static uint32_t merged_rank(const struct merge *merge, uint32_t module)
{
    uint32_t rank = 0;
    for (uint32_t term = 0; term < merge->mix->count; term++)
        rank += term_module(merge, term, module)->rank;
    return rank;
}

static bool has_trained_bias(const struct merge *merge, uint32_t module)
{
    for (uint32_t term = 0; term < merge->mix->count; term++)
        if (term_module(merge, term, module)->bias)
            return true;
    return false;
}

static bool measure(struct merge *merge, struct error *err)
{
    for (uint32_t module = 0; module < merge->module_count; module++) {
        merge->largest_rank = MAX(merge->largest_rank, merged_rank(merge, module));
        merge->trained_bias |= has_trained_bias(merge, module);
        for (uint32_t term = 0; term < merge->mix->count; term++)
            merge->lora_bias |= term_module(merge, term, module)->b_bias != NULL;
    }
    return merge->largest_rank <= MAX_RANK ||
           fail(err, ERR_TOO_LARGE,
                "the ranks add up to %u, and the most is %d; name the mix in requests instead",
                merge->largest_rank, MAX_RANK);
}

/* ---- The config. Alpha equals the rank everywhere, because the scales are in B. */

static bool write_config(const struct merge *merge, const char *folder, struct error *err)
{
    json_t *targets = json_array(), *pattern = json_object();
    for (uint32_t module = 0; module < merge->module_count; module++) {
        uint32_t rank = merged_rank(merge, module);
        struct module_name name = peft_written_name(merge->model, module);
        if (rank)
            json_array_append_new(targets, json_string(name.text));
        if (rank && rank != merge->largest_rank)
            json_object_set_new(pattern, name.text, json_integer(rank));
    }
    json_t *config = json_pack("{s:s, s:s, s:i, s:i, s:b, s:o, s:O, s:o}", "peft_type", "LORA",
                               "task_type", "CAUSAL_LM", "r", merge->largest_rank, "lora_alpha",
                               merge->largest_rank, "lora_bias", merge->lora_bias, "target_modules",
                               targets, "rank_pattern", pattern, "alpha_pattern", pattern);
    if (merge->trained_bias)
        json_object_set_new(config, "bias", json_string("all"));
    return peft_write_config(folder, config, err);
}

/* ---- The weights, in single precision. Each function writes one row of a merged tensor. */

static void fill_a_row(const struct merge *merge, uint32_t module, uint32_t row, float *out)
{
    const struct peft_module *part;
    for (uint32_t term = 0; row >= (part = term_module(merge, term, module))->rank; term++)
        row -= part->rank;
    tensor_read(part->a, (uint64_t)row * part->inputs, part->inputs, out);
}

static void fill_b_row(const struct merge *merge, uint32_t module, uint32_t row, float *out)
{
    for (uint32_t term = 0; term < merge->mix->count; term++) {
        const struct peft_module *part = term_module(merge, term, module);
        if (part->rank)
            tensor_read(part->b, (uint64_t)row * part->rank, part->rank, out);
        for (uint32_t i = 0; i < part->rank; i++)
            *out++ *= part->scale * merge->mix->terms[term].weight;
    }
}

static void fill_b_bias_row(const struct merge *merge, uint32_t module, uint32_t row, float *out)
{
    *out = 0;
    for (uint32_t term = 0; term < merge->mix->count; term++) {
        const struct peft_module *part = term_module(merge, term, module);
        float value = 0;
        if (part->b_bias)
            tensor_read(part->b_bias, row, 1, &value);
        *out += value * part->scale * merge->mix->terms[term].weight;
    }
}

/* A trained bias replaces the base's, so a term's weight applies to the difference. */
static void fill_bias_row(const struct merge *merge, uint32_t module, uint32_t row, float *out)
{
    float base, trained;
    tensor_read(checkpoint_bias(peft_base(merge->bindings->peft), module), row, 1, &base);
    *out = base;
    for (uint32_t term = 0; term < merge->mix->count; term++) {
        const struct tensor *bias = term_module(merge, term, module)->bias;
        if (!bias)
            continue;
        tensor_read(bias, row, 1, &trained);
        *out += (trained - base) * merge->mix->terms[term].weight;
    }
}

static void fill_tensor(const void *merge, const struct peft_output *tensor, float *out)
{
    static void (*const fill_row[])(const struct merge *, uint32_t, uint32_t, float *) = {
        [PART_A] = fill_a_row,
        [PART_B] = fill_b_row,
        [PART_B_BIAS] = fill_b_bias_row,
        [PART_BIAS] = fill_bias_row,
    };
    for (uint32_t row = 0; row < tensor->rows; row++)
        fill_row[tensor->part](merge, tensor->module, row, out + (size_t)row * tensor->columns);
}

static size_t list_tensors(const struct merge *merge, struct peft_output *out)
{
    size_t count = 0;
    for (uint32_t module = 0; module < merge->module_count; module++) {
        uint32_t rank = merged_rank(merge, module);
        struct module_info info = model_module(merge->model, module);
        uint32_t outputs = module_whole_outputs(merge->model, &info);
        if (has_trained_bias(merge, module))
            out[count++] = (struct peft_output){module, PART_BIAS, outputs, 1};
        if (!rank)
            continue;
        out[count++] = (struct peft_output){module, PART_A, rank, info.inputs};
        out[count++] = (struct peft_output){module, PART_B, outputs, rank};
        if (merge->lora_bias && info.kind == MODULE_LINEAR)
            out[count++] = (struct peft_output){module, PART_B_BIAS, outputs, 1};
    }
    return count;
}

static bool write_weights(const struct merge *merge, const char *folder, struct error *err)
{
    struct peft_output *tensors = xcalloc(4 * (size_t)merge->module_count, sizeof *tensors);
    bool ok = peft_write_weights(folder, merge->model, tensors, list_tensors(merge, tensors),
                                 fill_tensor, merge, err);
    free(tensors);
    return ok;
}

/* ---- The whole */

static bool copy_text_files(const struct merge *merge, const char *folder, struct error *err)
{
    const char *view = merge->bindings[selection_heaviest(merge->mix) - merge->mix->terms].view;
    struct adapter_files files;
    bool ok = adapter_choose_files(view, exists_in_folder, (void *)view, &files, err);
    for (size_t i = FIRST_TEXT_FILE; ok && i < files.count; i++) {
        char *from = path_join(view, files.names[i]);
        char *to = blob_place(folder, files.names[i], err);
        ok = to && blob_read(from, to, NULL, &(struct file_row){0}, err);
        free(from);
        free(to);
    }
    return ok;
}

bool merge_write(struct catalog *catalog, const struct selection *mix, const char *folder,
                 struct error *err)
{
    struct content_table *contents = &catalog->contents;
    struct merge merge = {mix, contents->base.config,
                          .module_count = module_count(&contents->base.config->shape)};
    const struct selected *first = mix->terms;
    bool ok = !first->content->unmixable || fail(err, ERR_INVALID, "%s %s, so it can't be merged",
                                                 first->label, first->content->unmixable);
    for (uint32_t term = 0; ok && term < mix->count; term++)
        ok = !mix->terms[term].restricted_source ||
             fail(err, ERR_INVALID,
                  "%s is restricted to callers who can read it on the hub, and a merge would be "
                  "served to anyone; add it under another name first",
                  mix->terms[term].label);
    for (uint32_t term = 0; ok && term < mix->count; term++)
        ok = binding_open_stored(contents, &mix->terms[term].content->digest, VERIFY_ALL,
                                 &merge.bindings[term], err);
    ok = ok && measure(&merge, err) && write_config(&merge, folder, err) &&
         write_weights(&merge, folder, err) && copy_text_files(&merge, folder, err);
    for (uint32_t term = 0; term < mix->count; term++)
        binding_close(&merge.bindings[term]);
    return ok;
}
