/* What the CPU back end refuses, and addresses too large for 32 bits. */
#include "tests/unit/unit.h"

#include <stdlib.h>

#include "kernels/cpu/device.h"
#include "kernels/cpu/project.h"

#define PAGE_BYTES 4096

static const struct device_config config = {
    .shape = {1, 8, 8, 1, 1, 8, .vocab = 8},
    .page = {.dtype = DTYPE_F32, .tokens = 1, .bytes = PAGE_BYTES},
    .limits = {.rows = 1, .sequences = 1, .terms = 1, .outputs = 1, .bands = 1, .vocab = 64},
};

static struct device *open_device(uint64_t weight_bytes)
{
    struct device *device = device_open(&config, weight_bytes);
    assert_non_null(device);
    return device;
}

static void test_the_instruction_set_can_be_forced_but_not_misspelt(void **state)
{
    (void)state;
    struct device_info info;
    uint32_t count = 0;
    setenv("LORAD_CPU_ISA", "portable", 1);
    assert_true(device_list(&info, 1, &count));
    assert_int_equal(count, 1);
    assert_string_equal(info.name, "portable");

    setenv("LORAD_CPU_ISA", "portible", 1);
    assert_null(device_open(&config, 0));
    assert_contains(device_failure(), "LORAD_CPU_ISA is \"portible\"");
    unsetenv("LORAD_CPU_ISA");
}

static void test_weights_beyond_the_plan_are_a_failure_that_sticks(void **state)
{
    (void)state;
    const float row[8] = {0};
    struct device *device = open_device(matrix_bytes(8, 8, DTYPE_F32));
    struct matrix fits = device_matrix_new(device, 8, 8);
    assert_true(device_matrix_write(device, &fits, 7, 1, row, DTYPE_F32));
    assert_false(device_matrix_write(device, &fits, 8, 1, row, DTYPE_F32));
    assert_true(device_warm_up(device, NULL, NULL));

    struct matrix extra = device_matrix_new(device, 8, 8);
    assert_false(device_matrix_write(device, &extra, 0, 1, row, DTYPE_F32));
    assert_false(device_warm_up(device, NULL, NULL));
    assert_contains(device_failure(), "weights need more memory");
    device_close(device);
}

static void test_copies_stay_inside_the_host_cache_and_the_pool(void **state)
{
    (void)state;
    static char host[2][PAGE_BYTES] = {"first", "second"}, page[PAGE_BYTES];
    struct device *device = open_device(0);
    uint32_t pages = 3;
    assert_true(device_pool_new(device, 0, &pages));
    device_set_host_cache(device, host, sizeof host);

    assert_false(device_copy(device, &(struct page_run){1, 0, 2}, 1));
    assert_false(device_copy(device, &(struct page_run){0, 2, 2}, 1));
    assert_false(device_copy(device, &(struct page_run){0, UINT32_MAX, 2}, 1));
    assert_contains(device_failure(), "out of bounds");
    assert_true(device_copy(device, &(struct page_run){0, 1, 2}, 1));
    assert_true(device_page_read(device, 2, page));
    assert_string_equal(page, "second");
    assert_false(device_page_read(device, 3, page));
    device_close(device);
}

static void must_not_run(struct device *device, const void *model)
{
    (void)device;
    (void)model;
    fail_msg("the forward pass ran");
}

static void test_a_step_beyond_the_band_limit_fails_without_running(void **state)
{
    (void)state;
    const struct step step = {
        .counts = &(struct step_counts){.rows = 1, .sequences = 1, .segments = 1, .terms = 1},
        .sequences = &(struct step_sequence){.rows = 1},
        .segments = &(struct step_segment){.rows = 1, .terms = 1},
        .terms = &(struct step_term){.rank = TILE_ROWS + 1},
        .page_ids = (uint32_t[]){0},
    };
    struct device *device = open_device(0);
    device_forward(device, &step, must_not_run, NULL);
    assert_false(device_sample(device, &step));
    assert_contains(device_failure(), "more adapter ranks");
    device_close(device);
}

/* Rows 12,288 wide pass 2^30 values, or 4 GiB, at row 87,382. Only the rows used are touched. */
static void test_a_projection_writes_rows_beyond_four_gibibytes(void **state)
{
    (void)state;
    struct device_config wide = config;
    wide.shape.intermediate = 6144;
    wide.limits.rows = 87383;
    struct device *device = device_open(&wide, matrix_bytes(1, 1, DTYPE_F32));
    assert_non_null(device);
    struct projection triple = {.weight = device_matrix_new(device, 1, 1)};
    assert_true(device_matrix_write(device, &triple.weight, 0, 1, &(float){3}, DTYPE_F32));

    const float input[2] = {5, 7};
    size_t stride = cpu_projected_stride(&wide) * (wide.limits.rows - 1);
    project(&(struct projecting){device, &triple, &(struct cpu_batch){.rows = 2}, input,
                                 device->work.projected, stride, .widths = {1}});
    assert_true(device->work.projected[0] == 15 && device->work.projected[stride] == 21);
    device_close(device);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_instruction_set_can_be_forced_but_not_misspelt),
        cmocka_unit_test(test_weights_beyond_the_plan_are_a_failure_that_sticks),
        cmocka_unit_test(test_copies_stay_inside_the_host_cache_and_the_pool),
        cmocka_unit_test(test_a_step_beyond_the_band_limit_fails_without_running),
        cmocka_unit_test(test_a_projection_writes_rows_beyond_four_gibibytes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
