/* What windows and recurrent states cost and share. The rig checks every token meanwhile. */
#include "tests/unit/unit.h"

#include "base/memory.h"
#include "tests/unit/scheduler/rig.h"

#define WINDOW 8
#define WINDOW_PAGES 2
#define STATE_PAGES 3

static const struct cache_shape windowed = {RIG_PAGE_TOKENS, {1, WINDOW_PAGES, 0}, WINDOW};
static const struct cache_shape recurrent = {RIG_PAGE_TOKENS, {1, 0, STATE_PAGES}, 0};
static const struct cache_shape *const shapes[] = {&windowed, &recurrent};

static struct rig *open_rig(const struct cache_shape *shape, uint32_t pool_pages)
{
    struct scheduler_config config = rig_config();
    config.cache = *shape;
    config.limits.rows = 16;
    return rig_new(config, pool_pages);
}

/* The first `shared` tokens are the same in every prompt, and the rest in those of one `text`. */
static void send(struct rig *rig, struct rig_call *call, uint32_t shared, uint64_t text,
                 uint32_t prompt_count, uint32_t max_tokens)
{
    struct rig_call common;
    rig_request(rig, &common, RIG_BASE, 0, shared, 1);
    struct request request = rig_request(rig, call, RIG_BASE, text, prompt_count, max_tokens);
    memcpy(call->prompt, common.prompt, shared * sizeof *call->prompt);
    assert_true(rig_submit(rig, call, request));
}

static uint32_t cached_tokens_of(struct rig *rig, uint32_t shared, uint64_t text,
                                 uint32_t prompt_count)
{
    struct rig_call call;
    send(rig, &call, shared, text, prompt_count, 2);
    rig_run_until(rig, &call.ended);
    return call.end.cached_tokens;
}

static void test_a_window_takes_the_same_pages_however_long_the_sequence(void **state)
{
    (void)state;
    struct rig *rig = open_rig(&windowed, 32 + 7 * WINDOW_PAGES);
    struct rig_call call;
    rig_send(rig, &call, RIG_BASE, 90, 38);
    while (!call.ended) {
        rig_step(rig);
        uint32_t blocks = rig->scheduler.cache.held_pages[CACHE_WINDOW] / WINDOW_PAGES;
        assert_true(blocks <= (call.generated ? 3 : 7));
    }
    assert_int_equal(call.generated, 38);
    assert_int_equal(call.end.preemptions, 0);
    rig_free(rig);
}

static void test_the_next_turn_resumes_at_the_end_of_the_reply(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        struct rig *rig = open_rig(shapes[i], 200);
        struct rig_call first, next;
        struct request request = rig_request(rig, &next, RIG_BASE, 2, 90, 2);
        send(rig, &first, 0, 1, 41, 40);
        while (first.generated < 30)
            rig_step(rig);
        memcpy(next.prompt, scheduler_find(&rig->scheduler, first.ticket)->tokens,
               71 * sizeof *next.prompt);
        rig_cancel(rig, &first);     /* as a stop string does */
        if (shapes[i] == &recurrent) /* a guess, the prompt's, and only the reply's last */
            assert_int_equal(rig->scheduler.cache.cached_pages[CACHE_STATE], 3 * STATE_PAGES);
        assert_true(rig_submit(rig, &next, request));
        rig_run_until(rig, &next.ended);
        assert_int_equal(next.end.cached_tokens, 68);
        rig_free(rig);
    }
}

static void test_a_turn_that_drops_the_reply_and_the_last_of_the_prompt_resumes_too(void **state)
{
    (void)state;
    struct rig *rig = open_rig(&recurrent, 200);
    assert_int_equal(cached_tokens_of(rig, 61, 1, 61), 0);
    assert_int_equal(cached_tokens_of(rig, 57, 2, 90), 52);
    rig_free(rig);
}

static void test_a_state_is_saved_where_prompts_have_parted(void **state)
{
    (void)state;
    struct rig *rig = open_rig(&recurrent, 200);
    assert_int_equal(cached_tokens_of(rig, 42, 1, 90), 0);
    assert_int_equal(cached_tokens_of(rig, 42, 2, 90), 0);
    assert_int_equal(cached_tokens_of(rig, 42, 3, 90), 40);
    assert_int_equal(rig->scheduler.cache.cached_pages[CACHE_FULL], 10 + 3 * 12);
    rig_free(rig);
}

static void test_the_second_prompt_resumes_at_a_guess_before_the_parting(void **state)
{
    (void)state;
    const uint32_t shared[] = {102, 90}, cached[] = {100, 76};
    for (size_t i = 0; i < COUNT_OF(shared); i++) {
        struct rig *rig = open_rig(&recurrent, 200);
        assert_int_equal(cached_tokens_of(rig, shared[i], 1, 118), 0);
        assert_int_equal(cached_tokens_of(rig, shared[i], 2, 118), cached[i]);
        rig_free(rig);
    }
}

/* The prompt between the two leaves no room for the guesses. */
static void test_the_second_chat_resumes_after_the_system_prompt_in_a_full_pool(void **state)
{
    (void)state;
    static const uint32_t end_token = RIG_VOCAB - 1;
    struct rig *rig = open_rig(&recurrent, 62);
    struct rig_call calls[2];
    for (size_t c = 0; c < COUNT_OF(calls); c++) {
        struct request request = rig_request(rig, &calls[c], RIG_BASE, 1, 90, 1);
        for (uint32_t i = 0; i < 90; i++)
            calls[c].prompt[i] = i < 42 ? i : i == 42 ? end_token : (uint32_t)c;
        request.stop_tokens = &end_token;
        request.stop_count = 1;
        assert_true(rig_submit(rig, &calls[c], request));
        rig_run_until(rig, &calls[c].ended);
        cached_tokens_of(rig, 0, 100 + c, 90);
    }
    assert_int_equal(calls[1].end.cached_tokens, 40);
    rig_free(rig);
}

/* Any two of these prompts pass more windowed KV than the pool holds. */
static void test_windows_that_went_by_do_not_evict_a_shared_prefix(void **state)
{
    (void)state;
    struct rig *rig = open_rig(&windowed, 100);
    for (uint64_t text = 1; text < 8; text++) {
        uint32_t cached = cached_tokens_of(rig, 30, text, 120);
        assert_true(text < 3 || cached == 28);
        cached_tokens_of(rig, 0, 100 + text, 120);
    }
    rig_free(rig);
}

static void test_requests_that_arrive_together_share_what_they_have_in_common(void **state)
{
    (void)state;
    for (size_t i = 0; i < 2 * COUNT_OF(shapes); i++) {
        uint32_t shared = i % 2 ? 100 : 80; /* a request's choices, or one system prompt */
        struct rig *rig = open_rig(shapes[i / 2], 400);
        struct rig_call calls[6];
        for (size_t c = 0; c < COUNT_OF(calls); c++)
            send(rig, &calls[c], shared, 1 + c, 100, 1);
        for (size_t c = 0; c < COUNT_OF(calls); c++)
            rig_run_until(rig, &calls[c].ended);
        assert_true(rig->rows_run <= 100 + 5 * (100 - shared + 3 * RIG_PAGE_TOKENS));
        rig_free(rig);
    }
}

static void test_a_state_gains_as_many_steps_by_drafts_as_kv_does(void **state)
{
    (void)state;
    struct engine_totals totals[COUNT_OF(shapes)];
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        struct rig *rig = open_rig(shapes[i], 200);
        rig->draft_tokens = 6;
        struct rig_call call;
        struct request request = rig_request(rig, &call, RIG_BASE, 1, 10, 110);
        request.sampling.seed |= RIG_CYCLING;
        assert_true(rig_submit(rig, &call, request));
        rig_run_until(rig, &call.ended);
        totals[i] = rig->scheduler.totals;
        rig_free(rig);
    }
    assert_in_range(totals[1].accepted_tokens, 20, totals[1].drafted_tokens - 1);
    assert_int_equal(totals[1].steps, totals[0].steps);
}

static void test_a_late_mask_costs_a_state_one_row(void **state)
{
    (void)state;
    struct rig *rig = open_rig(&recurrent, 15 + 3 * STATE_PAGES);
    struct rig_call call;
    struct request request = rig_request(rig, &call, RIG_BASE, 1, 21, 40);
    rig_constrain(&request, &call);
    assert_true(rig_submit(rig, &call, request));
    rig_run_until(rig, &call.ended);
    assert_true(call.late_masks > 0);
    assert_int_equal(rig->rows_run, 60 + call.late_masks);
    rig_free(rig);
}

static void test_a_request_is_refused_if_its_states_leave_too_little_for_kv(void **state)
{
    (void)state;
    struct rig *rig = open_rig(&recurrent, 15 + 3 * STATE_PAGES);
    struct rig_call call;
    assert_false(rig_submit(rig, &call, rig_request(rig, &call, RIG_BASE, 1, 22, 40)));
    assert_contains(call.refusal.message, "the pool holds 60;");
    rig_free(rig);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_window_takes_the_same_pages_however_long_the_sequence),
        cmocka_unit_test(test_the_next_turn_resumes_at_the_end_of_the_reply),
        cmocka_unit_test(test_a_turn_that_drops_the_reply_and_the_last_of_the_prompt_resumes_too),
        cmocka_unit_test(test_a_state_is_saved_where_prompts_have_parted),
        cmocka_unit_test(test_the_second_prompt_resumes_at_a_guess_before_the_parting),
        cmocka_unit_test(test_the_second_chat_resumes_after_the_system_prompt_in_a_full_pool),
        cmocka_unit_test(test_windows_that_went_by_do_not_evict_a_shared_prefix),
        cmocka_unit_test(test_requests_that_arrive_together_share_what_they_have_in_common),
        cmocka_unit_test(test_a_state_gains_as_many_steps_by_drafts_as_kv_does),
        cmocka_unit_test(test_a_late_mask_costs_a_state_one_row),
        cmocka_unit_test(test_a_request_is_refused_if_its_states_leave_too_little_for_kv),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
