/* The CUDA kernels take their sizes from the model's shape and ignore most of kernels/params.h. So
 * whatever is added to a description needs a row here, until they read it too. */
#include "model/gpu_support.h"

#include "base/buffer.h"
#include "base/json/json.h"
#include "base/memory.h"

/* Lists what they lack of one layer, and of the model around it. */
static void list_lacks(const struct model_config *model, uint32_t index, json_t *names)
{
    const struct layer *layer = &model->layers[index];
    const struct {
        bool is_used;
        const char *name;
    } features[] = {
        // clang-format off
        {layer->mixer == BLOCK_DELTA_NET, "Gated DeltaNet layers"},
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
    if (shape->hidden % 8 != 0 || shape->intermediate % 8 != 0)
        return fail(err, ERR_UNSUPPORTED,
                    "the GPU kernels take widths that are multiples of 8, and this model's are %u "
                    "and %u; use --device cpu",
                    shape->hidden, shape->intermediate);
    return true;
}

/* Attention reads a key 16 bytes at a time. */
static bool check_heads(const struct model_config *model, bool fp8_kv, struct error *err)
{
    uint32_t unit = fp8_kv ? 16 : 8;
    for (uint32_t layer = 0; layer < model->shape.layers; layer++) {
        uint32_t width = model->layers[layer].attention.head_dim;
        if (width % unit != 0)
            return fail(err, ERR_UNSUPPORTED,
                        "%sthe GPU kernels take heads whose width is a multiple of %u, and this "
                        "model's are %u wide; use --device cpu",
                        fp8_kv ? "with --kv-cache-dtype fp8 " : "", unit, width);
    }
    return true;
}

bool model_check_gpu(const struct model_config *model, bool fp8_kv, struct error *err)
{
    return check_features(model, err) && check_shape(&model->shape, err) &&
           check_heads(model, fp8_kv, err);
}
