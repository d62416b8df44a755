/* keys.h - keys of config.json that several families have, as transformers reads them. */
#pragma once

#include "base/json/json.h"
#include "model/model.h"

/* A size of at least 1, which must be stated unless *out has a default. */
bool config_read_size(const json_t *config, const char *key, uint32_t highest, uint32_t *out,
                      struct error *err);

/* How many experts there are, and how many a token takes. The shape has the family's defaults.
 * The count has two names, and where both are stated the alias wins. */
bool config_read_experts(const json_t *config, const char *key, const char *alias,
                         struct model_shape *shape, struct error *err);

/* sliding_window, for the layers from `first` on. *window is the default, and then what was read,
 * which is 0 for an explicit null. */
bool config_read_window(const json_t *config, uint32_t first, uint32_t *window,
                        struct model_config *model, struct error *err);

/* If layer_types is there, it decides which layers have that window. */
bool config_read_layer_types(const json_t *config, uint32_t window, struct model_config *model,
                             struct error *err);

/* Qwen's way: a window only with use_sliding_window, and then from layer max_window_layers on or
 * by layer_types. `first` is the default of max_window_layers. */
bool config_read_late_windows(const json_t *config, uint32_t first, struct model_config *model,
                              struct error *err);
