#include "tests/unit/unit.h"

#include "engine/scheduler/memory/prefix_cache.h"

static void assert_ledger(const struct pool *pool, uint32_t adapters, uint32_t kv, uint32_t cached)
{
    assert_int_equal(pool->counts[PAGE_ADAPTER], adapters);
    assert_int_equal(pool->counts[PAGE_KV], kv);
    assert_int_equal(pool->counts[PAGE_CACHED], cached);
    assert_int_equal(pool->counts[PAGE_FREE], pool->pages - adapters - kv - cached);
}

static void test_a_freed_page_serves_the_other_use(void **state)
{
    (void)state;
    struct pool pool;
    pool_init(&pool, 2);
    uint32_t adapter = pool_take(&pool, PAGE_ADAPTER);
    assert_int_not_equal(pool_take(&pool, PAGE_KV), adapter);
    assert_ledger(&pool, 1, 1, 0);
    pool_move(&pool, adapter, PAGE_FREE);
    assert_int_equal(pool_take(&pool, PAGE_KV), adapter);
    assert_ledger(&pool, 0, 2, 0);
    pool_destroy(&pool);
}

static void test_a_key_covers_the_tokens_before_its_page(void **state)
{
    (void)state;
    const uint32_t tokens[] = {1, 2, 3};
    struct digest root = {0};
    struct digest one = prefix_key(&root, tokens, 2), other = prefix_key(&root, tokens + 1, 2);
    assert_false(digest_equal(&one, &other));
    struct digest after_one = prefix_key(&one, tokens, 2);
    struct digest after_other = prefix_key(&other, tokens, 2);
    assert_false(digest_equal(&after_one, &after_other));
}

static void test_only_unheld_pages_are_evicted_least_recent_first(void **state)
{
    (void)state;
    struct pool pool;
    struct prefix_cache cache;
    pool_init(&pool, 4);
    prefix_cache_init(&cache, &pool, &(struct cache_shape){.block_pages = {1}});
    const struct digest keys[] = {{{1}}, {{2}}, {{3}}};
    uint32_t pages[3];
    for (int i = 0; i < 3; i++) {
        pages[i] = prefix_cache_take(&cache, CACHE_FULL);
        prefix_cache_publish(&cache, pages[i], &keys[i]);
        prefix_cache_release(&cache, pages[i]);
    }
    prefix_cache_hold(&cache, pages[0]);
    prefix_cache_hold(&cache, pages[0]);
    prefix_cache_release(&cache, pages[0]);
    assert_ledger(&pool, 0, 1, 2);

    assert_true(prefix_cache_evict(&cache));
    assert_int_equal(prefix_cache_find(&cache, CACHE_FULL, &keys[1]), NO_PAGE);
    assert_int_equal(prefix_cache_find(&cache, CACHE_FULL, &keys[2]), pages[2]);
    assert_true(prefix_cache_evict(&cache));
    assert_false(prefix_cache_evict(&cache));
    assert_int_equal(prefix_cache_find(&cache, CACHE_FULL, &keys[0]), pages[0]);

    uint32_t twin = prefix_cache_take(&cache, CACHE_FULL);
    prefix_cache_publish(&cache, twin, &keys[0]);
    prefix_cache_release(&cache, twin);
    assert_int_equal(prefix_cache_find(&cache, CACHE_FULL, &keys[0]), pages[0]);
    assert_ledger(&pool, 0, 1, 0);
    prefix_cache_destroy(&cache);
    pool_destroy(&pool);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_freed_page_serves_the_other_use),
        cmocka_unit_test(test_a_key_covers_the_tokens_before_its_page),
        cmocka_unit_test(test_only_unheld_pages_are_evicted_least_recent_first),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
