/* avx512.c - out += x w with AVX-512, in f32, built like its namesake in avx2.c.
 *
 * The AVX2 table takes the columns that fill no pair of vectors, and supplies the other entries.
 * The dot products of multiply_transposed are too short to gain from wider vectors.
 */
#include "kernels/cpu/loops/loops.h"

#if defined(__x86_64__)

#include <immintrin.h>

#include "kernels/cpu/loops/blocking.h"

#define AVX512 __attribute__((target("avx512f,avx512bw")))
#define INLINE AVX512 __attribute__((always_inline)) static inline

#define LANES ((size_t)16)
#define MAX_HEIGHT 8

static const struct loops *narrower;

INLINE __m512 widen(const struct gemm *p, size_t index, enum dtype dtype)
{
    if (dtype == DTYPE_F32)
        return _mm512_loadu_ps((const float *)p->w + index);
    __m256i halves = _mm256_loadu_si256((const void *)((const uint16_t *)p->w + index));
    if (dtype == DTYPE_F16)
        return _mm512_cvtph_ps(halves);

    /* Value i goes to the top of lane i, and the mask clears the bottom. */
    __m512i to_top = _mm512_slli_epi32(
        _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15), 16);
    return _mm512_castsi512_ps(
        _mm512_maskz_permutexvar_epi16(0xaaaaaaaa, to_top, _mm512_castsi256_si512(halves)));
}

INLINE void multiply_block(const struct gemm *p, size_t row, size_t column, size_t height,
                           size_t vectors, enum dtype dtype, struct lookahead *ahead)
{
    float *out = p->out + row * p->out_stride + column;
    __m512 sums[2 * MAX_HEIGHT];
    UNROLL
    for (size_t i = 0; i < height * vectors; i++)
        sums[i] = _mm512_loadu_ps(out + i / vectors * p->out_stride + i % vectors * LANES);
    for (size_t k = 0; k < p->depth; k++) {
        UNROLL
        for (size_t turn = 0; turn < vectors * LANES; turn += TURN_VALUES)
            look_ahead(ahead);
        UNROLL
        for (size_t i = 0; i < height * vectors; i++) {
            __m512 x = _mm512_set1_ps(p->x[(row + i / vectors) * p->x_stride + k]);
            __m512 w = widen(p, k * p->w_stride + column + i % vectors * LANES, dtype);
            sums[i] = _mm512_fmadd_ps(x, w, sums[i]);
        }
    }
    UNROLL
    for (size_t i = 0; i < height * vectors; i++)
        _mm512_storeu_ps(out + i / vectors * p->out_stride + i % vectors * LANES, sums[i]);
}

INLINE void multiply_as(const struct gemm *p, enum dtype dtype)
{
    struct lookahead ahead = start_lookahead(p, (p->rows + MAX_HEIGHT - 1) / MAX_HEIGHT, dtype);
    for (size_t row = 0, height = 0; row < p->rows; row += height) {
        height = block_height(p->rows - row, MAX_HEIGHT);
        UNROLL
        for (size_t constant = 1; constant <= MAX_HEIGHT; constant++) {
            if (height != constant)
                continue;
            size_t column = 0;
            for (; constant <= MAX_HEIGHT / 2 && column + 4 * LANES <= p->width;
                 column += 4 * LANES)
                multiply_block(p, row, column, constant, 4, dtype, &ahead);
            for (; column < p->width; column += 2 * LANES)
                multiply_block(p, row, column, constant, 2, dtype, &ahead);
        }
    }
}

AVX512 static void multiply(const struct gemm *gemm)
{
    struct gemm p = *gemm; /* a copy, which stores to `out` cannot alias */
    p.width -= p.width % (2 * LANES);
    if (p.dtype == DTYPE_BF16)
        multiply_as(&p, DTYPE_BF16);
    else if (p.dtype == DTYPE_F16)
        multiply_as(&p, DTYPE_F16);
    else
        multiply_as(&p, DTYPE_F32);

    if (p.width < gemm->width) {
        struct gemm edge = *gemm;
        edge.out += p.width;
        edge.w = (const char *)p.w + (size_t)p.width * dtype_bytes(p.dtype);
        edge.width -= p.width;
        narrower->multiply(&edge);
    }
}

const struct loops *loops_avx512(void)
{
    static struct loops loops;
    if (!narrower && loops_avx2() && __builtin_cpu_supports("avx512f") &&
        __builtin_cpu_supports("avx512bw")) {
        narrower = loops_avx2();
        loops = *narrower;
        loops.name = "AVX-512";
        loops.multiply = multiply;
    }
    return narrower ? &loops : NULL;
}

#else

const struct loops *loops_avx512(void)
{
    return NULL;
}

#endif
