#include "kernels/quant.h"

#include <math.h>
#include <string.h>

/* The quantiles of a normal distribution that QLoRA defines. */
// clang-format off
const float nf4_values[16] = {
    -1.0F, -0.6961928009986877F, -0.5250730514526367F, -0.39491748809814453F,
    -0.28444138169288635F, -0.18477343022823334F, -0.09105003625154495F, 0.0F,
    0.07958029955625534F, 0.16093020141124725F, 0.24611230194568634F, 0.33791524171829224F,
    0.44070982933044434F, 0.5626170039176941F, 0.7229568362236023F, 1.0F,
};
// clang-format on

/* E2M1: a sign, two bits of exponent and one of fraction. */
const float fp4_values[16] = {0,     0.5F,  1,  1.5F,  2,  3,  4,  6,
                              -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};

static const struct {
    const char *name;
    float span; /* the largest code's value */
} kinds[] = {
    [QUANT_NONE] = {"none", 0}, [QUANT_INT8] = {"int8", 127}, [QUANT_NF4] = {"nf4", 1},
    [QUANT_FP8] = {"fp8", 448}, [QUANT_UINT4] = {"int4", 15}, [QUANT_MXFP4] = {"mxfp4", 6},
};

const char *quant_type_name(enum quant_type kind)
{
    return kinds[kind].name;
}

struct quantized_rows quantized_rows_after(struct quantized_rows rows, uint64_t count)
{
    uint64_t groups = count * group_count(rows.quant, rows.columns);
    rows.codes += count * rows.columns;
    rows.scales += groups;
    rows.zeros += groups;
    return rows;
}

/* E4M3 has an exponent bias of 7 to f32's 127, and 3 bits of fraction to its 23. */
#define FP8_REBIAS (120U << 23)
#define FP8_SHIFT 20

static float from_fp8(uint8_t code)
{
    uint32_t bits = ((code & 0x7fU) << FP8_SHIFT) + FP8_REBIAS;
    float size = (float)(code & 7) * 0x1p-9F;
    if (code & 0x78)
        memcpy(&size, &bits, sizeof size);
    return code & 0x80 ? -size : size;
}

static uint8_t to_fp8(float value)
{
    uint8_t sign = value < 0 ? 0x80 : 0;
    float size = fabsf(value);
    if (size < 0x1p-6F)
        return sign | (uint8_t)lrintf(size * 0x1p9F);
    uint32_t bits = 0;
    memcpy(&bits, &size, sizeof bits);
    uint32_t to_even = (1U << (FP8_SHIFT - 1)) - 1 + (bits >> FP8_SHIFT & 1);
    return sign | (uint8_t)((bits - FP8_REBIAS + to_even) >> FP8_SHIFT);
}

static uint8_t to_nf4(float value)
{
    uint8_t code = 0;
    for (uint8_t step = 8; step; step /= 2)
        code += (2 * value > nf4_values[code + step - 1] + nf4_values[code + step]) * step;
    return code;
}

static uint8_t to_fp4(float value)
{
    uint8_t code = 0;
    for (uint8_t step = 4; step; step /= 2)
        code += (2 * fabsf(value) > fp4_values[code + step - 1] + fp4_values[code + step]) * step;
    return code | (value < 0) << 3;
}

float code_value(enum quant_type kind, uint8_t code)
{
    switch (kind) {
    case QUANT_INT8:
        return (int8_t)code;
    case QUANT_NF4:
        return nf4_values[code];
    case QUANT_MXFP4:
        return fp4_values[code];
    case QUANT_FP8:
        return from_fp8(code);
    default:
        return code;
    }
}

uint8_t exponent_of_scale(float scale)
{
    uint32_t bits = 0;
    memcpy(&bits, &scale, sizeof bits);
    return (uint8_t)(bits >> 23);
}

static uint8_t nearest_code(enum quant_type kind, float value)
{
    float span = kinds[kind].span;
    value = value < -span ? -span : value < span ? value : span;
    switch (kind) {
    case QUANT_NF4:
        return to_nf4(value);
    case QUANT_MXFP4:
        return to_fp4(value);
    case QUANT_FP8:
        return to_fp8(value);
    case QUANT_INT8:
        return (uint8_t)lrintf(value);
    default:
        return value < 0 ? 0 : (uint8_t)lrintf(value);
    }
}

static void encode_group(struct quantized_rows row, uint32_t group, const float *values,
                         uint32_t first, uint32_t end)
{
    enum quant_type kind = row.quant.kind;
    float lowest = 0, highest = 0;
    bool finite = true;
    for (uint32_t i = first; i < end; i++) {
        lowest = values[i] < lowest ? values[i] : lowest;
        highest = values[i] > highest ? values[i] : highest;
        finite &= isfinite(values[i]) != 0;
    }
    float range = kind == QUANT_UINT4 ? highest - lowest : fmaxf(highest, -lowest);
    float scale = range / kinds[kind].span;
    if (kind == QUANT_MXFP4)
        scale = exp2f(ceilf(log2f(scale)));
    float divisor = scale > 0 ? scale : 1;
    uint8_t zero = kind == QUANT_UINT4 ? nearest_code(kind, -lowest / divisor) : 0;
    for (uint32_t i = first; i < end; i++)
        row.codes[i] = nearest_code(kind, values[i] / divisor + (float)zero);
    row.zeros[group] = zero;
    row.scales[group] = finite ? scale : NAN; /* broken weights must not pass for sound ones */
}

void quantize_row(struct quantized_rows row, const float *values)
{
    uint32_t each = group_columns(row.quant, row.columns);
    for (uint32_t first = 0; first < row.columns; first += each)
        encode_group(row, first / each, values, first,
                     row.columns - first < each ? row.columns : first + each);
}

void fp8_round_row(float *rounded, const float *values, uint32_t count)
{
    float largest = 0;
    for (uint32_t i = 0; i < count; i++)
        largest = fmaxf(largest, fabsf(values[i]));
    float scale = fp8_row_scale(largest), inverse = fp8_row_inverse(largest);
    for (uint32_t i = 0; i < count; i++)
        rounded[i] = isfinite(values[i])
                         ? scale * from_fp8(nearest_code(QUANT_FP8, values[i] * inverse))
                         : NAN;
}

void dequantize_row(struct quantized_rows row, const uint32_t *order, float *values)
{
    uint32_t each = group_columns(row.quant, row.columns);
    for (uint32_t i = 0; i < row.columns; i++) {
        uint32_t group = i / each;
        float value = code_value(row.quant.kind, row.codes[i]) - (float)row.zeros[group];
        values[order ? order[i] : i] = value * row.scales[group];
    }
}
