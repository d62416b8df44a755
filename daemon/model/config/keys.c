#include "model/config/keys.h"

#include <string.h>

bool config_read_size(const json_t *config, const char *key, uint32_t highest, uint32_t *out,
                      struct error *err)
{
    if (!json_field(config, key) && !*out)
        return fail(err, ERR_INVALID, "%s is missing", key);
    return json_read_count(config, key, 1, highest, out, err);
}

bool config_read_experts(const json_t *config, const char *key, const char *alias,
                         struct model_shape *shape, struct error *err)
{
    if (json_field(config, alias))
        key = alias;
    return json_read_count(config, key, 1, MAX_EXPERTS, &shape->experts, err) &&
           json_read_count(config, "num_experts_per_tok", 1, MAX_EXPERTS, &shape->active_experts,
                           err) &&
           (shape->active_experts <= shape->experts ||
            fail(err, ERR_INVALID, "num_experts_per_tok (%u) is more than %s (%u)",
                 shape->active_experts, key, shape->experts));
}

bool config_read_window(const json_t *config, uint32_t first, uint32_t *window,
                        struct model_config *model, struct error *err)
{
    if (json_is_null(json_object_get(config, "sliding_window")))
        *window = 0;
    if (!json_read_count(config, "sliding_window", 1, INT32_MAX, window, err))
        return false;
    for (uint32_t layer = first; layer < model->shape.layers; layer++)
        model->layers[layer].attention.window = *window;
    return true;
}

bool config_read_layer_types(const json_t *config, uint32_t window, struct model_config *model,
                             struct error *err)
{
    const json_t *types = json_field(config, "layer_types");
    if (!types)
        return true;
    if (json_array_size(types) != model->shape.layers)
        return fail(err, ERR_INVALID, "layer_types must list all %u layers", model->shape.layers);
    for (uint32_t layer = 0; layer < model->shape.layers; layer++) {
        const char *type = json_string_value(json_array_get(types, layer));
        bool slides = type && strcmp(type, "sliding_attention") == 0;
        if (!slides && !(type && strcmp(type, "full_attention") == 0))
            return fail(err, ERR_UNSUPPORTED,
                        "layer_types holds '%s'; lorad runs full_attention and sliding_attention",
                        type ? type : "");
        if (slides && window == 0)
            return fail(err, ERR_INVALID,
                        "layer_types holds sliding_attention, but no sliding_window is in use");
        model->layers[layer].attention.window = slides ? window : 0;
    }
    return true;
}

bool config_read_late_windows(const json_t *config, uint32_t first, struct model_config *model,
                              struct error *err)
{
    bool used = false;
    uint32_t window = 4096;
    return json_read_bool(config, "use_sliding_window", &used, err) &&
           json_read_count(config, "max_window_layers", 0, UINT32_MAX, &first, err) &&
           (!used || config_read_window(config, first, &window, model, err)) &&
           config_read_layer_types(config, used ? window : 0, model, err);
}
