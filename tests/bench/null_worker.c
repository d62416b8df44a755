/* null_worker.c - stands in for a worker, so that the daemon's own share of a step can be timed.
 *
 * It computes and copies nothing, and answers each step after STEP_US. When lorad leaves, it prints
 * a line for each step that only decoded: "gap SEQUENCES MICROSECONDS", from the reply before to
 * the command. tests/bench/overhead.py runs it.
 */
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "base/buffer.h"
#include "base/os/clock.h"
#include "base/os/jobs.h"
#include "protocol/protocol.h"
#include "protocol/step_memory.h"

#define STEP_US 10000
#define BUSY_US 1500

/* A GPU's worker keeps its core while it waits for the device, which decides where lorad's threads
 * get to run. The end of the step is enough for that. */
static void await_device(int64_t started_us)
{
    clock_sleep_us(STEP_US - BUSY_US);
    while (clock_now_us() < started_us + STEP_US)
        continue;
}

static void serve_copies(void *unused)
{
    (void)unused;
    struct copy_order order;
    struct worker_reply done = {0};
    struct error err;
    while (protocol_receive(WORKER_COPY_SOCKET, &order, sizeof order, &err) &&
           protocol_send(WORKER_COPY_SOCKET, &done, sizeof done, &err))
        continue;
}

static bool receive_command(const struct worker_setup *setup, struct error *err)
{
    enum worker_command command;
    protocol_expect_command(setup);
    return protocol_receive(WORKER_STEP_SOCKET, &command, sizeof command, err);
}

static void serve_steps(const struct worker_setup *setup, const struct step *step,
                        struct buffer *gaps)
{
    struct error err;
    for (int64_t replied_us = 0; receive_command(setup, &err);) {
        int64_t started_us = clock_now_us();
        const struct step_counts *counts = step->counts;
        if (counts->rows == counts->sequences)
            buffer_printf(gaps, "gap %u %lld\n", counts->sequences,
                          (long long)(started_us - replied_us));
        if (!receive_command(setup, &err))
            return;
        await_device(started_us);
        for (uint32_t i = 0; i < counts->outputs; i++)
            step->results[i].chosen.token = step->outputs[i].position % step->outputs[i].vocab;
        replied_us = clock_now_us();
        struct worker_reply reply = {.duration_us = replied_us - started_us};
        if (!protocol_send(WORKER_STEP_SOCKET, &reply, sizeof reply, &err))
            return;
    }
}

int main(int argc, char **argv)
{
    if (argc == 2 && strcmp(argv[1], "--list") == 0) {
        puts("{\"devices\": [{\"name\": \"null\", \"memory_bytes\": 85899345920}]}");
        return 0;
    }
    struct worker_setup setup;
    struct error err;
    if (!protocol_receive(WORKER_STEP_SOCKET, &setup, sizeof setup, &err))
        return 1;
    void *memory = mmap(NULL, step_memory_bytes(&setup.device.limits), PROT_READ | PROT_WRITE,
                        MAP_SHARED, WORKER_STEP_MEMORY, 0);
    struct worker_reply ready = {.pool_pages = setup.pool_pages};
    if (memory == MAP_FAILED || !protocol_send(WORKER_STEP_SOCKET, &ready, sizeof ready, &err))
        return 1;

    struct step step = step_in_memory(memory, &setup.device.limits);
    struct buffer gaps = {0};
    struct jobs *copier = jobs_start("copies", 1);
    jobs_add(copier, serve_copies, NULL);
    serve_steps(&setup, &step, &gaps);
    jobs_stop(copier);
    fputs(buffer_text(&gaps), stdout);
    buffer_free(&gaps);
    return 0;
}
