/* Events, swaps, memory samples and usage: what the queries give, and what a restart keeps. */
#include "tests/unit/unit.h"

#include "adapters/catalog/upkeep.h"
#include "db/database.h"
#include "tests/unit/catalog/rig.h"

static json_t *events(struct rig *rig, struct event_filter filter)
{
    json_t *found = history_events(rig->history, filter, &rig->err);
    assert_ok(rig, found);
    return found;
}

static const char *message(const json_t *list, size_t index)
{
    return json_string_value(json_object_get(json_array_get(list, index), "message"));
}

static double number(const json_t *object, const char *key)
{
    assert_true(json_is_number(json_object_get(object, key)));
    return json_number_value(json_object_get(object, key));
}

static void test_events_are_found_by_cursor_name_or_content(void **state)
{
    struct rig *rig = *state;
    struct digest digest = rig_add(rig, "sql", 1).digest;
    rig_add(rig, "twin", 1);
    struct content *content = rig_version(rig, "twin");
    history_event(rig->history, EVENT_EVICT, content, "cpu:0", "Evicted");
    history_event(rig->history, EVENT_WORKER, NULL, "cpu:0", "Restarted");
    content_release(content);
    rig_reopen(rig);

    json_t *newest = events(rig, (struct event_filter){.limit = 3});
    assert_contains(message(newest, 0), "Added twin@1 from");
    assert_string_equal(message(newest, 2), "Restarted");
    int64_t cursor = number(json_array_get(newest, 0), "id");
    json_t *next = events(rig, (struct event_filter){.after_id = cursor, .limit = 1});
    assert_int_equal(json_array_size(next), 1);
    assert_string_equal(message(next, 0), "Evicted");
    json_t *own = events(rig, (struct event_filter){.name = "twin", .digest = &digest, .limit = 9});
    assert_int_equal(json_array_size(own), 2);
    assert_string_equal(message(own, 1), "Evicted");
    json_decref(newest);
    json_decref(next);
    json_decref(own);
}

static void test_swaps_are_summarized_by_stage(void **state)
{
    struct rig *rig = *state;
    rig_add(rig, "sql", 1);
    struct content *content = rig_version(rig, "sql");
    for (int64_t ms = 200; ms >= 1; ms--)
        history_swap(rig->history, SWAP_HOST_TO_DEVICE, content, "cpu:0", ms * 1000);
    content_release(content);
    rig_reopen(rig);

    content = rig_version(rig, "sql");
    assert_int_equal(history_last_swap_us(rig->history, content, SWAP_HOST_TO_DEVICE), 1000);
    assert_true(history_last_swap_us(rig->history, content, SWAP_DISK_TO_HOST) < 0);
    json_t *swaps =
        history_swaps(rig->history, SWAP_HOST_TO_DEVICE, content, 86400000, 2, &rig->err);
    assert_true(number(swaps, "count") == 200 && number(swaps, "p50_ms") == 100 &&
                number(swaps, "p99_ms") == 198 && number(swaps, "max_ms") == 200);
    json_t *trend = json_object_get(swaps, "trend_p99_ms");
    assert_true(json_is_null(json_array_get(trend, 0)));
    assert_true(json_number_value(json_array_get(trend, 1)) == 198);
    json_t *buckets = json_object_get(swaps, "histogram");
    json_t *last = json_array_get(buckets, json_array_size(buckets) - 1);
    assert_true(number(last, "le_ms") == 256 && number(last, "count") == 200 - 128);
    assert_true(number(json_array_get(json_object_get(swaps, "slowest"), 9), "ms") == 191);

    json_t *none = history_swaps(rig->history, SWAP_DISK_TO_HOST, NULL, 0, 0, &rig->err);
    assert_true(number(none, "count") == 0 && json_is_null(json_object_get(none, "p50_ms")));
    json_decref(none);
    json_decref(swaps);
    content_release(content);
}

static void test_usage_adds_up_across_versions_and_restarts(void **state)
{
    struct rig *rig = *state;
    rig_add(rig, "sql", 1);
    for (uint32_t version = 1; version <= 2; version++, rig_reopen(rig)) {
        history_request(rig->history, "sql", 1, (struct usage){1, 0, 10, 5, 7, 100, 0});
        history_request(rig->history, "sql", version, (struct usage){1, 1, 20, 0, 0, 50, 0});
    }
    struct usage first = history_usage(rig->history, "sql", 1);
    assert_true(first.requests == 3 && first.errors == 1 && first.prompt_tokens == 40 &&
                first.output_tokens == 10 && first.first_token_us == 14 &&
                first.duration_us == 250 && first.last_used_ms > 0);
    assert_int_equal(history_usage(rig->history, "sql", 0).requests, 4);
    assert_int_equal(history_usage(rig->history, "other", 0).last_used_ms, 0);
}

static void test_memory_keeps_nothing_of_a_removed_version_but_the_names_sum(void **state)
{
    struct rig *rig = *state;
    const struct usage one = {.requests = 1};
    rig_add(rig, "sql", 1);
    struct content *content = rig_version(rig, "sql");
    const struct content removed = {.digest = content->digest};
    history_swap(rig->history, SWAP_HOST_TO_DEVICE, content, "cpu:0", 1000);
    content_release(content);
    history_request(rig->history, "sql", 1, one);
    history_request(rig->history, "sql", 1, one);
    rig_add(rig, "sql", 2);
    rig_reopen(rig);

    assert_true(catalog_remove(rig->catalog, "sql", 1, ANY_VERSION, &rig->err));
    upkeep_collect(rig->catalog);
    assert_int_equal(history_usage(rig->history, "sql", 1).requests, 0);
    assert_true(history_last_swap_us(rig->history, &removed, SWAP_HOST_TO_DEVICE) < 0);

    history_request(rig->history, "sql", 1, one); /* It was running at the removal. */
    rig_reopen(rig);
    assert_int_equal(history_usage(rig->history, "sql", 1).requests, 0);
    assert_int_equal(history_usage(rig->history, "sql", 0).requests, 3);
}

static void test_memory_samples_are_thinned_to_the_newest_of_a_step(void **state)
{
    struct rig *rig = *state;
    for (uint64_t i = 1; i <= 3; i++) {
        history_memory(rig->history, "cpu:0", (struct memory_sample){.kv = i << 32});
        history_memory(rig->history, "cpu:1", (struct memory_sample){.free = i});
    }
    json_t *samples = history_memory_samples(rig->history, 60000, INT64_MAX, &rig->err);
    assert_int_equal(json_array_size(samples), 2);
    assert_true(number(json_array_get(samples, 0), "kv") == 3 * 0x1p32);
    assert_true(number(json_array_get(samples, 1), "free") == 3);
    json_decref(samples);
}

static void test_a_storm_of_swaps_is_bounded_and_spares_other_events(void **state)
{
    struct rig *rig = *state;
    history_name_event(rig->history, EVENT_PROMOTE, "sql", "Promoted");
    for (int batch = 0; batch < 6; batch++) {
        for (int i = 0; i < 10000; i++)
            history_event(rig->history, EVENT_LOAD, NULL, NULL, "Loaded");
        json_decref(events(rig, (struct event_filter){.limit = 1}));
    }
    json_t *oldest = events(rig, (struct event_filter){.after_id = -1, .limit = 2});
    assert_string_equal(message(oldest, 0), "Promoted");
    assert_in_range(number(json_array_get(oldest, 1), "id"), 8000, 10002);
    json_decref(oldest);
}

static void test_recording_does_not_wait_for_the_database(void **state)
{
    struct rig *rig = *state;
    struct database *db = store_database(rig->store);
    database_begin_write(db);
    for (int i = 0; i < 60000; i++)
        history_event(rig->history, EVENT_LOAD, NULL, NULL, "Loaded");
    assert_ok(rig, database_finish(db, &rig->err));

    /* One batch may have been taken before the writer blocked; the queue holds one more. */
    json_t *newest = events(rig, (struct event_filter){.limit = 1});
    assert_in_range(number(json_array_get(newest, 0), "id"), 16384, 2 * 16384);
    json_decref(newest);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        rig_test(test_events_are_found_by_cursor_name_or_content),
        rig_test(test_swaps_are_summarized_by_stage),
        rig_test(test_usage_adds_up_across_versions_and_restarts),
        rig_test(test_memory_keeps_nothing_of_a_removed_version_but_the_names_sum),
        rig_test(test_memory_samples_are_thinned_to_the_newest_of_a_step),
        rig_test(test_a_storm_of_swaps_is_bounded_and_spares_other_events),
        rig_test(test_recording_does_not_wait_for_the_database),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
