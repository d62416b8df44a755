/* gpu_support.h - what of a model's description the CUDA back end can run. The CPU runs all. */
#pragma once

#include "base/error.h"
#include "model/model.h"

/* A refusal names what the GPU kernels lack, and --device cpu. */
bool model_check_gpu(const struct model_config *model, bool fp8_kv, struct error *err);
