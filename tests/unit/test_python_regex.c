#include "tests/unit/unit.h"

#include "formats/peft/python_regex.h"

#define BUDGET 100000

/* How many times a budget pays for the match. */
static int affordable_matches(const char *pattern)
{
    struct error err;
    struct python_regex *regex = python_regex_compile(pattern, &err);
    assert_non_null(regex);
    int64_t steps_left = BUDGET;
    int count = 0;
    bool matched = false;
    while (count < BUDGET && python_regex_match(regex, "model.layers.31.self_attn.q_proj",
                                                &steps_left, &matched, &err)) {
        assert_true(matched);
        count++;
    }
    assert_contains(err.message, "too many steps in all");
    python_regex_free(regex);
    return count;
}

static void test_matches_share_a_budget_by_their_work(void **state)
{
    (void)state;
    assert_in_range(affordable_matches("(.*\\.)?(layers.31.self_attn.q_proj)"), 500, BUDGET - 1);
    assert_in_range(affordable_matches(".*.*.*\\d\\d\\d|.*"), 1, 20);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_matches_share_a_budget_by_their_work),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
