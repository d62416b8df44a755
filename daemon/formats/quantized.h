/* quantized.h - one projection of a quantized checkpoint: checks and reads its tensors. */
#pragma once

#include "formats/tensors/tensor.h"
#include "model/model.h"

enum quantized_part {
    QUANTIZED_CODES,
    QUANTIZED_SCALES,
    QUANTIZED_ZEROS,
    QUANTIZED_GROUPS, /* each column's */
    QUANTIZED_STATE,  /* this and the rest are bitsandbytes' */
    QUANTIZED_TABLE,
    QUANTIZED_NESTED_SCALES,
    QUANTIZED_NESTED_TABLE,
    QUANTIZED_PART_COUNT,
};

struct quantized {
    const struct tensor *parts[QUANTIZED_PART_COUNT];

    /* Set by quantized_check. */
    const struct quantization *scheme;
    uint32_t rows; /* of the tensors, which may hold other modules too */
    uint32_t first_row;
    uint32_t row_step; /* MXFP4: from one of the module's rows to the next */
    uint32_t columns;
    uint32_t *order; /* as in kernels/quant.h, or NULL; the owner frees it */
    uint32_t block;  /* NF4: weights to a scale, and scales to a nested one */
    uint32_t nested_block;
    float nested_offset;
};

/* Where the tensor goes whose name, after the module's path, is `name`. NULL if nowhere. */
const struct tensor **quantized_slot(struct quantized *matrix, enum packing packing,
                                     const char *name);

/* Whether a tensor only serves to quantize activations, attention or KV. */
bool quantized_is_irrelevant(const char *name);

/* Checks types, shapes and indices, so that reading cannot fail. The model must outlive it. */
bool quantized_check(struct quantized *matrix, const struct model_config *model,
                     const struct module_info *info, struct error *err);

void quantized_read(const struct quantized *matrix, uint32_t first_row, uint32_t rows,
                    struct quantized_rows out);
