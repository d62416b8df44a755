#include "formats/peft/experts.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/text/cstring.h"
#include "model/module_path.h"

/* PEFT names a factor for the module that holds the parameter, which may hold others too. */
struct fused_name {
    enum peft_part part;
    uint32_t sources[MAX_SPECS]; /* the first module of each parameter there */
    uint32_t source_count;
};

static bool parse_name(const struct model_config *model, const char *name, struct fused_name *out)
{
    if (module_source_find_with(model, name, "_bias", out->sources)) {
        out->part = PART_BIAS;
        out->source_count = 1;
        return true;
    }
    bool is_a = text_ends_with(name, ".lora_A.weight");
    if (!is_a && !text_ends_with(name, ".lora_B.weight"))
        return false;
    char *holder = xmemdup(name, strlen(name) - strlen(".lora_A.weight"));
    out->part = is_a ? PART_A : PART_B;
    out->source_count = module_sources_in(model, holder, out->sources);
    free(holder);
    return out->source_count > 0;
}

bool peft_is_fused(const struct model_config *model, const char *name)
{
    struct fused_name unused;
    return parse_name(model, name, &unused);
}

/* PEFT wraps the holder once for each adapted parameter, and each wrapper has the earlier one as
 * its base layer. */
static uint32_t choose_source(const struct fused_name *fused, const char *stored_name,
                              const struct peft_selection *selections)
{
    const char *inner = strstr(stored_name, ".base_layer.");
    for (uint32_t i = fused->source_count - 1; i > 0; i--) {
        if (!selections[fused->sources[i]].fused)
            continue;
        if (!inner)
            return fused->sources[i];
        inner = strstr(inner + 1, ".base_layer.");
    }
    return fused->sources[0];
}

static const struct tensor *keep(struct tensor_file *file, struct tensor part)
{
    return tensor_file_adopt(file, xmemdup(&part, sizeof part));
}

/* A is [experts][rank][inputs]. */
static const struct tensor *cut_a(struct tensor_file *file, const struct tensor *a,
                                  uint32_t experts, uint32_t expert)
{
    uint64_t rank = a->shape[0] / experts, inputs = a->shape[1];
    return keep(file, tensor_matrix(a, tensor_at(a, expert * rank * inputs), rank, inputs));
}

/* Inlined for each element size, so that the copies become plain moves. A few rows at a time stay
 * in the cache while every expert takes its part of them. */
static inline void sort_by_expert(char *to, const struct tensor *b, uint32_t experts,
                                  const struct module_spec *spec, size_t item_bytes)
{
    const uint64_t rows_at_once = 8, rank = b->shape[1] / experts, rows = spec->outputs;
    struct source_rows own = spec_source_rows(spec);
    for (uint64_t first = 0; first < rows; first += rows_at_once)
        for (uint64_t expert = 0; expert < experts; expert++)
            for (uint64_t row = first; row < first + rows_at_once && row < rows; row++) {
                const char *from = tensor_at(b, (own.first + row * own.step) * rank * experts);
                char *values = to + (expert * rows + row) * rank * item_bytes;
                for (uint64_t i = 0; i < rank; i++)
                    memcpy(values + i * item_bytes, from + (i * experts + expert) * item_bytes,
                           item_bytes);
            }
}

/* B is [the source's rows][rank][experts]. `sorted` keeps the spec's part of it for all experts. */
static const struct tensor *cut_b(struct tensor_file *file, const struct tensor *b,
                                  uint32_t experts, uint32_t expert, const struct module_spec *spec,
                                  char **sorted)
{
    uint64_t rank = b->shape[1] / experts,
             each_bytes = spec->outputs * rank * dtype_bytes(b->dtype);
    if (!*sorted) {
        *sorted = tensor_file_adopt(file, xreallocarray(NULL, experts, each_bytes));
        if (b->dtype == DTYPE_F32)
            sort_by_expert(*sorted, b, experts, spec, 4);
        else
            sort_by_expert(*sorted, b, experts, spec, 2);
    }
    return keep(file, tensor_matrix(b, *sorted + expert * each_bytes, spec->outputs, rank));
}

/* A trained bias is [experts][the source's rows]. */
static const struct tensor *cut_bias(struct tensor_file *file, const struct tensor *bias,
                                     uint32_t expert, const struct module_spec *spec)
{
    struct source_rows own = spec_source_rows(spec);
    return tensor_gather(file, bias, (uint64_t)expert * spec->source_rows + own.first, own.step,
                         spec->outputs);
}

static bool check_stack(const struct tensor *tensor, enum peft_part part, uint32_t experts,
                        const struct module_spec *spec, struct error *err)
{
    if (part == PART_BIAS)
        return tensor_expect(tensor, experts, spec->source_rows, err) ||
               fail_context(err, "it was trained on another base");
    uint64_t ranks = round_up(tensor->shape[part == PART_B], experts);
    bool fits = part == PART_A ? tensor_expect(tensor, ranks, spec->inputs, err)
                               : tensor_expect(tensor, spec->source_rows, ranks, err);
    return (fits &&
            (tensor->count || fail(err, ERR_INVALID, "tensor %s is empty", tensor->name))) ||
           fail_context(err, "it was trained on another base, or saved by PEFT 0.18 or older, "
                             "which swaps the experts' inputs and outputs");
}

bool peft_split_fused(struct tensor_file *file, const struct tensor *tensor, const char *name,
                      const struct model_config *model, const struct peft_selection *selections,
                      struct peft_parts *out, struct error *err)
{
    struct fused_name fused = {0};
    parse_name(model, name, &fused);
    uint32_t module = choose_source(&fused, tensor->name, selections);
    uint32_t experts = model->shape.experts;
    const struct module_spec *first = &model->specs[selections[module].info.spec];
    if (!first->per_expert)
        return peft_set_part(&out[module], fused.part, tensor, err);
    if (!check_stack(tensor, fused.part, experts, first, err))
        return false;
    char *sorted[MAX_SPECS] = {0};
    do {
        const struct module_info *info = &selections[module].info;
        const struct module_spec *spec = &model->specs[info->spec];
        const struct tensor *part =
            fused.part == PART_A ? cut_a(file, tensor, experts, info->expert)
            : fused.part == PART_B
                ? cut_b(file, tensor, experts, info->expert, spec, &sorted[info->spec])
                : cut_bias(file, tensor, info->expert, spec);
        if (!peft_set_part(&out[module], fused.part, part, err))
            return false;
    } while (module_source_next(model, &module));
    return true;
}
