/* module_path.h - from the names that transformers gives modules to their indices. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "model/model.h"

/* Finds the module whose path, followed by a dot, starts `name`. Returns what follows the dot, or
 * NULL when the model has no such module. */
const char *module_path_find(const struct model_config *model, const char *name, uint32_t *module);

/* The same by a module's alias. Of the experts' modules it finds the first. */
const char *module_alias_find(const struct model_config *model, const char *name, uint32_t *module);

/* Finds the module whose whole path is `name`. */
bool module_path_is(const struct model_config *model, const char *name, uint32_t *module);

/* Finds the first of the modules whose source is `name`. */
bool module_source_find(const struct model_config *model, const char *name, uint32_t *module);

/* Moves on to the next module with the same source. False after the last. */
bool module_source_next(const struct model_config *model, uint32_t *module);

/* Finds the sources whose names are `holder`, a dot and one more step. Returns how many there are,
 * with the first module of each in the table's order. */
uint32_t module_sources_in(const struct model_config *model, const char *holder,
                           uint32_t modules[MAX_SPECS]);
