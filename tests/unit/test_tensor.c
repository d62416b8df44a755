#include "tests/unit/unit.h"

#include <math.h>

#include "formats/tensors/tensor.h"

/* The scans look at words, so each value is tried at every place of an unaligned, ragged array. */
#define LENGTH 7

static void test_scans_judge_every_16_bit_value_as_its_float(void **state)
{
    (void)state;
    for (enum dtype dtype = DTYPE_F16; dtype <= DTYPE_BF16; dtype++) {
        for (uint32_t bits = 0; bits <= UINT16_MAX; bits++) {
            uint16_t half = (uint16_t)bits;
            float value = 0;
            dtype_convert(&value, DTYPE_F32, &half, dtype, 1);
            for (size_t at = 0; at < LENGTH; at++) {
                char bytes[1 + LENGTH * sizeof half] = {0};
                memcpy(bytes + 1 + at * sizeof half, &half, sizeof half);
                assert_true(values_are_finite(bytes + 1, dtype, LENGTH) == (bool)isfinite(value));
                assert_true(values_are_zero(bytes + 1, dtype, LENGTH) == (value == 0));
            }
        }
    }
}

static void test_scans_judge_floats_at_the_edges(void **state)
{
    (void)state;
    const float edges[] = {-0.0F, 0x1p-149F, -0x1.fffffep127F, INFINITY, -INFINITY, NAN};
    for (size_t i = 0; i < sizeof edges / sizeof *edges; i++) {
        for (size_t at = 0; at < LENGTH; at++) {
            float values[LENGTH] = {0};
            values[at] = edges[i];
            assert_true(values_are_finite(values, DTYPE_F32, LENGTH) == (bool)isfinite(edges[i]));
            assert_true(values_are_zero(values, DTYPE_F32, LENGTH) == (edges[i] == 0));
        }
    }
}

static void test_a_read_gives_just_the_elements_asked_for(void **state)
{
    (void)state;
    float numbers[64];
    char stored[1 + sizeof numbers];
    for (size_t i = 0; i < 64; i++)
        numbers[i] = (float)i - 20;
    for (enum dtype dtype = DTYPE_F32; dtype <= DTYPE_BF16; dtype++) {
        struct tensor tensor = {.data = stored + 1, .dtype = dtype};
        dtype_convert(stored + 1, dtype, numbers, DTYPE_F32, 64);
        for (size_t count = 0; count <= 61; count++) {
            float out[64];
            out[count] = 99;
            tensor_read(&tensor, 3, count, out);
            assert_memory_equal(out, numbers + 3, count * sizeof *out);
            assert_true(out[count] == 99);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_scans_judge_every_16_bit_value_as_its_float),
        cmocka_unit_test(test_scans_judge_floats_at_the_edges),
        cmocka_unit_test(test_a_read_gives_just_the_elements_asked_for),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
