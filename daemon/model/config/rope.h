/* rope.h - a model's rotary frequencies, from either spelling of its config.json. */
#pragma once

#include "base/json/json.h"
#include "model/families/family.h"

/* Sets the RoPE tables, and extends max_positions where the scaling does. The model's layers and
 * max_positions must be set. `override` is NULL or replaces the scaling; where sliding layers have
 * a table of their own, that of the others. */
bool rope_read(const json_t *config, const json_t *override, const struct family *family,
               struct model_config *model, struct error *err);

/* The object under rope_parameters or rope_scaling. *out stays as it is if there is none. */
bool rope_find_parameters(const json_t *config, const json_t **out, struct error *err);
