/* Where layers lie in the blocks of their groups, at the sizes of published models. */
#include "tests/unit/unit.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/size.h"
#include "kernels/cache.h"

#define TOKENS 4
#define UNIT_BYTES 64

struct laid_out {
    struct page_layout page;
    struct cache_layout cache;
    uint64_t used_bytes[CACHE_GROUPS];
};

static void claim(const struct laid_out *laid, bool *taken, enum cache_group group, struct place at,
                  uint64_t size_bytes)
{
    assert_true(at.page < laid->cache.shape.block_pages[group]);
    assert_true(at.byte + size_bytes <= laid->page.bytes);
    uint64_t start = (uint64_t)at.page * laid->page.bytes + at.byte;
    for (uint64_t unit = start / UNIT_BYTES; unit < (start + size_bytes) / UNIT_BYTES; unit++) {
        assert_false(taken[unit]);
        taken[unit] = true;
    }
}

/* Fails if any two things share a byte, or if one crosses a page. */
static void check_group(struct laid_out *laid, uint32_t layers, enum cache_group group)
{
    uint64_t block_bytes = (uint64_t)laid->cache.shape.block_pages[group] * laid->page.bytes;
    bool *taken = xcalloc(block_bytes / UNIT_BYTES + 1, sizeof *taken);
    for (uint32_t i = 0; i < layers; i++) {
        const struct cache_layer *layer = &laid->cache.layers[i];
        if (layer->group != group || layer->need.borrows)
            continue;
        uint64_t kv_bytes =
            laid->cache.format == KV_FP8
                ? (uint64_t)2 * layer->need.kv_heads * layer->head_bytes
                : (uint64_t)TOKENS * 2 * layer->need.kv_heads * layer->need.head_dim * 2;
        if (kv_bytes)
            claim(laid, taken, group, layer->kv, kv_bytes);
        laid->used_bytes[group] += kv_bytes;
        for (int part = 0; part < STATE_PARTS; part++) {
            struct state_array array = layer->need.state[part];
            for (uint32_t item = 0; item < array.items; item++)
                claim(laid, taken, group,
                      place_of_item(layer->state[part], item, array.item_bytes, laid->page.bytes),
                      array.item_bytes);
            laid->used_bytes[group] += (uint64_t)array.items * array.item_bytes;
        }
    }
    free(taken);
}

static void lay_out(const struct cache_need *needs, uint32_t layers, struct laid_out *out)
{
    uint64_t bytes = TOKENS * cache_token_bytes(needs, layers, DTYPE_BF16);
    *out = (struct laid_out){
        .page = {DTYPE_BF16, TOKENS,
                 round_up(MAX(bytes, cache_item_bytes(needs, layers)), DEVICE_ALIGNMENT), 1}};
    cache_lay_out(needs, layers, out->page, &out->cache);
    for (int group = 0; group < CACHE_GROUPS; group++)
        check_group(out, layers, group);
}

/* Where a layer starts, in elements of a page that is [layer][side][kv_head][token][head_dim]. */
static uint32_t kv_index(const struct model_shape *shape, uint32_t layer)
{
    return layer * 2 * shape->kv_heads * TOKENS * shape->head_dim;
}

static void test_layers_that_are_alike_lie_where_kv_index_says(void **state)
{
    (void)state;
    const struct model_shape shape = {.layers = 7, .kv_heads = 3, .head_dim = 32};
    struct cache_need needs[7];
    for (uint32_t i = 0; i < shape.layers; i++)
        needs[i] = (struct cache_need){.kv_heads = 3, .head_dim = 32};
    struct laid_out laid;
    lay_out(needs, shape.layers, &laid);
    assert_int_equal(laid.page.bytes, 2 * kv_index(&shape, shape.layers));
    assert_memory_equal(laid.cache.shape.block_pages, ((uint32_t[]){1, 0, 0}),
                        sizeof laid.cache.shape.block_pages);
    for (uint32_t i = 0; i < shape.layers; i++)
        assert_int_equal(laid.cache.layers[i].kv.byte, 2 * kv_index(&shape, i));
}

/* Gemma 4's layers: a windowed one keeps twice as much of a token as a full one. */
static void test_any_mix_of_unlike_layers_leaves_at_most_an_eighth_unused(void **state)
{
    (void)state;
    const struct cache_need full = {.kv_heads = 2, .head_dim = 512};
    const struct cache_need windowed = {.kv_heads = 8, .head_dim = 256, .window = 1024};
    struct cache_need needs[30];
    for (uint32_t full_layers = 1; full_layers < COUNT_OF(needs); full_layers++) {
        for (uint32_t i = 0; i < COUNT_OF(needs); i++)
            needs[i] = (size_t)i * 7 % COUNT_OF(needs) < full_layers ? full : windowed;
        struct laid_out laid;
        lay_out(needs, COUNT_OF(needs), &laid);
        const uint32_t *pages = laid.cache.shape.block_pages;
        uint64_t taken = (uint64_t)(pages[CACHE_FULL] + pages[CACHE_WINDOW]) * laid.page.bytes;
        assert_true(8 * (laid.used_bytes[CACHE_FULL] + laid.used_bytes[CACHE_WINDOW]) >= 7 * taken);
        assert_int_equal(laid.cache.shape.window, 1024);
    }
}

static void test_borrowed_kv_takes_no_room_and_lasts_as_long_as_any_reader_needs(void **state)
{
    (void)state;
    const struct cache_need needs[] = {
        {.kv_heads = 1, .head_dim = 64, .window = 8},
        {.kv_heads = 1, .head_dim = 64, .window = 8},
        {.kv_heads = 1, .head_dim = 64, .window = 8},
        {.kv_heads = 1, .head_dim = 64, .window = 12, .borrows = true, .lender = 1},
        {.kv_heads = 1, .head_dim = 64, .borrows = true, .lender = 2},
    };
    struct laid_out laid;
    lay_out(needs, COUNT_OF(needs), &laid);
    const struct cache_layer *layers = laid.cache.layers;
    assert_memory_equal(laid.cache.shape.block_pages, ((uint32_t[]){1, 2, 0}),
                        sizeof laid.cache.shape.block_pages);
    assert_int_equal(laid.cache.shape.window, 12);
    assert_true(layers[3].group == CACHE_WINDOW && layers[3].kv.page == layers[1].kv.page);
    assert_true(layers[2].group == CACHE_FULL && layers[4].group == CACHE_FULL);
}

/* Qwen3.5-9B: 48 MiB of matrices and 2.25 MiB for the convolutions, in pages of 128 KiB. */
static void test_a_state_fills_the_many_pages_that_it_lies_in(void **state)
{
    (void)state;
    const struct cache_need attention = {.kv_heads = 4, .head_dim = 256};
    const struct cache_need delta = {.state = {{32, 128 * 128 * 4}, {64, 3 * 128 * 4}}};
    struct cache_need needs[32];
    for (uint32_t i = 0; i < COUNT_OF(needs); i++)
        needs[i] = i % 4 == 3 ? attention : delta;
    struct laid_out laid;
    lay_out(needs, COUNT_OF(needs), &laid);
    assert_int_equal(laid.page.bytes, 128 * KIB);
    assert_in_range(laid.cache.shape.block_pages[CACHE_STATE], 402, 403);
}

/* Layers, KV heads, their width, and a page's tokens in 16 bits: those of published models, and
 * last a number of layers that no pages divide evenly. */
static void test_fp8_holds_nine_fifths_of_the_tokens_in_the_same_pages(void **state)
{
    (void)state;
    static const uint32_t models[][4] = {{32, 8, 128, 16}, {30, 3, 64, 64}, {32, 32, 128, 4},
                                         {40, 40, 128, 2}, {32, 32, 96, 4}, {80, 8, 128, 8},
                                         {126, 8, 128, 4}, {61, 16, 128, 4}};
    for (size_t i = 0; i < COUNT_OF(models); i++) {
        uint32_t layers = models[i][0], plain_tokens = models[i][3];
        struct cache_need needs[MAX_LAYERS],
            need = {.kv_heads = models[i][1], .head_dim = models[i][2]};
        for (uint32_t layer = 0; layer < layers; layer++)
            needs[layer] = need;
        uint32_t heads = 2 * need.kv_heads;
        struct laid_out laid = {.page = {DTYPE_BF16, plain_tokens,
                                         plain_tokens * layers * heads * need.head_dim * 2, 1}};
        laid.page.tokens = cache_fp8_tokens(needs, layers, laid.page);
        cache_lay_out_fp8(needs, layers, laid.page, &laid.cache);
        assert_true(laid.cache.layers->head_bytes >= laid.page.tokens * (need.head_dim + 2));
        check_group(&laid, layers, CACHE_FULL);
        assert_true(5 * laid.page.tokens >=
                    9 * plain_tokens * laid.cache.shape.block_pages[CACHE_FULL]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_layers_that_are_alike_lie_where_kv_index_says),
        cmocka_unit_test(test_any_mix_of_unlike_layers_leaves_at_most_an_eighth_unused),
        cmocka_unit_test(test_borrowed_kv_takes_no_room_and_lasts_as_long_as_any_reader_needs),
        cmocka_unit_test(test_a_state_fills_the_many_pages_that_it_lies_in),
        cmocka_unit_test(test_fp8_holds_nine_fifths_of_the_tokens_in_the_same_pages),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
