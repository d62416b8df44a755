/* The CUDA kernels take their sizes from the model's shape and ignore most of kernels/params.h. So
 * whatever is added to a description needs a row here, until they read it too. */
#include "model/gpu_support.h"

#include <math.h>

#include "base/buffer.h"
#include "base/json/json.h"
#include "base/memory.h"

/* Lists what they lack of one layer, and of the model around it. */
static void list_lacks(const struct model_config *model, uint32_t index, json_t *names)
{
    const struct model_shape *shape = &model->shape;
    const struct layer *layer = &model->layers[index];
    const struct attention_params *attention = &layer->attention;
    bool attends = layer->mixer == BLOCK_ATTENTION;
    uint32_t module = 0;
    const struct {
        bool is_used;
        const char *name;
    } features[] = {
        // clang-format off
        {layer->mixer == BLOCK_DELTA_NET, "Gated DeltaNet layers"},
        {attention->gated, "gated attention"},
        {model_find_site(model, index, SITE_SINKS, &module), "attention sinks"},
        {attention->borrows, "layers that share KV"},
        {attends && (attention->heads != shape->heads || attention->kv_heads != shape->kv_heads || attention->head_dim != shape->head_dim), "heads that differ by layer"},
        {attends && attention->scale != 1 / sqrtf((float)attention->head_dim), "another scale of attention scores"},
        // clang-format on
    };
    for (size_t i = 0; i < COUNT_OF(features); i++)
        if (features[i].is_used)
            json_object_set_new(names, features[i].name, json_true());
}

static bool check_features(const struct model_config *model, struct error *err)
{
    json_t *names = json_object(), *unused = NULL;
    for (uint32_t layer = 0; layer < model->shape.layers; layer++)
        list_lacks(model, layer, names);
    struct buffer list = {0};
    const char *name = NULL;
    json_object_foreach (names, name, unused)
        buffer_printf(&list, "%s%s", list.length ? ", " : "", name);
    bool ok =
        !list.length ||
        fail(err, ERR_UNSUPPORTED,
             "this %s model runs only on the CPU, so use --device cpu; the GPU kernels lack %s",
             model->family, buffer_text(&list));
    buffer_free(&list);
    json_decref(names);
    return ok;
}

static bool check_shape(const struct model_shape *shape, struct error *err)
{
    if (shape->head_dim != 32 && shape->head_dim != 64 && shape->head_dim != 128)
        return fail(err, ERR_UNSUPPORTED,
                    "the GPU kernels take heads 32, 64 or 128 wide, and this model's are %u; "
                    "use --device cpu",
                    shape->head_dim);
    if (shape->hidden % 8 != 0 || shape->intermediate % 8 != 0)
        return fail(err, ERR_UNSUPPORTED,
                    "the GPU kernels take widths that are multiples of 8, and this model's are %u "
                    "and %u; use --device cpu",
                    shape->hidden, shape->intermediate);
    return true;
}

bool model_check_gpu(const struct model_config *model, struct error *err)
{
    return check_features(model, err) && check_shape(&model->shape, err);
}
