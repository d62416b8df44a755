#include "model/cache_need.h"

#include "model/shard.h"

struct cache_need model_cache_need(const struct model_config *model, uint32_t shards,
                                   uint32_t layer)
{
    struct model_shape shape = shard_shape(&model->shape, shards);
    return (struct cache_need){
        .kv_heads = shape.kv_heads,
        .head_dim = shape.head_dim,
        .window = model->layers[layer].window,
    };
}
