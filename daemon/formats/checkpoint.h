/* checkpoint.h - a base model's weights, mapped, with every tensor bound to a module.
 *
 * Nothing changes once it is open, so any thread may read it.
 */
#pragma once

#include <stdint.h>

#include "base/error.h"
#include "formats/tensors/tensor.h"
#include "model/model.h"

struct checkpoint;
struct quantized;

/* Reads model.safetensors, or the shards that model.safetensors.index.json lists. NULL when a
 * tensor is missing, misshapen or unknown. Towers are skipped, with shards that hold nothing else.
 *
 * Like transformers, it unties a head whose stored weights differ from the embedding's, whatever
 * config.json says: take checkpoint_model() as the model from here on. */
struct checkpoint *checkpoint_open(const char *folder, const struct model_config *model,
                                   struct error *err);

/* NULL is allowed. */
void checkpoint_close(struct checkpoint *checkpoint);

/* Whether a file may have been written since it was opened, which would show through the mapping.
 * One that was replaced by another does not count. */
bool checkpoint_was_overwritten(const struct checkpoint *checkpoint);

/* The model it was opened against, with stored_dtype, tied_head and the quantized specs as the
 * weights have them. */
const struct model_config *checkpoint_model(const struct checkpoint *checkpoint);

/* A projection or the head is [outputs, inputs], the embedding [vocab, hidden], a norm or a bias
 * [outputs]. A tied head gives the embedding's tensor. NULL for what the model lacks, and for
 * a weight that is stored quantized or interleaved. */
const struct tensor *checkpoint_weight(const struct checkpoint *checkpoint, uint32_t module);
const struct tensor *checkpoint_bias(const struct checkpoint *checkpoint, uint32_t module);

/* The same as they lie in the files, for hashing. Of modules that are interleaved, the first has
 * the values of all. */
struct stored_tensors {
    const struct tensor *weight, *bias;
};
struct stored_tensors checkpoint_stored(const struct checkpoint *checkpoint, uint32_t module);

/* A module's tensors if it is stored quantized, or NULL. */
const struct quantized *checkpoint_quantized(const struct checkpoint *checkpoint, uint32_t module);

/* For a quantized module: its order or NULL, and rows of it and of the modules stacked under it. */
const uint32_t *checkpoint_order(const struct checkpoint *checkpoint, uint32_t module);
void checkpoint_read_quantized(const struct checkpoint *checkpoint, uint32_t module,
                               uint32_t first_row, uint32_t rows, struct quantized_rows out);

/* Shards divide an act-order MLP by the sorted columns of its down projection, so that each has
 * whole groups. For its gate, up and down this gives the channel at each place; else NULL. */
const uint32_t *checkpoint_channel_order(const struct checkpoint *checkpoint, uint32_t module);

/* Room for quantized rows. Free its `scales`, and the rest goes with them. */
struct quantized_rows quantized_rows_new(struct quant_format quant, uint32_t rows,
                                         uint32_t columns);

/* A row of any matrix as the kernels see it, which is after any quantization. */
void checkpoint_read_row(const struct checkpoint *checkpoint, uint32_t module, uint32_t row,
                         float *out);
