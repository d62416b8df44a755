#include "worker/forward.h"

#include "worker/weights.h"

/* Each kernel that changes the residual also norms it for whatever comes next. */
void forward(struct device *device, const void *model)
{
    const struct weights *weights = model;
    kernel_embed(device, &weights->embedding, weights->layers[0].attention_norm);

    for (uint32_t i = 0; i < weights->layer_count; i++) {
        const struct layer_weights *layer = &weights->layers[i];
        bool is_last = i + 1 == weights->layer_count;

        kernel_qkv(device, i, &layer->qkv, layer->q_norm, layer->k_norm);
        kernel_attend(device, i, layer->window);
        if (is_last && !kernel_keep_outputs(device))
            return;
        kernel_residual(device, ACTIVATION_ATTENDED, &layer->o, layer->mlp_norm);

        struct norm next = is_last ? weights->final_norm : layer[1].attention_norm;
        if (layer->mixture.experts) {
            kernel_mixture(device, &layer->mixture, next);
        } else {
            kernel_swiglu(device, &layer->gate_up);
            kernel_residual(device, ACTIVATION_ACTIVATED, &layer->down, next);
        }
    }

    if (weights->has_logits)
        kernel_logits(device, &weights->head);
}
