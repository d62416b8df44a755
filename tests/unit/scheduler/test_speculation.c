/* What is drafted, and when. The rig and the simulation check that drafts change no output. */
#include "tests/unit/unit.h"

#include "base/memory.h"
#include "engine/scheduler/drafter.h"
#include "tests/unit/scheduler/rig.h"

#define POOL_PAGES 400
#define DRAFT_TOKENS 4

/* Returns the draft that follows the text, a token being a letter. */
static const char *draft_after(struct drafter *drafter, const char *text, uint32_t room)
{
    static char letters[RIG_CONTEXT];
    uint32_t tokens[RIG_CONTEXT] = {0}, count = strlen(text);
    for (uint32_t i = 0; i < count; i++)
        tokens[i] = (unsigned char)text[i];
    if (!drafter->most_tokens) {
        struct request request = {.prompt = tokens, .prompt_count = 1, .max_tokens = RIG_CONTEXT};
        drafter_init(drafter, &request, DRAFT_TOKENS);
    }
    uint32_t drafted = drafter_guess(drafter, tokens, count, room);
    for (uint32_t i = 0; i < drafted; i++)
        letters[i] = (char)tokens[count + i];
    letters[drafted] = '\0';
    return letters;
}

static void test_a_draft_follows_the_longest_match_and_is_no_longer_than_it(void **state)
{
    (void)state;
    static const struct {
        const char *text;
        uint32_t room;
        const char *draft;
    } cases[] = {
        {"aa", 9, ""},
        {"abcdef-b", 9, ""},
        {"abcdef-ab", 9, "cd"},
        {"ab12 ab34-ab", 9, "34"},
        {"xab123 ab456-xab", 9, "123"},
        {"abcdef123456-abcdef", 9, "1234"},
        {"abcdef123456-abcdef", 1, "1"},
        {"ababab", 9, "abab"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct drafter drafter = {0};
        assert_string_equal(draft_after(&drafter, cases[i].text, cases[i].room), cases[i].draft);
        drafter_destroy(&drafter);
    }
}

static void test_drafting_rests_after_misses_until_one_holds(void **state)
{
    (void)state;
    struct drafter drafter = {0};
    for (int misses = 0; misses < 3; misses++) {
        assert_string_equal(draft_after(&drafter, "aaaa", 1), "a");
        drafter_learn(&drafter, 0, 4);
    }
    assert_string_equal(draft_after(&drafter, "aaaaa", 1), "");
    assert_string_equal(draft_after(&drafter, "aaaaaa", 1), "a");
    drafter_learn(&drafter, 1, 6);
    drafter_learn(&drafter, 0, 6);
    assert_string_equal(draft_after(&drafter, "aaaaaa", 1), "a");
    drafter_destroy(&drafter);
}

/* Runs `count` requests with the constraints of `like` together, to their ends. */
static struct engine_totals run_cycling(uint32_t count, uint32_t draft_rows, struct request like)
{
    struct scheduler_config config = rig_config();
    config.draft_rows = draft_rows;
    struct rig *rig = rig_new(config, POOL_PAGES);
    rig->draft_tokens = DRAFT_TOKENS;
    struct rig_call calls[8];
    for (uint32_t i = 0; i < count; i++) {
        struct request request = rig_request(rig, &calls[i], RIG_BASE, i, 1, 100);
        request.sampling.seed |= RIG_CYCLING;
        request.allowed_tokens = like.allowed_tokens;
        request.allowed_count = like.allowed_count;
        assert_true(rig_submit(rig, &calls[i], request));
    }
    for (uint32_t i = 0; i < count; i++)
        rig_run_until(rig, &calls[i].ended);
    struct engine_totals totals = rig->scheduler.totals;
    rig_free(rig);
    return totals;
}

static void test_each_accepted_token_saves_a_step(void **state)
{
    (void)state;
    struct engine_totals totals = run_cycling(1, 16, (struct request){0});
    assert_in_range(totals.accepted_tokens, 20, totals.drafted_tokens - 1);
    assert_int_equal(totals.steps + totals.accepted_tokens, 100);
    assert_int_equal(totals.max_step_tokens, 1 + DRAFT_TOKENS);
}

static void test_drafts_only_fill_up_a_small_step(void **state)
{
    (void)state;
    assert_int_equal(run_cycling(4, 6, (struct request){0}).max_step_tokens, 6);
    assert_int_equal(run_cycling(6, 6, (struct request){0}).drafted_tokens, 0);
}

static void test_a_masked_request_drafts_nothing(void **state)
{
    (void)state;
    struct request masked = {.allowed_tokens = (uint32_t[]){0, 1, 2, 3, 4}, .allowed_count = 5};
    assert_int_equal(run_cycling(1, 16, masked).drafted_tokens, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_draft_follows_the_longest_match_and_is_no_longer_than_it),
        cmocka_unit_test(test_drafting_rests_after_misses_until_one_holds),
        cmocka_unit_test(test_each_accepted_token_saves_a_step),
        cmocka_unit_test(test_drafts_only_fill_up_a_small_step),
        cmocka_unit_test(test_a_masked_request_drafts_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
