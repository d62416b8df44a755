/* portable.c - the inner loops in plain C: the fallback, and the judge of the faster ones. */
#include <math.h>

#include "kernels/cpu/loops/loops.h"

/* Weights are widened to f32 this many at a time, and each piece serves all rows. */
#define PIECE 64

static uint32_t widen_piece(float *piece, const struct gemm *p, uint32_t w_row, uint32_t first,
                            uint32_t length)
{
    uint32_t count = length - first < PIECE ? length - first : PIECE;
    const char *from = (const char *)p->w + (w_row * p->w_stride + first) * dtype_bytes(p->dtype);
    dtype_convert(piece, DTYPE_F32, from, p->dtype, count);
    return count;
}

static void multiply(const struct gemm *p)
{
    float w[PIECE];
    for (uint32_t k = 0; k < p->depth; k++) {
        for (uint32_t first = 0; first < p->width; first += PIECE) {
            uint32_t count = widen_piece(w, p, k, first, p->width);
            for (uint32_t row = 0; row < p->rows; row++) {
                float x = p->x[row * p->x_stride + k];
                float *out = p->out + row * p->out_stride + first;
                for (uint32_t j = 0; j < count; j++)
                    out[j] += x * w[j];
            }
        }
    }
}

static void multiply_transposed(const struct gemm *p)
{
    float w[PIECE];
    for (uint32_t j = 0; j < p->width; j++) {
        for (uint32_t first = 0; first < p->depth; first += PIECE) {
            uint32_t count = widen_piece(w, p, j, first, p->depth);
            for (uint32_t row = 0; row < p->rows; row++) {
                const float *x = p->x + row * p->x_stride + first;
                float sum = 0;
                for (uint32_t k = 0; k < count; k++)
                    sum += x[k] * w[k];
                p->out[row * p->out_stride + j] += sum;
            }
        }
    }
}

static float maximum(const float *values, uint32_t count)
{
    float largest = -INFINITY;
    for (uint32_t i = 0; i < count; i++)
        largest = values[i] > largest ? values[i] : largest;
    return largest;
}

static float exponentiate(float *out, const float *values, uint32_t count, float shift, float scale)
{
    double sum = 0;
    for (uint32_t i = 0; i < count; i++) {
        out[i] = expf((values[i] - shift) * scale);
        sum += out[i];
    }
    return (float)sum;
}

static void swiglu(float *out, const float *gate, const float *up, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++)
        out[i] = gate[i] / (1 + expf(-gate[i])) * up[i];
}

static void unpack(const struct unpacking *u)
{
    size_t bits = code_bits(u->kind), column_bytes = MATRIX_ROW_GROUP * bits / 8;
    for (size_t column = 0; column < u->columns; column++) {
        for (size_t row = 0; row < MATRIX_ROW_GROUP; row++) {
            uint8_t byte = u->codes[column * column_bytes + row % column_bytes];
            uint8_t code = byte >> row / column_bytes * bits & ((1U << bits) - 1);
            float zero = u->zeros ? (float)u->zeros[row] : 0;
            u->out[column * MATRIX_ROW_GROUP + row] =
                (code_value(u->kind, code) - zero) * u->scales[row];
        }
    }
}

const struct loops *loops_portable(void)
{
    static const struct loops loops = {
        "portable", multiply, multiply_transposed, maximum, exponentiate, swiglu, unpack, NULL,
    };
    return &loops;
}
