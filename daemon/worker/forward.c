#include "worker/forward.h"

#include "worker/weights.h"

/* Each kernel that changes the residual also norms it for whatever comes next. */
void forward(struct device *device, const void *model)
{
    const struct weights *weights = model;
    kernel_embed(device, &weights->embedding, weights->first_norm);
    if (weights->layer_inputs.width)
        kernel_layer_inputs(device, &weights->layer_inputs);

    for (uint32_t i = 0; i < weights->layer_count; i++) {
        const struct layer_weights *layer = &weights->layers[i];

        if (layer->mixer == BLOCK_DELTA_NET) {
            kernel_delta_net(device, &layer->delta_net);
        } else {
            kernel_qkv(device, &layer->attention);
            kernel_attend(device, &layer->attention);
        }
        if (i + 1 == weights->layer_count && !kernel_keep_outputs(device))
            return;
        kernel_residual(device, ACTIVATION_ATTENDED, &layer->mixer_output, &layer->mixer_end);

        if (layer->mlp == BLOCK_EXPERTS) {
            kernel_mixture(device, &layer->mixture, &layer->mlp_end);
        } else {
            kernel_glu(device, &layer->dense);
            kernel_residual(device, ACTIVATION_ACTIVATED, &layer->dense.down, &layer->mlp_end);
        }
        if (weights->layer_inputs.width)
            kernel_input_block(device, &layer->input, &layer->input_end);
    }

    if (weights->has_logits)
        kernel_logits(device, &weights->head);
}
