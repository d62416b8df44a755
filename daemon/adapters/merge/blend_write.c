/* blend_write.c - a blend's arithmetic. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "adapters/merge/blend.h"
#include "adapters/pack/binding.h"
#include "base/memory.h"
#include "formats/peft/peft.h"
#include "formats/peft/write.h"
#include "kernels/random.h"

struct blending {
    const struct blend *blend;
    const struct model_config *model;
    uint64_t seed;
    struct binding bindings[MAX_MIX_TERMS];
    uint32_t rank;
    float scale;
};

/* ---- Pruning */

/* As integers, these are in the order of the magnitudes. */
static uint32_t magnitude_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits & INT32_MAX;
}

static size_t count_at_least(const float *values, size_t count, uint32_t bits)
{
    size_t found = 0;
    for (size_t i = 0; i < count; i++)
        found += magnitude_bits(values[i]) >= bits;
    return found;
}

/* Finds the smallest kept magnitude bit by bit, which needs no sort. Of equals, the first stay. */
static void keep_largest(float *values, size_t count, size_t kept)
{
    uint32_t least = 0;
    for (uint32_t bit = 1U << 30; bit; bit >>= 1)
        if (count_at_least(values, count, least | bit) >= kept)
            least |= bit;
    size_t equals = kept - count_at_least(values, count, least + 1);
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = magnitude_bits(values[i]);
        if (bits == least && equals > 0)
            equals--;
        else if (bits <= least)
            values[i] = 0;
    }
}

static void prune(const struct blend_recipe *recipe, uint64_t seed, float *values, size_t count)
{
    if (recipe->pruning == PRUNE_SMALLEST)
        keep_largest(values, count, (size_t)((double)recipe->density * (double)count));
    for (size_t i = 0; recipe->pruning == PRUNE_AT_RANDOM && i < count; i++)
        if ((random_signed(seed, i) + 1) / 2 >= recipe->density)
            values[i] = 0;
}

/* ---- Combining */

/* One element, from `values` that lie `stride` apart. The sign is elected without the weights. */
static float combine(enum blend_election election, const float *values, size_t stride,
                     const float *weights, uint32_t count)
{
    float votes = 0, sum = 0;
    for (uint32_t i = 0; i < count; i++) {
        float value = values[i * stride];
        votes += election == ELECT_BY_TOTAL ? value : (float)((value > 0) - (value < 0));
    }
    uint32_t agreeing = 0;
    for (uint32_t i = 0; i < count; i++) {
        float value = values[i * stride];
        if (election != ELECT_NOTHING && (value == 0 || (value > 0) != (votes >= 0)))
            continue;
        sum += weights[i] * value;
        agreeing++;
    }
    return election == ELECT_NOTHING || agreeing == 0 ? sum : sum / (float)agreeing;
}

/* Over the parts that have the module. */
static void fill_tensor(const void *context, const struct peft_output *tensor, float *out)
{
    const struct blending *blending = context;
    const struct blend *blend = blending->blend;
    size_t elements = (size_t)tensor->rows * tensor->columns;
    uint64_t seed = random_bits(random_bits(blending->seed, tensor->module), tensor->part);
    float *values = xcalloc(elements * blend->count, sizeof *values), weights[MAX_MIX_TERMS];
    uint32_t count = 0;
    for (uint32_t i = 0; i < blend->count; i++) {
        const struct peft_module *module =
            peft_whole_module(blending->bindings[i].peft, tensor->module);
        if (!module->rank)
            continue;
        float *own = values + count * elements;
        tensor_read(tensor->part == PART_A ? module->a : module->b, 0, elements, own);
        prune(&blend->recipe, random_bits(seed, i), own, elements);
        weights[count++] = blend->parts[i].weight;
    }
    for (size_t i = 0; i < elements; i++)
        out[i] = combine(blend->recipe.election, values + i, elements, weights, count);
    free(values);
}

/* ---- The whole */

/* The arithmetic has no place for anything but projections of one rank and one scale. */
static bool check_part(struct blending *blending, uint32_t index, struct error *err)
{
    const struct selected *part = &blending->blend->parts[index];
    const char *flaw = part->content->unmixable;
    float scale = NAN;
    for (uint32_t i = 0; !flaw && i < module_count(&blending->model->shape); i++) {
        const struct peft_module *module = peft_whole_module(blending->bindings[index].peft, i);
        if (module->bias || module->b_bias)
            flaw = "has trained biases";
        if (!module->rank)
            continue;
        scale = isnan(scale) ? module->scale : scale;
        if (i == MODULE_EMBEDDING)
            flaw = "changes the embeddings";
        else if (module->rank != peft_module(blending->bindings[index].peft, i)->rank)
            flaw = "has separate factors for the parts of a fused layer";
        else if (module->rank != part->content->rank || module->scale != scale)
            flaw = "has a rank or alpha pattern";
    }
    if (flaw)
        return fail(err, ERR_INVALID, "%s %s, so it can't be merged", part->label, flaw);
    if (index == 0)
        blending->scale = scale;
    return part->content->rank == blending->rank ||
           fail(err, ERR_INVALID,
                "%s has rank %u and %s has %u; a merge needs equal ranks, unlike a mix such as "
                "'a:0.7+b:0.3'",
                blending->blend->parts->label, blending->rank, part->label, part->content->rank);
}

static bool any_part_has(const struct blending *blending, uint32_t module)
{
    for (uint32_t i = 0; i < blending->blend->count; i++)
        if (peft_whole_module(blending->bindings[i].peft, module)->rank)
            return true;
    return false;
}

static bool write_files(const struct blending *blending, const char *folder, struct error *err)
{
    uint32_t modules = module_count(&blending->model->shape), rank = blending->rank;
    struct peft_output *tensors = xcalloc(2 * (size_t)modules, sizeof *tensors);
    size_t count = 0;
    json_t *targets = json_array();
    for (uint32_t module = 0; module < modules; module++) {
        if (!any_part_has(blending, module))
            continue;
        struct module_info info = model_module(blending->model, module);
        json_array_append_new(targets,
                              json_string(peft_written_name(blending->model, module).text));
        tensors[count++] = (struct peft_output){module, PART_A, rank, info.inputs};
        tensors[count++] = (struct peft_output){module, PART_B,
                                                module_whole_outputs(blending->model, &info), rank};
    }
    json_t *config =
        json_pack("{s:s, s:i, s:o, s:o}", "peft_type", "LORA", "r", rank, "lora_alpha",
                  json_finite((double)blending->scale * rank), "target_modules", targets);
    bool ok =
        peft_write_config(folder, config, err) &&
        peft_write_weights(folder, blending->model, tensors, count, fill_tensor, blending, err);
    free(tensors);
    return ok;
}

bool blend_write(struct content_table *contents, const struct blend *blend, uint64_t seed,
                 const char *folder, struct error *err)
{
    struct blending blending = {blend, contents->base.config, seed,
                                .rank = blend->parts->content->rank};
    bool ok = true;
    for (uint32_t i = 0; ok && i < blend->count; i++)
        ok = binding_open_stored(contents, &blend->parts[i].content->digest, VERIFY_ALL,
                                 &blending.bindings[i], err) &&
             check_part(&blending, i, err);
    ok = ok && write_files(&blending, folder, err);
    for (uint32_t i = 0; i < blend->count; i++)
        binding_close(&blending.bindings[i]);
    return ok;
}
