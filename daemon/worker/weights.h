/* weights.h - a base model's weights on a device. */
#pragma once

#include <stdbool.h>

#include "base/error.h"
#include "formats/checkpoint.h"
#include "kernels/kernels.h"
#include "model/shard.h"

struct layer_weights {
    struct norm attention_norm;
    struct projection qkv;
    struct norm q_norm;
    struct norm k_norm;
    uint32_t window;
    struct projection o;
    struct norm mlp_norm;
    struct projection gate_up; /* these two, or a mixture with experts */
    struct projection down;
    struct mixture mixture;
};

struct weights {
    struct matrix embedding;
    uint32_t layer_count;
    struct layer_weights layers[MAX_LAYERS];
    struct norm final_norm;
    struct matrix head;
    bool has_logits; /* only the first shard samples */
};

/* Takes shard_weight_bytes() for the config's shard. With no checkpoint the weights are seeded
 * noise. They last as long as the process. */
bool weights_load(struct device *device, const struct device_config *config,
                  const struct model_config *model, const struct checkpoint *checkpoint,
                  struct weights *out, struct error *err);
