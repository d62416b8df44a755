/* admission.h - hands the pool's pages to waiting requests, preloads and running requests. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "engine/scheduler/scheduler.h"

/* How long a request that lacks room lets later ones pass it. */
#define PATIENCE_US 1000000

/* Refuses a mix that the ceiling has no room for beside the pins. `label` is what its user calls
 * it, or NULL. */
bool admission_check_ceiling(const struct scheduler *scheduler, const struct mix *mix,
                             const char *label, struct error *err);

/* Refuses a request that could not finish even alone, or lowers an adjustable max_tokens. */
bool admission_check(const struct scheduler *scheduler, struct sequence *sequence,
                     struct error *err);

uint32_t admission_free_seats(const struct scheduler *scheduler);

/* Starts the loads and admits the requests that there is room for. */
void admission_walk(struct scheduler *scheduler, int64_t now_us);

/* Has the adapters of the first waiting requests read from disk, although they have no room yet. */
void admission_prefetch(struct scheduler *scheduler);

/* Gives each running request the pages for its next rows, preempting if need be. Between steps. */
void admission_grow(struct scheduler *scheduler, int64_t now_us);

/* How long a draft a running request has room for without evicting an adapter or preempting. */
uint32_t admission_draft_room(const struct scheduler *scheduler, const struct sequence *sequence);

/* Gives it the pages for the rows it has in the step, which that room must cover. */
void admission_cover_draft(struct scheduler *scheduler, struct sequence *sequence);

/* Takes a running request's seat, pages and leases. */
void admission_release(struct scheduler *scheduler, struct sequence *sequence, int64_t now_us);

/* The same, and returns it to its turn in the queue. */
void admission_requeue(struct scheduler *scheduler, struct sequence *sequence, int64_t now_us);
