/* norm.h - RMSNorm, and the end of a block, where its result joins the residual stream. */
#pragma once

#include "kernels/cpu/layers/rows.h"

/* out = norm(x), with the weight that the row's adapter has for it, if any. They may be the same.
 */
void normalize(const struct device *device, uint32_t row, struct norm norm, float *out,
               const float *x, uint32_t width);

/* The same without a weight. */
void normalize_bare(const struct device *device, float *out, const float *x, uint32_t width);

/* normed = norm(residual) */
void normalize_residual(const struct device *device, uint32_t row, struct norm norm);

/* `results` has this shard's part of the block's result for every row, and is overwritten. */
void end_block(struct device *device, float *results, size_t stride, const struct block_end *end);

/* The same where every shard has the whole result. */
void end_whole_block(struct device *device, float *results, size_t stride,
                     const struct block_end *end);
