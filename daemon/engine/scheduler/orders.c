#include "engine/scheduler/orders.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/size.h"
#include "engine/scheduler/admission.h"
#include "engine/scheduler/memory/footprint.h"

enum order_progress {
    ORDER_PENDING,
    ORDER_DONE,
    ORDER_FAILED,
};

static struct resident *subject(const struct order *order)
{
    return order->mix->residents[0];
}

uint32_t ceiling_pages(double fraction, uint32_t pool_pages)
{
    return (uint32_t)(fraction * pool_pages + 1e-6); /* 0.29 * 100 is just under 29 */
}

/* ---- Preload and pin */

static bool begin_preload(struct scheduler *scheduler, struct order *order, struct error *err)
{
    return admission_check_ceiling(scheduler, order->mix, NULL, err);
}

static enum order_progress check_preload(const struct scheduler *scheduler,
                                         const struct order *order, struct error *err)
{
    if (order->kind == ENGINE_PIN && !subject(order)->pinned) {
        error_set(err, ERR_CONFLICT, "", "%s was unpinned while it loaded",
                  subject(order)->facts.name);
        return ORDER_FAILED;
    }
    if (mix_wait_cause(order->mix) == WAIT_NONE)
        return ORDER_DONE;
    /* The ceiling may have fallen since it began. */
    return admission_check_ceiling(scheduler, order->mix, NULL, err) ? ORDER_PENDING : ORDER_FAILED;
}

/* The most pages that one request, present or to come, needs beside the pins and this version. */
static uint32_t largest_request_pages(const struct scheduler *scheduler,
                                      const struct resident *resident)
{
    const struct step_limits *limits = &scheduler->config.limits;
    uint32_t most = footprint_pages(&scheduler->config.cache, limits->rows, limits->context);
    size_t cursor = 0;
    for (const struct sequence *live; (live = table_next(&scheduler->by_ticket, &cursor));) {
        uint32_t shared = mix_names(live->mix, resident) ? resident->facts.pages : 0;
        most = MAX(most, sequence_most_pages(live) + mix_unpinned_pages(live->mix) - shared);
    }
    return most;
}

static bool begin_pin(struct scheduler *scheduler, struct order *order, struct error *err)
{
    struct resident *resident = subject(order);
    if (resident->pinned)
        return true;
    if (!admission_check_ceiling(scheduler, order->mix, NULL, err))
        return false;
    uint32_t pinned = scheduler->residency.pinned_pages + resident->facts.pages;
    uint32_t needed = largest_request_pages(scheduler, resident);
    if (pinned + needed > scheduler->pool.pages)
        return fail(err, ERR_TOO_LARGE,
                    "with %s, pins would take %s of the %s pool, and a full-length request needs "
                    "%s; unpin an adapter, lower --max-model-len or raise --pool-size",
                    resident->facts.name, size_text(scheduler_bytes(scheduler, pinned)).text,
                    size_text(scheduler_bytes(scheduler, scheduler->pool.pages)).text,
                    size_text(scheduler_bytes(scheduler, needed)).text);
    residency_set_pinned(&scheduler->residency, resident, true);
    order->made_pin = true;
    residency_shed(&scheduler->residency); /* It may have been on its way out. */
    return true;
}

static bool begin_unpin(struct scheduler *scheduler, struct order *order, struct error *err)
{
    (void)err;
    residency_set_pinned(&scheduler->residency, subject(order), false);
    return true;
}

/* ---- Evict */

static bool begin_evict(struct scheduler *scheduler, struct order *order, struct error *err)
{
    if (subject(order)->pinned)
        return fail(err, ERR_CONFLICT, "%s is pinned; unpin it first", subject(order)->facts.name);
    residency_drain(&scheduler->residency, subject(order), EVICTED_BY_COMMAND);
    return true;
}

static enum order_progress check_evict(const struct scheduler *scheduler, const struct order *order,
                                       struct error *err)
{
    (void)scheduler;
    if (subject(order)->pinned) {
        error_set(err, ERR_CONFLICT, "", "%s was pinned before it could be evicted",
                  subject(order)->facts.name);
        return ORDER_FAILED;
    }
    return subject(order)->draining ? ORDER_PENDING : ORDER_DONE;
}

/* ---- The fraction */

static bool begin_fraction(struct scheduler *scheduler, struct order *order, struct error *err)
{
    struct residency *residency = &scheduler->residency;
    if (!(order->fraction >= 0 && order->fraction <= 1))
        return fail(err, ERR_INVALID, "the adapter memory fraction must be from 0 to 1");
    uint32_t ceiling = ceiling_pages(order->fraction, scheduler->pool.pages);
    if (ceiling < residency->pinned_pages)
        return fail(err, ERR_CONFLICT,
                    "a fraction of %g gives adapters %s of the %s pool, but %s is pinned; unpin an "
                    "adapter first",
                    order->fraction, size_text(scheduler_bytes(scheduler, ceiling)).text,
                    size_text(scheduler_bytes(scheduler, scheduler->pool.pages)).text,
                    size_text(scheduler_bytes(scheduler, residency->pinned_pages)).text);
    scheduler->config.adapter_fraction = order->fraction;
    residency->ceiling_pages = ceiling;
    residency_shed(residency);
    return true;
}

static enum order_progress check_fraction(const struct scheduler *scheduler,
                                          const struct order *order, struct error *err)
{
    (void)order, (void)err;
    bool within = scheduler->pool.counts[PAGE_ADAPTER] <= scheduler->residency.ceiling_pages;
    return within ? ORDER_DONE : ORDER_PENDING;
}

/* ---- Every order */

static const struct {
    bool (*begin)(struct scheduler *, struct order *, struct error *);
    enum order_progress (*check)(const struct scheduler *, const struct order *, struct error *);
    const char *if_late;
} kinds[] = {
    [ENGINE_PRELOAD] = {begin_preload, check_preload, "has not reached the device"},
    [ENGINE_PIN] = {begin_pin, check_preload, "has not reached the device, and is not pinned"},
    [ENGINE_UNPIN] = {begin_unpin, NULL, NULL},
    [ENGINE_EVICT] = {begin_evict, check_evict,
                      "is still draining; it leaves when its running requests end"},
    [ENGINE_SET_FRACTION] = {begin_fraction, check_fraction,
                             "is set, and adapters above it leave when their requests end"},
};

void orders_add(struct scheduler *scheduler, const struct order *order,
                const struct content_facts *facts)
{
    struct order *own = xmemdup(order, sizeof *order);
    if (facts)
        own->mix = residency_mix(&scheduler->residency, &(struct mix_term){*facts, 1}, 1);
    TAILQ_INSERT_TAIL(&scheduler->orders, own, link);
}

static void end_order(struct scheduler *scheduler, struct order *order, const struct error *err)
{
    if (err && order->made_pin)
        residency_set_pinned(&scheduler->residency, subject(order), false);
    scheduler->hooks.order_done(scheduler->hooks.residency.context, order, err);
    TAILQ_REMOVE(&scheduler->orders, order, link);
    if (order->mix)
        residency_release_mix(&scheduler->residency, order->mix);
    free(order);
}

static int64_t deadline_of(const struct order *order)
{
    return order->begun && order->timeout_us ? order->begun_us + order->timeout_us : NEVER;
}

static enum order_progress advance_order(struct scheduler *scheduler, struct order *order,
                                         int64_t now_us, struct error *err)
{
    if (!order->begun) {
        order->begun = true;
        order->begun_us = now_us;
        if (!kinds[order->kind].begin(scheduler, order, err))
            return ORDER_FAILED;
    }
    enum order_progress progress =
        kinds[order->kind].check ? kinds[order->kind].check(scheduler, order, err) : ORDER_DONE;
    if (progress != ORDER_PENDING || now_us < deadline_of(order))
        return progress;
    error_set(err, ERR_TIMEOUT, "", "after %g s, %s %s", (double)order->timeout_us / 1e6,
              order->mix ? subject(order)->facts.name : "the fraction", kinds[order->kind].if_late);
    return ORDER_FAILED;
}

void orders_advance(struct scheduler *scheduler, int64_t now_us)
{
    for (struct order *order = TAILQ_FIRST(&scheduler->orders), *next; order; order = next) {
        next = TAILQ_NEXT(order, link);
        struct error err;
        enum order_progress progress = advance_order(scheduler, order, now_us, &err);
        if (progress != ORDER_PENDING)
            end_order(scheduler, order, progress == ORDER_FAILED ? &err : NULL);
    }
}

int64_t orders_deadline(const struct scheduler *scheduler)
{
    int64_t deadline_us = NEVER;
    const struct order *order;
    TAILQ_FOREACH (order, &scheduler->orders, link)
        deadline_us = MIN(deadline_us, deadline_of(order));
    return deadline_us;
}

void orders_fail(struct scheduler *scheduler, const struct resident *resident,
                 const struct error *err)
{
    for (struct order *order = TAILQ_FIRST(&scheduler->orders), *next; order; order = next) {
        next = TAILQ_NEXT(order, link);
        if (!resident || (order_loads(order) && subject(order) == resident))
            end_order(scheduler, order, err);
    }
}

void orders_restore_pins(struct scheduler *scheduler)
{
    const struct resident *resident;
    TAILQ_FOREACH (resident, &scheduler->residency.pins, pin_link)
        orders_add(scheduler, &(struct order){.kind = ENGINE_PRELOAD}, &resident->facts);
}
