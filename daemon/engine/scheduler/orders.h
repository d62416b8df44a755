/* orders.h - an operator's commands, from when they are given until their effect is real. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "engine/engine.h"
#include "engine/scheduler/scheduler.h"

struct order {
    enum engine_command_kind kind;
    double fraction;
    int64_t timeout_us; /* 0 for none */
    command_listener *listener;
    void *context;

    struct mix *mix; /* of its one version; NULL for a fraction */
    bool begun;
    int64_t begun_us;
    bool made_pin; /* and so undoes it on failure */
    TAILQ_ENTRY(order) link;
};

/* Copies the first five fields. `facts` is NULL for a fraction. It begins at the next advance. */
void orders_add(struct scheduler *scheduler, const struct order *order,
                const struct content_facts *facts);

/* Begins new orders, and ends those that are fulfilled or out of time. */
void orders_advance(struct scheduler *scheduler, int64_t now_us);
int64_t orders_deadline(const struct scheduler *scheduler);

/* Fails the orders that load this version, or every order if it is NULL. */
void orders_fail(struct scheduler *scheduler, const struct resident *resident,
                 const struct error *err);

/* Adds a preload for each pinned version. */
void orders_restore_pins(struct scheduler *scheduler);

uint32_t ceiling_pages(double fraction, uint32_t pool_pages);

static inline bool order_loads(const struct order *order)
{
    return order->kind == ENGINE_PRELOAD || order->kind == ENGINE_PIN;
}
