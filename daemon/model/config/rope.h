/* rope.h - a model's rotary frequencies, from either spelling of its config.json. */
#pragma once

#include "base/json/json.h"
#include "model/model.h"

/* Sets the first RoPE table, and extends max_positions where the scaling does. The
 * model's head_dim and max_positions must be set. `override` is NULL or replaces the scaling. */
bool rope_read(const json_t *config, const json_t *override, double default_theta,
               struct model_config *model, struct error *err);
