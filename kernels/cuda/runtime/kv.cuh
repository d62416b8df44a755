/* kv.cuh - finding a layer's keys and values. kernels/cache.h and fp8_kv.h have the layouts. */
#pragma once

#include "kernels/cuda/runtime/pages.cuh"
#include "kernels/fp8_kv.h"

/* Where a token lies: its block's page for some layer, and which of the block's tokens it is. */
struct kv_slot {
    uint32_t page;
    uint32_t token;
};

/* One layer's KV, which is its lender's if it borrows. Passed by value. */
struct layer_kv {
    cache_group group;
    uint32_t block_pages;  /* of that group */
    uint32_t block_tokens; /* a power of two, unless in FP8 */
    struct place place;    /* in a block */
    uint32_t kv_heads;
    uint32_t head_dim;
    uint32_t head_bytes;  /* of one head's keys, or values, in a block */
    uint32_t token_bytes; /* of one token's there, without any scale */
    bool is_fp8;

    /* For writing. */
    DEVICE_INLINE kv_slot slot_of_row(const batch &batch, uint64_t row) const
    {
        const cuda_row &about = batch.rows[row];
        return {place.page ? batch.page_ids[about.blocks[group].first_page_id + place.page]
                           : about.blocks[group].first_page,
                about.token_in_block};
    }

    /* For reading. `pages` is the sequence's kv_lists.origins[group]. The position must be one that
     * a row of the step may see, or in the same block as one: other blocks are not listed. */
    DEVICE_INLINE kv_slot slot_at(const batch &batch, uint32_t pages, uint32_t position) const
    {
        uint32_t block = position / block_tokens;
        return {batch.page_ids[pages + block * block_pages + place.page],
                position - block * block_tokens};
    }

    /* From the start of a page. */
    __host__ __device__ uint32_t head_offset(kv_side side, uint32_t kv_head) const
    {
        return place.byte + (side * kv_heads + kv_head) * head_bytes;
    }

    /* From a key, or its scale, to the same token's value, or its scale. */
    __host__ __device__ uint32_t key_to_value_bytes() const
    {
        return kv_heads * head_bytes;
    }

    /* A head's key or value. T is the 16-bit type, or uint8_t for the codes of FP8. */
    template <typename T>
    DEVICE_INLINE T *at(const batch &batch, kv_slot slot, kv_side side, uint32_t kv_head) const
    {
        return reinterpret_cast<T *>(page_start<char>(batch, slot.page) +
                                     head_offset(side, kv_head) + slot.token * token_bytes);
    }

    /* Only in FP8. */
    DEVICE_INLINE __nv_bfloat16 *scale_at(const batch &batch, kv_slot slot, kv_side side,
                                          uint32_t kv_head) const
    {
        return reinterpret_cast<__nv_bfloat16 *>(page_start<char>(batch, slot.page) +
                                                 head_offset(side, kv_head) +
                                                 block_tokens * head_dim) +
               slot.token;
    }
};

inline layer_kv kv_of_layer(const device_config &config, uint32_t layer)
{
    const cache_layer &own = config.cache.layers[layer];
    bool is_fp8 = config.cache.format == KV_FP8;
    return {own.group,
            config.cache.shape.block_pages[own.group],
            config.cache.shape.block_tokens,
            own.kv,
            own.need.kv_heads,
            own.need.head_dim,
            own.head_bytes,
            own.need.head_dim * (is_fp8 ? 1 : uint32_t(dtype_bytes(config.page.dtype))),
            is_fp8};
}
