/* batch.h - the rows chosen for one step, kept within every limit, and their flat arrays. */
#pragma once

#include <stdint.h>

#include "engine/scheduler/sequence.h"
#include "kernels/step.h"

/* The sequences of one mix, which become a segment. */
struct batch_group {
    const struct mix *mix;
    struct sequence *first;
    uint32_t rows;
};

struct batch {
    const struct prefix_cache *cache;
    struct step_limits limits;
    struct step_limits used;
    struct sequence **sequences; /* used.sequences of them */
    struct batch_group *groups;
    uint32_t group_count;
};

void batch_init(struct batch *batch, const struct step_limits *limits,
                const struct prefix_cache *cache);
void batch_destroy(struct batch *batch);

/* Whether an empty batch can take a row of this sequence at every point in its life. */
bool batch_can_ever_hold(const struct batch *batch, const struct sequence *sequence);

/* Raises the sequence's rows in the step as near to `rows` as fits. Returns how many it has. */
uint32_t batch_offer(struct batch *batch, struct sequence *sequence, uint32_t rows);

/* The same with all that it has pending and a draft after that. */
uint32_t batch_offer_draft(struct batch *batch, struct sequence *sequence, uint32_t drafted);

/* The caller resets each sequence's rows. */
void batch_clear(struct batch *batch);

/* All that the forward pass reads, and then what only sampling reads. */
void batch_write_forward(const struct batch *batch, const struct step *step);
void batch_write_sampling(const struct batch *batch, const struct step *step);
