/* Opens a model, and an adapter on it, and prints what was found as JSON.
 *
 * The one argument is a JSON object: `model`, and optionally `rope_scaling`, `dummy` (open no
 * weights), `adapter`, `base_name`, `ignore_key`, `max_added_tokens`, `dtype`, `page_bytes`,
 * `threads`, and `packed`, a file for the packed run.
 * `filling` is the byte that the run holds beforehand. A refusal is printed as `error`.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "adapters/pack/pack.h"
#include "base/files/file.h"
#include "base/json/json.h"
#include "base/memory.h"
#include "formats/fingerprint.h"
#include "model/config/config.h"
#include "model/config/sampling_defaults.h"

static const json_t *request;

static const char *text_option(const char *key)
{
    return json_string_value(json_object_get(request, key));
}

static uint32_t number_option(const char *key, uint32_t otherwise)
{
    const json_t *value = json_object_get(request, key);
    return value ? (uint32_t)json_integer_value(value) : otherwise;
}

static json_t *integers(const uint32_t *values, size_t count)
{
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append_new(list, json_integer(values[i]));
    return list;
}

static json_t *describe_model(const struct model_config *model)
{
    json_t *frequencies = json_array(), *modules = json_array();
    for (uint32_t i = 0; i < model->ropes[0].pairs; i++)
        json_array_append_new(frequencies, json_real(model->ropes[0].frequencies[i]));
    for (uint32_t i = 0; i < module_count(&model->shape); i++) {
        struct module_info info = model_module(model, i);
        json_array_append_new(modules, info.kind == MODULE_ABSENT
                                           ? json_null()
                                           : json_pack("{ss si si sb}", "path", info.path, "inputs",
                                                       info.inputs, "outputs", info.outputs, "bias",
                                                       info.has_bias));
    }
    json_t *windows = json_array();
    for (uint32_t i = 0; i < model->shape.layers; i++)
        json_array_append_new(windows, json_integer(model->layers[i].attention.window));
    return json_pack("{so so so sf sf sb si ss}", "modules", modules, "frequencies", frequencies,
                     "windows", windows, "rope_scale", model->ropes[0].scale, "epsilon",
                     model->norm_epsilon, "tied", model->tied_head, "max_positions",
                     model->max_positions, "dtype", dtype_name(model->stored_dtype));
}

static bool describe_generation(const struct model_config *model, json_t *reply, struct error *err)
{
    struct end_tokens ends;
    struct sampling_defaults defaults;
    if (!end_tokens_read(text_option("model"), model->shape.vocab, &ends, err) ||
        !sampling_defaults_read(text_option("model"), &defaults, NULL, err))
        return false;
    json_t *generation = sampling_defaults_json(&defaults);
    json_object_set_new(generation, "end_tokens", integers(ends.ids, ends.count));
    json_object_set_new(reply, "generation", generation);
    return true;
}

static json_t *describe_adapter(const struct peft_adapter *adapter, struct page_layout page)
{
    const struct peft_summary *summary = peft_summary(adapter);
    struct pack_size size = pack_measure(adapter, page);
    struct digest digest = peft_digest(adapter);
    json_t *warnings = json_array();
    for (size_t i = 0; i < summary->warning_count; i++)
        json_array_append_new(warnings, json_text(summary->warnings[i]));
    return json_pack(
        "{ss si sf ss so so so si si si sI sI}", "digest", digest_text(&digest).text, "rank",
        size.largest_rank, "alpha", summary->alpha, "targets", summary->targets, "declared_base",
        json_text(summary->declared_base), "unmixable", json_text(summary->unmixable), "warnings",
        warnings, "vocab", size.vocab, "features", size.features, "pages", size.pages, "used_bytes",
        (json_int_t)size.used_bytes, "plain_bytes",
        (json_int_t)pack_measure_plain(peft_model(adapter), page, size.largest_rank).used_bytes);
}

static bool pack(const struct peft_adapter *adapter, json_t *reply, struct error *err)
{
    struct page_layout page = {.dtype = DTYPE_F32, .bytes = number_option("page_bytes", 4352)};
    for (enum dtype dtype = DTYPE_F32; text_option("dtype") && dtype <= DTYPE_BF16; dtype++)
        if (strcmp(text_option("dtype"), dtype_name(dtype)) == 0)
            page.dtype = dtype;
    uint64_t size_bytes = pack_measure(adapter, page).used_bytes;
    void *run = memset(xmalloc(size_bytes), (int)number_option("filling", 0xff), size_bytes);
    const char *path = text_option("packed");
    bool ok = pack_write(adapter, page, number_option("threads", 1), run, err) &&
              (!path || file_replace(path, run, size_bytes, err));
    free(run);
    if (ok)
        json_object_set_new(reply, "adapter", describe_adapter(adapter, page));
    return ok;
}

static bool open_adapter(const struct model_config *model, const struct checkpoint *base,
                         json_t *reply, struct error *err)
{
    const char *ignore_key = text_option("ignore_key");
    struct peft_options options = {.model = model,
                                   .base = base,
                                   .base_name = text_option("base_name"),
                                   .ignore_keys = &ignore_key,
                                   .ignore_key_count = ignore_key != NULL,
                                   .max_added_tokens = number_option("max_added_tokens", 64)};
    char *folder = peft_find_folder(text_option("adapter"), err);
    struct peft_adapter *adapter = folder ? peft_open(folder, &options, err) : NULL;
    bool ok = adapter && pack(adapter, reply, err);
    peft_close(adapter);
    free(folder);
    return ok;
}

static bool open_all(json_t *reply, struct error *err)
{
    struct model_config model;
    if (!model_config_read(text_option("model"), text_option("rope_scaling"), &model, err) ||
        !describe_generation(&model, reply, err))
        return false;
    struct checkpoint *base = NULL;
    if (!json_is_true(json_object_get(request, "dummy"))) {
        base = checkpoint_open(text_option("model"), &model, err);
        if (!base)
            return false;
        model = *checkpoint_model(base);
    }
    struct digest fingerprint = base ? checkpoint_fingerprint(base) : model_fingerprint(&model);
    json_object_set_new(reply, "fingerprint", json_text(digest_text(&fingerprint).text));
    json_object_set_new(reply, "model", describe_model(&model));
    bool ok = !text_option("adapter") || open_adapter(&model, base, reply, err);
    checkpoint_close(base);
    return ok;
}

int main(int argc, char **argv)
{
    struct error err = {0};
    json_t *parsed = argc == 2 ? json_parse(argv[1], strlen(argv[1]), "the argument", &err) : NULL;
    request = parsed;
    if (!text_option("model")) {
        fputs("usage: formats '{\"model\": FOLDER, ...}'\n", stderr);
        return 2;
    }
    json_t *reply = json_object();
    if (!open_all(reply, &err))
        json_object_set_new(reply, "error", json_text(err.message));
    json_dumpf(reply, stdout, JSON_COMPACT);
    json_decref(reply);
    json_decref(parsed);
    return 0;
}
