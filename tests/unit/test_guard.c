/* The guard's test, on simulated traffic. LORAD_GUARD_TRIALS=N prints how it fares over N trials of
 * each kind, for `make guard-simulation`. */
#include "tests/unit/unit.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "control/canaries/evidence.h"
#include "kernels/random.h"

#define NOW_MS 1800000000000
#define TOKEN_LIMIT 1000
#define NEVER 0

/* What a version does to a reply. */
struct temper {
    double error_chance;
    double length; /* a factor; past TOKEN_LIMIT a reply is cut off */
    double token_us;
};

static const struct temper usual = {0.005, 1, 10000};

struct world {
    uint64_t seed, counter;
    double share;
    uint64_t users; /* 0 for requests without a session */
    struct temper live, canary;
    struct evidence evidence;
    char verdict[256];
};

static double uniform(uint64_t seed, uint64_t counter)
{
    return ((double)(random_bits(seed, counter) >> 11) + 0.5) * 0x1p-53;
}

static double roll(struct world *world)
{
    return uniform(world->seed, world->counter++);
}

static struct world world_of(uint64_t seed, double share, uint64_t users, struct temper canary)
{
    return (struct world){.seed = random_bits(seed, 0),
                          .share = share,
                          .users = users,
                          .live = usual,
                          .canary = canary};
}

static bool condemns(struct world *world)
{
    char *verdict = evidence_verdict(&world->evidence, NOW_MS);
    snprintf(world->verdict, sizeof world->verdict, "%s", verdict ? verdict : "");
    free(verdict);
    return *world->verdict;
}

/* A few users send most of the requests, and each has habits: its replies are up to eight times
 * longer or shorter than the median, and one user in ten often sends what fails. */
static void send_one(struct world *world, uint64_t tenant)
{
    uint64_t user =
        world->users ? (uint64_t)pow((double)world->users + 1, roll(world)) : world->counter;
    uint64_t traits = random_bits(~world->seed, user);
    struct draw draw = {.session = world->users ? traits | 1 : NO_SESSION,
                        .share = world->share,
                        .to_canary = uniform(traits, 0) < world->share,
                        .guarded = true};
    const struct temper *temper = draw.to_canary ? &world->canary : &world->live;
    double habit = exp2(3 * (uniform(traits, 1) + uniform(traits, 2) - 1));
    double tokens = ceil(80 * temper->length * habit * exp2(2 * roll(world) - 1));
    struct observation observation = {
        .time_ms = NOW_MS,
        .tenant = tenant,
        .failed = roll(world) < temper->error_chance + (uniform(traits, 3) < 0.1 ? 0.05 : 0),
        .cut_off = tokens > TOKEN_LIMIT,
        .output_tokens = fmin(tokens, TOKEN_LIMIT),
        .asked_limit = TOKEN_LIMIT,
        .generating_us = (int64_t)(fmin(tokens, TOKEN_LIMIT) * temper->token_us),
    };
    evidence_add(&world->evidence, &draw, &observation);
}

/* After how many requests the guard fires, or NEVER. It looks after each one. */
static int watch(struct world *world, int requests)
{
    for (int i = 1; i <= requests; i++) {
        send_one(world, 0);
        if (condemns(world))
            return i;
    }
    return NEVER;
}

static const struct {
    const char *verdict;
    struct temper temper;
} faults[] = {
    {"more errors", {0.5, 1, 10000}},
    {"more errors", {0.1, 1, 10000}},
    {"more replies cut off", {0.005, 100, 10000}},
    {"longer output", {0.005, 2.5, 4000}},
    {"shorter output", {0.005, 0.001, 10000}},
    {"higher latency", {0.005, 1, 40000}},
    {"more errors", {1, 1, 10000}},
};

static void test_equal_versions_pass_however_lopsided_the_traffic(void **state)
{
    (void)state;
    static const double shares[] = {0.02, 0.1, 0.5, 0.9};
    static const uint64_t users[] = {0, 3, 30, 3000};
    for (uint64_t seed = 0; seed < 48; seed++) {
        struct world world = world_of(seed, shares[seed % 4], users[seed / 4 % 4], usual);
        assert_int_equal(watch(&world, 4000), NEVER);

        /* An outage that hits both sides, and a wider share afterwards. */
        world.live = world.canary = (struct temper){0.6, 5, 50000};
        assert_int_equal(watch(&world, 500), NEVER);
        world.live = world.canary = usual;
        world.share = fmax(world.share, 0.75);
        assert_int_equal(watch(&world, 1000), NEVER);
    }
}

static void test_each_fault_is_found_and_named(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(faults); i++)
        for (uint64_t users = 0; users <= 3000; users += 3000) {
            struct world world = world_of(i, 0.1, users, faults[i].temper);
            assert_int_not_equal(watch(&world, 20000), NEVER);
            assert_contains(world.verdict, faults[i].verdict);
        }
}

static void test_a_few_users_are_enough_if_all_their_requests_fail(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 20; seed++) {
        struct world world = world_of(seed, seed % 2 ? 0.5 : 0.1, 30, (struct temper){1, 1, 10000});
        bool ended = watch(&world, 6000) != NEVER;
        assert_int_equal(ended, world.evidence.canary.recent.requests > 0);
    }
}

static void test_a_better_or_slightly_worse_canary_passes(void **state)
{
    (void)state;
    const struct temper tempers[] = {{0, 0.5, 5000}, {0.007, 1.1, 11000}};
    for (size_t i = 0; i < COUNT_OF(tempers); i++) {
        struct world world = world_of(i, 0.5, 0, tempers[i]);
        assert_int_equal(watch(&world, 50000), NEVER);
    }
}

static void test_a_long_good_run_earns_no_credit(void **state)
{
    (void)state;
    struct world world = world_of(1, 0.1, 0, (struct temper){0, 1, 10000});
    world.live.error_chance = 0.2;
    assert_int_equal(watch(&world, 50000), NEVER);
    world.live = usual;
    world.canary.error_chance = 1;
    assert_int_not_equal(watch(&world, 1500), NEVER);
}

static void fail_on_canary(struct world *world, uint64_t tenant, uint64_t session)
{
    struct draw draw = {
        .session = session, .share = world->share, .to_canary = true, .guarded = true};
    evidence_add(&world->evidence, &draw,
                 &(struct observation){.time_ms = NOW_MS, .tenant = tenant, .failed = true});
}

static void test_one_session_counts_once(void **state)
{
    (void)state;
    struct world world = world_of(1, 0.01, 0, usual);
    assert_int_equal(watch(&world, 2000), NEVER);
    for (int i = 0; i < 5000; i++)
        fail_on_canary(&world, 0, 77);
    assert_false(condemns(&world));
    for (int i = 0; i < 10; i++)
        fail_on_canary(&world, 0, random_bits(1, i));
    assert_true(condemns(&world));
}

static void test_a_version_that_does_not_load_needs_no_second_session(void **state)
{
    (void)state;
    struct world world = world_of(1, 0.1, 0, usual);
    assert_int_equal(watch(&world, 100), NEVER);
    struct draw draw = {.session = 77, .share = 0.1, .to_canary = true, .guarded = true};
    for (int i = 0; i < 20; i++)
        evidence_add(&world.evidence, &draw,
                     &(struct observation){.time_ms = NOW_MS, .failed = true, .unloadable = true});
    assert_true(condemns(&world));
}

static void test_one_tenant_is_outvoted_whatever_sessions_it_invents(void **state)
{
    (void)state;
    struct world world = world_of(1, 0.5, 0, usual);
    for (int i = 0; i < 1000; i++)
        send_one(&world, 1);
    for (int i = 0; i < 5000; i++)
        fail_on_canary(&world, 2, random_bits(1, i));
    assert_false(condemns(&world));
    for (int i = 0; i < 20; i++)
        fail_on_canary(&world, 1, NO_SESSION);
    assert_true(condemns(&world));
}

/* ---- The long run */

static int by_value(const void *left, const void *right)
{
    return *(const int *)left - *(const int *)right;
}

static void simulate(const char *what, struct temper canary, int trials)
{
    static const uint64_t users[] = {0, 30, 3000};
    int *took = xcalloc(trials, sizeof *took), most = 100000;
    for (size_t kind = 0; kind < 2 * COUNT_OF(users); kind++) {
        double share = kind % 2 ? 0.5 : 0.1;
        int fired = 0;
        for (int trial = 0; trial < trials; trial++) {
            struct world world =
                world_of((uint64_t)trial * 8 + kind, share, users[kind / 2], canary);
            took[fired] = watch(&world, most);
            fired += took[fired] != NEVER;
        }
        qsort(took, fired, sizeof *took, by_value);
        printf("%-22s errors %.3f, share %.1f, %4d users: ended %d of %d, median after %d\n", what,
               canary.error_chance, share, (int)users[kind / 2], fired, trials,
               fired ? took[fired / 2] : 0);
    }
    free(took);
}

int main(void)
{
    const char *trials = getenv("LORAD_GUARD_TRIALS");
    if (trials) {
        int count = (int)strtol(trials, NULL, 10);
        simulate("equal", usual, count);
        for (size_t i = 0; i < COUNT_OF(faults); i++)
            simulate(faults[i].verdict, faults[i].temper, count / 5);
        return 0;
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_equal_versions_pass_however_lopsided_the_traffic),
        cmocka_unit_test(test_each_fault_is_found_and_named),
        cmocka_unit_test(test_a_few_users_are_enough_if_all_their_requests_fail),
        cmocka_unit_test(test_a_better_or_slightly_worse_canary_passes),
        cmocka_unit_test(test_a_long_good_run_earns_no_credit),
        cmocka_unit_test(test_one_session_counts_once),
        cmocka_unit_test(test_a_version_that_does_not_load_needs_no_second_session),
        cmocka_unit_test(test_one_tenant_is_outvoted_whatever_sessions_it_invents),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
