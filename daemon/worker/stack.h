/* stack.h - one shard's part of a module's weights, with those of the modules stacked under it, as
 * the rows of one matrix. They come from a checkpoint or from a seed, and any thread may read them.
 *
 * A part is cut after any quantization, so the shards together have exactly one device's weights.
 */
#pragma once

#include "formats/checkpoint.h"
#include "kernels/kernels.h"
#include "model/shard.h"

struct stack_member {
    struct range rows;  /* in the shard's matrix */
    uint32_t first;     /* of the module's own rows */
    uint32_t whole_row; /* where the module starts in the uncut matrix */
};

struct stack {
    const struct checkpoint *checkpoint; /* NULL for seeded weights */
    uint32_t module;                     /* the first */
    uint32_t seed; /* the earliest module with the same values: its own, in a checkpoint */
    float seeded_scale;
    uint32_t member_count;
    struct stack_member members[3]; /* q, k and v are the most */
    uint32_t rows;
    struct range columns;
    uint32_t whole_columns;
    enum dtype stored_dtype;
    struct quant_format quant;
    struct quant_format whole_quant;
    const uint32_t *row_order;    /* see checkpoint_channel_order */
    const uint32_t *column_order; /* of the uncut matrix */
};

struct stack stack_of(const struct model_config *model, const struct checkpoint *checkpoint,
                      struct shard shard, uint32_t module);

/* For device_quantized_new. */
const uint32_t *stack_order(const struct stack *stack);

/* Where a member lies in the seeded matrix, before any quantization. */
struct seeded_rows stack_seeding(const struct stack *stack, uint32_t member);

/* The tensor that holds a member's rows just as they are wanted, from its `first`; or NULL. */
const struct tensor *stack_tensor(const struct stack *stack, uint32_t member);

/* Rows of a quantized stack, and of a plain one. */
void stack_read_quantized(const struct stack *stack, struct range rows, struct quantized_rows out);
void stack_read_values(const struct stack *stack, struct range rows, float *out);

/* A value for each row, from a checkpoint: the biases, or a norm's weight. */
void stack_read_vector(const struct stack *stack, bool is_bias, float *out);
