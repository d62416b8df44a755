#include "model/shard.h"

#include "base/buffer.h"
#include "base/size.h"

/* A GPU reads rows 16 bytes at a time. */
#define GPU_WIDTH_UNIT 8

struct model_shape shard_shape(const struct model_shape *whole, uint32_t shards)
{
    struct model_shape shape = *whole;
    shape.heads /= shards;
    shape.kv_heads = MAX(shape.kv_heads / shards, 1);
    shape.intermediate /= shards;
    return shape;
}

struct layer shard_layer(const struct model_config *model, uint32_t layer, uint32_t shards)
{
    struct layer slice = model->layers[layer];
    slice.attention.heads /= shards;
    slice.attention.kv_heads = divide_up(slice.attention.kv_heads, shards);
    slice.delta.key_heads /= shards;
    slice.delta.value_heads /= shards;
    slice.mlp_width /= shards;
    return slice;
}

/* A shard's slice of a range of whole units. Shards share a unit when there are too few. */
static struct range slice_range(struct range whole, uint32_t unit, struct shard shard)
{
    uint64_t units = whole.count / unit;
    return (struct range){units * shard.index / shard.count * unit,
                          MAX(units / shard.count, 1) * unit};
}

static uint32_t common_divisor(uint32_t a, uint32_t b)
{
    while (b) {
        uint32_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

/* Where a cut falls inside a group, all groups are split, and the pieces repeat their scale. */
static struct quant_format cut_format(struct quant_format quant, uint32_t columns)
{
    uint32_t group = quant.group ? common_divisor(quant.group, columns) : 0;
    if (group != quant.group)
        quant.group = group == columns ? 0 : group;
    return quant;
}

struct module_part shard_module(const struct model_config *model, struct shard shard,
                                uint32_t module)
{
    struct module_info info = model_module(model, module);
    struct module_part part = {{0, info.inputs}, {0, info.outputs}, .takes_bias = true};
    if (info.quantized)
        part.quant = model->quantization.quant;
    const struct module_spec *spec = &model->specs[info.spec];
    if (shard.count == 1 || spec->cut == CUT_NOTHING)
        return part;

    uint32_t unit = MAX(spec->cut_head, 1);
    if (spec->cut == CUT_OUTPUTS) {
        part.outputs = slice_range(part.outputs, unit, shard);
        return part;
    }
    part.inputs = slice_range(part.inputs, unit, shard);
    part.takes_bias = shard.index == 0;

    /* Act-order scatters a head's columns over all groups, unevenly, so a shard's are no longer
     * runs that share a scale. An MLP escapes this by taking its channels in down's order. */
    bool scattered = part.quant.permuted && spec->cut_head;
    part.quant = scattered ? (struct quant_format){0} : cut_format(part.quant, part.inputs.count);
    return part;
}

uint32_t shard_stacked_outputs(const struct model_config *model, uint32_t shards, uint32_t module)
{
    uint32_t outputs = 0;
    do
        outputs += shard_module(model, (struct shard){0, shards}, module).outputs.count;
    while (++module < module_count(&model->shape) && model_module(model, module).stacked);
    return outputs;
}

struct row_widths shard_row_widths(const struct model_config *model, uint32_t shards)
{
    struct row_widths widest = {.activated = model->layer_input_width,
                                .layer_inputs = model->layer_input_width * model->shape.layers};
    for (uint32_t i = 0; i < model->shape.layers; i++) {
        struct layer slice = shard_layer(model, i, shards);
        widest.attended = MAX(widest.attended, slice.delta.value_heads * slice.delta.value_dim);
        if (slice.mixer == BLOCK_DELTA_NET)
            widest.delta = slice.delta;
        widest.activated = MAX(widest.activated, slice.mlp_width);
        for (uint32_t site = 0, module = 0; site < SITE_END; site++)
            if (model_find_site(model, i, site, &module) &&
                model_module(model, module).kind == MODULE_LINEAR)
                widest.projected =
                    MAX(widest.projected, shard_stacked_outputs(model, shards, module));
    }
    return widest;
}

bool shard_unpacks_weights(const struct model_config *model, uint32_t shards)
{
    return model->quantization.unpacks || (shards > 1 && model->quantization.quant.permuted);
}

uint64_t shard_weight_bytes(const struct model_config *model, uint32_t shards, enum dtype dtype)
{
    uint64_t total = 0;
    for (uint32_t module = 0; module < module_count(&model->shape); module++) {
        struct module_info info = model_module(model, module);
        if (info.stacked || (module == MODULE_HEAD && model->tied_head))
            continue;
        struct module_part part = shard_module(model, (struct shard){0, shards}, module);
        uint32_t outputs = shard_stacked_outputs(model, shards, module);
        if (info.kind == MODULE_TABLE)
            total += matrix_bytes(part.inputs.count, outputs, dtype);
        if (part.quant.kind != QUANT_NONE)
            total += quantized_layout_of(part.quant, outputs, part.inputs.count).end;
        else if (info.kind == MODULE_LINEAR)
            total += matrix_bytes(outputs, part.inputs.count, dtype);
        if (info.kind == MODULE_CONVOLUTION)
            total += vector_bytes(outputs * info.inputs);
        if (info.kind == MODULE_NORM || info.kind == MODULE_PARAMETER || info.has_bias)
            total += vector_bytes(outputs);
    }
    return total;
}

/* ---- Which counts work */

static bool check_groups(const struct model_config *model, enum device_kind kind, uint32_t shards,
                         struct error *err)
{
    for (uint32_t module = MODULE_FIRST_LAYER; module < module_count(&model->shape); module++) {
        struct module_part part = shard_module(model, (struct shard){0, shards}, module);
        if (part.quant.group % GROUP_UNIT)
            return fail(err, ERR_UNSUPPORTED,
                        "slices of %u inputs would cut its %s groups of %u finer than %d",
                        part.inputs.count, quant_type_name(part.quant.kind),
                        model->quantization.quant.group, GROUP_UNIT);
        if (kind == DEVICE_CUDA && part.quant.kind != QUANT_NONE && part.inputs.count % GROUP_UNIT)
            return fail(err, ERR_UNSUPPORTED,
                        "its %s slices would have %u inputs, and a GPU takes multiples of %d",
                        quant_type_name(part.quant.kind), part.inputs.count, GROUP_UNIT);
    }
    return true;
}

static bool layer_divides(const struct layer *layer, uint32_t shards, struct error *err)
{
    const struct attention_params *attention = &layer->attention;
    if (attention->heads % shards)
        return fail(err, ERR_UNSUPPORTED, "its %u attention heads don't divide", attention->heads);
    if (attention->kv_heads % shards && shards % attention->kv_heads)
        return fail(err, ERR_UNSUPPORTED, "its %u KV heads can be neither divided nor repeated",
                    attention->kv_heads);
    if (layer->delta.key_heads % shards)
        return fail(err, ERR_UNSUPPORTED, "its %u DeltaNet key heads don't divide",
                    layer->delta.key_heads);
    return true;
}

static bool mlp_divides(uint32_t width, enum device_kind kind, uint32_t shards, struct error *err)
{
    if (width % shards)
        return fail(err, ERR_UNSUPPORTED, "its MLP's width of %u doesn't divide", width);
    if (kind == DEVICE_CUDA && width / shards % GPU_WIDTH_UNIT)
        return fail(err, ERR_UNSUPPORTED,
                    "its MLP's slices would be %u wide, and a GPU takes multiples of %d",
                    width / shards, GPU_WIDTH_UNIT);
    return true;
}

static bool divides(const struct model_config *model, enum device_kind kind, uint32_t shards,
                    struct error *err)
{
    const struct model_shape *shape = &model->shape;
    if (shards == 1)
        return true;
    if (shards > MAX_SHARDS)
        return fail(err, ERR_UNSUPPORTED, "the most is %d", MAX_SHARDS);
    for (uint32_t i = 0; i < shape->layers; i++)
        if (!layer_divides(&model->layers[i], shards, err) ||
            !mlp_divides(model->layers[i].mlp_width, kind, shards, err))
            return false;
    return mlp_divides(shape->intermediate, kind, shards, err) &&
           check_groups(model, kind, shards, err);
}

bool shard_check(const struct model_config *model, enum device_kind kind, uint32_t shards,
                 struct error *err)
{
    struct error why, ignored;
    if (divides(model, kind, shards, &why))
        return true;
    struct buffer counts = {0};
    for (uint32_t count = 1; count <= MAX_SHARDS; count++)
        if (divides(model, kind, count, &ignored))
            buffer_printf(&counts, count == 1 ? "%u" : ", %u", count);
    error_set(err, why.code, "", "the model can't be cut into %u shards: %s; --num-shard can be %s",
              shards, why.message, buffer_text(&counts));
    buffer_free(&counts);
    return false;
}
