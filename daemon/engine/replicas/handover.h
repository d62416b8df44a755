/* handover.h - what a set of replicas needs of each engine, to place requests and to move them. */
#pragma once

#include "engine/engine.h"
#include "engine/replicas/routing.h"

const char *engine_name(const struct engine *engine);

/* For a request that names these versions. */
struct prospect engine_prospect(struct engine *engine, const struct digest *digests,
                                uint32_t count);

/* How many of the tenant's sequences may run there. It grows only with the tenant's requests. */
uint32_t engine_tenant_seats(struct engine *engine, const char *tenant_name);

/* Restarting or failed, whether or not it drains. */
bool engine_is_down(struct engine *engine);

/* Moves a request from an engine that is down, if it is better off in the other and fits there. It
 * keeps its ticket, its listener and its tokens. */
bool engine_hand_over(struct engine *from, struct engine *to, uint64_t ticket);

/* If the engine has failed, ends the requests that it still has. */
void engine_end_stranded(struct engine *engine);
