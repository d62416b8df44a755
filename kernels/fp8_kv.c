#include "kernels/fp8_kv.h"

#include "kernels/quant.h"

void fp8_kv_write(struct fp8_head head, void *bytes, uint32_t token, const float *values)
{
    uint8_t *start = bytes, zero = 0;
    float scale = 0;
    struct quantized_rows row = {
        {.kind = QUANT_FP8}, head.head_dim, start + fp8_codes_offset(head, token), &scale, &zero};
    quantize_row(row, values);
    dtype_convert(start + fp8_scale_offset(head, token), KV_SCALE_DTYPE, &scale, DTYPE_F32, 1);
}
