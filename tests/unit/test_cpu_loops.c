/* The bf16 dot products, far more closely than a tolerance for bf16 could judge them. */
#include "tests/unit/unit.h"

#include "kernels/cpu/weights.h"
#include "kernels/random.h"

#define ROWS ((size_t)50)
#define DEPTH ((size_t)421)

/* Weights are -1, 0 or 1, and x in bf16 is a small multiple of 1/128, so that any order of adding
 * gives the same bits. */
static void check_rounded_gemm(const struct loops *loops)
{
    if (!loops) {
        skip();
        return;
    }
    static float x[ROWS * DEPTH], rounded[ROWS * DEPTH];
    static uint16_t halves[ROWS * DEPTH], w[DEPTH * PANEL_ROWS];
    for (size_t i = 0; i < ROWS * DEPTH; i++)
        x[i] = 2 + random_signed(1, i);
    dtype_convert(halves, DTYPE_BF16, x, DTYPE_F32, ROWS * DEPTH);
    dtype_convert(rounded, DTYPE_F32, halves, DTYPE_BF16, ROWS * DEPTH);
    for (size_t i = 0; i < DEPTH * PANEL_ROWS; i++)
        dtype_convert(&w[i], DTYPE_BF16, &(float){(float)(random_bits(2, i) % 3) - 1}, DTYPE_F32,
                      1);

    static const uint32_t depths[] = {1, 15, 17, 32, 33, 192, 193, DEPTH};
    for (uint32_t rows = 1; rows <= ROWS; rows++) {
        for (size_t i = 0; i < sizeof depths / sizeof *depths; i++) {
            float actual[ROWS * PANEL_ROWS], expected[ROWS * PANEL_ROWS];
            for (size_t j = 0; j < ROWS * PANEL_ROWS; j++)
                actual[j] = expected[j] = (float)j;
            struct gemm p = {actual,     PANEL_ROWS, x,    DEPTH,     w,
                             PANEL_ROWS, DTYPE_BF16, rows, depths[i], PANEL_ROWS};
            loops->multiply_rounded(&p);
            p.out = expected;
            p.x = rounded;
            loops_portable()->multiply(&p);
            assert_memory_equal(actual, expected, sizeof actual);
        }
    }
}

static void test_amx_only_rounds_its_input(void **state)
{
    (void)state;
    check_rounded_gemm(loops_amx());
}

int main(void)
{
    const struct CMUnitTest tests[] = {

        cmocka_unit_test(test_amx_only_rounds_its_input),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
