/* quant.h - quantized matrices. Every checkpoint format is repacked to one form:
 *
 *   W[row][order[column]] = (code_value(code[row][column]) - zero[row][group]) * scale[row][group]
 *
 * where a group is a run of columns. So a GEMM needs one kernel for each width of code, and
 * unpacks a weight from its code and two numbers that stay in registers for a whole group.
 *
 * `order` sorts the columns of an act-order checkpoint by group. The GEMM reads its input
 * through it; adapters read the input as it is.
 */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "kernels/layout.h"

#ifdef __cplusplus
extern "C" {
#endif

enum quant_type {
    QUANT_NONE, /* not quantized */
    QUANT_INT8,
    QUANT_NF4,   /* an index into nf4_values */
    QUANT_FP8,   /* E4M3. Its NaN may be read as a number, so such a row needs a NaN for a scale. */
    QUANT_UINT4, /* the only kind with zeros */
    QUANT_MXFP4, /* an index into fp4_values. Its scales are powers of two. */
};

struct quant_format {
    enum quant_type kind;
    uint32_t group; /* columns to a scale, a multiple of GROUP_UNIT; or 0 for the whole row */
    bool permuted;  /* it has an order */
};

/* The depth of a tensor core's MMA, so that one MMA never spans two groups. */
#define GROUP_UNIT 16
#define NF4_GROUP 64
#define MXFP4_GROUP 32

SHARED_INLINE uint32_t code_bits(enum quant_type kind)
{
    return kind == QUANT_NF4 || kind == QUANT_UINT4 || kind == QUANT_MXFP4 ? 4 : 8;
}

/* On a device, an MXFP4 scale is kept as its exponent. */
SHARED_INLINE uint32_t scale_bytes(enum quant_type kind)
{
    return kind == QUANT_MXFP4 ? 1 : sizeof(float);
}

/* The last group of a row may be shorter. */
SHARED_INLINE uint32_t group_columns(struct quant_format quant, uint32_t columns)
{
    return quant.group ? quant.group : columns;
}

SHARED_INLINE uint32_t group_count(struct quant_format quant, uint32_t columns)
{
    return quant.group ? (columns + quant.group - 1) / quant.group : 1;
}

/* A row's codes are padded to a multiple of this. */
#define QUANTIZED_COLUMN_GROUP 64

SHARED_INLINE uint64_t quantized_row_bytes(struct quant_format quant, uint32_t columns)
{
    return round_up(columns, QUANTIZED_COLUMN_GROUP) * code_bits(quant.kind) / 8;
}

/* Where the parts of a quantized matrix start on a device, in bytes from its codes. Within the
 * codes, the scales and the zeros (uint8_t), each back end has its own arrangement. */
struct quantized_layout {
    uint64_t scales;
    uint64_t zeros;
    uint64_t order; /* uint32_t */
    uint64_t end;
};

SHARED_INLINE struct quantized_layout quantized_layout_of(struct quant_format quant, uint32_t rows,
                                                          uint32_t columns)
{
    uint64_t padded = round_up(rows, MATRIX_ROW_GROUP);
    uint64_t groups = padded * group_count(quant, columns);
    struct quantized_layout parts;
    parts.scales = round_up(padded * quantized_row_bytes(quant, columns), DEVICE_ALIGNMENT);
    parts.zeros = parts.scales + round_up(groups * scale_bytes(quant.kind), DEVICE_ALIGNMENT);
    parts.order =
        parts.zeros + (quant.kind == QUANT_UINT4 ? round_up(groups, DEVICE_ALIGNMENT) : 0);
    parts.end = parts.order + (quant.permuted ? vector_bytes(columns) : 0);
    return parts;
}

/* A GEMM on FP8 tensor cores can apply a scale to no fewer columns than this. */
#define FP8_SCALED_COLUMNS 128

SHARED_INLINE bool takes_fp8_activations(struct quant_format quant)
{
    return quant.kind == QUANT_FP8 && quant.group % FP8_SCALED_COLUMNS == 0;
}

/* A row of activations whose largest size is `largest` is quantized as fp8(x * inverse), and stands
 * for that times the scale. The floor keeps a row of zeros finite. */
#define FP8_LARGEST 448.0F

SHARED_INLINE float fp8_row_scale(float largest)
{
    return fmaxf(largest, 0x1p-64F) / FP8_LARGEST;
}

SHARED_INLINE float fp8_row_inverse(float largest)
{
    return FP8_LARGEST / fmaxf(largest, 0x1p-64F);
}

/* What a row stands for after that. A value that is not finite gives NaN. */
void fp8_round_row(float *rounded, const float *values, uint32_t count);

/* Rows on their way from a checkpoint to a device: row-major, with a byte for each code. */
struct quantized_rows {
    struct quant_format quant;
    uint32_t columns;
    uint8_t *codes;
    float *scales;
    uint8_t *zeros; /* all 0 for a kind without them */
};

/* The same rows, without the first `count`. */
struct quantized_rows quantized_rows_after(struct quantized_rows rows, uint64_t count);

/* "none", "int8", "nf4", "fp8", "int4" or "mxfp4". */
const char *quant_type_name(enum quant_type kind);

extern const float nf4_values[16], fp4_values[16];

float code_value(enum quant_type kind, uint8_t code);

/* A scale as E8M0, which is f32's exponent and so rounds it down, and back. 255 stands for NaN. */
uint8_t exponent_of_scale(float scale);

static inline float scale_of_exponent(uint8_t exponent)
{
    /* At both ends, the top bit of the fraction is set: that makes 2^-127 and a NaN. */
    uint32_t bits = (uint32_t)exponent << 23 | (uint32_t)((uint8_t)(exponent + 1) < 2) << 22;
    float scale = 0;
    memcpy(&scale, &bits, sizeof scale);
    return scale;
}

/* Quantizes values into the first row, to the nearest code. A group's scale makes its codes just
 * span its values. */
void quantize_row(struct quantized_rows row, const float *values);

/* The first row's values. `order` may be NULL. */
void dequantize_row(struct quantized_rows row, const uint32_t *order, float *values);

#ifdef __cplusplus
}
#endif
