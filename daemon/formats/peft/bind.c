/* bind.c - checks one module's tensors against the config and against the base. */
#include <math.h>

#include "base/memory.h"
#include "formats/peft/adapter.h"

#define NEEDS_WEIGHTS "the base's weights, which --load-format dummy does not have"

/* A part must be in the file exactly when the config calls for it. */
static bool check_presence(const struct peft_adapter *adapter, uint32_t module, enum peft_part part,
                           bool wanted, const char *key, struct error *err)
{
    const struct module_info *info = &adapter->selections[module].info;
    const struct tensor *tensor = adapter->parts[module].of[part];
    if (tensor && !wanted)
        return fail(
            err, ERR_INVALID,
            "tensor %s is not called for by %s, so PEFT would ignore it: use the " PEFT_CONFIG_FILE
            " that was saved with these weights",
            tensor->name, key);
    const char *name = peft_part_name(part, info->kind);
    if (!tensor && wanted && name)
        return fail(err, ERR_INVALID,
                    "tensor %s.%s is missing, though %s calls for it: use the " PEFT_CONFIG_FILE
                    " that was saved with these weights, and " WRONG_BASE,
                    adapter->selections[module].name.text, name, key);
    return true;
}

static bool check_parts(const struct peft_adapter *adapter, uint32_t module, struct error *err)
{
    const struct peft_selection *selection = &adapter->selections[module];
    const struct peft_config *config = &adapter->config;
    bool targeted = selection->targeted;
    if (targeted && selection->info.kind == MODULE_NORM)
        return fail(err, ERR_INVALID,
                    "target_modules selects %s, and PEFT puts no LoRA on a norm: narrow it",
                    selection->name.text);
    if (targeted && selection->info.kind == MODULE_CONVOLUTION)
        return fail(err, ERR_UNSUPPORTED,
                    "target_modules selects %s, and lorad adapts no convolution: train without it, "
                    "or merge the adapter into its base and serve that model",
                    selection->name.text);
    if (selection->info.kind == MODULE_TABLE && module != MODULE_EMBEDDING &&
        (targeted || adapter->parts[module].of[PART_WEIGHT]))
        return fail(err, ERR_UNSUPPORTED,
                    "the adapter trains %s, and lorad adapts no per-layer embedding: train without "
                    "it, or merge the adapter into its base and serve that model",
                    selection->name.text);
    if (selection->fused && (config->dora || config->lora_bias))
        return fail(err, ERR_INVALID,
                    "target_parameters is set with use_dora or lora_bias, which PEFT forbids");
    const char *key = selection->fused ? "target_parameters" : "target_modules";
    if (config->keep_tied && module == MODULE_HEAD)
        key = "target_modules with ensure_weight_tying";
    return check_presence(adapter, module, PART_A, targeted, key, err) &&
           check_presence(adapter, module, PART_B, targeted, key, err) &&
           check_presence(adapter, module, PART_B_BIAS, targeted && config->lora_bias, "lora_bias",
                          err) &&
           check_presence(adapter, module, PART_MAGNITUDE, targeted && config->dora, "use_dora",
                          err) &&
           (!selection->saved ||
            check_presence(adapter, module, PART_WEIGHT, true, "modules_to_save", err));
}

/* An absent tensor fits. */
static bool check_fit(const struct tensor *tensor, uint64_t rows, uint64_t columns,
                      struct error *err)
{
    if (!tensor || tensor_expect(tensor, rows, columns, err))
        return true;
    return !tensor->foreign_dtype ? fail_context(err, "it was trained on another base") : false;
}

/* PEFT takes the first key of rank_pattern that matches, but sorts the keys when it saves them. The
 * tensor shows which one held in training. */
static uint32_t trained_rank(const struct peft_selection *selection, const struct tensor *a)
{
    bool offered =
        a->dimensions == 2 && a->shape[0] <= MAX_RANK && selection->pattern_ranks[a->shape[0]];
    return offered ? (uint32_t)a->shape[0] : selection->rank;
}

static bool bind_factors(struct peft_adapter *adapter, uint32_t module, struct error *err)
{
    const struct peft_selection *selection = &adapter->selections[module];
    const struct tensor *const *parts = adapter->parts[module].of;
    struct peft_module *bound = &adapter->modules[module];
    if (!selection->targeted)
        return true;
    bound->rank = trained_rank(selection, parts[PART_A]);
    bound->scale =
        (float)(selection->alpha / (adapter->config.rslora ? sqrt(bound->rank) : bound->rank));
    bound->a = parts[PART_A];
    bound->b = parts[PART_B];
    bound->b_bias = parts[PART_B_BIAS];
    bound->magnitude = parts[PART_MAGNITUDE];
    if (bound->a->dimensions == 2 && bound->a->shape[0] != bound->rank)
        return fail(err, ERR_INVALID,
                    "tensor %s has shape %s, but r and rank_pattern give it rank %u: use "
                    "the " PEFT_CONFIG_FILE " that was saved with these weights",
                    bound->a->name, tensor_shape_text(bound->a).text, bound->rank);
    if (bound->a->count == 0)
        return fail(err, ERR_INVALID,
                    "tensor %s is empty, as when ZeRO-3 or FSDP weights are saved without being "
                    "gathered: gather them and save the adapter again",
                    bound->a->name);
    if (bound->magnitude && !adapter->base)
        return fail(err, ERR_UNSUPPORTED, "use_dora needs " NEEDS_WEIGHTS);
    return check_fit(bound->a, bound->rank, bound->inputs, err) &&
           check_fit(bound->b, bound->outputs, bound->rank, err) &&
           check_fit(bound->b_bias, bound->outputs, 0, err) &&
           check_fit(bound->magnitude, bound->outputs, 0, err);
}

static bool bind_bias(struct peft_adapter *adapter, uint32_t module, struct error *err)
{
    const struct tensor *bias = adapter->parts[module].of[PART_BIAS];
    if (!bias)
        return true;
    if (!adapter->selections[module].info.has_bias)
        return fail(err, ERR_INVALID, "tensor %s replaces a bias that the base lacks: " WRONG_BASE,
                    bias->name);
    if (!check_fit(bias, adapter->modules[module].outputs, 0, err))
        return false;
    if (!adapter->base)
        return fail(err, ERR_UNSUPPORTED, "tensor %s, a trained bias, needs " NEEDS_WEIGHTS,
                    bias->name);
    if (!tensors_agree(bias, checkpoint_bias(adapter->base, module), 0, bias->count))
        adapter->modules[module].bias = bias;
    return true;
}

static bool equals_base(const struct peft_adapter *adapter, uint32_t module,
                        const struct tensor *weight)
{
    uint64_t first = 0;
    do {
        const struct tensor *own = checkpoint_weight(adapter->base, module);
        if (!own)
            return false;
        struct tensor part = tensor_matrix(weight, tensor_at(weight, first), 1, own->count);
        if (!tensors_agree(&part, own, 0, own->count))
            return false;
        first += own->count;
    } while (module_next_part(adapter->model, &module));
    return true;
}

/* A whole weight of a norm or of one of the seven projections. */
static bool bind_weight(struct peft_adapter *adapter, uint32_t module, struct error *err)
{
    const struct tensor *const *parts = adapter->parts[module].of;
    const struct tensor *weight = parts[PART_WEIGHT];
    struct peft_module *bound = &adapter->modules[module];
    if (!check_presence(adapter, module, PART_TOKEN_ROWS, false, "trainable_token_indices", err) ||
        !check_fit(weight, bound->outputs, bound->inputs, err))
        return false;
    if (!weight || (adapter->base && equals_base(adapter, module, weight)))
        return true;
    if (adapter->selections[module].info.kind != MODULE_NORM)
        return fail(err, ERR_UNSUPPORTED,
                    "tensor %s replaces a whole projection, and lorad takes modules_to_save only "
                    "for embeddings, the head and norms: put LoRA on it instead, or merge the "
                    "adapter into its base and serve that model",
                    weight->name);
    bound->norm = weight;
    return true;
}

bool peft_bind_module(struct peft_adapter *adapter, uint32_t module, struct error *err)
{
    const struct module_info *info = &adapter->selections[module].info;
    struct peft_module *bound = &adapter->modules[module];
    bound->inputs = module == MODULE_EMBEDDING ? adapter->summary.vocab : info->inputs;
    bound->outputs = module == MODULE_HEAD         ? adapter->summary.vocab
                     : adapter->config.parts_apart ? info->outputs
                                                   : module_whole_outputs(adapter->model, info);
    if (!check_parts(adapter, module, err) || !bind_factors(adapter, module, err) ||
        !bind_bias(adapter, module, err))
        return false;
    if (module != MODULE_EMBEDDING && module != MODULE_HEAD)
        return bind_weight(adapter, module, err);
    const struct tensor *const *parts = adapter->parts[module].of;
    uint32_t vocab = adapter->summary.vocab, hidden = adapter->model->shape.hidden;
    return check_fit(parts[PART_WEIGHT], vocab, hidden, err) &&
           check_fit(parts[PART_ORIGINAL_WEIGHT], vocab, hidden, err);
}

/* A part's rows of a matrix, or elements of a vector. */
static const struct tensor *cut_part(struct peft_adapter *adapter, const struct tensor *whole,
                                     const struct module_spec *spec)
{
    if (!whole)
        return NULL;
    uint64_t width = whole->count / spec->source_rows;
    struct tensor part =
        tensor_matrix(whole, tensor_at(whole, spec->first_row * width), spec->outputs, width);
    part.dimensions = whole->dimensions;
    return tensor_file_adopt(&adapter->weights, xmemdup(&part, sizeof part));
}

static const struct tensor *new_matrix(struct peft_adapter *adapter, const struct tensor *like,
                                       uint32_t rows, uint32_t columns, float **values)
{
    *values = tensor_file_adopt(&adapter->weights, xcalloc(rows, columns * sizeof **values));
    struct tensor wide = *like;
    wide.dtype = DTYPE_F32;
    wide = tensor_matrix(&wide, *values, rows, columns);
    return tensor_file_adopt(&adapter->weights, xmemdup(&wide, sizeof wide));
}

/* For merges, which write what PEFT reads: one module with the ranks of all parts, where B is zero
 * but on its diagonal. The parts have one rank and one scale, since they have one name. */
static void join_parts(struct peft_adapter *adapter, uint32_t first)
{
    struct peft_module *whole = &adapter->modules[first];
    uint32_t rank = whole->rank, last = first;
    while (module_next_part(adapter->model, &last))
        adapter->modules[last] = (struct peft_module){0};
    whole->rank *= last + 1 - first;
    whole->outputs = module_whole_outputs(adapter->model, &adapter->selections[first].info);
    if (!rank)
        return;
    float *a = NULL, *b = NULL;
    whole->a = new_matrix(adapter, whole->a, whole->rank, whole->inputs, &a);
    whole->b = new_matrix(adapter, whole->b, whole->outputs, whole->rank, &b);
    for (uint32_t module = first; module <= last; module++, b += rank) {
        const struct peft_module *part = &adapter->split[module];
        tensor_read(part->a, 0, part->a->count, a);
        a += part->a->count;
        for (uint64_t row = 0; row < part->outputs; row++)
            tensor_read(part->b, row * rank, rank, b + row * whole->rank);
        b += module < last ? (size_t)part->outputs * whole->rank : 0;
    }
}

/* The parts share A. All else, DoRA's norms included, is by output. */
void peft_split_parts(struct peft_adapter *adapter)
{
    adapter->split = xmemdup(adapter->modules, adapter->module_count * sizeof *adapter->split);
    const struct module_spec *specs = adapter->model->specs;
    for (uint32_t first = 0; first < adapter->module_count; first++) {
        const struct module_spec *spec = &specs[adapter->selections[first].info.spec];
        if (!spec_is_part(spec) || spec->first_row)
            continue;
        if (adapter->config.parts_apart) {
            join_parts(adapter, first);
            continue;
        }
        uint32_t module = first;
        do {
            struct peft_module *part = &adapter->split[module];
            *part = adapter->modules[first];
            part->outputs = spec->outputs;
            part->b = cut_part(adapter, part->b, spec);
            part->b_bias = cut_part(adapter, part->b_bias, spec);
            part->magnitude = cut_part(adapter, part->magnitude, spec);
            spec++;
        } while (module_next_part(adapter->model, &module));
    }
}
