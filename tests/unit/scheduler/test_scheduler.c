#include "tests/unit/unit.h"

#include <math.h>

#include "base/memory.h"
#include "engine/scheduler/admission.h"
#include "tests/unit/scheduler/rig.h"

#define POOL_PAGES 200

static struct rig *rig_with_seats(uint32_t seats, uint32_t max_waiting)
{
    struct scheduler_config config = rig_config();
    config.limits.sequences = seats;
    config.max_waiting = max_waiting;
    return rig_new(config, POOL_PAGES);
}

static uint32_t cached_tokens_of(struct rig *rig, struct rig_call *call, struct request request)
{
    assert_true(rig_submit(rig, call, request));
    rig_run_until(rig, &call->ended);
    assert_int_equal(call->end.reason, END_LENGTH);
    return call->end.cached_tokens;
}

static void test_sequences_of_one_adapter_form_one_segment(void **state)
{
    (void)state;
    struct rig *rig = rig_new(rig_config(), POOL_PAGES);
    const int versions[] = {0, RIG_BASE, 1, 0, 1, 0};
    struct rig_call calls[COUNT_OF(versions)];
    for (size_t i = 0; i < COUNT_OF(calls); i++)
        rig_send(rig, &calls[i], versions[i], 3, 9);
    for (int i = 0; i < 3; i++)
        rig_step(rig);
    assert_int_equal(rig->step.counts->rows, 6);
    assert_int_equal(rig->step.counts->segments, 2);
    assert_int_equal(rig->scheduler.totals.max_step_adapters, 2);
    rig_free(rig);
}

static void test_long_prompts_hold_up_neither_decodes_nor_a_short_prompt(void **state)
{
    (void)state;
    struct rig *rig = rig_new(rig_config(), POOL_PAGES);
    struct rig_call decoding, lengthy[3], brief;
    rig_send(rig, &decoding, RIG_BASE, 3, 100);
    rig_step(rig);
    for (int i = 0; i < 3; i++)
        rig_send(rig, &lengthy[i], RIG_BASE, 120, 1);
    rig_send(rig, &brief, RIG_BASE, 10, 1);
    rig_step(rig);
    assert_true(brief.ended);
    for (uint32_t steps = 2; !lengthy[2].ended; steps++) {
        assert_int_equal(decoding.generated, steps);
        assert_int_equal(rig->step.counts->rows, 32);
        rig_step(rig);
    }
    rig_free(rig);
}

static void test_chunks_shrink_with_depth_only_while_others_wait_for_the_step(void **state)
{
    (void)state;
    struct scheduler_config config = rig_config();
    config.row_context = 32;
    struct rig *rig = rig_new(config, POOL_PAGES);
    struct rig_call alone, decoding, lengthy;
    rig_send(rig, &alone, RIG_BASE, 96, 1);
    for (int steps = 0; steps < 3; steps++)
        rig_step(rig);
    assert_true(alone.ended);

    rig_send(rig, &decoding, RIG_BASE, 3, 100);
    rig_step(rig);
    rig_send(rig, &lengthy, RIG_BASE, 120, 1);
    for (uint32_t computed = 0; !lengthy.ended;) {
        rig_step(rig);
        uint32_t rows = rig->step.counts->rows - 1, affordable = 31 * 32 / (32 + computed);
        assert_in_range(rows, lengthy.ended ? 1 : affordable - 1, affordable + 1);
        computed += rows;
    }
    rig_free(rig);
}

static void test_prompts_fill_a_whole_step_only_while_nobody_decodes(void **state)
{
    (void)state;
    struct scheduler_config config = rig_config();
    config.prompt_rows = 8;
    struct rig *rig = rig_new(config, POOL_PAGES);
    struct rig_call decoding, lengthy;
    rig_send(rig, &decoding, RIG_BASE, 3, 3);
    rig_send(rig, &lengthy, RIG_BASE, 120, 1);
    const uint32_t rows[] = {32, 1 + 8, 1 + 8, 32};
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        rig_step(rig);
        assert_int_equal(rig->step.counts->rows, rows[i]);
    }
    rig_free(rig);
}

static void test_a_prefix_is_shared_only_under_the_same_versions_tenant_and_salt(void **state)
{
    (void)state;
    struct rig *rig = rig_new(rig_config(), POOL_PAGES);
    struct rig_call call;
    assert_int_equal(cached_tokens_of(rig, &call, rig_request(rig, &call, 0, 1, 20, 1)), 0);
    assert_int_equal(cached_tokens_of(rig, &call, rig_request(rig, &call, 0, 1, 22, 1)), 20);
    assert_int_equal(cached_tokens_of(rig, &call, rig_request(rig, &call, 0, 1, 20, 1)), 16);
    assert_int_equal(rig->scheduler.totals.cached_tokens, 36);

    for (int change = 0; change < 5; change++) {
        struct request request = rig_request(rig, &call, change == 0, 1, 20, 1);
        request.terms[0].weight = change == 1 ? 2 : 1;
        request.tenant = change == 2 ? "acme" : NULL;
        request.salt.bytes[0] = change == 3;
        request.prompt_logprobs = change == 4;
        assert_int_equal(cached_tokens_of(rig, &call, request), 0);
    }
    rig_free(rig);
}

static void test_requests_that_arrive_together_share_a_long_prompt(void **state)
{
    (void)state;
    struct rig *rig = rig_new(rig_config(), POOL_PAGES);
    struct rig_call calls[4];
    for (int i = 0; i < 4; i++)
        assert_true(rig_submit(rig, &calls[i], rig_request(rig, &calls[i], RIG_BASE, 1, 101, 2)));
    rig_run_until(rig, &calls[3].ended);
    assert_true(calls[3].end.cached_tokens >= 96);
    rig_free(rig);
}

static void test_a_prompt_is_scored_in_chunks_without_generating(void **state)
{
    (void)state;
    struct scheduler_config config = rig_config();
    config.limits.outputs = 5;
    struct rig *rig = rig_new(config, POOL_PAGES);
    struct rig_call call;
    struct request request = rig_request(rig, &call, 0, 1, RIG_CONTEXT, 0);
    request.prompt_logprobs = true;
    cached_tokens_of(rig, &call, request);
    assert_true(call.scored == RIG_CONTEXT - 1 && call.generated == 0);
    rig_free(rig);
}

static void test_the_youngest_is_preempted_and_resumes_where_it_was(void **state)
{
    (void)state;
    struct rig *rig = rig_new(rig_config(), 40);
    struct rig_call older, younger;
    rig_send(rig, &older, 0, 8, 100);
    rig_send(rig, &younger, 0, 8, 100);
    rig_run_until(rig, &younger.ended);
    assert_true(older.end.preemptions == 0 && younger.end.preemptions > 0);
    assert_true(older.generated == 100 && younger.generated == 100);
    assert_int_equal(rig->scheduler.totals.prompt_tokens, 16);
    rig_free(rig);
}

static void test_small_requests_pass_a_large_one_only_for_a_while(void **state)
{
    (void)state;
    struct rig *rig = rig_new(rig_config(), 33);
    struct rig_call small[2], large;
    rig_send(rig, &small[0], RIG_BASE, 16, 5);
    rig_send(rig, &small[1], RIG_BASE, 16, 10);
    rig_send(rig, &large, RIG_BASE, 124, 1);
    rig_step(rig);
    assert_int_equal(rig_cause(rig, &large), WAIT_KV_PAGES);
    for (int steps = 0; !large.ended; steps++) {
        assert_true(steps <= PATIENCE_US / RIG_STEP_US + 20);
        for (int i = 0; i < 2; i++)
            if (small[i].ended)
                rig_send(rig, &small[i], RIG_BASE, 16, 10);
        rig_step(rig);
    }
    assert_true(large.end.queue_us >= PATIENCE_US);
    rig_free(rig);
}

static bool submit_as(struct rig *rig, struct rig_call *call, const char *tenant, int32_t priority)
{
    struct request request = rig_request(rig, call, RIG_BASE, rig->last_ticket, 4, 4);
    request.tenant = tenant;
    request.priority = priority;
    return rig_submit(rig, call, request);
}

static void test_a_lower_priority_number_goes_first(void **state)
{
    (void)state;
    struct rig *rig = rig_with_seats(1, 10);
    struct rig_call last, middle, first;
    assert_true(submit_as(rig, &last, NULL, 1));
    assert_true(submit_as(rig, &middle, NULL, 0));
    assert_true(submit_as(rig, &first, NULL, -1));
    rig_run_until(rig, &first.ended);
    assert_int_equal(middle.generated, 0);
    rig_run_until(rig, &middle.ended);
    assert_int_equal(last.generated, 0);
    rig_free(rig);
}

static void test_a_flooding_tenant_is_refused_and_a_quiet_one_is_served(void **state)
{
    (void)state;
    struct rig *rig = rig_with_seats(1, 10);
    struct rig_call flood[12], quiet;
    for (int i = 0; i < 11; i++)
        assert_true(submit_as(rig, &flood[i], "flood", -5));
    rig_step(rig);
    assert_false(submit_as(rig, &flood[11], "flood", 0));
    assert_int_equal(flood[11].refusal.code, ERR_OVERLOADED);
    assert_contains(flood[11].refusal.message, "room in the step");

    assert_true(submit_as(rig, &quiet, "quiet", 0));
    assert_int_equal(flood[10].end.error.code, ERR_OVERLOADED);
    rig_run_until(rig, &quiet.ended);
    assert_true(quiet.generated == 4 && flood[2].generated == 0);
    rig_free(rig);
}

static void test_the_queue_time_limit_spares_a_started_request(void **state)
{
    (void)state;
    struct scheduler_config config = rig_config();
    config.limits.sequences = 1;
    config.max_queue_us = (int64_t)3 * RIG_STEP_US;
    struct rig *rig = rig_new(config, POOL_PAGES);
    struct rig_call started, late;
    rig_send(rig, &started, RIG_BASE, 3, 20);
    rig_send(rig, &late, RIG_BASE, 3, 20);
    rig_step(rig);
    rig_kill_worker(rig);
    rig->now_us = scheduler_deadline(&rig->scheduler);
    scheduler_advance(&rig->scheduler, rig->now_us);
    assert_int_equal(late.end.error.code, ERR_OVERLOADED);
    assert_contains(late.end.error.message, "worker restart");
    rig->scheduler.online = true;
    rig_run_until(rig, &started.ended);
    assert_int_equal(started.generated, 20);
    rig_free(rig);
}

static void test_a_cancelled_request_keeps_its_pages_until_its_step_is_over(void **state)
{
    (void)state;
    struct rig *rig = rig_new(rig_config(), POOL_PAGES);
    struct rig_call call;
    rig_send(rig, &call, RIG_BASE, 3, 20);
    assert_true(rig_begin_step(rig));
    rig_cancel(rig, &call);
    assert_int_equal(rig->scheduler.pool.counts[PAGE_KV], 1);
    rig_end_step(rig);
    assert_true(call.ended && call.end.reason == END_CANCELLED);
    assert_int_equal(rig->scheduler.pool.counts[PAGE_KV], 0);
    rig_free(rig);
}

static void test_bad_logits_fail_only_their_request(void **state)
{
    (void)state;
    struct rig *rig = rig_new(rig_config(), POOL_PAGES);
    struct rig_call bad, good;
    rig_send(rig, &bad, RIG_BASE, 3, 5);
    rig_send(rig, &good, RIG_BASE, 3, 5);
    rig->nan_seed = bad.seed;
    rig_run_until(rig, &good.ended);
    assert_true(bad.end.reason == END_FAILED && good.end.reason == END_LENGTH);
    rig_free(rig);
}

static void test_a_request_that_kills_workers_fails_alone(void **state)
{
    (void)state;
    struct rig *rig = rig_new(rig_config(), POOL_PAGES);
    struct rig_call calls[3];
    struct rig_call *killer = &calls[1];
    for (int i = 0; i < 3; i++)
        rig_send(rig, &calls[i], RIG_BASE, 3, 20);
    int deaths = 0;
    while (rig_begin_step(rig)) {
        const struct sequence *sequence = scheduler_find(&rig->scheduler, killer->ticket);
        if (!sequence || !sequence->rows || killer->generated < 4) {
            rig_end_step(rig);
            continue;
        }
        assert_true(++deaths <= 3);
        rig_kill_worker(rig);
        rig->scheduler.online = true;
    }
    assert_int_equal(killer->end.error.code, ERR_DEVICE);
    assert_true(calls[0].generated == 20 && calls[2].generated == 20);
    rig_free(rig);
}

static struct step_adjustment adjustment_of(const struct rig *rig, uint32_t token)
{
    struct step_adjustment found = {.token = NO_TOKEN, .repetition = 1};
    for (uint32_t i = 0; i < rig->step.outputs[0].adjustments; i++)
        if (rig->step.adjustments[i].token == token) {
            assert_int_equal(found.token, NO_TOKEN);
            found = rig->step.adjustments[i];
        }
    return found;
}

static void test_penalties_biases_and_masks_reach_the_step(void **state)
{
    (void)state;
    struct rig *rig = rig_new(rig_config(), POOL_PAGES);
    struct rig_call call;
    struct request request = rig_request(rig, &call, RIG_BASE, 1, 3, 60);
    call.prompt[0] = call.prompt[1] = 5;
    call.prompt[2] = 6;
    request.sampling.repetition_penalty = 2;
    request.sampling.presence_penalty = 1;
    request.sampling.frequency_penalty = 0.25F;
    request.biases = (struct token_bias[]){{5, 1}, {9, -3}, {5, 2}};
    request.bias_count = 3;
    request.allowed_tokens = (uint32_t[]){1, 33, 63};
    request.allowed_count = 3;
    assert_true(rig_submit(rig, &call, request));
    rig_step(rig);
    assert_true(adjustment_of(rig, 5).bias == 3 && adjustment_of(rig, 9).bias == -3);
    assert_true(rig->step.masks[0] == 2 && rig->step.masks[1] == 0x80000002);

    const struct sequence *sequence = scheduler_find(&rig->scheduler, call.ticket);
    uint32_t outputs[RIG_VOCAB] = {0};
    while (call.generated < 59) {
        outputs[sequence->tokens[sequence->token_count - 1]]++;
        rig_step(rig);
    }
    for (uint32_t token = 0; token < RIG_VOCAB; token++) {
        struct step_adjustment found = adjustment_of(rig, token);
        assert_true(found.repetition == (outputs[token] || token == 5 || token == 6 ? 2 : 1));
        assert_true(found.penalty == (outputs[token] ? 1 + 0.25F * outputs[token] : 0));
    }
    rig_free(rig);
}

/* Allows every token, and is late two times in three. */
struct tardy_constraint {
    struct constraint constraint;
    uint32_t asked, accepted;
};

static void accept_tardily(struct constraint *constraint, uint32_t token)
{
    (void)token;
    ((struct tardy_constraint *)constraint)->accepted++;
}

static bool narrow_tardily(struct constraint *constraint, uint32_t *mask, uint32_t words)
{
    (void)mask, (void)words;
    return ++((struct tardy_constraint *)constraint)->asked % 3 == 0;
}

static void test_a_late_mask_delays_only_its_own_request(void **state)
{
    (void)state;
    struct rig *rig = rig_new(rig_config(), POOL_PAGES);
    struct tardy_constraint tardy = {
        .constraint = {.accept = accept_tardily, .narrow = narrow_tardily}};
    struct rig_call late, other;
    struct request request = rig_request(rig, &late, RIG_BASE, 1, 8, 12);
    request.constraint = &tardy.constraint;
    request.prompt_logprobs = true;
    assert_true(rig_submit(rig, &late, request));
    rig_send(rig, &other, RIG_BASE, 3, 12);
    rig_run_until(rig, &other.ended);
    assert_int_equal(rig->scheduler.totals.steps, 12);
    assert_int_equal(late.generated, 4);
    rig_run_until(rig, &late.ended); /* The rig checks each token against the reference. */
    assert_int_equal(late.scored, 7);
    assert_int_equal(late.generated, 12);
    assert_int_equal(tardy.accepted, 12);
    rig_free(rig);
}

static void test_stop_tokens_are_banned_until_min_tokens_and_then_end_it(void **state)
{
    (void)state;
    struct rig *rig = rig_new(rig_config(), POOL_PAGES);
    struct rig_call call;
    struct request request = rig_request(rig, &call, RIG_BASE, 1, 3, 9);
    request.min_tokens = 2;
    request.stop_tokens = (uint32_t[]){7, RIG_VOCAB + 1};
    request.stop_count = 2;
    assert_true(rig_submit(rig, &call, request));
    for (int i = 0; i < 3; i++) {
        rig_step(rig);
        assert_int_equal(rig->step.counts->adjustments, 1);
        assert_true(adjustment_of(rig, 7).bias == (i < 2 ? -INFINITY : 0));
    }
    rig_cancel(rig, &call);

    uint32_t every_token[RIG_VOCAB];
    for (uint32_t i = 0; i < RIG_VOCAB; i++)
        every_token[i] = i;
    request = rig_request(rig, &call, RIG_BASE, 1, 3, 9);
    request.stop_tokens = every_token;
    request.stop_count = RIG_VOCAB;
    assert_true(rig_submit(rig, &call, request));
    rig_step(rig);
    assert_true(call.ended && call.end.reason == END_STOP && call.generated == 1);
    rig_free(rig);
}

static void test_a_bad_request_is_refused_by_field(void **state)
{
    (void)state;
    struct rig *rig = rig_new(rig_config(), POOL_PAGES);
    struct rig_call call;
    assert_false(rig_submit(rig, &call, rig_request(rig, &call, 0, 1, 100, UINT32_MAX)));
    assert_string_equal(call.refusal.field, "max_tokens");
    assert_false(rig_submit(rig, &call, rig_request(rig, &call, 0, 1, 0, 1)));
    assert_string_equal(call.refusal.field, "prompt");
    struct request request = rig_request(rig, &call, 0, 1, 3, 1);
    call.prompt[2] = RIG_VOCAB;
    assert_false(rig_submit(rig, &call, request));
    assert_contains(call.refusal.message, "prompt holds token 64");
    rig_free(rig);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_sequences_of_one_adapter_form_one_segment),
        cmocka_unit_test(test_long_prompts_hold_up_neither_decodes_nor_a_short_prompt),
        cmocka_unit_test(test_chunks_shrink_with_depth_only_while_others_wait_for_the_step),
        cmocka_unit_test(test_prompts_fill_a_whole_step_only_while_nobody_decodes),
        cmocka_unit_test(test_a_prefix_is_shared_only_under_the_same_versions_tenant_and_salt),
        cmocka_unit_test(test_requests_that_arrive_together_share_a_long_prompt),
        cmocka_unit_test(test_a_prompt_is_scored_in_chunks_without_generating),
        cmocka_unit_test(test_the_youngest_is_preempted_and_resumes_where_it_was),
        cmocka_unit_test(test_small_requests_pass_a_large_one_only_for_a_while),
        cmocka_unit_test(test_a_lower_priority_number_goes_first),
        cmocka_unit_test(test_a_flooding_tenant_is_refused_and_a_quiet_one_is_served),
        cmocka_unit_test(test_the_queue_time_limit_spares_a_started_request),
        cmocka_unit_test(test_a_cancelled_request_keeps_its_pages_until_its_step_is_over),
        cmocka_unit_test(test_bad_logits_fail_only_their_request),
        cmocka_unit_test(test_a_request_that_kills_workers_fails_alone),
        cmocka_unit_test(test_penalties_biases_and_masks_reach_the_step),
        cmocka_unit_test(test_a_late_mask_delays_only_its_own_request),
        cmocka_unit_test(test_stop_tokens_are_banned_until_min_tokens_and_then_end_it),
        cmocka_unit_test(test_a_bad_request_is_refused_by_field),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
