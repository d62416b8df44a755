#include "kernels/cpu/exchange.h"

#include <limits.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "kernels/cpu/device.h"

struct cpu_barrier {
    atomic_uint arrived;
    atomic_uint passed; /* how often all have */
};

bool device_join(struct device *device, void *exchange)
{
    cpu_carve_exchange(&device->config, exchange, &device->exchange);
    return true;
}

int64_t device_exchange_us(const struct device *device)
{
    return device->exchange_ns / 1000;
}

/* Shards may outnumber cores, so they sleep. If one never comes, lorad ends them all. */
static void await_others(struct cpu_barrier *barrier, uint32_t shards, uint32_t passed)
{
    if (++barrier->arrived == shards) {
        barrier->arrived = 0;
        barrier->passed++;
        syscall(SYS_futex, &barrier->passed, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    }
    while (barrier->passed == passed)
        syscall(SYS_futex, &barrier->passed, FUTEX_WAIT, passed, NULL, NULL, 0);
}

static float *part_of(const struct device *device, uint32_t shard)
{
    const struct cpu_exchange *exchange = &device->exchange;
    uint32_t set = exchange->sums % 2;
    return exchange->parts + (set * device->config.shards + shard) * exchange->part_values;
}

struct summing {
    const struct device *device;
    float *values;
    size_t stride;
};

static void offer_row(const void *context, uint32_t row, uint32_t thread)
{
    (void)thread;
    const struct summing *job = context;
    size_t hidden = job->device->config.shape.hidden;
    memcpy(part_of(job->device, job->device->config.shard) + row * hidden,
           job->values + row * job->stride, hidden * sizeof(float));
}

/* In the order of the shards, so that all get the same bits. */
static void sum_row(const void *context, uint32_t row, uint32_t thread)
{
    (void)thread;
    const struct summing *job = context;
    size_t hidden = job->device->config.shape.hidden;
    float *sum = job->values + row * job->stride;
    memset(sum, 0, hidden * sizeof *sum);
    for (uint32_t shard = 0; shard < job->device->config.shards; shard++) {
        const float *part = part_of(job->device, shard) + row * hidden;
        for (size_t i = 0; i < hidden; i++)
            sum[i] += part[i];
    }
}

void cpu_sum_shards(struct device *device, float *values, size_t stride)
{
    struct cpu_exchange *exchange = &device->exchange;
    if (!exchange->barrier)
        return;
    struct summing job = {device, values, stride};
    int64_t started_ns = cpu_now_ns();
    threads_run(device->threads, device->work.all_rows.rows, offer_row, &job);
    await_others(exchange->barrier, device->config.shards, exchange->sums);
    threads_run(device->threads, device->work.all_rows.rows, sum_row, &job);
    exchange->sums++;
    device->exchange_ns += cpu_now_ns() - started_ns;
}
