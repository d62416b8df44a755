/* weights.h - a base model's weights on a device. */
#pragma once

#include <stdbool.h>

#include "base/error.h"
#include "formats/checkpoint.h"
#include "kernels/kernels.h"
#include "model/shard.h"

/* Only the blocks that the layer has are filled in. */
struct layer_weights {
    enum block mixer;
    struct attention attention;
    struct delta_net delta_net;
    struct projection mixer_output;
    struct block_end mixer_end;

    enum block mlp;
    struct mlp dense;
    struct mixture mixture;
    struct block_end mlp_end;

    struct input_block input;
    struct block_end input_end;
};

struct weights {
    struct vocab_matrix embedding;
    struct norm first_norm;
    struct layer_inputs layer_inputs;
    uint32_t layer_count;
    struct layer_weights layers[MAX_LAYERS];
    struct vocab_matrix head;
    bool has_logits; /* only the first shard samples */
};

/* Takes shard_weight_bytes() for the config's shard. With no checkpoint the weights are seeded
 * noise. They last as long as the process. */
bool weights_load(struct device *device, const struct device_config *config,
                  const struct model_config *model, const struct checkpoint *checkpoint,
                  struct weights *out, struct error *err);
