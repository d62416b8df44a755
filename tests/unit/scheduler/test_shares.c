/* Tenants' shares of the seats, and keys' limits on them. */
#include "tests/unit/unit.h"

#include "tests/unit/scheduler/rig.h"

#define SEATS 8
#define FLOOD 64
#define STEPS_IN_A_SECOND (1000000 / RIG_STEP_US)
#define LONG_OUTPUT 120 /* which takes more than a second */

static void send_as(struct rig *rig, struct rig_call *call, const char *tenant, int version,
                    uint32_t prompt_count, uint32_t max_tokens)
{
    struct request request =
        rig_request(rig, call, version, rig->last_ticket, prompt_count, max_tokens);
    request.tenant = tenant;
    assert_true(rig_submit(rig, call, request));
}

static uint32_t running_of(const struct rig *rig, const char *tenant)
{
    return tenant_running(queue_tenant(&rig->scheduler.queue, tenant));
}

static void run_steps(struct rig *rig, int steps)
{
    while (steps-- > 0)
        rig_step(rig);
}

/* The flood loses no token by it: the rig checks each one. */
static void check_served_in_time(struct rig *rig, struct rig_call *flood, int flood_count,
                                 const struct rig_call *quiet)
{
    run_steps(rig, STEPS_IN_A_SECOND / 3);
    assert_true(quiet->generated > 0);
    assert_true(rig->scheduler.totals.preemptions > 0);
    for (int i = 0; i < flood_count; i++) {
        rig_run_until(rig, &flood[i].ended);
        assert_int_equal(flood[i].end.reason, END_LENGTH);
    }
    rig_free(rig);
}

static void test_a_tenant_takes_a_seat_from_one_that_has_them_all(void **state)
{
    (void)state;
    struct rig *rig = rig_new(rig_config(), 400);
    struct rig_call flood[FLOOD], quiet;
    for (int i = 0; i < FLOOD; i++)
        send_as(rig, &flood[i], "flood", RIG_BASE, 4, LONG_OUTPUT);
    run_steps(rig, 3);
    send_as(rig, &quiet, "quiet", 0, 4, 4);
    check_served_in_time(rig, flood, FLOOD, &quiet);
}

static void test_background_work_takes_no_seat_from_waiting_requests(void **state)
{
    (void)state;
    struct rig *rig = rig_new(rig_config(), 400);
    struct rig_call live[2 * SEATS], idle;
    for (int i = 0; i < 2 * SEATS; i++)
        send_as(rig, &live[i], "live", RIG_BASE, 4, LONG_OUTPUT);
    run_steps(rig, 3);
    struct request request = rig_request(rig, &idle, 0, rig->last_ticket, 4, 4);
    request.tenant = "idle";
    request.priority = 1;
    request.background = true;
    assert_true(rig_submit(rig, &idle, request));
    rig_run_until(rig, &idle.ended);
    for (int i = 0; i < 2 * SEATS; i++)
        assert_true(live[i].generated > LONG_OUTPUT / 2);
    assert_int_equal(rig->scheduler.totals.preemptions, 0);
    for (int i = 0; i < 2 * SEATS; i++)
        rig_run_until(rig, &live[i].ended);
    rig_free(rig);
}

static void test_a_tenant_takes_kv_pages_from_one_that_has_them_all(void **state)
{
    (void)state;
    struct rig *rig = rig_new(rig_config(), 90);
    struct rig_call flood[4], quiet;
    for (int i = 0; i < 4; i++)
        send_as(rig, &flood[i], "flood", RIG_BASE, 60, 68);
    run_steps(rig, 15);
    send_as(rig, &quiet, "quiet", RIG_BASE, 100, 4);
    check_served_in_time(rig, flood, 4, &quiet);
}

static void test_a_request_that_is_starved_of_pages_keeps_no_idle_tenant_out(void **state)
{
    (void)state;
    struct rig *rig = rig_new(rig_config(), 34);
    struct rig_call running, starved, quiet[2] = {{.ended = true}, {.ended = true}};
    send_as(rig, &running, "large", RIG_BASE, 1, LONG_OUTPUT - 3);
    run_steps(rig, 10);
    send_as(rig, &starved, "large", RIG_BASE, 127, 1);
    run_steps(rig, STEPS_IN_A_SECOND + 2);
    send_as(rig, &quiet[0], "0", RIG_BASE, 1, 9);
    run_steps(rig, 3);
    assert_true(quiet[0].generated > 0 && !running.ended && !starved.generated);

    /* Two tenants that take turns would always have one request in its way. */
    for (int step = 0; step < STEPS_IN_A_SECOND / 2 && !starved.ended; step++) {
        for (int i = 0; i < 2; i++)
            if (quiet[i].ended)
                send_as(rig, &quiet[i], i ? "1" : "0", RIG_BASE, 5, 11);
        rig_step(rig);
    }
    assert_true(starved.ended);
    rig_free(rig);
}

static void test_a_tenant_takes_room_under_the_ceiling_from_one_that_has_it_all(void **state)
{
    (void)state;
    struct scheduler_config config = rig_config();
    config.adapter_fraction = 8.5 / 400; /* two versions */
    struct rig *rig = rig_new(config, 400);
    struct rig_call flood[6], quiet;
    for (int i = 0; i < 6; i++)
        send_as(rig, &flood[i], "flood", i % 2, 4, LONG_OUTPUT);
    run_steps(rig, 3);
    send_as(rig, &quiet, "quiet", 2, 4, 4);
    check_served_in_time(rig, flood, 6, &quiet);
}

static void test_a_prompt_gets_rows_although_anothers_decodes_fill_the_step(void **state)
{
    (void)state;
    struct scheduler_config config = rig_config();
    config.limits.sequences = config.limits.outputs = config.limits.rows;
    config.limits.page_ids = 2000;
    struct rig *rig = rig_new(config, 1200);
    struct rig_call flood[32], quiet;
    for (int i = 0; i < 32; i++)
        send_as(rig, &flood[i], "flood", RIG_BASE, 1, LONG_OUTPUT);
    run_steps(rig, 3);
    send_as(rig, &quiet, "quiet", RIG_BASE, 100, 4);
    check_served_in_time(rig, flood, 32, &quiet);
}

static void test_shares_are_equal_but_for_what_a_tenant_does_not_want(void **state)
{
    (void)state;
    struct rig *rig = rig_new(rig_config(), 400);
    struct rig_call first[FLOOD], second[FLOOD], modest[2];
    for (int i = 0; i < FLOOD; i++)
        send_as(rig, &first[i], "first", RIG_BASE, 4, LONG_OUTPUT);
    run_steps(rig, 3);
    assert_int_equal(running_of(rig, "first"), SEATS);
    for (int i = 0; i < FLOOD; i++)
        send_as(rig, &second[i], "second", RIG_BASE, 4, LONG_OUTPUT);
    for (int i = 0; i < 2; i++)
        send_as(rig, &modest[i], "modest", RIG_BASE, 4, LONG_OUTPUT);
    run_steps(rig, STEPS_IN_A_SECOND / 3);
    uint64_t preemptions = rig->scheduler.totals.preemptions;
    run_steps(rig, STEPS_IN_A_SECOND / 2);
    assert_int_equal(running_of(rig, "first"), 3);
    assert_int_equal(running_of(rig, "second"), 3);
    assert_int_equal(running_of(rig, "modest"), 2);
    assert_int_equal(rig->scheduler.totals.preemptions, preemptions);
    rig_free(rig);
}

static void test_a_keys_limit_bounds_its_running_sequences(void **state)
{
    (void)state;
    struct rig *rig = rig_new(rig_config(), 400);
    struct rig_call limited[FLOOD], other;
    for (int i = 0; i < FLOOD; i++) {
        struct request request = rig_request(rig, &limited[i], RIG_BASE, 1, 4, 4);
        request.tenant = "limited";
        request.seat_limit = 2;
        assert_true(rig_submit(rig, &limited[i], request));
    }
    send_as(rig, &other, "other", RIG_BASE, 4, 4);
    rig_step(rig);
    assert_int_equal(running_of(rig, "limited"), 2);
    assert_int_equal(rig_cause(rig, &limited[FLOOD - 1]), WAIT_KEY_LIMIT);
    assert_int_equal(other.generated, 1);
    rig_run_until(rig, &limited[FLOOD - 1].ended);
    assert_int_equal(limited[FLOOD - 1].generated, 4);
    rig_free(rig);
}

static void test_a_full_queue_gives_up_the_longest_line_whoever_is_last(void **state)
{
    (void)state;
    struct scheduler_config config = rig_config();
    config.limits.sequences = 1;
    config.max_waiting = 6;
    struct rig *rig = rig_new(config, 400);
    struct rig_call flood[6], patient, quiet;
    for (int i = 0; i < 6; i++)
        send_as(rig, &flood[i], "flood", RIG_BASE, 4, 4);
    rig_step(rig);
    struct request request = rig_request(rig, &patient, RIG_BASE, 1, 4, 4);
    request.tenant = "patient";
    request.priority = 9;
    assert_true(rig_submit(rig, &patient, request));
    send_as(rig, &quiet, "quiet", RIG_BASE, 4, 4);
    assert_int_equal(flood[5].end.error.code, ERR_OVERLOADED);
    assert_false(patient.ended);
    rig_free(rig);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_tenant_takes_a_seat_from_one_that_has_them_all),
        cmocka_unit_test(test_background_work_takes_no_seat_from_waiting_requests),
        cmocka_unit_test(test_a_tenant_takes_kv_pages_from_one_that_has_them_all),
        cmocka_unit_test(test_a_request_that_is_starved_of_pages_keeps_no_idle_tenant_out),
        cmocka_unit_test(test_a_tenant_takes_room_under_the_ceiling_from_one_that_has_it_all),
        cmocka_unit_test(test_a_prompt_gets_rows_although_anothers_decodes_fill_the_step),
        cmocka_unit_test(test_shares_are_equal_but_for_what_a_tenant_does_not_want),
        cmocka_unit_test(test_a_keys_limit_bounds_its_running_sequences),
        cmocka_unit_test(test_a_full_queue_gives_up_the_longest_line_whoever_is_last),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
