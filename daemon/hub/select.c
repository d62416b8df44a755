/* select.c - which of a repository's files make up a base model. */
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "base/files/towers.h"
#include "base/json/json.h"
#include "base/memory.h"
#include "hub/hub.h"

#define INDEX_FILE "model.safetensors.index.json"

static const char *const optional_files[] = {
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
};

static bool matches(const char *pattern, const char *path)
{
    return fnmatch(pattern, path, FNM_PATHNAME) == 0;
}

static int compare_path(const void *path, const void *file)
{
    return strcmp(path, ((const struct hub_file *)file)->path);
}

static struct hub_file *find(struct hub_file *files, size_t count, const char *path)
{
    return bsearch(path, files, count, sizeof *files, compare_path);
}

bool hub_want(struct hub_file *files, size_t count, const char *path)
{
    struct hub_file *file = find(files, count, path);
    if (file)
        file->wanted = true;
    return file != NULL;
}

const char *hub_want_copy(struct hub_file *files, size_t count, const char *path)
{
    struct hub_file *file = find(files, count, path);
    if (file)
        file->wanted = file->needs_copy = true;
    return file ? file->copy : NULL;
}

/* In the order in which text/tokenizer/tokenizer.c looks for them. */
static bool want_tokenizer(struct hub_file *files, size_t count)
{
    return hub_want(files, count, "tokenizer.json") || hub_want(files, count, "tokenizer.model") ||
           (find(files, count, "merges.txt") && hub_want(files, count, "vocab.json") &&
            hub_want(files, count, "merges.txt"));
}

/* Wants all the shards that hold some of the text model, or none. */
static bool want_shards(struct hub_file *files, size_t count, const char *index_path,
                        struct error *err)
{
    json_t *index = json_parse_file(index_path, err), *shard;
    json_t *weight_map = json_field(index, "weight_map");
    bool ok = index && (json_object_size(weight_map) > 0 ||
                        fail(err, ERR_INVALID, INDEX_FILE " has no weight_map"));
    const char *tensor;
    json_object_foreach (weight_map, tensor, shard) {
        const char *name = json_string_value(shard);
        if (ok && !name)
            ok = fail(err, ERR_INVALID, INDEX_FILE " names no file for %.200s", tensor);
        if (ok && !is_tower_tensor(tensor) && !find(files, count, name))
            ok = fail(err, ERR_NOT_FOUND, "%.200s, one of the shards of " INDEX_FILE ", is missing",
                      name);
    }
    json_object_foreach (weight_map, tensor, shard)
        ok = ok && (is_tower_tensor(tensor) || hub_want(files, count, json_string_value(shard)));
    json_decref(index);
    return ok;
}

/* A quantizer that writes one file often copies the index of the model that it started from. */
static bool want_weights(struct hub_file *files, size_t count, struct error *err)
{
    if (!find(files, count, INDEX_FILE))
        return hub_want(files, count, "model.safetensors") ||
               fail(err, ERR_UNSUPPORTED,
                    "there is no model.safetensors or " INDEX_FILE
                    "; lorad reads base models only in the safetensors format");
    const char *index = hub_want_copy(files, count, INDEX_FILE);
    return !index || want_shards(files, count, index, err) ||
           hub_want(files, count, "model.safetensors");
}

bool hub_select_config(struct hub_file *files, size_t count, void *context, struct error *err)
{
    (void)context;
    if (hub_want(files, count, "config.json"))
        return true;
    if (hub_want(files, count, "adapter_config.json"))
        return fail(err, ERR_INVALID,
                    "this is an adapter; name its base model here, and add it with loractl add");
    return fail(err, ERR_NOT_FOUND,
                "there is no config.json; name a model in the transformers format");
}

bool hub_select_model_without_weights(struct hub_file *files, size_t count, void *context,
                                      struct error *err)
{
    for (size_t i = 0; i < count; i++)
        for (size_t j = 0; j < COUNT_OF(optional_files); j++)
            files[i].wanted |= matches(optional_files[j], files[i].path);
    want_tokenizer(files, count);
    return hub_select_config(files, count, context, err);
}

bool hub_select_model(struct hub_file *files, size_t count, void *context, struct error *err)
{
    return hub_select_model_without_weights(files, count, context, err) &&
           want_weights(files, count, err) &&
           (want_tokenizer(files, count) ||
            fail(err, ERR_UNSUPPORTED,
                 "there is no tokenizer.json, tokenizer.model, or vocab.json with merges.txt; "
                 "transformers' save_pretrained writes the first"));
}
