#include "tests/unit/unit.h"

#include "base/memory.h"
#include "engine/replicas/routing.h"
#include "tests/unit/scheduler/rig.h"

#define HOME(count)         \
    {                       \
        .requests = (count) \
    }
#define AWAY(count)                            \
    {                                          \
        .requests = (count), .must_load = true \
    }
#define CHOICE(...)                                  \
    routing_choose((struct prospect[]){__VA_ARGS__}, \
                   sizeof((struct prospect[]){__VA_ARGS__}) / sizeof(struct prospect))

static void test_a_request_follows_its_adapter_unless_home_is_much_busier(void **state)
{
    (void)state;
    assert_int_equal(CHOICE(AWAY(0), HOME(0)), 1);
    assert_int_equal(CHOICE(AWAY(0), HOME(3)), 1);
    assert_int_equal(CHOICE(AWAY(0), HOME(4)), 0);
    assert_int_equal(CHOICE(AWAY(100), HOME(128)), 1);
    assert_int_equal(CHOICE(AWAY(100), HOME(129)), 0);
    assert_int_equal(CHOICE(HOME(9), AWAY(7), HOME(8)), 2);
}

static void test_a_new_adapter_goes_where_there_is_room(void **state)
{
    (void)state;
    assert_int_equal(
        CHOICE({.must_load = true, .room_pages = 5}, {.must_load = true, .room_pages = 6}), 1);
    assert_int_equal(CHOICE(AWAY(1), {.requests = 2, .must_load = true, .room_pages = 99}), 0);
    assert_int_equal(CHOICE({.room_pages = 5}, {.room_pages = 6}), 0);
}

static void test_starting_sooner_counts_for_more_than_the_adapter(void **state)
{
    (void)state;
    for (enum standing better = STANDING_OPEN; better < STANDING_OUT; better++)
        assert_int_equal(CHOICE({.standing = better + 1},
                                {.standing = better, .requests = 500, .must_load = true}),
                         1);
    assert_int_equal(CHOICE({.standing = STANDING_OUT}, {.standing = STANDING_OUT}), 2);
}

static void test_a_hot_adapter_ends_up_even_on_all(void **state)
{
    (void)state;
    struct prospect prospects[] = {AWAY(0), AWAY(0), HOME(0), AWAY(0)};
    for (int i = 0; i < 40; i++) {
        struct prospect *chosen = &prospects[routing_choose(prospects, COUNT_OF(prospects))];
        chosen->requests++;
        chosen->must_load = false;
    }
    for (size_t i = 0; i < COUNT_OF(prospects); i++)
        assert_int_equal(prospects[i].requests, 10);
}

/* The rig checks each token and its penalties against the request alone. */
static void test_a_moved_request_goes_on_where_it_fits(void **state)
{
    (void)state;
    struct rig *dying = rig_new(rig_config(), 64), *roomy = rig_new(rig_config(), 64);
    struct rig *small = rig_new(rig_config(), 4);
    struct rig_call call;
    rig_send(dying, &call, RIG_BASE, 10, 30);
    while (call.generated < 5)
        rig_step(dying);
    assert_true(rig_begin_step(dying));
    rig_kill_worker(dying);

    struct sequence *sequence = scheduler_find(&dying->scheduler, call.ticket);
    assert_false(scheduler_move(&dying->scheduler, &small->scheduler, sequence));
    rig_check_books(small);
    assert_true(scheduler_move(&dying->scheduler, &roomy->scheduler, sequence));
    assert_null(scheduler_find(&dying->scheduler, call.ticket));
    rig_check_books(dying);
    rig_run_until(roomy, &call.ended);
    assert_int_equal(call.end.reason, END_LENGTH);
    assert_int_equal(call.generated, 30);
    assert_int_equal(roomy->scheduler.totals.generated_tokens, 25);
    rig_free(dying);
    rig_free(small);
    rig_free(roomy);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_request_follows_its_adapter_unless_home_is_much_busier),
        cmocka_unit_test(test_a_new_adapter_goes_where_there_is_room),
        cmocka_unit_test(test_starting_sooner_counts_for_more_than_the_adapter),
        cmocka_unit_test(test_a_hot_adapter_ends_up_even_on_all),
        cmocka_unit_test(test_a_moved_request_goes_on_where_it_fits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
