/* The meter's folding and its failed writes, and the bucket behind a limit in tokens a minute. */
#include "tests/unit/unit.h"

#include "api/access/allowance.h"
#include "base/os/clock.h"
#include "history/meter.h"
#include "tests/unit/catalog/rig.h"

static int64_t requests_between(struct rig *rig, struct meter *meter, int64_t since_s,
                                int64_t until_s, int64_t precision_s)
{
    json_t *report = meter_report(meter, &(struct meter_query){BY_KEY, since_s, until_s, NULL},
                                  "base", &rig->err);
    assert_ok(rig, report);
    assert_int_equal(json_integer_value(json_object_get(report, "precision_s")), precision_s);
    const json_t *row = json_array_get(json_object_get(report, "rows"), 0);
    int64_t requests = json_integer_value(json_object_get(row, "requests"));
    assert_int_equal(json_integer_value(json_object_get(row, "prompt_tokens")), 5 * requests);
    assert_int_equal(json_integer_value(json_object_get(row, "cached_tokens")), 2 * requests);
    assert_int_equal(json_integer_value(json_object_get(row, "output_tokens")), 3 * requests);
    json_decref(report);
    return requests;
}

static const struct metered request = {1, 5, 2, 3};

static void test_folding_bounds_the_rows_and_keeps_every_sum(void **state)
{
    struct rig *rig = *state;
    struct database *db = store_database(rig->store);
    int64_t day_s = DAY_S, start_s = (clock_wall_ms() / 1000 / day_s - 10) * day_s;
    database_begin_write(db);
    for (int64_t i = 0; i < 144; i++) { /* three days, a request each half hour */
        db_add_metered(db, &(struct meter_row){SECOND_S, start_s + 1800 * i, "k", "", request});
        db_fold_meter(db, SECOND_S, 4, HOUR_S);
        db_fold_meter(db, HOUR_S, 22, DAY_S);
    }
    assert_int_equal(database_integer(db, "SELECT count(*) FROM meter", NULL), 4 + 22 + 2);
    int64_t too_old_s = start_s - METER_KEPT_DAYS * day_s;
    db_add_metered(db, &(struct meter_row){DAY_S, too_old_s, "k", "", request});
    db_add_metered(db, &(struct meter_row){DAY_S, too_old_s + 10 * day_s, "k", "", request});
    assert_ok(rig, database_finish(db, &rig->err));

    struct meter *meter;
    assert_ok(rig, meter_open(rig->store, &meter, &rig->err));
    for (int64_t from_s = start_s; from_s < start_s + 3 * day_s; from_s += day_s)
        assert_int_equal(requests_between(rig, meter, from_s, from_s + day_s, 1), 48);
    assert_int_equal(requests_between(rig, meter, start_s, start_s + 1, DAY_S), 48);
    int64_t hour_s = start_s + 2 * day_s;
    assert_int_equal(requests_between(rig, meter, hour_s, hour_s + 1, HOUR_S), 2);

    meter_add(meter, start_s, "k", "", request);
    assert_ok(rig, meter_flush(meter, &rig->err));
    assert_int_equal(requests_between(rig, meter, 0, start_s, 1), 1);
    meter_close(meter);
}

static void run_sql(struct rig *rig, const char *sql)
{
    struct database *db = store_database(rig->store);
    database_begin_write(db);
    database_run(db, sql, NULL);
    assert_ok(rig, database_finish(db, &rig->err));
}

static void test_counts_that_could_not_be_written_are_reported_and_written_later(void **state)
{
    struct rig *rig = *state;
    struct meter *meter;
    run_sql(rig, "CREATE TRIGGER refuse BEFORE INSERT ON meter WHEN NEW.start_s = 2 "
                 "BEGIN SELECT RAISE(FAIL, 'no'); END");
    assert_ok(rig, meter_open(rig->store, &meter, &rig->err));
    for (int64_t time_s = 2; time_s < 6; time_s++) {
        meter_add(meter, time_s, "k", "", request);
        assert_false(meter_flush(meter, &rig->err));
    }
    assert_int_equal(requests_between(rig, meter, 0, 5, 1), 3);
    run_sql(rig, "DROP TRIGGER refuse");
    meter_close(meter);
    assert_ok(rig, meter_open(rig->store, &meter, &rig->err));
    assert_int_equal(requests_between(rig, meter, 0, 9, 1), 4);
    meter_close(meter);
}

static void test_a_greedy_client_gets_its_limit_and_no_more(void **state)
{
    (void)state;
    const uint32_t per_minute = 600, prompt = 50, output = 2000;
    struct allowance allowance = {0};
    int64_t now_s = 1000, spent = 0;
    for (; now_s < 1000 + 100 * 60; spent += prompt + output) {
        allowance_refill(&allowance, per_minute, now_s * 1000000);
        assert_int_equal(allowance_wait_s(&allowance, per_minute, prompt), 0);
        allowance_spend(&allowance, prompt + output);
        now_s += allowance_wait_s(&allowance, per_minute, prompt);
    }
    assert_in_range(spent, 100 * per_minute, 101 * per_minute + output);

    allowance_refill(&allowance, per_minute, (now_s + DAY_S) * 1000000); /* Idling saves none up. */
    allowance_spend(&allowance, per_minute);
    assert_int_equal(allowance_wait_s(&allowance, per_minute, prompt), 5);
    assert_int_equal(allowance_wait_s(&allowance, per_minute, 10 * (uint64_t)per_minute), 60);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        rig_test(test_folding_bounds_the_rows_and_keeps_every_sum),
        rig_test(test_counts_that_could_not_be_written_are_reported_and_written_later),
        cmocka_unit_test(test_a_greedy_client_gets_its_limit_and_no_more),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
