#include "api/dialects/responses/store.h"
#include "tests/unit/unit.h"

#define HOUR_US INT64_C(3600000000)

static void put(struct response_store *store, char owner, const char *id, int64_t now_us)
{
    struct digest digest = digest_of(&owner, 1);
    struct buffer texts[STORED_TEXTS] = {0};
    buffer_append_text(&texts[STORED_SETTINGS], id);
    response_store_put(store, &digest, id, texts, now_us);
    buffer_free(&texts[STORED_SETTINGS]);
}

static bool has(struct response_store *store, char owner, const char *id, int64_t now_us)
{
    struct digest digest = digest_of(&owner, 1);
    struct buffer text = {0};
    bool found = response_store_get(store, &digest, id, STORED_SETTINGS, &text, now_us);
    assert_string_equal(buffer_text(&text), found ? id : "");
    buffer_free(&text);
    return found;
}

static void test_the_owner_who_holds_most_loses_its_oldest(void **state)
{
    (void)state;
    struct response_store *store = response_store_new(UINT64_C(3) * (RESPONSE_ENTRY_BYTES + 2));
    put(store, 'q', "q1", 0); /* The oldest of all. */
    put(store, 'b', "b1", 1);
    put(store, 'b', "b2", 2);
    assert_true(has(store, 'b', "b1", 2));
    put(store, 'b', "b3", 3);

    assert_false(has(store, 'b', "b1", 3));
    assert_true(has(store, 'b', "b2", 3) && has(store, 'b', "b3", 3));
    assert_true(has(store, 'q', "q1", 3));
    assert_false(has(store, 'b', "q1", 3));
    response_store_free(store);
}

static void test_deleting_makes_room(void **state)
{
    (void)state;
    struct response_store *store = response_store_new(UINT64_C(2) * (RESPONSE_ENTRY_BYTES + 2));
    struct digest owner = digest_of("a", 1);
    put(store, 'a', "a1", 0);
    put(store, 'a', "a2", 0);
    assert_true(response_store_delete(store, &owner, "a2", 0));
    put(store, 'a', "a3", 0);
    assert_true(has(store, 'a', "a1", 0) && has(store, 'a', "a3", 0));
    response_store_free(store);
}

static void test_an_entry_lasts_a_day(void **state)
{
    (void)state;
    struct response_store *store = response_store_new(MIB);
    put(store, 'a', "old", 0);
    put(store, 'a', "new", HOUR_US);
    assert_true(has(store, 'a', "old", 24 * HOUR_US - 1));
    assert_false(has(store, 'a', "old", 24 * HOUR_US));
    assert_true(has(store, 'a', "new", 24 * HOUR_US));
    response_store_free(store);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_owner_who_holds_most_loses_its_oldest),
        cmocka_unit_test(test_deleting_makes_room),
        cmocka_unit_test(test_an_entry_lasts_a_day),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
