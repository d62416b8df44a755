/* tile.cuh - what a block of project_tiles is given, and how it finds its tile's slots. */
#pragma once

#include "kernels/cuda/gemm/chunk.cuh"
#include "kernels/cuda/moe/choose.cuh"
#include "kernels/cuda/moe/mixture.cuh"

constexpr uint32_t TILE_WARPS = 8;

/* A tile_job, cut into blocks. Those for A x come first, `shrinkers` for each tile. */
struct tile_work {
    chunked_matrix weight;
    const float *bias;
    uint64_t bias_stride; /* from one expert's to the next */
    const void *x;
    const void *ordered_x; /* x in the order of the weight's columns */
    const void *given;     /* the partial sums of W x, where another kernel has made them */
    uint32_t partials;
    uint32_t partial_stride;
    void *out;
    uint32_t stride;
    uint32_t module;
    uint32_t stacked; /* 2 with a GLU */
    uint32_t width;   /* the outputs of each stacked projection */
    glu_epilogue glu;
    uint32_t turn;
    bool is_routed;
    bool x_by_slot;
    bool is_f32;

    uint32_t tiles;
    uint32_t shrinkers;
    uint32_t multipliers;  /* the blocks for W x, of each tile */
    uint32_t ways;         /* the warps that share a strip of 32 outputs, in turns at its chunks */
    uint32_t ahead;        /* the chunks that each of them asks L2 for, beyond its first */
    bool rolls;            /* and goes on asking as it multiplies */
    uint32_t next_modules; /* that it asks L2 for: the experts' follow the router's */
    uint32_t *done;        /* for each tile */

    __host__ __device__ uint32_t blocks() const
    {
        return tiles * (shrinkers + multipliers);
    }
};

struct tile_arguments {
    struct batch batch;
    cuda_routing routing;
    uint32_t block_rows;
    bool is_lone;
    bool is_first;

    /* A grid that starts among earlier kernels crowds onto the multiprocessors that they leave
     * free. So the one after this is held back until they have ended. */
    bool triggers_late;
    tile_work jobs[2];
};

/* A run is up to 8 neighbours in a tile with the same adapters. An item is one band of one run. */
struct tile_slot {
    uint32_t x_row;
    term_list terms;
    uint32_t first_low;
    uint32_t run_slots; /* of the run that starts here, if one does */
    uint32_t items_end; /* after those of the runs up to here */
};

struct tile_item {
    uint32_t first; /* slot in the tile */
    uint32_t slots;
    uint32_t band;  /* among those of the slots' terms */
    uint32_t index; /* the same in its own term */
    uint32_t first_page_id;
    float weight;
};

/* In shared memory. */
struct open_tile {
    row_tile tile;
    tile_slot slots[SHORT_TILE_SLOTS];

    DEVICE_INLINE uint32_t items() const
    {
        return slots[SHORT_TILE_SLOTS - 1].items_end;
    }

    DEVICE_INLINE tile_item item(const batch &batch, uint32_t number) const
    {
        uint32_t first = 0;
        while (slots[first].items_end <= number)
            first++;
        uint32_t band = number - (first ? slots[first - 1].items_end : 0), index = band;
        const step_term *term = batch.terms + slots[first].terms.first;
        for (; index >= band_count(term->rank); term++)
            index -= band_count(term->rank);
        return {first, slots[first].run_slots, band, index, term->first_page_id, term->weight};
    }

    DEVICE_INLINE uint32_t module(const tile_work &job, uint32_t side) const
    {
        return job.module + tile.expert * EXPERT_SITES + side;
    }

    template <typename T>
    DEVICE_INLINE T *low(const tile_arguments &work, uint32_t slot, uint32_t band,
                         uint32_t side) const
    {
        return static_cast<T *>(work.routing.low) +
               (2 * uint64_t(slots[slot].first_low + band) + side) * TILE_ROWS;
    }

    /* One warp calls it. */
    DEVICE_INLINE void list_slots(const tile_arguments &work, const tile_work &job, row_tile own)
    {
        uint32_t lane = lane_id(), slot = own.first_row + lane, row = slot, turn = job.turn;
        bool exists = lane < own.rows;
        if (job.is_routed) {
            row = work.is_lone || !exists ? 0 : __ldcg(work.routing.slot_rows + slot);
            turn = work.is_lone || !exists ? slot : __ldcg(work.routing.slot_turns + slot);
        }
        cuda_row about = exists ? work.batch.rows[row] : cuda_row{};
        uint32_t first_low =
            (about.first_band * work.block_rows + about.row_in_block * about.bands) *
                (work.batch.shape.active_experts + 1) +
            turn * about.bands;

        term_list before = {__shfl_up_sync(ALL_LANES, about.terms.first, 1),
                            __shfl_up_sync(ALL_LANES, about.terms.count, 1), 0};
        bool starts = !exists || lane % 8 == 0 || !same_terms(before, about.terms);
        uint32_t run_slots = __ffs(__ballot_sync(ALL_LANES, starts) >> lane >> 1);
        uint32_t items_end = starts ? about.bands : 0;
#pragma unroll
        for (uint32_t step = 1; step < SHORT_TILE_SLOTS; step *= 2) {
            uint32_t earlier = __shfl_up_sync(ALL_LANES, items_end, step);
            items_end += lane >= step ? earlier : 0;
        }
        if (lane < SHORT_TILE_SLOTS)
            slots[lane] = {job.x_by_slot ? slot : row, about.terms, first_low, run_slots,
                           items_end};
        if (lane == 0)
            tile = own;
        __syncwarp();
    }

    /* The whole block calls it. Returns false for a tile of the padding. The next kernel may start
     * from here on, and finds the routing complete. */
    DEVICE_INLINE bool open(const tile_arguments &work, const tile_work &job, uint32_t index)
    {
        row_tile own = {index, 1, 0};
        if (!job.is_routed) {
            own.first_row = index * SHORT_TILE_SLOTS;
            own.rows =
                min(max(work.batch.header->rows, own.first_row) - own.first_row, SHORT_TILE_SLOTS);
        } else if (!work.is_lone) {
            if (work.is_first)
                await_inputs();
            const row_tile *listed = work.routing.short_tiles + index;
            own = {__ldcg(&listed->first_row), __ldcg(&listed->rows), __ldcg(&listed->expert)};
        }
        if (own.rows == 0)
            return false;
        if (warp_id() == 0)
            list_slots(work, job, own);
        if (job.is_routed && work.is_first)
            await_inputs();
        if (!work.triggers_late)
            let_next_kernel_start();
        if (job.is_routed && work.is_lone && warp_id() == 0)
            choose_experts(work.batch.shape, work.routing.logits,
                           [&](uint32_t turn, uint32_t expert, float) {
                               if (turn == index)
                                   tile.expert = expert;
                           });
        __syncthreads();
        return true;
    }
};
