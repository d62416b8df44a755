#include "tests/unit/unit.h"

#include "base/memory.h"
#include "engine/scheduler/admission.h"
#include "tests/unit/scheduler/rig.h"

#define POOL_PAGES 200

static struct rig *rig_with_room_for(uint32_t versions)
{
    struct scheduler_config config = rig_config();
    config.adapter_fraction = versions * 4.0 / POOL_PAGES;
    return rig_new(config, POOL_PAGES);
}

static void use(struct rig *rig, int version)
{
    struct rig_call call;
    rig_send(rig, &call, version, 3, 1);
    rig_run_until(rig, &call.ended);
    assert_int_equal(call.end.reason, END_LENGTH);
}

static void start(struct rig *rig, struct rig_call *call, int version, uint32_t max_tokens)
{
    rig_send(rig, call, version, 3, max_tokens);
    for (int i = 0; i < 2; i++)
        rig_step(rig);
    assert_true(call->generated > 0);
}

static void test_pinned_adapter_survives_pressure_and_a_restart(void **state)
{
    (void)state;
    struct rig *rig = rig_with_room_for(2);
    assert_int_equal(rig_command(rig, ENGINE_PIN, 0), ERR_NONE);
    assert_int_equal(rig_command(rig, ENGINE_PRELOAD, 1), ERR_NONE);
    assert_int_equal(rig_command(rig, ENGINE_PRELOAD, 2), ERR_NONE);
    assert_true(rig_is_resident(rig, 0) && !rig_is_resident(rig, 1) && rig_is_resident(rig, 2));
    assert_int_equal(rig_command(rig, ENGINE_EVICT, 0), ERR_CONFLICT);

    rig_kill_worker(rig);
    rig->scheduler.online = true;
    rig_step(rig);
    assert_true(rig_is_resident(rig, 0) && !rig_is_resident(rig, 2));
    assert_int_equal(rig_command(rig, ENGINE_UNPIN, 0), ERR_NONE);
    assert_int_equal(rig_command(rig, ENGINE_EVICT, 0), ERR_NONE);
    assert_int_equal(rig->versions[0].holds, 0);
    rig_free(rig);
}

static void test_a_version_with_no_role_goes_first_however_busy_it_was(void **state)
{
    (void)state;
    struct rig *rig = rig_with_room_for(2);
    use(rig, 0);
    for (int i = 0; i < 10; i++)
        use(rig, 1);
    rig->versions[1].has_no_role = true;
    assert_int_equal(residency_no_role_pages(&rig->scheduler.residency), 4);
    use(rig, 2);
    assert_true(rig_is_resident(rig, 0) && !rig_is_resident(rig, 1));
    rig_free(rig);
}

static void test_a_popular_adapter_outlasts_a_later_one_but_not_for_ever(void **state)
{
    (void)state;
    struct rig *rig = rig_with_room_for(2);
    for (int i = 0; i < 8; i++)
        use(rig, 0);
    use(rig, 1);
    use(rig, 2);
    assert_true(rig_is_resident(rig, 0) && !rig_is_resident(rig, 1));

    rig->now_us += (int64_t)3600 * 1000000;
    use(rig, 2);
    use(rig, 3);
    assert_true(!rig_is_resident(rig, 0) && rig_is_resident(rig, 2));
    rig_free(rig);
}

static void test_the_adapter_that_frees_more_for_its_cost_goes_first(void **state)
{
    (void)state;
    struct rig *rig = rig_with_room_for(3);
    rig->versions[1].facts.pages = rig->versions[1].facts.rank = 8;
    use(rig, 0);
    use(rig, 1);
    use(rig, 2);
    assert_true(rig_is_resident(rig, 0) && !rig_is_resident(rig, 1));
    rig_free(rig);
}

static void test_one_slow_load_serves_many_and_holds_up_nobody_else(void **state)
{
    (void)state;
    struct rig *rig = rig_with_room_for(2);
    static struct rig_call calls[100];
    rig->versions[0].stalled = true;
    for (size_t i = 0; i < COUNT_OF(calls); i++)
        rig_send(rig, &calls[i], 0, 3, 1);
    rig_step(rig);
    rig->now_us += (int64_t)5 * PATIENCE_US;
    use(rig, 1);
    use(rig, RIG_BASE);
    assert_int_equal(rig_cause(rig, &calls[99]), WAIT_DISK_TO_HOST);

    rig->versions[0].stalled = false;
    rig_run_until(rig, &calls[99].ended);
    assert_int_equal(rig->versions[0].loads, 1);
    assert_true(calls[0].end.load_us > (int64_t)5 * PATIENCE_US && calls[0].end.queue_us == 0);
    rig_free(rig);
}

static void test_a_failed_load_fails_only_its_waiters_and_undoes_its_pin(void **state)
{
    (void)state;
    struct rig *rig = rig_with_room_for(2);
    struct rig_call unlucky, other;
    struct rig_outcome pin;
    rig->versions[0].stalled = true;
    rig_send(rig, &unlucky, 0, 3, 5);
    rig_send(rig, &other, 1, 3, 5);
    rig_order(rig, (struct order){.kind = ENGINE_PIN}, 0, &pin);
    rig_step(rig);
    rig_end_load(rig, 0, false);
    assert_int_equal(unlucky.end.error.code, ERR_CORRUPT);
    assert_int_equal(pin.err.code, ERR_CORRUPT);
    assert_int_equal(rig->scheduler.residency.pinned_pages, 0);
    rig_run_until(rig, &other.ended);
    assert_int_equal(other.end.reason, END_LENGTH);
    rig_free(rig);
}

static void test_a_load_starts_before_its_request_has_a_seat(void **state)
{
    (void)state;
    struct scheduler_config config = rig_config();
    config.limits.sequences = 1;
    struct rig *rig = rig_new(config, POOL_PAGES);
    struct rig_call first, second;
    start(rig, &first, RIG_BASE, 50);
    rig_send(rig, &second, 0, 3, 1);
    rig_step(rig);
    rig_step(rig);
    assert_true(rig_is_resident(rig, 0));
    assert_int_equal(rig_cause(rig, &second), WAIT_STEP_ROOM);
    rig_free(rig);
}

static void test_an_adapter_that_the_ceiling_blocks_is_prefetched_once(void **state)
{
    (void)state;
    struct rig *rig = rig_with_room_for(1);
    struct rig_call running, blocked;
    start(rig, &running, 0, 9);
    rig_send(rig, &blocked, 1, 3, 1);
    for (int i = 0; i < 3; i++)
        rig_step(rig);
    assert_int_equal(rig_cause(rig, &blocked), WAIT_ADAPTER_CEILING);
    assert_true(rig->versions[1].prefetches == 1 && rig->versions[1].loads == 0);
    rig_run_until(rig, &blocked.ended);
    rig_free(rig);
}

static void test_an_eviction_waits_for_running_requests_even_past_its_deadline(void **state)
{
    (void)state;
    struct rig *rig = rig_with_room_for(2);
    struct rig_call call;
    struct rig_outcome hasty, patient;
    start(rig, &call, 0, 20);
    rig_order(rig, (struct order){.kind = ENGINE_EVICT, .timeout_us = RIG_STEP_US}, 0, &hasty);
    rig_order(rig, (struct order){.kind = ENGINE_EVICT}, 0, &patient);
    rig_run_until(rig, &hasty.known);
    assert_int_equal(hasty.err.code, ERR_TIMEOUT);
    assert_true(rig_is_resident(rig, 0) && !patient.known);
    rig_run_until(rig, &patient.known);
    assert_int_equal(patient.err.code, ERR_NONE);
    assert_int_equal(call.generated, 20);
    assert_false(rig_is_resident(rig, 0));
    rig_free(rig);
}

static void test_a_lower_fraction_fails_no_request_and_spares_the_pins(void **state)
{
    (void)state;
    struct rig *rig = rig_with_room_for(4);
    struct rig_call running, waiting;
    struct rig_outcome outcome;
    assert_int_equal(rig_command(rig, ENGINE_PIN, 0), ERR_NONE);
    use(rig, 1);
    start(rig, &running, 2, 20);
    rig_send(rig, &waiting, 3, 3, 30);

    rig_order(rig, (struct order){.kind = ENGINE_SET_FRACTION, .fraction = 0.02}, 0, &outcome);
    rig_run_until(rig, &outcome.known);
    assert_int_equal(outcome.err.code, ERR_NONE);
    assert_true(running.ended && !rig_is_resident(rig, 1) && !rig_is_resident(rig, 2));
    rig_run_until(rig, &waiting.ended);
    assert_true(running.generated == 20 && waiting.generated == 30);

    rig_order(rig, (struct order){.kind = ENGINE_SET_FRACTION, .fraction = 0.01}, 0, &outcome);
    rig_run_until(rig, &outcome.known);
    assert_contains(outcome.err.message, "2.0 KiB of the 200.0 KiB pool, but 4.0 KiB is pinned");
    assert_int_equal(rig->scheduler.pool.counts[PAGE_ADAPTER], 4);
    rig_free(rig);
}

static void test_what_can_never_fit_is_refused_with_the_numbers(void **state)
{
    (void)state;
    struct rig *rig = rig_new(rig_config(), RIG_CONTEXT / RIG_PAGE_TOKENS + 6);
    struct rig_call call;
    rig->versions[2].facts.pages = 20;
    assert_false(rig_submit(rig, &call, rig_request(rig, &call, 2, 0, 3, 1)));
    assert_contains(call.refusal.message, "v2 needs 20.0 KiB, but the adapter ceiling is 19.0 KiB");

    struct rig_outcome pin;
    assert_int_equal(rig_command(rig, ENGINE_PIN, 0), ERR_NONE);
    rig_order(rig, (struct order){.kind = ENGINE_PIN}, 1, &pin);
    rig_run_until(rig, &pin.known);
    assert_contains(pin.err.message, "a full-length request needs 32.0 KiB");

    struct request request = rig_request(rig, &call, 1, 0, 8, RIG_CONTEXT - 8);
    assert_false(rig_submit(rig, &call, request));
    assert_contains(call.refusal.message, "the pool holds 120");
    request = rig_request(rig, &call, 1, 0, 8, RIG_CONTEXT - 8);
    request.max_tokens_adjustable = true;
    assert_true(rig_submit(rig, &call, request));
    rig_run_until(rig, &call.ended);
    assert_int_equal(call.generated, 112);
    rig_free(rig);
}

static void test_idle_adapters_give_way_to_kv(void **state)
{
    (void)state;
    struct rig *rig = rig_new(rig_config(), RIG_CONTEXT / RIG_PAGE_TOKENS);
    struct rig_call call;
    use(rig, 0);
    rig_send(rig, &call, RIG_BASE, 8, RIG_CONTEXT - 8);
    rig_run_until(rig, &call.ended);
    assert_true(call.end.reason == END_LENGTH && call.end.preemptions == 0);
    assert_false(rig_is_resident(rig, 0));
    rig_free(rig);
}

static void test_a_cold_adapter_gets_in_although_the_resident_ones_never_rest(void **state)
{
    (void)state;
    enum {
        HOT_TOKENS = 20
    };
    struct rig *rig = rig_with_room_for(3);
    struct rig_call hot[6], cold, base;
    for (int i = 0; i < 6; i++)
        start(rig, &hot[i], i % 3, HOT_TOKENS);
    rig_send(rig, &cold, 3, 3, 1);
    start(rig, &base, RIG_BASE, 2);
    assert_int_equal(rig_cause(rig, &cold), WAIT_ADAPTER_CEILING);
    for (int steps = 0; !cold.ended; steps++) {
        assert_true(steps <= PATIENCE_US / RIG_STEP_US + HOT_TOKENS + 2);
        for (int i = 0; i < 6; i++)
            if (hot[i].ended)
                rig_send(rig, &hot[i], i % 3, 3, HOT_TOKENS);
        rig_step(rig);
    }
    assert_true(cold.end.queue_us >= PATIENCE_US);
    assert_int_equal(rig_is_resident(rig, 0) + rig_is_resident(rig, 1) + rig_is_resident(rig, 2),
                     2);
    rig_free(rig);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_pinned_adapter_survives_pressure_and_a_restart),
        cmocka_unit_test(test_a_version_with_no_role_goes_first_however_busy_it_was),
        cmocka_unit_test(test_a_popular_adapter_outlasts_a_later_one_but_not_for_ever),
        cmocka_unit_test(test_the_adapter_that_frees_more_for_its_cost_goes_first),
        cmocka_unit_test(test_one_slow_load_serves_many_and_holds_up_nobody_else),
        cmocka_unit_test(test_a_failed_load_fails_only_its_waiters_and_undoes_its_pin),
        cmocka_unit_test(test_a_load_starts_before_its_request_has_a_seat),
        cmocka_unit_test(test_an_adapter_that_the_ceiling_blocks_is_prefetched_once),
        cmocka_unit_test(test_an_eviction_waits_for_running_requests_even_past_its_deadline),
        cmocka_unit_test(test_a_lower_fraction_fails_no_request_and_spares_the_pins),
        cmocka_unit_test(test_what_can_never_fit_is_refused_with_the_numbers),
        cmocka_unit_test(test_idle_adapters_give_way_to_kv),
        cmocka_unit_test(test_a_cold_adapter_gets_in_although_the_resident_ones_never_rest),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
