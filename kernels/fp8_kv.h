/* fp8_kv.h - one head's keys, or values, of a block in FP8.
 *
 *   [token][head_dim]  E4M3 codes
 *   [token]            bf16 scales, padded to whole rows of head_dim bytes
 *
 * A value is its code times its token's scale. A scale comes from that key or value alone, so what
 * a token stores depends on no later one, and no block is ever rewritten.
 *
 * The scales take the last rows, so that a head has the bytes that it had in 16 bits: 31 tokens of
 * 128 dimensions in place of 16. A GPU can then fetch a head, scales included, as one aligned box
 * of 32 rows, and mask the last. Keys' scales multiply the scores, and values' scales the weights,
 * so the codes go to the products as they are. The rows of scales may look like E4M3's NaN.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "kernels/layout.h"

#ifdef __cplusplus
extern "C" {
#endif

#define KV_SCALE_DTYPE DTYPE_BF16

struct fp8_head {
    uint32_t tokens;
    uint32_t head_dim;
};

SHARED_INLINE size_t fp8_codes_offset(struct fp8_head head, uint32_t token)
{
    return (size_t)token * head.head_dim;
}

SHARED_INLINE size_t fp8_scale_offset(struct fp8_head head, uint32_t token)
{
    return fp8_codes_offset(head, head.tokens) + (size_t)token * dtype_bytes(KV_SCALE_DTYPE);
}

SHARED_INLINE size_t fp8_head_bytes(struct fp8_head head)
{
    return round_up(fp8_scale_offset(head, head.tokens), head.head_dim);
}

/* The codes are the nearest to value / scale, with scale = the largest size / 448, which is then
 * rounded. It is NaN if a value is not finite. */
void fp8_kv_write(struct fp8_head head, void *bytes, uint32_t token, const float *values);

#ifdef __cplusplus
}
#endif
