/* The confidence intervals of `loractl eval`. test_eval.py compares more with statsmodels. */
#include "tests/unit/unit.h"

#include <math.h>

#include "base/memory.h"
#include "tui/eval/statistics.h"

/* One row changes by `rows` and the others by 0, so the mean and its standard error are 1. */
static void test_an_interval_reaches_as_far_as_scipys_t_quantile(void **state)
{
    (void)state;
    static const struct {
        int rows;
        double quantile; /* scipy.stats.t.ppf(0.975, rows - 1) */
    } cases[] = {
        {2, 12.706204736174694},  {3, 4.302652729749462},     {10, 2.262157162798205},
        {31, 2.0422724563012378}, {1001, 1.9623390808264083}, {1000000, 1.9599663568164791},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct paired_losses pairs = {0};
        for (int row = 0; row < cases[i].rows; row++)
            paired_losses_add(&pairs, row ? 0 : cases[i].rows, 1);
        struct interval interval = paired_losses_interval(&pairs);
        assert_true(fabs(interval.high - 1 - cases[i].quantile) < 1e-7);
        assert_true(fabs(1 - interval.low - cases[i].quantile) < 1e-7);
    }
}

/* The exact probability that the interval holds the true difference. */
static double coverage(int rows, double gain, double loss)
{
    double covered = 0;
    for (int gained = 0; gained <= rows; gained++)
        for (int lost = 0; gained + lost <= rows; lost++) {
            int same = rows - gained - lost;
            struct interval interval = paired_accuracy_interval(rows, gained, lost);
            if (interval.low <= gain - loss && gain - loss <= interval.high)
                covered += tgamma(rows + 1) / tgamma(gained + 1) / tgamma(lost + 1) /
                           tgamma(same + 1) * pow(gain, gained) * pow(loss, lost) *
                           pow(1 - gain - loss, same);
        }
    return covered;
}

/* Counts are discrete, so no interval has just 95% everywhere. */
static void test_an_interval_of_accuracy_holds_the_truth_about_95_times_in_100(void **state)
{
    (void)state;
    static const double rates[] = {0.001, 0.02, 0.1, 0.25, 0.45};
    for (int rows = 10; rows <= 160; rows *= 4)
        for (size_t gain = 0; gain < COUNT_OF(rates); gain++)
            for (size_t loss = 0; loss < COUNT_OF(rates); loss++)
                assert_true(coverage(rows, rates[gain], rates[loss]) > 0.93);
    assert_true(coverage(160, 0.25, 0.1) < 0.96);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_an_interval_reaches_as_far_as_scipys_t_quantile),
        cmocka_unit_test(test_an_interval_of_accuracy_holds_the_truth_about_95_times_in_100),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
