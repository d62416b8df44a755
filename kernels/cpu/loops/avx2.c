/* avx2.c - the inner loops with AVX2, FMA and F16C. portable.c shows what each computes.
 *
 * A GEMM works on a block of outputs that stays in registers. The block's size and the dtype
 * are parameters of always-inlined functions, so each combination compiles to its own unrolled
 * loop. Only these functions are compiled for AVX2, so the program starts on any x86-64.
 */
#include "kernels/cpu/loops/loops.h"

#if defined(__x86_64__)

#include <cpuid.h>
#include <immintrin.h>
#include <math.h>

#include "kernels/cpu/loops/blocking.h"

#define AVX2 __attribute__((target("avx2,fma,f16c")))
#define INLINE AVX2 __attribute__((always_inline)) static inline

#define LANES ((size_t)8)
#define MAX_SUMS 12 /* of sixteen registers; the rest hold operands */

INLINE __m256 load(const void *values, size_t index, enum dtype dtype)
{
    if (dtype == DTYPE_F32)
        return _mm256_loadu_ps((const float *)values + index);
    __m128i halves = _mm_loadu_si128((const void *)((const uint16_t *)values + index));
    if (dtype == DTYPE_F16)
        return _mm256_cvtph_ps(halves);

    /* A bf16 is the top half of an f32. One shuffle puts it there; byte index 0x80 gives zero. */
    const __m256i to_top = _mm256_setr_epi32(0x01008080, 0x03028080, 0x05048080, 0x07068080,
                                             0x09088080, 0x0b0a8080, 0x0d0c8080, 0x0f0e8080);
    return _mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(halves), to_top));
}

static float weight_at(const struct gemm *p, size_t index)
{
    float value = 0;
    dtype_convert(&value, DTYPE_F32, (const char *)p->w + index * dtype_bytes(p->dtype), p->dtype,
                  1);
    return value;
}

/* ---- out += x w */

INLINE void multiply_block(const struct gemm *p, size_t row, size_t column, size_t height,
                           size_t vectors, enum dtype dtype, struct lookahead *ahead)
{
    float *out = p->out + row * p->out_stride + column;
    const float *x = p->x + row * p->x_stride;
    __m256 sums[MAX_SUMS];

    /* Sum i is at (row[i], vector[i]). The shorter side varies fastest, so that its operands are
     * the ones kept in registers. */
#define ROW(i) (height < vectors ? (i) % height : (i) / vectors)
#define COLUMN(i) (LANES * (height < vectors ? (i) / height : (i) % vectors))
    UNROLL
    for (size_t i = 0; i < height * vectors; i++)
        sums[i] = _mm256_loadu_ps(out + ROW(i) * p->out_stride + COLUMN(i));
    for (size_t k = 0; k < p->depth; k++) {
        look_ahead(ahead);
        UNROLL
        for (size_t i = 0; i < height * vectors; i++)
            sums[i] =
                _mm256_fmadd_ps(_mm256_set1_ps(x[ROW(i) * p->x_stride + k]),
                                load(p->w, k * p->w_stride + column + COLUMN(i), dtype), sums[i]);
    }
    UNROLL
    for (size_t i = 0; i < height * vectors; i++)
        _mm256_storeu_ps(out + ROW(i) * p->out_stride + COLUMN(i), sums[i]);
#undef ROW
#undef COLUMN
}

INLINE void multiply_rows(const struct gemm *p, size_t row, size_t height, enum dtype dtype,
                          struct lookahead *ahead)
{
    size_t vectors = height <= 3 ? 4 : 2, column = 0;
    for (; column + vectors * LANES <= p->width; column += vectors * LANES)
        multiply_block(p, row, column, height, vectors, dtype, ahead);
    for (; column + LANES <= p->width; column += LANES)
        multiply_block(p, row, column, height, 1, dtype, ahead);
}

INLINE void multiply_as(const struct gemm *p, enum dtype dtype)
{
    struct lookahead ahead = start_lookahead(p, p->rows <= 3 ? 1 : (p->rows + 5) / 6 * 2, dtype);
    for (size_t row = 0, height = 0; row < p->rows; row += height) {
        height = block_height(p->rows - row, 6);
        UNROLL
        for (size_t constant = 1; constant <= 6; constant++)
            if (height == constant)
                multiply_rows(p, row, constant, dtype, &ahead);
    }
}

AVX2 static void multiply(const struct gemm *gemm)
{
    const struct gemm p = *gemm; /* a copy, which stores to `out` cannot alias */
    if (p.dtype == DTYPE_F32)
        multiply_as(&p, DTYPE_F32);
    else if (p.dtype == DTYPE_F16)
        multiply_as(&p, DTYPE_F16);
    else
        multiply_as(&p, DTYPE_BF16);

    for (size_t j = p.width / LANES * LANES; j < p.width; j++) {
        for (size_t k = 0; k < p.depth; k++) {
            float w = weight_at(gemm, k * p.w_stride + j);
            for (size_t row = 0; row < p.rows; row++)
                p.out[row * p.out_stride + j] += p.x[row * p.x_stride + k] * w;
        }
    }
}

/* ---- out += x w' */

#define DOTS ((size_t)4) /* rows of w in a block */

/* Lane i of the result is the sum of the lanes of sums[i]. */
INLINE __m128 add_across(const __m256 *sums)
{
    __m256 ab =
        _mm256_add_ps(_mm256_unpacklo_ps(sums[0], sums[1]), _mm256_unpackhi_ps(sums[0], sums[1]));
    __m256 cd =
        _mm256_add_ps(_mm256_unpacklo_ps(sums[2], sums[3]), _mm256_unpackhi_ps(sums[2], sums[3]));
    __m256 all = _mm256_add_ps(_mm256_shuffle_ps(ab, cd, 0x44), _mm256_shuffle_ps(ab, cd, 0xee));
    return _mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps(all, 1));
}

/* With fewer than DOTS rows of w left, the first stands in for those missing, and their sums are
 * dropped: what lies beyond is never read. */
INLINE void dot_block(const struct gemm *p, size_t row, size_t column, size_t height, size_t count,
                      enum dtype dtype, struct lookahead *ahead)
{
    const float *x = p->x + row * p->x_stride;
    __m256 sums[MAX_SUMS];
    UNROLL
    for (size_t i = 0; i < height * DOTS; i++)
        sums[i] = _mm256_setzero_ps();
    for (size_t k = 0; k + LANES <= p->depth; k += LANES) {
        look_ahead(ahead);
        UNROLL
        for (size_t j = 0; j < DOTS; j++) {
            __m256 w = load(p->w, (column + (j < count ? j : 0)) * p->w_stride + k, dtype);
            UNROLL
            for (size_t r = 0; r < height; r++)
                sums[r * DOTS + j] = _mm256_fmadd_ps(_mm256_loadu_ps(x + r * p->x_stride + k), w,
                                                     sums[r * DOTS + j]);
        }
    }
    UNROLL
    for (size_t r = 0; r < height; r++) {
        float *out = p->out + (row + r) * p->out_stride + column;
        __m128 dots = add_across(sums + r * DOTS);
        if (count == DOTS)
            _mm_storeu_ps(out, _mm_add_ps(_mm_loadu_ps(out), dots));
        else
            for (size_t j = 0; j < count; j++)
                out[j] += dots[j];
    }
}

INLINE void dot_rows(const struct gemm *p, size_t row, size_t height, enum dtype dtype,
                     struct lookahead *ahead)
{
    size_t column = 0;
    for (; column + DOTS <= p->width; column += DOTS)
        dot_block(p, row, column, height, DOTS, dtype, ahead);
    if (column < p->width)
        dot_block(p, row, column, height, p->width - column, dtype, ahead);
}

INLINE void multiply_transposed_as(const struct gemm *p, enum dtype dtype)
{
    struct lookahead ahead = start_lookahead(p, (p->rows + 2) / 3, dtype);
    for (size_t row = 0, height = 0; row < p->rows; row += height) {
        height = block_height(p->rows - row, 3);
        UNROLL
        for (size_t constant = 1; constant <= 3; constant++)
            if (height == constant)
                dot_rows(p, row, constant, dtype, &ahead);
    }
}

AVX2 static void multiply_transposed(const struct gemm *gemm)
{
    const struct gemm p = *gemm;
    if (p.dtype == DTYPE_F32)
        multiply_transposed_as(&p, DTYPE_F32);
    else if (p.dtype == DTYPE_F16)
        multiply_transposed_as(&p, DTYPE_F16);
    else
        multiply_transposed_as(&p, DTYPE_BF16);

    for (size_t k = p.depth / LANES * LANES; k < p.depth; k++) {
        for (size_t j = 0; j < p.width; j++) {
            float w = weight_at(gemm, j * p.w_stride + k);
            for (size_t row = 0; row < p.rows; row++)
                p.out[row * p.out_stride + j] += p.x[row * p.x_stride + k] * w;
        }
    }
}

/* ---- Element by element */

INLINE __m256i first_lanes(size_t count)
{
    return _mm256_cmpgt_epi32(_mm256_set1_epi32((int)count),
                              _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

/* The next vector of an array with `left` values to go, padded with `filler`. */
INLINE __m256 load_some(const float *values, size_t left, float filler)
{
    if (left >= LANES)
        return _mm256_loadu_ps(values);
    __m256i lanes = first_lanes(left);
    return _mm256_blendv_ps(_mm256_set1_ps(filler), _mm256_maskload_ps(values, lanes),
                            _mm256_castsi256_ps(lanes));
}

INLINE void store_some(float *out, size_t left, __m256 values)
{
    if (left >= LANES)
        _mm256_storeu_ps(out, values);
    else
        _mm256_maskstore_ps(out, first_lanes(left), values);
}

/* For x up to 0, to about a unit in the last place. exp(x) = 2^n exp(r) with |r| <= ln(2) / 2,
 * where Taylor's series needs seven powers. What would be subnormal is 0, and NaN stays NaN. */
INLINE __m256 exponential(__m256 x)
{
    static const float series[] = {1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 1.F / 2, 1, 1};
    const float ln2_high = (float)M_LN2, ln2_low = (float)(M_LN2 - (double)(float)M_LN2);

    __m256 n = _mm256_round_ps(_mm256_mul_ps(x, _mm256_set1_ps((float)M_LOG2E)),
                               _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    __m256 r = _mm256_fnmadd_ps(n, _mm256_set1_ps(ln2_high), x);
    r = _mm256_fnmadd_ps(n, _mm256_set1_ps(ln2_low), r);
    __m256 sum = _mm256_set1_ps(1.F / 5040);
    UNROLL
    for (size_t i = 0; i < sizeof series / sizeof *series; i++)
        sum = _mm256_fmadd_ps(sum, r, _mm256_set1_ps(series[i]));

    __m256i exponent = _mm256_add_epi32(_mm256_cvtps_epi32(n), _mm256_set1_epi32(127));
    __m256 power = _mm256_castsi256_ps(_mm256_slli_epi32(exponent, 23));
    return _mm256_andnot_ps(_mm256_cmp_ps(x, _mm256_set1_ps(-87), _CMP_LT_OQ),
                            _mm256_mul_ps(sum, power));
}

AVX2 static float maximum(const float *values, uint32_t count)
{
    __m256 lanes = _mm256_set1_ps(-INFINITY);
    for (size_t i = 0; i < count; i += LANES)
        lanes = _mm256_max_ps(load_some(values + i, count - i, -INFINITY), lanes);
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(lanes), _mm256_extractf128_ps(lanes, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_max_ss(half, _mm_movehdup_ps(half)));
}

AVX2 static float exponentiate(float *out, const float *values, uint32_t count, float shift,
                               float scale)
{
    __m256d sums = _mm256_setzero_pd(); /* f32 would lose the long tail of a vocabulary */
    for (size_t i = 0; i < count; i += LANES) {
        __m256 x =
            _mm256_sub_ps(load_some(values + i, count - i, -INFINITY), _mm256_set1_ps(shift));
        __m256 y = exponential(_mm256_mul_ps(x, _mm256_set1_ps(scale)));
        store_some(out + i, count - i, y);
        __m128 pairs = _mm_add_ps(_mm256_castps256_ps128(y), _mm256_extractf128_ps(y, 1));
        sums = _mm256_add_pd(sums, _mm256_cvtps_pd(pairs));
    }
    return (float)(sums[0] + sums[1] + sums[2] + sums[3]);
}

/* With e = exp(-|g|), which cannot overflow, sigmoid(g) is (g < 0 ? e : 1) / (1 + e). */
AVX2 static void swiglu(float *out, const float *gate, const float *up, uint32_t count)
{
    const __m256 one = _mm256_set1_ps(1);
    for (size_t i = 0; i < count; i += LANES) {
        __m256 g = load_some(gate + i, count - i, 0);
        __m256 e = exponential(_mm256_or_ps(g, _mm256_set1_ps(-0.F)));
        __m256 sigmoid = _mm256_div_ps(_mm256_blendv_ps(one, e, g), _mm256_add_ps(one, e));
        store_some(out + i, count - i,
                   _mm256_mul_ps(_mm256_mul_ps(g, sigmoid), load_some(up + i, count - i, 0)));
    }
}

/* ---- Quantized weights */

#define PANEL_VECTORS (MATRIX_ROW_GROUP / LANES)

INLINE __m128i load_bytes(const uint8_t *bytes)
{
    return _mm_loadl_epi64((const void *)bytes);
}

/* The values of one vector of a column's codes; for FP8, a 256th of them. */
INLINE __m256 code_values(const uint8_t *column, size_t vector, enum quant_type kind)
{
    if (kind == QUANT_INT8)
        return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(load_bytes(column + vector * LANES)));
    if (kind == QUANT_FP8) {
        /* With a zero between its sign and its exponent, E4M3 is the top of an f16. */
        __m128i wide = _mm_slli_epi16(_mm_cvtepi8_epi16(load_bytes(column + vector * LANES)), 7);
        return _mm256_cvtph_ps(_mm_andnot_si128(_mm_set1_epi16(0x4000), wide));
    }
    __m256i pairs = _mm256_cvtepu8_epi32(load_bytes(column + vector % 2 * LANES));
    __m256i codes =
        vector < 2 ? _mm256_and_si256(pairs, _mm256_set1_epi32(15)) : _mm256_srli_epi32(pairs, 4);
    if (kind == QUANT_UINT4)
        return _mm256_cvtepi32_ps(codes);
    const float *table = kind == QUANT_NF4 ? nf4_values : fp4_values;
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(_mm256_loadu_ps(table), codes),
                            _mm256_permutevar8x32_ps(_mm256_loadu_ps(table + LANES), codes),
                            _mm256_castsi256_ps(_mm256_slli_epi32(codes, 28)));
}

INLINE void unpack_as(struct unpacking u, enum quant_type kind)
{
    __m256 scales[PANEL_VECTORS], zeros[PANEL_VECTORS];
    UNROLL
    for (size_t i = 0; i < PANEL_VECTORS; i++) {
        scales[i] = _mm256_loadu_ps(u.scales + i * LANES) * (kind == QUANT_FP8 ? 256.0F : 1.0F);
        zeros[i] = kind == QUANT_UINT4
                       ? _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(load_bytes(u.zeros + i * LANES)))
                       : _mm256_setzero_ps();
    }
    for (size_t column = 0; column < u.columns; column++) {
        const uint8_t *codes = u.codes + column * MATRIX_ROW_GROUP * code_bits(kind) / 8;
        _mm_prefetch(codes + SHORT_LEAD_BYTES, _MM_HINT_T0);
        UNROLL
        for (size_t i = 0; i < PANEL_VECTORS; i++)
            _mm256_storeu_ps(u.out + column * MATRIX_ROW_GROUP + i * LANES,
                             (code_values(codes, i, kind) - zeros[i]) * scales[i]);
    }
}

AVX2 static void unpack(const struct unpacking *unpacking)
{
    UNROLL
    for (enum quant_type kind = QUANT_INT8; kind <= QUANT_MXFP4; kind++)
        if (unpacking->kind == kind)
            unpack_as(*unpacking, kind);
}

const struct loops *loops_avx2(void)
{
    static const struct loops loops = {
        "AVX2", multiply, multiply_transposed, maximum, exponentiate, swiglu, unpack, NULL,
    };
    /* Not every compiler's __builtin_cpu_supports knows F16C. */
    unsigned a = 0, b = 0, features = 0, d = 0;
    __get_cpuid(1, &a, &b, &features, &d);
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && features & bit_F16C)
        return &loops;
    return NULL;
}

#else

const struct loops *loops_avx2(void)
{
    return NULL;
}

#endif
