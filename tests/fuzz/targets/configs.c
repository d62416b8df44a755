/* configs.c - a model's configs and weights, and an adapter that is bound to them and packed.
 *
 * A file of weights is given as {name: [type, sizes...]}, so that a changed shape still makes a
 * valid file. Its data is the part `filling`, repeated.
 */
#include <stdlib.h>
#include <string.h>

#include "adapters/pack/pack.h"
#include "base/memory.h"
#include "base/size.h"
#include "formats/fingerprint.h"
#include "model/config/config.h"
#include "model/config/sampling_defaults.h"
#include "tests/fuzz/tensors.h"

#define MOST_DATA_BYTES MIB
#define MOST_PACKED_BYTES (4 * MIB)

static const char *const config_files[] = {"config.json", "generation_config.json",
                                           "model.safetensors.index.json", PEFT_CONFIG_FILE, NULL};

/* False when it is too large to write. */
static bool describe_tensor(const json_t *listed, uint64_t *offset, json_t **out)
{
    const char *type = json_string_value(json_array_get(listed, 0));
    const char *bits = type ? type + strcspn(type, "123456789") : "";
    uint64_t start = *offset, size_bytes = MAX(strtoull(bits, NULL, 10) / 8, 1);
    for (size_t i = 1; i < json_array_size(listed); i++)
        if (!size_multiply(size_bytes, json_integer_value(json_array_get(listed, i)), &size_bytes))
            return false;
    if (!type || size_bytes > MOST_DATA_BYTES - start)
        return false;
    *offset += size_bytes;
    json_t *shape = json_deep_copy(listed);
    json_array_remove(shape, 0);
    *out = json_pack("{ss so s[II]}", "dtype", type, "shape", shape, "data_offsets",
                     (json_int_t)start, (json_int_t)*offset);
    return true;
}

static bool put_weights(const struct input *input, const char *file)
{
    json_t *listing = input_json(input, file), *header = json_object(), *listed, *description;
    uint64_t size_bytes = 0;
    const char *name;
    json_object_foreach (listing, name, listed)
        if (describe_tensor(listed, &size_bytes, &description))
            json_object_set_new(header, name, description);

    struct span filling = input_part(input, "filling");
    char *data = xcalloc(size_bytes, 1);
    size_t filled = MIN(filling.length, size_bytes);
    if (filled)
        memcpy(data, filling.data, filled);
    for (; filled && filled < size_bytes; filled *= 2)
        memcpy(data + filled, data, MIN(filled, size_bytes - filled));

    struct buffer text = {0};
    bool present = listing != NULL;
    if (present)
        json_append(&text, header);
    scratch_put_safetensors(file, (struct span){text.data, text.length},
                            (struct span){data, size_bytes});
    buffer_free(&text);
    free(data);
    json_decref(header);
    json_decref(listing);
    return present;
}

static void read_edge_rows(const struct checkpoint *base)
{
    const struct model_config *model = checkpoint_model(base);
    for (uint32_t module = 0; module < module_count(&model->shape); module++) {
        struct module_info info = model_module(model, module);
        if (info.kind != MODULE_LINEAR)
            continue;
        float *row = xcalloc(info.inputs, sizeof *row);
        checkpoint_read_row(base, module, 0, row);
        checkpoint_read_row(base, module, info.outputs - 1, row);
        free(row);
    }
    checkpoint_fingerprint(base);
}

static void pack(const struct peft_adapter *adapter, enum dtype dtype)
{
    struct page_layout page = {.dtype = dtype, .bytes = 4352};
    uint64_t size_bytes = pack_measure(adapter, page).used_bytes;
    if (size_bytes > MOST_PACKED_BYTES)
        return;
    void *run = xmalloc(size_bytes);
    struct error err = {0};
    explained(pack_write(adapter, page, 1, run, &err), &err);
    free(run);
}

static void bind_adapter(const struct input *input, const struct model_config *model,
                         const struct checkpoint *base)
{
    struct peft_options options = {
        .model = model, .base = base, .base_name = "org/base", .max_added_tokens = 64};
    struct error err = {0};
    put_weights(input, "adapter_model.safetensors");
    struct peft_adapter *adapter = peft_open(scratch_folder(), &options, &err);
    if (explained(adapter, &err)) {
        peft_digest(adapter);
        pack(adapter, input_part(input, "filling").length % 2 ? DTYPE_F16 : DTYPE_F32);
    }
    peft_close(adapter);
}

static bool read_configs(const struct input *input, struct model_config *model, struct error *err)
{
    struct end_tokens ends;
    struct sampling_defaults defaults;
    struct span quantize = input_part(input, "quantize");
    static const enum quant_type kinds[] = {QUANT_INT8, QUANT_FP8, QUANT_NF4};
    return model_config_read(scratch_folder(), input_part(input, "rope_scaling").data, model,
                             err) &&
           end_tokens_read(scratch_folder(), model->shape.vocab, &ends, err) &&
           sampling_defaults_read(scratch_folder(), &defaults, NULL, err) &&
           model_config_quantize(
               model, quantize.data ? kinds[quantize.length % COUNT_OF(kinds)] : QUANT_NONE, err);
}

void fuzz(const struct input *input)
{
    struct model_config model;
    struct checkpoint *base = NULL;
    struct error err = {0};
    scratch_put_parts(input, config_files);
    if (!explained(read_configs(input, &model, &err), &err))
        return;
    model_fingerprint(&model);
    bool sharded = put_weights(input, "first.safetensors");
    put_weights(input, "second.safetensors");
    if (put_weights(input, "model.safetensors") || sharded) {
        base = checkpoint_open(scratch_folder(), &model, &err);
        if (!explained(base, &err))
            return;
        read_edge_rows(base);
    }
    if (input_part(input, PEFT_CONFIG_FILE).data)
        bind_adapter(input, &model, base);
    checkpoint_close(base);
}
