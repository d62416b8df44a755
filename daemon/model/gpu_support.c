/* The sizes that the CUDA kernels take. They ignore what they don't know, so whatever is added to a
 * description is refused here until they read it too. */
#include "model/gpu_support.h"

/* As in kernels/cuda/delta_net/workspace.h. */
#define MAX_GPU_DELTA_DIM 128
#define MAX_GPU_CONV_WIDTH 4

/* A GPU reads rows 16 bytes at a time. */
static bool check_width(uint32_t width, const char *what, struct error *err)
{
    return width % 8 == 0 ||
           fail(err, ERR_UNSUPPORTED,
                "the GPU kernels take widths that are multiples of 8, and %s of this model is %u "
                "wide; use --device cpu",
                what, width);
}

static bool check_widths(const struct model_config *model, struct error *err)
{
    bool ok = check_width(model->shape.hidden, "the hidden state", err) &&
              check_width(model->shape.intermediate, "an MLP", err) &&
              check_width(model->layer_input_width, "a layer's input", err);
    for (uint32_t layer = 0; ok && layer < model->shape.layers; layer++)
        ok = check_width(model->layers[layer].mlp_width, "an MLP", err);
    return ok;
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

static bool check_delta_nets(const struct model_config *model, struct error *err)
{
    for (uint32_t layer = 0; layer < model->shape.layers; layer++) {
        const struct delta_params *own = &model->layers[layer].delta;
        if (own->key_dim % 8 != 0 || own->key_dim > MAX_GPU_DELTA_DIM || own->value_dim % 8 != 0 ||
            own->value_dim > MAX_GPU_DELTA_DIM)
            return fail(err, ERR_UNSUPPORTED,
                        "the GPU kernels take DeltaNet keys and values whose width is a multiple "
                        "of 8 up to %d, and this model's are %u and %u wide; use --device cpu",
                        MAX_GPU_DELTA_DIM, own->key_dim, own->value_dim);
        if (own->conv_width > MAX_GPU_CONV_WIDTH)
            return fail(err, ERR_UNSUPPORTED,
                        "the GPU kernels take a linear_conv_kernel_dim of up to %d, and this "
                        "model's is %u; use --device cpu",
                        MAX_GPU_CONV_WIDTH, own->conv_width);
    }
    return true;
}

bool model_check_gpu(const struct model_config *model, bool fp8_kv, struct error *err)
{
    return check_widths(model, err) && check_delta_nets(model, err) &&
           check_heads(model, fp8_kv, err);
}
