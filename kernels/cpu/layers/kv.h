/* kv.h - writing keys and values to their pages and multiplying by them, in either format. */
#pragma once

#include "kernels/cpu/device.h"

/* One head's keys, or values, in a layer of the row's sequence. */
struct kv_head {
    const struct device *device;
    const struct cpu_row *row;
    uint32_t layer;
    enum kv_side side;
    uint32_t index;
};

/* At the row's own position. */
void kv_write(struct kv_head head, const float *values);

/* Rows of one number for each token, and as many rows of head_dim numbers. */
struct kv_product {
    float *scores;
    size_t score_stride;
    const float *queries;
    float *attended;
    uint32_t rows;
};

/* Over `count` tokens from position `first`. With keys, scores, which must be zeros, become
 * queries keys'. With values, attended += scores values, and the scores are used up. */
void kv_multiply(struct kv_head head, uint32_t first, uint32_t count, struct kv_product product);
