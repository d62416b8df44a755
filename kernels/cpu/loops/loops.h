/* loops.h - the inner loops that all CPU kernels are made of, once for each instruction set.
 *
 * Within one table, the order of each sum follows from its length alone. So a row gets the same
 * bits whatever other rows share its batch, and however the work is split among threads.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "kernels/quant.h"

/* There is at least one row. Strides count elements, and nothing needs special alignment. */
struct gemm {
    float *out; /* rows x width */
    size_t out_stride;
    const float *x; /* rows x depth */
    size_t x_stride;
    const void *w;
    size_t w_stride;
    enum dtype dtype; /* of w */
    uint32_t rows;
    uint32_t depth;
    uint32_t width;
};

/* Some columns of a quantized panel, all of one group, as quantized.h arranges them. */
struct unpacking {
    float *out; /* columns x MATRIX_ROW_GROUP */
    enum quant_type kind;
    const uint8_t *codes;
    const float *scales;
    const uint8_t *zeros; /* or NULL */
    uint32_t columns;
};

struct loops {
    const char *name;

    /* out += x w, where w is depth x width. */
    void (*multiply)(const struct gemm *gemm);

    /* out += x w', where w is width x depth. */
    void (*multiply_transposed)(const struct gemm *gemm);

    /* May or may not skip a NaN. */
    float (*maximum)(const float *values, uint32_t count);

    /* out = exp((values - shift) * scale), for exponents up to 0. Returns their sum. */
    float (*exponentiate)(float *out, const float *values, uint32_t count, float shift,
                          float scale);

    /* out = silu(gate) * up */
    void (*swiglu)(float *out, const float *gate, const float *up, uint32_t count);

    /* out = (code_value(code) - zero) * scale */
    void (*unpack)(const struct unpacking *unpacking);

    /* `multiply` for a panel of bf16 weights, with x rounded to bf16 first. May be NULL. */
    void (*multiply_rounded)(const struct gemm *gemm);
};

const struct loops *loops_portable(void);

/* NULL where the processor lacks AVX2, FMA or F16C. */
const struct loops *loops_avx2(void);

/* Each of these is an earlier table with some entries replaced, or NULL where the processor or the
 * system lacks the instructions. The first call builds the table, so one thread has to make it. */
const struct loops *loops_avx512(void);
const struct loops *loops_amx(void);

/* The table that LORAD_CPU_ISA names, or else the fastest. NULL sets device_failure(). */
const struct loops *loops_choose(void);
