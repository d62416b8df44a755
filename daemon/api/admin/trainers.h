/* trainers.h - what vLLM and the trainers built on it call between two steps of training.
 *
 * These are for the event loop, and for an administrator. Each ends the exchange.
 */
#pragma once

#include "api/admin/admin.h"

typedef void trainer_route(struct api *api, const struct admin *admin, struct exchange *exchange);

/* loads.c: vLLM's /v1/load_lora_adapter and its opposite, and prime-rl's and SkyRL's load, which
 * replaces what the name has. */
trainer_route trainer_load, trainer_unload, trainer_replace;

/* trainers.c */
trainer_route trainer_pause, trainer_resume, trainer_is_paused, trainer_reset_prefix_cache;
trainer_route trainer_server_info, trainer_world_size;

/* Likewise: routes that lorad has only to say why it refuses them. */
trainer_route trainer_refuse_weights, trainer_refuse_sleep, trainer_refuse_in_flight,
    trainer_refuse_tensors, trainer_refuse_replay;
