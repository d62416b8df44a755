/* gpu_support.h - what of a model's description the CUDA back end can run. The CPU runs all. */
#pragma once

#include "base/error.h"
#include "model/model.h"

/* For sequences of up to `context` tokens, or with 0 the model's longest. A refusal names what the
 * GPU kernels lack, and --device cpu. */
bool model_check_gpu(const struct model_config *model, uint32_t context, struct error *err);
