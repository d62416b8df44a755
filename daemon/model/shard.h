/* shard.h - how a model is sliced among the shards of a group.
 *
 * A shard has a run of the heads and a run of the MLP's channels: those outputs of q, k, v, gate
 * and up, and those inputs of o and down, whose partial results the shards add up. With fewer KV
 * heads than shards, neighbours keep the same one. Everything else is whole on every shard.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "model/model.h"

/* Whether the model can run on `shards` devices of a kind. A refusal names what doesn't divide, and
 * the counts that would work. */
bool shard_check(const struct model_config *model, enum device_kind kind, uint32_t shards,
                 struct error *err);

/* The rest are for counts that passed the check. */

struct shard {
    uint32_t index;
    uint32_t count;
};

struct model_shape shard_shape(const struct model_shape *whole, uint32_t shards);
struct layer shard_layer(const struct model_config *model, uint32_t layer, uint32_t shards);
struct row_widths shard_row_widths(const struct model_config *model, uint32_t shards);

struct range {
    uint32_t first;
    uint32_t count;
};

/* A shard's part of a module. Its counts and its coding are the same on every shard. */
struct module_part {
    struct range inputs;
    struct range outputs;
    bool takes_bias;           /* of shards whose results are added up, only the first does */
    struct quant_format quant; /* QUANT_NONE for a plain matrix */
};

struct module_part shard_module(const struct model_config *model, struct shard shard,
                                uint32_t module);

/* The outputs that each shard has of a module and of those stacked under it. */
uint32_t shard_stacked_outputs(const struct model_config *model, uint32_t shards, uint32_t module);

/* Whether some quantized weights become plain ones, which no 16-bit type holds exactly. */
bool shard_unpacks_weights(const struct model_config *model, uint32_t shards);

/* The most that a shard's weights take, with plain matrices in `dtype`. */
uint64_t shard_weight_bytes(const struct model_config *model, uint32_t shards, enum dtype dtype);
