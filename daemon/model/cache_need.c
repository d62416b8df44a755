#include "model/cache_need.h"

#include "model/shard.h"

struct cache_need delta_cache_need(const struct delta_params *delta)
{
    struct cache_need need = {0};
    need.state[STATE_MATRICES] =
        (struct state_array){delta->value_heads, sizeof(float) * delta->key_dim * delta->value_dim};
    need.state[STATE_CONVOLUTION] =
        (struct state_array){divide_up(delta_channels(delta), CONV_CHANNELS),
                             sizeof(float) * (delta->conv_width - 1) * CONV_CHANNELS};
    return need;
}

struct cache_need model_cache_need(const struct model_config *model, uint32_t shards,
                                   uint32_t layer)
{
    struct layer slice = shard_layer(model, layer, shards);
    if (slice.mixer == BLOCK_ATTENTION)
        return (struct cache_need){
            .kv_heads = slice.attention.kv_heads,
            .head_dim = slice.attention.head_dim,
            .window = slice.attention.window,
            .borrows = slice.attention.borrows,
            .lender = slice.attention.lender,
        };
    return delta_cache_need(&slice.delta);
}
