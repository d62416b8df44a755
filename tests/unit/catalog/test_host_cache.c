/* The host cache holds exactly what packing the source gives, whatever happens on disk. */
#include "tests/unit/unit.h"

#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "adapters/host_cache/free_pages.h"
#include "adapters/host_cache/host_cache.h"
#include "adapters/pack/pack.h"
#include "base/files/file.h"
#include "base/memory.h"
#include "base/os/clock.h"
#include "base/os/jobs.h"
#include "tests/unit/catalog/rig.h"

#define VERSIONS 6

struct bench {
    struct rig *rig;
    struct host_cache *cache;
    struct content *versions[VERSIONS]; /* of equal size */
    char *runs[VERSIONS];               /* each one's source, packed into whole pages */
    atomic_int wrong;
};

struct answer {
    sem_t given;
    const uint32_t *pages;
    struct error err;
};

static char *pack_source(struct rig *rig, const char *folder)
{
    struct peft_adapter *peft =
        peft_open(folder, &(struct peft_options){.model = &rig->model}, &rig->err);
    assert_ok(rig, peft);
    char *run = xcalloc(pack_measure(peft, rig->base.page).pages, rig->base.page.bytes);
    assert_ok(rig, pack_write(peft, rig->base.page, 1, run, &rig->err));
    peft_close(peft);
    return run;
}

static struct bench bench_with_room_for(struct rig *rig, unsigned room)
{
    struct bench bench = {.rig = rig};
    for (unsigned i = 0; i < VERSIONS; i++) {
        char name[] = {(char)('a' + i), '\0'};
        if (!*rig_label(rig, name))
            rig_add(rig, name, i);
        bench.versions[i] = rig_version(rig, name);
        bench.runs[i] = pack_source(rig, rig_adapter(rig, i));
    }
    assert_ok(rig, host_cache_new(room * bench.versions[0]->size_bytes, rig->base.page.bytes,
                                  rig->history, &bench.cache, &rig->err));
    return bench;
}

static void bench_free(struct bench *bench)
{
    if (bench->cache)
        assert_int_equal(host_cache_usage(bench->cache).held_bytes, 0);
    host_cache_free(bench->cache);
    for (unsigned i = 0; i < VERSIONS; i++) {
        content_release(bench->versions[i]);
        free(bench->runs[i]);
    }
}

static void take_answer(void *context, struct content *content, const uint32_t *pages,
                        const struct error *err)
{
    (void)content;
    struct answer *answer = context;
    answer->pages = pages;
    if (err)
        answer->err = *err;
    sem_post(&answer->given);
}

static void ask(struct bench *bench, struct content *content, struct answer *answer)
{
    sem_init(&answer->given, 0, 0);
    host_cache_acquire(bench->cache, content, take_answer, answer);
}

static const uint32_t *await(struct answer *answer)
{
    sem_wait(&answer->given);
    return answer->pages;
}

/* Reads through the descriptor, as a worker would. */
static bool holds_run(struct bench *bench, const struct content *content, const uint32_t *pages,
                      const char *run)
{
    size_t page_bytes = bench->rig->base.page.bytes;
    char *page = xmalloc(page_bytes);
    bool equal = true;
    for (uint32_t i = 0; equal && i < content->pages; i++)
        equal = pread(host_cache_fd(bench->cache), page, page_bytes,
                      (off_t)(pages[i] * page_bytes)) == (ssize_t)page_bytes &&
                memcmp(page, run + i * page_bytes, page_bytes) == 0;
    free(page);
    return equal;
}

static bool use_version(struct bench *bench, struct content *content, const char *run,
                        struct error *err)
{
    struct answer answer;
    ask(bench, content, &answer);
    if (!await(&answer)) {
        *err = answer.err;
        return false;
    }
    bool right = holds_run(bench, content, answer.pages, run);
    host_cache_release(bench->cache, content);
    return right || fail_field(err, "", "%s has the wrong bytes", content->label);
}

static bool use(struct bench *bench, unsigned index)
{
    return use_version(bench, bench->versions[index], bench->runs[index], &bench->rig->err);
}

static enum host_state state_of(struct bench *bench, unsigned index)
{
    return host_cache_status(bench->cache, bench->versions[index]).state;
}

static void test_many_acquires_of_a_cold_version_share_one_load(void **state)
{
    struct bench bench = bench_with_room_for(*state, 2);
    struct content *content = bench.versions[0];
    static struct answer answers[100];
    for (size_t i = 0; i < COUNT_OF(answers); i++)
        ask(&bench, content, &answers[i]);
    for (size_t i = 0; i < COUNT_OF(answers); i++)
        assert_true(await(&answers[i]) &&
                    holds_run(&bench, content, answers[i].pages, bench.runs[0]));
    assert_int_equal(host_cache_usage(bench.cache).loads, 1);
    assert_int_equal(host_cache_status(bench.cache, content).holds, COUNT_OF(answers));
    assert_true(history_last_swap_us(bench.rig->history, content, SWAP_DISK_TO_HOST) >= 0);
    for (size_t i = 0; i < COUNT_OF(answers); i++)
        host_cache_release(bench.cache, content);
    bench_free(&bench);
}

static void test_a_prefetch_loads_for_a_later_acquire_but_takes_no_scarce_room(void **state)
{
    struct bench bench = bench_with_room_for(*state, 2);
    assert_true(host_cache_prefetch(bench.cache, bench.versions[0]));
    assert_int_not_equal(state_of(&bench, 0), HOST_ABSENT);
    struct answer answer;
    ask(&bench, bench.versions[0], &answer);
    assert_true(await(&answer) &&
                holds_run(&bench, bench.versions[0], answer.pages, bench.runs[0]));
    assert_int_equal(host_cache_usage(bench.cache).loads, 1);

    assert_false(host_cache_prefetch(bench.cache, bench.versions[1]));
    assert_int_equal(state_of(&bench, 1), HOST_ABSENT);
    host_cache_release(bench.cache, bench.versions[0]);
    bench_free(&bench);
}

static void await_memory(const struct bench *bench, uint64_t size_bytes)
{
    assert_int_equal(host_cache_reach_bytes(bench->cache), size_bytes);
    int64_t give_up_us = clock_now_us() + 60000000;
    struct stat status;
    while (fstat(host_cache_fd(bench->cache), &status) == 0 &&
           (uint64_t)status.st_blocks * 512 < size_bytes) {
        assert_true(clock_now_us() < give_up_us);
        clock_sleep_us(1000);
    }
}

static void test_memory_is_touched_ahead_of_use_and_within_the_size(void **state)
{
    struct bench bench = bench_with_room_for(*state, 4);
    uint64_t size_bytes = bench.versions[0]->size_bytes;
    host_cache_touch_ahead(bench.cache, 2 * size_bytes);
    await_memory(&bench, 2 * size_bytes);
    assert_ok(bench.rig, use(&bench, 0));
    await_memory(&bench, 3 * size_bytes);
    for (unsigned i = 0; i < VERSIONS; i++)
        assert_ok(bench.rig, use(&bench, i));
    await_memory(&bench, 4 * size_bytes);
    bench_free(&bench);
}

static void test_a_scan_of_cold_versions_leaves_the_busy_one(void **state)
{
    struct bench bench = bench_with_room_for(*state, 2);
    for (int i = 0; i < 3; i++)
        assert_ok(bench.rig, use(&bench, 0));
    for (unsigned i = 1; i < VERSIONS; i++)
        assert_ok(bench.rig, use(&bench, i));
    assert_int_equal(state_of(&bench, 0), HOST_RESIDENT);
    assert_int_equal(host_cache_usage(bench.cache).evictions, VERSIONS - 2);

    struct event_filter filter = {.digest = &bench.versions[1]->digest, .limit = 1};
    json_t *events = history_events(bench.rig->history, filter, &bench.rig->err);
    assert_contains(json_string_value(json_object_get(json_array_get(events, 0), "message")),
                    "to make room for c@1");
    json_decref(events);
    bench_free(&bench);
}

static void test_acquires_wait_in_order_while_all_is_held(void **state)
{
    struct bench bench = bench_with_room_for(*state, 1);
    struct answer answers[4];
    for (unsigned i = 0; i < 4; i++)
        ask(&bench, bench.versions[i], &answers[i]);
    assert_non_null(await(&answers[0]));
    assert_int_equal(state_of(&bench, 1), HOST_WAITING);
    assert_true(host_cache_cancel(bench.cache, bench.versions[1], &answers[1]));
    assert_false(host_cache_cancel(bench.cache, bench.versions[0], &answers[0]));

    host_cache_release(bench.cache, bench.versions[0]);
    assert_true(await(&answers[2]) &&
                holds_run(&bench, bench.versions[2], answers[2].pages, bench.runs[2]));
    assert_int_equal(state_of(&bench, 1), HOST_ABSENT);

    host_cache_free(bench.cache);
    bench.cache = NULL;
    assert_null(await(&answers[3]));
    assert_int_equal(answers[3].err.code, ERR_CANCELLED);
    assert_int_equal(sem_trywait(&answers[1].given), -1);
    bench_free(&bench);
}

static void test_a_version_that_can_never_fit_fails_with_the_numbers(void **state)
{
    struct rig *rig = *state;
    struct bench bench = bench_with_room_for(rig, 1);
    struct import_request request = {.name = "large", .source = rig_adapter_of_rank(rig, 9, 64)};
    assert_ok(rig, rig_import(rig, request, NULL));
    struct content *large = rig_version(rig, "large");
    assert_refused(rig, use_version(&bench, large, "", &rig->err), ERR_TOO_LARGE,
                   "large@1 takes 68.0 KiB, but the host cache holds 8.0 KiB");
    content_release(large);
    bench_free(&bench);
}

static void test_a_large_version_loads_into_scattered_pages(void **state)
{
    struct rig *rig = *state;
    const char *source = rig_adapter_of_rank(rig, 9, 8);
    assert_ok(rig,
              rig_import(rig, (struct import_request){.name = "large", .source = source}, NULL));
    struct content *large = rig_version(rig, "large");
    struct bench bench = bench_with_room_for(rig, 4);
    assert_true(large->pages > bench.versions[0]->pages);
    for (unsigned i = 0; i < 4; i++)
        assert_ok(rig, use(&bench, i));
    assert_true(host_cache_drop(bench.cache, bench.versions[0], "a test"));
    assert_true(host_cache_drop(bench.cache, bench.versions[2], "a test"));

    char *run = pack_source(rig, source);
    assert_ok(rig, use_version(&bench, large, run, &rig->err) && use(&bench, 1) && use(&bench, 3));
    assert_int_equal(host_cache_usage(bench.cache).evictions, 0);
    free(run);
    content_release(large);
    bench_free(&bench);
}

static void test_a_version_of_several_slices_is_read_whole(void **state)
{
    struct rig *rig = *state;
    rig->model.shape.layers = 40; /* 10 MiB at the largest rank */
    for (uint32_t i = 1; i < rig->model.shape.layers; i++)
        rig->model.layers[i] = rig->model.layers[0];
    for (uint32_t i = 0; i < rig->model.spec_count; i++)
        memset(rig->model.specs[i].layers, 0xff, sizeof rig->model.specs[i].layers);
    rig_reopen(rig);
    const char *source = rig_adapter_of_rank(rig, 9, MAX_RANK);
    assert_ok(rig,
              rig_import(rig, (struct import_request){.name = "large", .source = source}, NULL));
    struct content *large = rig_version(rig, "large");
    struct bench bench = {.rig = rig};
    assert_ok(rig,
              host_cache_new(large->size_bytes, RIG_PAGE_BYTES, NULL, &bench.cache, &rig->err));

    char *run = pack_source(rig, source);
    assert_ok(rig, folder_remove(rig_path(rig, rig->state, STORE_BLOBS), &rig->err));
    assert_ok(rig, use_version(&bench, large, run, &rig->err));
    host_cache_drop(bench.cache, large, "a test");
    rig_flip_last_byte(rig_packed_copy(rig, &large->digest));
    assert_refused(rig, use_version(&bench, large, run, &rig->err), ERR_CORRUPT, "missing");
    free(run);
    content_release(large);
    bench_free(&bench);
}

static void test_a_held_version_is_dropped_when_released(void **state)
{
    struct bench bench = bench_with_room_for(*state, 2);
    struct answer answer;
    ask(&bench, bench.versions[0], &answer);
    assert_non_null(await(&answer));
    assert_false(host_cache_drop(bench.cache, bench.versions[0], "a test"));
    assert_int_equal(state_of(&bench, 0), HOST_RESIDENT);
    host_cache_release(bench.cache, bench.versions[0]);
    assert_int_equal(state_of(&bench, 0), HOST_ABSENT);
    assert_int_equal(host_cache_usage(bench.cache).used_bytes, 0);
    bench_free(&bench);
}

static void test_a_missing_torn_or_corrupt_copy_is_packed_again(void **state)
{
    struct rig *rig = *state;
    struct bench bench = bench_with_room_for(rig, 1);
    unlink(rig_packed_copy(rig, &bench.versions[0]->digest));
    assert_int_equal(truncate(rig_packed_copy(rig, &bench.versions[1]->digest), 5000), 0);
    rig_flip_last_byte(rig_packed_copy(rig, &bench.versions[2]->digest));
    rename(rig_packed_copy(rig, &bench.versions[4]->digest),
           rig_packed_copy(rig, &bench.versions[3]->digest));
    for (unsigned i = 0; i < VERSIONS; i++) {
        assert_ok(rig, folder_remove(rig_adapter(rig, i), &rig->err));
        assert_ok(rig, use(&bench, i));
    }
    assert_int_equal(rig_file_count(rig, STORE_PACKED), VERSIONS);
    assert_true(rig_is_clean(rig));
    bench_free(&bench);
}

static void test_another_precision_is_packed_again(void **state)
{
    struct rig *rig = *state;
    rig_add(rig, "a", 0);
    rig->base.page.dtype = DTYPE_BF16;
    rig->base.page.bytes = 2048;
    rig_reopen(rig);
    struct bench bench = bench_with_room_for(rig, 1);
    assert_ok(rig, use(&bench, 0));
    bench_free(&bench);
}

static void test_a_corrupt_blob_is_never_served(void **state)
{
    struct rig *rig = *state;
    struct bench bench = bench_with_room_for(rig, 1);
    unlink(rig_packed_copy(rig, &bench.versions[0]->digest));
    rig_flip_last_byte(rig_weights_blob(rig, 0));
    assert_refused(rig, use(&bench, 0), ERR_CORRUPT, "a@1: adapter_model.safetensors: blob");
    assert_true(host_cache_status(bench.cache, bench.versions[0]).failed);
    assert_ok(rig, use(&bench, 1));

    rig_add(rig, "a", 0);
    assert_ok(rig, use(&bench, 0) && use(&bench, 1));
    assert_false(host_cache_status(bench.cache, bench.versions[0]).failed);
    bench_free(&bench);
}

static void churn(void *context, size_t turn)
{
    struct bench *bench = context;
    unsigned index = (uint32_t)(turn * 2654435761u) / 65536 % VERSIONS;
    struct error err;
    bench->wrong += !use_version(bench, bench->versions[index], bench->runs[index], &err);
    if (turn % 3 == 0)
        host_cache_drop(bench->cache, bench->versions[index], "a test");
}

static int lowest_free_descriptor(void)
{
    int fd = dup(STDERR_FILENO);
    close(fd);
    return fd;
}

static void test_churn_from_many_threads_is_right_and_leaks_nothing(void **state)
{
    struct bench bench = bench_with_room_for(*state, 2);
    int descriptor = lowest_free_descriptor();
    jobs_for_each(8, 10000, churn, &bench);
    assert_int_equal(bench.wrong, 0);
    for (unsigned i = 0; i < VERSIONS; i++)
        assert_true(host_cache_drop(bench.cache, bench.versions[i], "a test"));
    struct host_usage usage = host_cache_usage(bench.cache);
    assert_true(usage.loads > 1000 && !usage.used_bytes && !usage.resident && !usage.loading);
    assert_int_equal(lowest_free_descriptor(), descriptor);
    bench_free(&bench);
}

static void test_free_pages_come_in_the_lowest_run_that_fits(void **state)
{
    (void)state;
    struct free_pages free_pages = free_pages_new(10);
    uint32_t all[10], pages[4];
    free_pages_take(&free_pages, 10, all);
    free_pages_give(&free_pages, 5, (uint32_t[]){0, 4, 6, 8, 9});
    free_pages_give(&free_pages, 2, (uint32_t[]){5, 2});
    free_pages_take(&free_pages, 3, pages);
    assert_memory_equal(pages, ((uint32_t[]){4, 5, 6}), 3 * sizeof *pages);
    free_pages_take(&free_pages, 4, pages);
    assert_memory_equal(pages, ((uint32_t[]){0, 2, 8, 9}), sizeof pages);
    assert_int_equal(free_pages.count, 0);
    free_pages_end(&free_pages);
}

static void test_the_default_size_leaves_room_for_other_uses(void **state)
{
    (void)state;
    uint64_t memory_bytes = (uint64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    assert_in_range(host_cache_default_bytes(0), 64 << 20, memory_bytes / 2);
    assert_int_equal(host_cache_default_bytes(memory_bytes), 64 << 20);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        rig_test(test_many_acquires_of_a_cold_version_share_one_load),
        rig_test(test_a_prefetch_loads_for_a_later_acquire_but_takes_no_scarce_room),
        rig_test(test_memory_is_touched_ahead_of_use_and_within_the_size),
        rig_test(test_a_scan_of_cold_versions_leaves_the_busy_one),
        rig_test(test_acquires_wait_in_order_while_all_is_held),
        rig_test(test_a_version_that_can_never_fit_fails_with_the_numbers),
        rig_test(test_a_large_version_loads_into_scattered_pages),
        rig_test(test_a_version_of_several_slices_is_read_whole),
        rig_test(test_a_held_version_is_dropped_when_released),
        rig_test(test_a_missing_torn_or_corrupt_copy_is_packed_again),
        rig_test(test_another_precision_is_packed_again),
        rig_test(test_a_corrupt_blob_is_never_served),
        rig_test(test_churn_from_many_threads_is_right_and_leaks_nothing),
        cmocka_unit_test(test_free_pages_come_in_the_lowest_run_that_fits),
        cmocka_unit_test(test_the_default_size_leaves_room_for_other_uses),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
