/* replicas.h - the daemon's engines as one. Each function is that of engine.h, for all of them.
 *
 * The engines share the mailbox, the host cache and the history, and nothing else. When one loses
 * its worker, its requests move to the others with the tokens they have, and their listeners notice
 * nothing. Those that were in the fatal step stay for the new worker, as one of them may have been
 * the cause, and move only if none starts.
 */
#pragma once

#include "engine/engine.h"
#include "engine/planning/devices.h"

/* Sets of replicas have bit i for replica i. */
#define ALL_REPLICAS UINT64_MAX
#define ONE_REPLICA(index) ((uint64_t)1 << (index))
_Static_assert(MAX_DEVICES <= 64, "a set of replicas needs a bit for each");

struct replicas;

/* ---- Life. Free the set only after a mailbox_deliver that follows its stop. NULL is allowed. */

struct replicas *replicas_new(uint32_t count, struct mailbox *mailbox);

/* Once for each, in order. */
bool replicas_start_next(struct replicas *set, struct engine_config config, struct error *err);

void replicas_drain(struct replicas *set);
void replicas_stop(struct replicas *set);
void replicas_free(struct replicas *set);

uint32_t replicas_count(const struct replicas *set);
struct engine *replicas_engine(const struct replicas *set, uint32_t index);

/* Those that are restarting or have failed. */
uint64_t replicas_down(const struct replicas *set);

/* False, with the reason, when every one has failed. */
bool replicas_can_serve(struct replicas *set, struct error *err);

/* ---- Requests */

/* Where routing.h says; after a refusal that another replica might not repeat, the next best. */
uint64_t replicas_submit(struct replicas *set, const struct request *request,
                         request_listener *listener, void *context, struct error *err);
void replicas_cancel(struct replicas *set, uint64_t ticket);
uint32_t replicas_cancel_id(struct replicas *set, const char *id);

/* ---- Commands */

/* The listener is called once, when all are done, with the first failure. While one of them is
 * ready, those without a worker hold up no load or eviction, and catch up on pins by themselves. */
void replicas_command(struct replicas *set, uint64_t which, const struct engine_command *command,
                      command_listener *listener, void *context);

/* ---- Snapshots, in snapshots.c */

/* Sums, and the greatest of what doesn't add up. There is no pid. */
void replicas_status(struct replicas *set, struct engine_status *out);

/* A pin or a preload has to fit the smallest pool, and a request only the largest. */
struct memory_status replicas_smallest_pool(struct replicas *set);
struct memory_status replicas_largest_pool(struct replicas *set);

/* One for each version, in its most advanced state, with the requests of all its copies. */
bool replicas_find_resident(struct replicas *set, const struct digest *digest,
                            struct resident_status *out);
struct resident_status *replicas_list_residents(struct replicas *set, size_t *count);

struct request_status *replicas_list_requests(struct replicas *set, size_t *count);
