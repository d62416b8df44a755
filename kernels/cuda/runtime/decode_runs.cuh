/* decode_runs.cuh - how a context is cut into the runs of decode attention.
 *
 * A run is 16 places in one block, or several whole blocks. For that, blocks count as padded with
 * empty places: 31 tokens take 32, and 7 take 8. So a run reads aligned pieces of memory.
 */
#pragma once

#include "kernels/cuda/workspace.h"

struct run_layout {
    uint32_t block_tokens;
    uint32_t block_places;
    uint32_t grain_shift;
    uint32_t last_mask; /* a bit for each place with a token, in a run that ends a block */

    explicit run_layout(uint32_t tokens) : block_tokens(tokens), grain_shift(0), last_mask(0)
    {
        while (grain() < tokens && grain() < DECODE_RUN_TOKENS)
            grain_shift++;
        block_places = round_up(tokens, grain());
        for (uint32_t i = 0; i < DECODE_RUN_TOKENS; i++)
            last_mask |= uint32_t(block_places - grain() + i % grain() < tokens) << i;
    }

    /* The places that a run has of each of its blocks. */
    __host__ __device__ uint32_t grain() const
    {
        return 1U << grain_shift;
    }

    __host__ __device__ uint32_t place_of(uint32_t position) const
    {
        return position + position / block_tokens * (block_places - block_tokens);
    }

    /* Where the first run starts, of those for the last `window` of `length` tokens. */
    __host__ __device__ uint32_t first_place(uint32_t length, uint32_t window) const
    {
        return place_of(first_in_window(length, window)) & -grain();
    }

    uint32_t runs(uint32_t length, uint32_t window) const
    {
        return (place_of(length - 1) - first_place(length, window)) / DECODE_RUN_TOKENS + 1;
    }
};
