/* config.h - config.json and generation_config.json, as transformers reads them. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "model/model.h"

/* With these, a matrix has fewer than 2^32 rows, stacked or not, and fewer than 2^40 elements. */
#define MAX_VOCAB (1U << 21)
#define MAX_HIDDEN (1U << 16)
#define MAX_INTERMEDIATE (1U << 18)
#define MAX_HEADS 256
#define MAX_POSITIONS (1U << 24)

/* `path` is a model's folder or its config.json. `rope_scaling` is NULL, or a JSON object that
 * replaces the file's position scaling. stored_dtype is what the file declares; checkpoint_model
 * has the weights' own. Unused bytes of *out are zero. */
bool model_config_read(const char *path, const char *rope_scaling, struct model_config *out,
                       struct error *err);

/* Has the projections quantized while they load, as --quantize asks. It does nothing for
 * QUANT_NONE, or for the quantization that the checkpoint has anyway. */
bool model_config_quantize(struct model_config *model, enum quant_type kind, struct error *err);

#define MAX_END_TOKENS 32

struct end_tokens {
    uint32_t ids[MAX_END_TOKENS];
    uint32_t count;
};

/* Those of generation_config.json, or else of config.json. Either file may be missing, so it suits
 * an adapter's folder too. Tokens outside the vocabulary, which can never be sampled, are dropped.
 */
bool end_tokens_read(const char *folder, uint32_t vocab, struct end_tokens *out, struct error *err);
