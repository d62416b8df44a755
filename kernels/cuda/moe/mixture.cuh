/* mixture.cuh - between the files of this folder. workspace.h says what a slot and a turn are. */
#pragma once

#include "kernels/cuda/gemm/job.cuh"

/* The slots of a tile of project_tiles. */
constexpr uint32_t SHORT_TILE_SLOTS = 16;

/* How the rows of a step come to their experts' weights. */
enum routing_kind {
    /* One row has nothing to sort. Its slots are its turns, and each kernel finds them from the
     * logits itself, which takes less time than a launch. */
    ROUTING_LONE,
    ROUTING_SHORT, /* in short tiles */
    ROUTING_TALL,  /* W x in tall tiles, and the rest in short ones */
    ROUTING_GROUPED,
};

/* routing.cu: fills space.routing from its logits. `scales` has one for each expert, or is NULL. */
void route_rows(const struct pass &pass, routing_kind kind, const float *scales);

/* A whole projection, adapters included: of the step's rows, or of all experts on their slots. With
 * a GLU, the matrix is gate and up, and the result is the GLU's. */
struct tile_job {
    const struct projection *projection; /* the first expert's */
    const struct projection *second;     /* the second expert's, or NULL for the rows */
    const void *x;
    bool x_by_slot;
    void *out;
    uint32_t stride;
    bool is_f32;
    const struct mlp *glu;
    uint32_t turn; /* of the rows: which part of `low` is theirs */
    bool is_router = false;
};

/* tiles.cu: runs one job or two, in one launch if it can. `is_first` says that the routing, or a
 * lone row's logits, may come from the kernel just before. No kernel after that one starts until
 * they are there. */
void project_tiles(const struct pass &pass, routing_kind kind, bool is_first, const tile_job &job,
                   const tile_job *other);

/* ends.cu: makes the router's and the experts' inputs in a mixture with norms of its own. */
void norm_mixture_inputs(const struct pass &pass, const struct mixture &mixture);

/* ends.cu: ends the block, from the slots in space.gemm_output and the shared expert's output. */
void mix_and_end(const struct pass &pass, routing_kind kind, const struct mixture &mixture,
                 const block_end &end);
