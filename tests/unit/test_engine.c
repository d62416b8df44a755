/* The engine's interface, over a real CPU worker with seeded weights. */
#include "tests/unit/unit.h"

#include <poll.h>
#include <signal.h>
#include <stdlib.h>

#include "adapters/host_cache/host_cache.h"
#include "base/memory.h"
#include "base/size.h"
#include "engine/engine.h"
#include "engine/planning/memory_plan.h"
#include "model/families/blocks.h"

#define CONTEXT 256
#define PAGE_TOKENS 16
#define PATIENCE_MS 60000

struct bench {
    struct engine_config config;
    struct engine *engine;
};

struct client {
    uint32_t tokens;
    bool ended;
    struct error err;
};

static int set_up(void **state)
{
    struct model_config model = {
        .family = "llama",
        .shape = {.layers = 2,
                  .hidden = 64,
                  .intermediate = 128,
                  .heads = 2,
                  .kv_heads = 1,
                  .head_dim = 32,
                  .vocab = 128},
        .max_positions = CONTEXT,
        .norm_epsilon = 1e-5F,
    };
    describe_outer(&model);
    describe_attention(&model, (struct attention_options){0});
    describe_dense_mlp(&model, false);
    static const struct plan_settings settings = {.dtype = SETTING_F32,
                                                  .threads = 1,
                                                  .pool_bytes = MIB,
                                                  .page_tokens = PAGE_TOKENS,
                                                  .max_sequences = 1,
                                                  .adapter_fraction = 0.5};
    const char *build = getenv("LORAD_BUILD");
    struct memory_plan plan;
    struct error err;
    assert_true(memory_plan_make(&model, &(struct device_choice){.memory_bytes = GIB}, &settings,
                                 &plan, &err));
    struct bench *bench = *state = xcalloc(1, sizeof *bench);
    bench->config = (struct engine_config){
        .device_name = "cpu",
        .worker_path = xasprintf("%s/lorad-cpu", build ? build : "build"),
        .setup = plan.setup,
        .mailbox = mailbox_new(&err),
        .adapter_fraction = settings.adapter_fraction,
        .step_timeout_us = (int64_t)PATIENCE_MS * 1000,
        .max_waiting = 8,
    };
    bench->config.setup.dummy_weights = true;
    assert_true(
        host_cache_new(MIB, plan.setup.device.page.bytes, NULL, &bench->config.host_cache, &err));
    return 0;
}

static int tear_down(void **state)
{
    struct bench *bench = *state;
    engine_stop(bench->engine);
    host_cache_free(bench->config.host_cache);
    mailbox_free(bench->config.mailbox);
    free((void *)bench->config.worker_path);
    free(bench);
    return 0;
}

static bool start(struct bench *bench, struct error *err)
{
    engine_stop(bench->engine);
    bench->engine = engine_start(&bench->config, err);
    assert_non_null(bench->engine);
    return engine_wait_ready(bench->engine, err);
}

static void on_outcome(void *context, const struct error *err)
{
    struct client *client = context;
    assert_false(client->ended);
    client->ended = true;
    if (err)
        client->err = *err;
}

static void on_event(void *context, const struct request_event *event)
{
    if (event->kind == REQUEST_END)
        on_outcome(context, &event->end->error);
    else
        ((struct client *)context)->tokens++;
}

static uint64_t submit(struct bench *bench, struct client *client, const char *id)
{
    struct request request = {.id = id,
                              .prompt = (uint32_t[]){1, 2, 3},
                              .prompt_count = 3,
                              .max_tokens = 5,
                              .sampling = SAMPLING_GREEDY};
    *client = (struct client){0};
    return engine_submit(bench->engine, &request, on_event, client, &client->err);
}

static void await_end(struct bench *bench, const struct client *client)
{
    struct pollfd news = {.fd = mailbox_descriptor(bench->config.mailbox), .events = POLLIN};
    while (!client->ended) {
        assert_int_equal(poll(&news, 1, PATIENCE_MS), 1);
        mailbox_deliver(bench->config.mailbox);
    }
}

static int freeze_worker(struct bench *bench)
{
    struct engine_status status;
    engine_status(bench->engine, &status);
    assert_true(status.pid > 0);
    kill(status.pid, SIGSTOP);
    return status.pid;
}

static void test_commands_cancels_and_snapshots_do_not_wait_for_the_step(void **state)
{
    struct bench *bench = *state;
    struct error err;
    assert_true(start(bench, &err));
    int pid = freeze_worker(bench);
    struct client first, second;
    assert_true(submit(bench, &first, "first") && submit(bench, &second, "second"));
    struct engine_command command = {.kind = ENGINE_SET_FRACTION, .fraction = 0.25};
    struct client admin = {0};
    engine_command(bench->engine, &command, on_outcome, &admin);
    await_end(bench, &admin);
    assert_int_equal(admin.err.code, ERR_NONE);

    struct engine_status status;
    engine_status(bench->engine, &status);
    assert_int_equal(status.memory.ceiling_bytes, MIB / 4);
    assert_true(status.running == 1 && status.waits[WAIT_STEP_ROOM].count == 1);
    size_t count = 0;
    struct request_status *requests = engine_list_requests(bench->engine, &count);
    assert_int_equal(count, 2);
    assert_string_equal(requests[0].id, "second");
    assert_true(requests[0].state == REQUEST_WAITING && requests[1].state == REQUEST_PREFILL);
    free(requests);

    assert_int_equal(engine_cancel_id(bench->engine, "second"), 1);
    await_end(bench, &second);
    assert_int_equal(second.err.code, ERR_CANCELLED);
    kill(pid, SIGCONT);
    await_end(bench, &first);
    assert_true(first.tokens == 5 && first.err.code == ERR_NONE);
}

static void test_a_drain_refuses_new_requests_and_a_stop_ends_the_rest(void **state)
{
    struct bench *bench = *state;
    struct error err;
    assert_true(start(bench, &err));
    freeze_worker(bench);
    struct client taken, refused;
    assert_true(submit(bench, &taken, "taken"));
    engine_drain(bench->engine);
    assert_false(submit(bench, &refused, "refused"));
    assert_int_equal(refused.err.code, ERR_UNAVAILABLE);
    engine_stop(bench->engine);
    bench->engine = NULL;
    await_end(bench, &taken);
    assert_int_equal(taken.err.code, ERR_UNAVAILABLE);
}

/* The CPU worker stands in: only the engine acts on the kind of device here. */
static void test_a_gpus_engine_polls_and_readies_the_host_cache_and_a_cpus_does_not(void **state)
{
    struct bench *bench = *state;
    assert_false(bench->config.setup.polls);
    for (int on_gpu = 0; on_gpu < 2; on_gpu++) {
        struct error err;
        struct client client;
        bench->config.setup.polls = on_gpu;
        bench->config.setup.device.kind = on_gpu ? DEVICE_CUDA : DEVICE_CPU;
        assert_true(start(bench, &err) && submit(bench, &client, "any"));
        await_end(bench, &client);
        assert_true(client.tokens == 5 && client.err.code == ERR_NONE);
        assert_int_equal(host_cache_reach_bytes(bench->config.host_cache), on_gpu * MIB);
    }
}

static void test_a_pool_too_small_for_the_context_is_refused_or_lowers_it(void **state)
{
    struct bench *bench = *state;
    struct error err;
    bench->config.setup.pool_pages = 8;
    assert_false(start(bench, &err));
    assert_contains(err.message, "256 tokens needs 128.0 KiB, but the pool on cpu is 64.0 KiB");
    bench->config.context_adjustable = true;
    assert_true(start(bench, &err));
    assert_int_equal(engine_context_length(bench->engine), 4 * PAGE_TOKENS);
}

static void test_a_first_start_fails_with_the_workers_words_and_so_do_commands(void **state)
{
    struct bench *bench = *state;
    struct error err;
    bench->config.setup.dummy_weights = false;
    memcpy(bench->config.setup.folder, "no-such-model", sizeof "no-such-model");
    assert_false(start(bench, &err));
    assert_contains(err.message, "no-such-model");
    assert_int_equal(engine_state(bench->engine, NULL), ENGINE_FAILED);

    struct client client = {0};
    engine_command(bench->engine, &(struct engine_command){.kind = ENGINE_SET_FRACTION}, on_outcome,
                   &client);
    await_end(bench, &client);
    assert_contains(client.err.message, "no-such-model");
}

#define BENCH_TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        BENCH_TEST(test_commands_cancels_and_snapshots_do_not_wait_for_the_step),
        BENCH_TEST(test_a_drain_refuses_new_requests_and_a_stop_ends_the_rest),
        BENCH_TEST(test_a_gpus_engine_polls_and_readies_the_host_cache_and_a_cpus_does_not),
        BENCH_TEST(test_a_pool_too_small_for_the_context_is_refused_or_lowers_it),
        BENCH_TEST(test_a_first_start_fails_with_the_workers_words_and_so_do_commands),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
