/* module_path.h - from the names that transformers gives modules to their indices. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "model/model.h"

/* Finds the module whose path, followed by a dot, starts `name`. Returns what follows the dot, or
 * NULL when the model has no such module. */
const char *module_path_find(const struct model_config *model, const char *name, uint32_t *module);
