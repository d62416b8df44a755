/* cache_need.h - what each layer of a model keeps of a sequence. */
#pragma once

#include <stdint.h>

#include "kernels/cache.h"
#include "model/model.h"

/* On each of `shards` devices. */
struct cache_need model_cache_need(const struct model_config *model, uint32_t shards,
                                   uint32_t layer);

struct cache_need delta_cache_need(const struct delta_params *delta);
