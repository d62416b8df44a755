/* amx.c - a panel's GEMM with the bf16 dot products of AMX.
 *
 * They multiply pairs of bf16 values that are neighbours in depth, and add up in f32. So a slice of
 * the panel is put in pairs and a group of rows is rounded, into buffers that stay in the first
 * cache, and weights keep the one layout that every table reads. Slices start at fixed depths and
 * rows never mix, so the promise of loops.h holds.
 */
#include "kernels/cpu/loops/loops.h"

#if defined(__x86_64__)

#include <cpuid.h>
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "kernels/cpu/loops/blocking.h"
#include "kernels/cpu/weights.h"

#define BF16 __attribute__((target("avx512f,avx512bw,avx512bf16")))
#define AMX __attribute__((target("amx-tile,amx-bf16")))
#define INLINE BF16 __attribute__((always_inline)) static inline

#define LANES ((size_t)16) /* sums or pairs in a vector; also the rows of an AMX tile */
#define STEP (2 * LANES)   /* the depth that a vector or a tile spans */
#define SLICE_STEPS 6
#define SLICE_BYTES (SLICE_STEPS * STEP * PANEL_ROWS * 2)
#define TO_SECOND_CACHE 2
#define GROUP_ROWS 32

_Static_assert(PANEL_ROWS == 2 * LANES, "a panel is two vectors of sums wide");

/* Each array is a run of AMX tiles. The depth is padded with zeros to whole steps. */
struct slice {
    _Alignas(64) uint32_t w[SLICE_STEPS][2][LANES][LANES]; /* [step][half of panel][pair][column] */
    uint32_t x[SLICE_STEPS][GROUP_ROWS][LANES];            /* [step][row][pair] */
    float sums[GROUP_ROWS][PANEL_ROWS];
    const struct gemm *gemm;
    size_t first; /* the depth at which it starts */
    size_t steps;
    size_t rows;
};

/* sums = x w. It may work on rows beyond slice->rows, which hold anything. */
typedef void slice_gemm(struct slice *slice);

INLINE __m512i panel_line(const struct gemm *p, size_t k)
{
    if (k >= p->depth)
        return _mm512_setzero_si512();
    const uint16_t *line = (const uint16_t *)p->w + k * PANEL_ROWS;
    __builtin_prefetch((const char *)line + SLICE_BYTES, 0, TO_SECOND_CACHE);
    return _mm512_loadu_si512(line);
}

INLINE void pair_weights(struct slice *slice, const struct gemm *p, size_t first)
{
    /* Unpacking takes four values from each 128 bits, so deal them out in that order first. */
    const __m512i dealt = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7);
    for (size_t pair = 0; pair < slice->steps * LANES; pair++) {
        __m512i even = _mm512_permutexvar_epi64(dealt, panel_line(p, first + 2 * pair));
        __m512i odd = _mm512_permutexvar_epi64(dealt, panel_line(p, first + 2 * pair + 1));
        _mm512_store_si512(slice->w[pair / LANES][0][pair % LANES],
                           _mm512_unpacklo_epi16(even, odd));
        _mm512_store_si512(slice->w[pair / LANES][1][pair % LANES],
                           _mm512_unpackhi_epi16(even, odd));
    }
}

INLINE void round_rows(struct slice *slice, const struct gemm *p, size_t row, size_t first)
{
    for (size_t step = 0, rows = slice->rows; step < slice->steps; step++) {
        size_t k = first + step * STEP;
        uint32_t present = p->depth - k < STEP ? (1U << (p->depth - k)) - 1 : UINT32_MAX;
        for (size_t r = 0; r < rows; r++) {
            const float *x = p->x + (row + r) * p->x_stride + k;
            __m512 low = _mm512_maskz_loadu_ps((__mmask16)present, x);
            __m512 high = _mm512_maskz_loadu_ps((__mmask16)(present >> LANES), x + LANES);
            _mm512_store_si512(slice->x[step][r], (__m512i)_mm512_cvtne2ps_pbh(high, low));
        }
    }
}

BF16 static void multiply_slices(const struct gemm *gemm, slice_gemm *multiply, bool in_pairs)
{
    const struct gemm p = *gemm;
    struct slice slice; /* no initializer, which would clear the buffers */
    slice.gemm = gemm;
    for (size_t first = 0; first < p.depth; first += SLICE_STEPS * STEP) {
        slice.steps = smaller(SLICE_STEPS, divide_up(p.depth - first, STEP));
        slice.first = first;
        if (in_pairs)
            pair_weights(&slice, &p, first);
        for (size_t row = 0; row < p.rows; row += GROUP_ROWS) {
            slice.rows = smaller(GROUP_ROWS, p.rows - row);
            round_rows(&slice, &p, row, first);
            multiply(&slice);
            for (size_t r = 0; r < slice.rows; r++) {
                float *out = p.out + (row + r) * p.out_stride;
                for (size_t j = 0; j < PANEL_ROWS; j += LANES)
                    _mm512_storeu_ps(out + j,
                                     _mm512_loadu_ps(out + j) + _mm512_load_ps(&slice.sums[r][j]));
            }
        }
    }
}

#define TILE_LINE_BYTES 64
#define FEW_ROWS 4

/* Tiles 0 to 3 hold the sums, 4 and 5 the weights, and 6 and 7 the upper and lower rows of x. */
AMX static void dot_tiles(struct slice *slice)
{
    __asm__ volatile("" ::: "memory"); /* GCC doesn't know that loading a tile reads memory */
    bool tall = slice->rows > LANES;
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (size_t step = 0; step < slice->steps; step++) {
        _tile_loadd(4, slice->w[step][0], TILE_LINE_BYTES);
        _tile_loadd(6, slice->x[step][0], TILE_LINE_BYTES);
        _tile_dpbf16ps(0, 6, 4);
        _tile_loadd(5, slice->w[step][1], TILE_LINE_BYTES);
        _tile_dpbf16ps(1, 6, 5);
        if (tall) {
            _tile_loadd(7, slice->x[step][LANES], TILE_LINE_BYTES);
            _tile_dpbf16ps(2, 7, 4);
            _tile_dpbf16ps(3, 7, 5);
        }
    }
    _tile_stored(0, &slice->sums[0][0], sizeof slice->sums[0]);
    _tile_stored(1, &slice->sums[0][LANES], sizeof slice->sums[0]);
    if (tall) {
        _tile_stored(2, &slice->sums[LANES][0], sizeof slice->sums[0]);
        _tile_stored(3, &slice->sums[LANES][LANES], sizeof slice->sums[0]);
    }
}

/* The first or the second of each pair, as f32. */
INLINE __m512 widen_side(__m512i pairs, size_t side)
{
    return _mm512_castsi512_ps(side ? _mm512_and_si512(pairs, _mm512_set1_epi32(~0xffff))
                                    : _mm512_slli_epi32(pairs, 16));
}

/* Sum i is of row i / 2, and holds the panel's even columns or its odd ones. */
INLINE void imitate_step(const struct slice *slice, size_t step, size_t height, __m512 *sums)
{
    __m512 parts[2][2 * FEW_ROWS] = {0};
    for (size_t pair = 0; pair < LANES; pair++) {
        UNROLL
        for (size_t side = 0; side < 2; side++) {
            __m512i line = panel_line(slice->gemm, slice->first + step * STEP + 2 * pair + side);
            UNROLL
            for (size_t i = 0; i < 2 * height; i++) {
                __m512 x = widen_side(_mm512_set1_epi32((int)slice->x[step][i / 2][pair]), side);
                parts[side][i] = _mm512_fmadd_ps(x, widen_side(line, i % 2), parts[side][i]);
            }
        }
    }
    UNROLL
    for (size_t i = 0; i < 2 * height; i++)
        sums[i] += parts[0][i] + parts[1][i];
}

/* A few rows only wait for memory, and pairing the weights would hold them up. Plain FMA gives them
 * the bits that tiles would, subnormals aside, by adding in the order that Intel's manual gives for
 * TDPBF16PS: a step's even depths, its odd depths, those two together, and that to the sum. */
BF16 static void imitate_tiles(struct slice *slice)
{
    __m512 sums[2 * FEW_ROWS] = {0};
    for (size_t step = 0; step < slice->steps; step++) {
        UNROLL
        for (size_t constant = 1; constant <= FEW_ROWS; constant++)
            if (slice->rows == constant)
                imitate_step(slice, step, constant, sums);
    }
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(LANES / 2));
    for (size_t r = 0; r < slice->rows; r++) {
        __m512 even = sums[2 * r], odd = sums[2 * r + 1];
        _mm512_store_ps(&slice->sums[r][0], _mm512_permutex2var_ps(even, low, odd));
        _mm512_store_ps(&slice->sums[r][LANES], _mm512_permutex2var_ps(even, high, odd));
    }
}

AMX static void multiply_with_tiles(const struct gemm *gemm)
{
    static const struct {
        _Alignas(64) uint8_t palette;
        uint8_t reserved[15];
        uint16_t line_bytes[16];
        uint8_t lines[16];
    } full_tiles = {
        .palette = 1,
        .line_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
        .lines = {16, 16, 16, 16, 16, 16, 16, 16},
    };
    if (gemm->rows <= FEW_ROWS) {
        multiply_slices(gemm, imitate_tiles, false);
        return;
    }
    _tile_loadconfig(&full_tiles);
    multiply_slices(gemm, dot_tiles, true);
    _tile_release(); /* or the system saves 8 KiB of tiles whenever the thread sleeps */
}

/* Linux lets a process use tiles once it has asked. Older headers lack these numbers. */
static bool may_use_tiles(void)
{
    const unsigned amx_bf16 = 1U << 22, amx_tile = 1U << 24;
    const long request_permission = 0x1023, tile_data = 18;
    unsigned a = 0, b = 0, c = 0, features = 0;
    __get_cpuid_count(7, 0, &a, &b, &c, &features);
    return features & amx_bf16 && features & amx_tile &&
           syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
}

const struct loops *loops_amx(void)
{
    static struct loops loops;
    if (!loops.name && loops_avx512() && __builtin_cpu_supports("avx512bf16") && may_use_tiles()) {
        loops = *loops_avx512();
        loops.name = "AMX";
        loops.multiply_rounded = multiply_with_tiles;
    }
    return loops.name ? &loops : NULL;
}

#else

const struct loops *loops_amx(void)
{
    return NULL;
}

#endif
