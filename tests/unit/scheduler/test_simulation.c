/* Seeded worlds of arrivals, cancellations, drafts, late masks, commands, slow and failed loads and
 * deaths, for models with each choice of cache groups.
 *
 * The rig checks every token, every step's limits and the books. This adds that nobody waits
 * without bound, that a tenant below its share gets a seat within a second, and that all is given
 * back in the end. LORAD_SIMULATION_SEEDS sets how many worlds
 * run, and LORAD_SIMULATION_SEED the first.
 */
#include "tests/unit/unit.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/size.h"
#include "engine/scheduler/memory/footprint.h"
#include "kernels/random.h"
#include "tests/unit/scheduler/rig.h"

#define WORLDS 40
#define TICKS 5000
#define CLIENTS 24
#define OPERATORS 3
#define TENANTS 3
#define TICKS_IN_A_SECOND (1000000 / RIG_STEP_US)
#define MOST_OUTPUT_TOKENS 40

/* Clients keep the queue full for all TICKS, so a request that can starve overruns this. */
#define MOST_TICKS_WAITING 2500

/* A request that loses its seat and gets it back at every step overruns this. */
#define MOST_PREEMPTIONS 30

static const char *const tenant_names[TENANTS] = {"", "acme", "globex"};

struct world {
    struct rig *rig;
    uint64_t seed;
    uint64_t draws;
    uint32_t tick;
    uint32_t offline_ticks;
    bool saturated;      /* one version fills the ceiling, and nearly every request is for it */
    uint32_t calm;       /* trouble is this many times rarer than in the worst world */
    bool lopsided;       /* one tenant has most of the clients */
    uint32_t seat_limit; /* of the last tenant's key */
    uint64_t owed_tickets[TENANTS]; /* see check_shares */
    uint32_t ticks_behind[TENANTS];
    struct rig_call calls[CLIENTS];
    uint32_t sent_ticks[CLIENTS];
    struct rig_outcome outcomes[OPERATORS];
    uint32_t order_ticks[OPERATORS];
};

static struct {
    uint64_t steps, finished, preemptions, evictions, deaths, drafted, accepted;
    uint64_t ticks_owed, late_masks, resumed[CACHE_GROUPS];
} seen;

static char failure_note[96];

static uint32_t draw(struct world *world, uint32_t low, uint32_t high)
{
    return low + (uint32_t)(random_bits(world->seed, world->draws++) % (high - low + 1));
}

static bool one_in(struct world *world, uint32_t count)
{
    return draw(world, 1, count) == 1;
}

/* Low numbers are popular. */
static int draw_version(struct world *world)
{
    if (world->saturated && !one_in(world, 500))
        return 0;
    return (int)draw(world, 0, draw(world, 0, RIG_VERSIONS - 1));
}

/* Half of the worlds have full KV alone. The rest have any other choice of groups. */
static struct cache_shape draw_cache(struct world *world)
{
    uint32_t groups = one_in(world, 2) ? 1 : draw(world, 2, (1 << CACHE_GROUPS) - 1);
    struct cache_shape cache = {.block_tokens = RIG_PAGE_TOKENS};
    if (groups & 1 << CACHE_FULL)
        cache.block_pages[CACHE_FULL] = groups > 1 && one_in(world, 4) ? 2 : 1;
    if (groups & 1 << CACHE_WINDOW) {
        cache.block_pages[CACHE_WINDOW] = 2;
        cache.window = draw(world, 2, 20);
    }
    if (groups & 1 << CACHE_STATE)
        cache.block_pages[CACHE_STATE] = draw(world, 1, 5);
    return cache;
}

static void build_world(struct world *world)
{
    struct scheduler_config config = rig_config();
    config.limits.rows = draw(world, 8, 48);
    config.limits.sequences = draw(world, 2, 16);
    config.limits.terms = draw(world, 3, 12);
    config.limits.outputs = draw(world, 3, 16);
    config.limits.page_ids = draw(world, 60, 250);
    config.limits.adjustments = draw(world, RIG_VOCAB, 4 * RIG_VOCAB);
    config.limits.bands = draw(world, 3, 12);
    config.adapter_fraction = draw(world, 15, 95) / 100.0;
    config.max_waiting = draw(world, 8, 2 * CLIENTS);
    config.max_queue_us = one_in(world, 5) ? 200 * RIG_STEP_US : 0;
    config.draft_rows = draw(world, 4, 64);
    config.cache = draw_cache(world);
    config.limits.page_ids += 3 * MAX_SPANS * config.cache.block_pages[CACHE_STATE];
    uint32_t longest = footprint_pages(&config.cache, config.limits.rows, RIG_CONTEXT);
    uint32_t pool_pages = MAX(longest, 32) + draw(world, 0, 88);
    world->saturated = one_in(world, 5);
    if (world->saturated)
        config.adapter_fraction = 4.0 / pool_pages;
    world->rig = rig_new(config, pool_pages);
    world->rig->draft_tokens = one_in(world, 2) ? draw(world, 1, 16) : 0;
    world->calm = world->saturated || one_in(world, 2) ? 100 : 1;
    for (int i = 0; i < RIG_VERSIONS && !world->saturated; i++) {
        struct content_facts *facts = &world->rig->versions[i].facts;
        facts->rank = facts->pages = draw(world, 1, one_in(world, 6) ? 20 : 6);
    }
    world->lopsided = one_in(world, 2);
    world->seat_limit = one_in(world, 2) ? draw(world, 1, 4) : 0;
    for (int i = 0; i < CLIENTS; i++)
        world->calls[i].ended = true;
    for (int i = 0; i < OPERATORS; i++)
        world->outcomes[i].known = true;
}

static void send_request(struct world *world, uint32_t client)
{
    static const uint32_t stop_tokens[] = {7};
    struct rig_call *call = &world->calls[client];
    uint32_t prompt = draw(world, 1, one_in(world, 8) ? RIG_CONTEXT - MOST_OUTPUT_TOKENS : 24);
    uint32_t output = draw(world, 0, MOST_OUTPUT_TOKENS);
    struct request request =
        rig_request(world->rig, call, RIG_BASE, draw(world, 0, 5), prompt, output);
    for (uint32_t i = draw(world, 0, 2 * prompt); i < prompt; i++) /* so that prompts part */
        call->prompt[i] ^= 1;
    for (uint32_t terms = one_in(world, 6) ? draw(world, 0, 3) : 1; terms > 0; terms--) {
        int version = draw_version(world);
        rig_add_term(world->rig, &request, version, one_in(world, 8) ? 2 : 1);
    }
    uint32_t place = client % (world->lopsided ? CLIENTS / 2 : 4);
    uint32_t tenant = place < TENANTS ? place : 0;
    request.tenant = tenant_names[tenant];
    request.seat_limit = tenant == TENANTS - 1 ? world->seat_limit : 0;
    request.prompt_logprobs = one_in(world, 8);
    request.sampling.repetition_penalty = one_in(world, 4) ? 1.2F : 1;
    request.sampling.seed = draw(world, 1, 3); /* so that outputs repeat, and are shared too */
    request.sampling.seed |= one_in(world, 2) ? RIG_CYCLING : 0;
    request.sampling.frequency_penalty = one_in(world, 4) ? 0.5F : 0;
    request.min_tokens = one_in(world, 4) ? draw(world, 0, output) : 0;
    request.stop_tokens = stop_tokens;
    request.stop_count = one_in(world, 2);
    if (one_in(world, 8))
        rig_constrain(&request, call);
    world->sent_ticks[client] = world->tick;
    if (!rig_submit(world->rig, call, request)) {
        assert_true(call->refusal.code == ERR_TOO_LARGE || call->refusal.code == ERR_OVERLOADED);
        call->ended = true;
    }
}

static void give_order(struct world *world, uint32_t index)
{
    static const enum engine_command_kind kinds[] = {
        ENGINE_PRELOAD, ENGINE_EVICT, ENGINE_EVICT,        ENGINE_PIN,
        ENGINE_UNPIN,   ENGINE_UNPIN, ENGINE_SET_FRACTION,
    };
    struct order order = {.kind = kinds[draw(world, 0, COUNT_OF(kinds) - 1)]};
    order.fraction = draw(world, 5, 95) / 100.0;
    order.timeout_us = one_in(world, 4) ? 5 * RIG_STEP_US : 0;
    world->order_ticks[index] = world->tick;
    rig_order(world->rig, order, draw_version(world), &world->outcomes[index]);
}

/* What can happen at any moment, a step in flight or not. */
static void stir(struct world *world, bool winding_down)
{
    struct rig *rig = world->rig;
    for (uint32_t i = 0; i < CLIENTS; i++) {
        struct rig_call *call = &world->calls[i];
        if (!call->ended && one_in(world, 500 * world->calm)) {
            rig_cancel(rig, call);
        } else if (call->ended && !winding_down && one_in(world, 8)) {
            assert_true(call->end.preemptions <= MOST_PREEMPTIONS);
            seen.finished += call->generated > 0 && call->end.error.code == ERR_NONE;
            seen.late_masks += call->late_masks;
            send_request(world, i);
        }
    }
    for (uint32_t i = 0; i < OPERATORS; i++)
        if (world->outcomes[i].known && !winding_down && one_in(world, 100 * world->calm))
            give_order(world, i);
    for (int i = 0; i < RIG_VERSIONS; i++)
        if (rig->versions[i].loading && rig->scheduler.online && one_in(world, i % 4 ? 2 : 20))
            rig_end_load(rig, i, !one_in(world, 20 * world->calm));
    scheduler_advance(&rig->scheduler, rig->now_us);
    rig_check_books(rig);
}

/* After a plan. A tenant is owed a seat while its first request lacks a seat or KV pages and
 * another tenant runs two more. A quarter of the promised second leaves the rest for slow steps. */
static void check_shares(struct world *world)
{
    const struct scheduler *scheduler = &world->rig->scheduler;
    uint32_t running[TENANTS] = {0}, most = 0;
    const struct sequence *sequence;
    TAILQ_FOREACH (sequence, &scheduler->running, link)
        for (int i = 0; i < TENANTS; i++) {
            running[i] += strcmp(sequence->request.tenant, tenant_names[i]) == 0;
            most = MAX(most, running[i]);
        }
    for (int i = 0; i < TENANTS; i++) {
        TAILQ_FOREACH (sequence, &scheduler->queue.waiting, link)
            if (strcmp(sequence->request.tenant, tenant_names[i]) == 0)
                break;
        enum wait_cause cause = sequence ? scheduler_wait_cause(scheduler, sequence) : WAIT_NONE;
        bool owed = (cause == WAIT_STEP_ROOM || cause == WAIT_KV_PAGES) && running[i] + 2 <= most &&
                    !mix_wait_cause(sequence->mix);
        bool same = owed && sequence->ticket == world->owed_tickets[i];
        world->owed_tickets[i] = owed ? sequence->ticket : 0;
        world->ticks_behind[i] = same ? world->ticks_behind[i] + 1 : 0;
        seen.ticks_owed += owed;
        assert_true(world->ticks_behind[i] < TICKS_IN_A_SECOND / 4);
    }
}

static void tick(struct world *world, bool winding_down)
{
    struct rig *rig = world->rig;
    stir(world, winding_down);
    if (!rig->scheduler.online && --world->offline_ticks == 0)
        rig->scheduler.online = true;
    bool begun = rig->scheduler.online && rig_begin_step(rig);
    assert_true(begun || rig->scheduler.running_count == 0);
    check_shares(world);
    rig->now_us += RIG_STEP_US;
    world->tick++;
    stir(world, winding_down);
    if (rig->scheduler.online && one_in(world, 300 * world->calm)) {
        rig_kill_worker(rig);
        world->offline_ticks = draw(world, 1, 10);
        seen.deaths++;
    } else if (begun) {
        rig_end_step(rig);
    }
    rig_check_books(rig);
}

/* Returns how many are still waiting for something. */
static uint32_t check_waits(const struct world *world)
{
    uint32_t live = 0;
    for (uint32_t i = 0; i < CLIENTS; i++) {
        assert_true(world->calls[i].ended ||
                    world->tick - world->sent_ticks[i] < MOST_TICKS_WAITING);
        live += !world->calls[i].ended;
    }
    for (uint32_t i = 0; i < OPERATORS; i++) {
        assert_true(world->outcomes[i].known ||
                    world->tick - world->order_ticks[i] < MOST_TICKS_WAITING);
        live += !world->outcomes[i].known;
    }
    return live;
}

static void run_world(uint64_t seed)
{
    struct world *world = xcalloc(1, sizeof *world);
    world->seed = seed;
    build_world(world);
    do
        tick(world, world->tick >= TICKS);
    while (check_waits(world) > 0 || world->tick < TICKS);

    const struct scheduler *scheduler = &world->rig->scheduler;
    assert_int_equal(scheduler->pool.counts[PAGE_KV], 0);
    assert_int_equal(scheduler->queue.tenants.count, 0);
    seen.steps += scheduler->totals.steps;
    seen.preemptions += scheduler->totals.preemptions;
    for (int group = 0; group < CACHE_GROUPS; group++)
        if (scheduler->config.cache.block_pages[group])
            seen.resumed[group] += scheduler->totals.cached_tokens;
    seen.drafted += scheduler->totals.drafted_tokens;
    seen.accepted += scheduler->totals.accepted_tokens;
    seen.evictions += scheduler->residency.evictions;
    rig_free(world->rig);
    free(world);
}

static uint64_t setting(const char *name, uint64_t otherwise)
{
    const char *text = getenv(name);
    return text ? strtoull(text, NULL, 10) : otherwise;
}

static void test_every_world_keeps_every_promise(void **state)
{
    (void)state;
    uint64_t first = setting("LORAD_SIMULATION_SEED", 1);
    uint64_t count = setting("LORAD_SIMULATION_SEEDS", WORLDS);
    for (uint64_t seed = first; seed < first + count; seed++) {
        snprintf(failure_note, sizeof failure_note, "failed with LORAD_SIMULATION_SEED=%llu\n",
                 (unsigned long long)seed);
        run_world(seed);
    }
    failure_note[0] = '\0';
    print_message("%llu steps, %llu answers, %llu preemptions, %llu evictions, %llu deaths\n",
                  (unsigned long long)seen.steps, (unsigned long long)seen.finished,
                  (unsigned long long)seen.preemptions, (unsigned long long)seen.evictions,
                  (unsigned long long)seen.deaths);
    if (count >= WORLDS)
        assert_true(seen.finished && seen.preemptions && seen.evictions && seen.late_masks &&
                    seen.resumed[CACHE_FULL] && seen.resumed[CACHE_WINDOW] &&
                    seen.resumed[CACHE_STATE] && seen.ticks_owed && seen.deaths && seen.accepted &&
                    seen.accepted < seen.drafted);
}

/* Also for the scheduler's own assertions, which abort. */
static void print_failure_note(int signal_number)
{
    (void)signal_number;
    if (write(STDERR_FILENO, failure_note, strlen(failure_note)) < 0)
        _exit(EXIT_FAILURE);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_every_world_keeps_every_promise)};
    signal(SIGABRT, print_failure_note);
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    print_failure_note(0);
    return failed;
}
