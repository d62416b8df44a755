/* main.c - a worker: one device's process. It decides nothing; protocol/protocol.h says what it is
 * told.
 *
 * The main thread runs steps, a second one copies adapters in, and a third ends the process when
 * lorad goes away. Nothing is freed: all of it is needed until the process ends.
 */
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/json/json.h"
#include "base/memory.h"
#include "base/os/clock.h"
#include "base/os/jobs.h"
#include "base/size.h"
#include "formats/fingerprint.h"
#include "kernels/kernels.h"
#include "protocol/protocol.h"
#include "protocol/step_memory.h"
#include "worker/forward.h"
#include "worker/weights.h"

/* Page-locking stalls steps. So while they run, it goes in small pieces with pauses between. */
#define LOCK_PIECE_BYTES (8 * MIB)
#define LOCK_PAUSE_FACTOR 9
#define QUIET_AFTER_US 200000

static struct {
    struct worker_setup setup;
    struct device *device;
    struct weights weights;
    struct step step;
    atomic_int_least64_t step_started_us;
    uint64_t locked_bytes;
    /* lorad gives a page to one thread only after the other's reply, but C knows of no order that
     * runs through another process. So each reply releases this, and each message acquires it. */
    atomic_uint replies;
} worker;

/* Other threads may be inside the driver, so exit handlers must not run. */
static _Noreturn void leave(int status)
{
    _exit(status);
}

static void receive(int socket, void *message, size_t size_bytes)
{
    struct error err;
    if (protocol_receive(socket, message, size_bytes, &err)) {
        (void)atomic_load_explicit(&worker.replies, memory_order_acquire);
        return;
    }
    if (err.code != ERR_UNAVAILABLE)
        fprintf(stderr, "%s\n", err.message);
    leave(err.code != ERR_UNAVAILABLE);
}

/* An error is the worker's last word. */
static void reply(int socket, struct worker_reply *message, int64_t started_us)
{
    struct error err;
    message->duration_us = clock_now_us() - started_us;
    bool failed = message->error.code != ERR_NONE;
    atomic_fetch_add_explicit(&worker.replies, 1, memory_order_release);
    if (!protocol_send(socket, message, sizeof *message, &err) || failed)
        leave(failed);
}

static bool fail_device(struct error *err, const char *work)
{
    return fail(err, ERR_DEVICE, "%s: %s", work, device_failure());
}

static void watch_daemon(void *unused)
{
    (void)unused;
    struct pollfd hang_up = {.fd = WORKER_STEP_SOCKET};
    while (poll(&hang_up, 1, -1) < 0)
        continue;
    leave(0);
}

/* Returns early when an order comes. */
static void lock_ahead(uint64_t wanted_bytes)
{
    struct pollfd order = {.fd = WORKER_COPY_SOCKET, .events = POLLIN};
    int64_t resume_us = 0;
    while (worker.locked_bytes < wanted_bytes && !protocol_sleep(&order, 1, resume_us)) {
        int64_t started_us = clock_now_us();
        uint64_t size_bytes = MIN(wanted_bytes - worker.locked_bytes, LOCK_PIECE_BYTES);
        device_lock_host(worker.device, worker.locked_bytes, size_bytes);
        worker.locked_bytes += size_bytes;
        int64_t now_us = clock_now_us();
        if (now_us - worker.step_started_us < QUIET_AFTER_US)
            resume_us = now_us + LOCK_PAUSE_FACTOR * (now_us - started_us);
    }
}

static _Noreturn void serve_copies(void *unused)
{
    (void)unused;
    for (;;) {
        struct copy_order order;
        struct worker_reply done = {0};
        receive(WORKER_COPY_SOCKET, &order, sizeof order);
        int64_t started_us = clock_now_us();
        if (!device_copy(worker.device, order.runs, order.run_count))
            fail_device(&done.error, "copying an adapter");
        reply(WORKER_COPY_SOCKET, &done, started_us);
        lock_ahead(order.lock_bytes);
    }
}

/* Shards after the first only wait for their forward pass. */
static bool finish_step(void)
{
    struct step_counts no_outputs = *worker.step.counts;
    no_outputs.outputs = no_outputs.adjustments = no_outputs.masks = no_outputs.readings = 0;
    struct step step = worker.step;
    if (!worker.weights.has_logits)
        step.counts = &no_outputs;
    return device_sample(worker.device, &step) && device_take_readings(worker.device, &step);
}

static _Noreturn void serve_steps(void)
{
    for (int64_t exchanged_us = 0;;) {
        enum worker_command command = 0;
        protocol_expect_command(&worker.setup);
        receive(WORKER_STEP_SOCKET, &command, sizeof command);
        if (command == COMMAND_FORWARD) {
            worker.step_started_us = clock_now_us();
            device_forward(worker.device, &worker.step, forward, &worker.weights);
            continue;
        }
        struct worker_reply done = {0};
        if (!finish_step())
            fail_device(&done.error, "running a step");
        done.exchange_us = device_exchange_us(worker.device) - exchanged_us;
        exchanged_us += done.exchange_us;
        reply(WORKER_STEP_SOCKET, &done, worker.step_started_us);
    }
}

static bool map_shared(int fd, void **memory, uint64_t *size_bytes, struct error *err)
{
    struct stat status;
    if (fstat(fd, &status) < 0)
        return fail_errno(err, "shared memory");
    *size_bytes = (uint64_t)status.st_size;
    *memory =
        *size_bytes ? mmap(NULL, *size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0) : NULL;
    return *memory != MAP_FAILED || fail_errno(err, "mapping shared memory");
}

static bool join_group(struct error *err)
{
    void *exchange = NULL;
    uint64_t size_bytes = 0;
    return map_shared(WORKER_EXCHANGE, &exchange, &size_bytes, err) &&
           (device_join(worker.device, exchange) || fail_device(err, "joining the other shards"));
}

/* Streams and adapters go on from one worker to the next, so its base must be the very same. */
static bool check_unchanged(const struct checkpoint *checkpoint, const struct worker_setup *setup,
                            struct error *err)
{
    if (!setup->replaces_worker)
        return true;
    struct digest found = checkpoint_checksum(checkpoint, NULL);
    return digest_equal(&found, &setup->checksum) ||
           fail(err, ERR_CONFLICT,
                "the weights in %s have changed since lorad started; put the earlier ones back, "
                "or restart lorad",
                setup->folder);
}

static bool load_weights(const struct worker_setup *setup, struct error *err)
{
    struct checkpoint *checkpoint =
        setup->dummy_weights ? NULL : checkpoint_open(setup->folder, &setup->model, err);
    bool ok = (setup->dummy_weights || (checkpoint && check_unchanged(checkpoint, setup, err))) &&
              weights_load(worker.device, &setup->device, &setup->model, checkpoint,
                           &worker.weights, err);
    checkpoint_close(checkpoint);
    return ok;
}

static bool start(const struct worker_setup *setup, uint32_t *pool_pages, struct error *err)
{
    void *step_memory = NULL, *host_cache = NULL;
    uint64_t step_bytes = 0, host_bytes = 0;
    if (!map_shared(WORKER_STEP_MEMORY, &step_memory, &step_bytes, err) ||
        !map_shared(WORKER_HOST_CACHE, &host_cache, &host_bytes, err))
        return false;
    worker.step = step_in_memory(step_memory, &setup->device.limits);

    const struct device_config *config = &setup->device;
    worker.device = device_open(
        config, shard_weight_bytes(&setup->model, config->shards, config->weight_dtype));
    if (!worker.device)
        return fail_device(err, "opening the device");
    device_set_host_cache(worker.device, host_cache, host_bytes);
    if (!load_weights(setup, err) || (config->shards > 1 && !join_group(err)))
        return false;
    if (!device_warm_up(worker.device, forward, &worker.weights))
        return fail_device(err, "warming up");
    *pool_pages = setup->pool_pages;
    return device_pool_new(worker.device, setup->budget_bytes, pool_pages) ||
           fail_device(err, "allocating the pool");
}

static _Noreturn void serve(void)
{
    /* A service manager signals the whole group, and lorad still needs its worker to drain. */
    signal(SIGTERM, SIG_IGN);
    signal(SIGINT, SIG_IGN);

    struct jobs *helpers = jobs_start("worker", 2);
    jobs_add(helpers, watch_daemon, NULL);

    struct worker_reply ready = {0};
    receive(WORKER_STEP_SOCKET, &worker.setup, sizeof worker.setup);
    int64_t started_us = clock_now_us();
    if (start(&worker.setup, &ready.pool_pages, &ready.error))
        jobs_add(helpers, serve_copies, NULL);
    reply(WORKER_STEP_SOCKET, &ready, started_us);
    serve_steps();
}

static void list_devices(void)
{
    struct device_info devices[64];
    uint32_t count = 0;
    json_t *list = json_array();
    json_t *answer = json_pack("{so}", "devices", list);
    if (!device_list(devices, COUNT_OF(devices), &count))
        json_object_set_new(answer, "reason", json_text(device_failure()));
    for (uint32_t i = 0; i < count; i++)
        json_array_append_new(list, json_pack("{sosI}", "name", json_text(devices[i].name),
                                              "memory_bytes", (json_int_t)devices[i].memory_bytes));
    json_dumpf(answer, stdout, 0);
    putchar('\n');
    json_decref(answer);
}

int main(int argc, char **argv)
{
    if (argc == 2 && strcmp(argv[1], "--serve") == 0)
        serve();
    if (argc == 2 && strcmp(argv[1], "--list") == 0) {
        list_devices();
        return 0;
    }
    fputs("This is a worker, which lorad starts by itself. --list prints its devices.\n", stderr);
    return 2;
}
