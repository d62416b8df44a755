/* device.c - opening the CPU as a device: its memory, swaps into it, and looking inside it. */
#include "kernels/cpu/device.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static _Thread_local char failure[256];

const char *device_failure(void)
{
    return failure;
}

bool cpu_fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(failure, sizeof failure, format, arguments);
    va_end(arguments);
    return false;
}

bool cpu_is_sound(const struct device *device)
{
    return !device->fault || cpu_fail("%s", device->fault);
}

/* ---- Start */

bool device_list(struct device_info *devices, uint32_t capacity, uint32_t *count)
{
    const struct loops *loops = loops_choose();
    if (!loops)
        return false;
    *count = smaller(capacity, 1);
    if (capacity) {
        devices[0].memory_bytes = 0;
        snprintf(devices[0].name, sizeof devices[0].name, "%s", loops->name);
    }
    return true;
}

/* The memory reads as zeros and costs nothing until it is written. */
static bool map(struct mapping *mapping, uint64_t size_bytes, const char *purpose)
{
    if (!size_bytes)
        return true;
    void *bytes = mmap(NULL, size_bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (bytes == MAP_FAILED)
        return cpu_fail("cannot take %" PRIu64 " bytes of memory for %s: %s", size_bytes, purpose,
                        strerror(errno));
    *mapping = (struct mapping){bytes, size_bytes};
    return true;
}

static void unmap(struct mapping mapping)
{
    if (mapping.bytes)
        munmap(mapping.bytes, mapping.size_bytes);
}

static bool start(struct device *device, uint64_t weight_bytes)
{
    const struct device_config *config = &device->config;
    device->loops = loops_choose();
    if (!device->loops || !map(&device->weights, weight_bytes, "the weights") ||
        !map(&device->workspace, cpu_workspace_bytes(config), "the workspace"))
        return false;

    /* Every step reads all the weights, so large pages pay. It is only advice. */
    madvise(device->weights.bytes, weight_bytes, MADV_HUGEPAGE);
    device->weight_carver.base = device->weights.bytes;
    cpu_carve_workspace(config, device->workspace.bytes, &device->work);

    device->threads = threads_start(cpu_thread_count(config));
    return device->threads ||
           cpu_fail("cannot start %u threads: %s", cpu_thread_count(config), strerror(errno));
}

struct device *device_open(const struct device_config *config, uint64_t weight_bytes)
{
    struct device *device = calloc(1, sizeof *device);
    if (!device) {
        cpu_fail("out of memory");
        return NULL;
    }
    device->config = *config;
    if (start(device, weight_bytes))
        return device;
    device_close(device);
    return NULL;
}

void device_close(struct device *device)
{
    if (!device)
        return;
    threads_stop(device->threads);
    unmap(device->pool);
    unmap(device->workspace);
    unmap(device->weights);
    free(device);
}

bool device_warm_up(struct device *device, forward_pass *forward, const void *model)
{
    (void)forward;
    (void)model;
    return cpu_is_sound(device);
}

bool device_pool_new(struct device *device, uint64_t budget_bytes, uint32_t *pages)
{
    (void)budget_bytes;
    return cpu_is_sound(device) &&
           map(&device->pool, (uint64_t)*pages * device->config.page.bytes, "the page pool");
}

/* ---- Swaps */

void device_set_host_cache(struct device *device, void *host, uint64_t size_bytes)
{
    device->host_cache = (struct mapping){host, size_bytes};
}

/* A CPU copies as fast from any memory. */
void device_lock_host(struct device *device, uint64_t offset, uint64_t size_bytes)
{
    (void)device;
    (void)offset;
    (void)size_bytes;
}

static bool holds_pages(const struct device *device, struct mapping mapping, uint64_t first,
                        uint64_t count)
{
    return first + count <= mapping.size_bytes / device->config.page.bytes;
}

bool device_copy(struct device *device, const struct page_run *runs, uint32_t count)
{
    uint64_t page_bytes = device->config.page.bytes;
    for (const struct page_run *run = runs; run < runs + count; run++) {
        if (!holds_pages(device, device->host_cache, run->host_page, run->pages) ||
            !holds_pages(device, device->pool, run->pool_page, run->pages))
            return cpu_fail("a copy of %u pages from host page %u to pool page %u is out of bounds",
                            run->pages, run->host_page, run->pool_page);
        memcpy(pool_page(device, run->pool_page),
               device->host_cache.bytes + run->host_page * page_bytes, run->pages * page_bytes);
    }
    return true;
}

/* ---- Inspection */

static float *find_activation(struct device *device, enum activation which, uint32_t rows,
                              size_t *size_bytes)
{
    const struct cpu_workspace *work = &device->work;
    const struct step_limits *limits = &device->config.limits;
    float *const buffers[] = {
        [ACTIVATION_RESIDUAL] = work->residual,   [ACTIVATION_NORMED] = work->normed,
        [ACTIVATION_QUERIES] = work->queries,     [ACTIVATION_ATTENDED] = work->attended,
        [ACTIVATION_ACTIVATED] = work->activated, [ACTIVATION_LOGITS] = work->logits,
    };
    if (rows > (which == ACTIVATION_LOGITS ? limits->outputs : limits->rows)) {
        cpu_fail("%u rows are more than an activation holds", rows);
        return NULL;
    }
    *size_bytes = sizeof(float) * rows * activation_width(&device->config, which);
    return cpu_is_sound(device) ? buffers[which] : NULL;
}

bool device_activation_write(struct device *device, enum activation which, uint32_t rows,
                             const float *values)
{
    size_t size_bytes = 0;
    float *activation = find_activation(device, which, rows, &size_bytes);
    if (activation)
        memcpy(activation, values, size_bytes);
    return activation != NULL;
}

bool device_activation_read(struct device *device, enum activation which, uint32_t rows,
                            float *values)
{
    size_t size_bytes = 0;
    const float *activation = find_activation(device, which, rows, &size_bytes);
    if (activation)
        memcpy(values, activation, size_bytes);
    return activation != NULL;
}

static const float *output_values(const struct device *device, const struct step *step,
                                  uint32_t output, enum output_kind kind)
{
    const struct device_config *config = &device->config;
    return kind == OUTPUT_SCORES
               ? device->work.logits + (size_t)output * config->limits.vocab
               : device->work.normed + (size_t)step->outputs[output].row * config->shape.hidden;
}

bool device_take_readings(struct device *device, const struct step *step)
{
    const struct step_reading *end = step->readings + step->counts->readings;
    for (const struct step_reading *own = step->readings; own < end; own++) {
        float *sums = step->values + own->first_value;
        memset(sums, 0, own->values * sizeof *sums);
        for (uint32_t i = 0; i < own->outputs; i++) {
            const float *values = output_values(device, step, own->first_output + i, own->kind);
            for (uint32_t j = 0; j < own->values; j++)
                sums[j] += values[j];
        }
    }
    return true;
}

bool device_page_read(struct device *device, uint32_t page, void *bytes)
{
    if (!holds_pages(device, device->pool, page, 1))
        return cpu_fail("the pool has no page %u", page);
    memcpy(bytes, pool_page(device, page), device->config.page.bytes);
    return cpu_is_sound(device);
}
