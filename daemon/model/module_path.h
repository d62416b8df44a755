/* module_path.h - from the names that transformers gives modules to their indices. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "model/model.h"

/* ---- Wrappers. The table's paths are those of the text model alone, and start with "model." or
 * are the head's. For a wrappable model, every function here also takes a wrapper's names. */

#define MODULE_NAME_BYTES (MODULE_PATH_BYTES + 24)

/* What `name` has in place of "model.", such as "model.language_model.". Static, or NULL. */
const char *module_prefix_of(const struct model_config *model, const char *name);

/* The prefix that transformers gives this checkpoint's modules in memory. */
const char *module_usual_prefix(const struct model_config *model);

/* A path of the table, as it is named under that prefix. For use as module_name(...).text. */
struct module_name {
    char text[MODULE_NAME_BYTES];
};
struct module_name module_name(const char *prefix, const char *path);

/* ---- Fused linear layers. A name finds the first part. */

static inline bool spec_is_part(const struct module_spec *spec)
{
    return spec->source_rows && !*spec->source;
}

/* The outputs of the linear layer that a module is, or is a part of. */
uint32_t module_whole_outputs(const struct model_config *model, const struct module_info *info);

/* Moves on to the next part. False after the last, and for a module that is whole. */
bool module_next_part(const struct model_config *model, uint32_t *module);

/* ---- Finding */

/* Finds the module whose path, followed by a dot, starts `name`. Returns what follows the dot, or
 * NULL when the model has no such module. */
const char *module_path_find(const struct model_config *model, const char *name, uint32_t *module);

/* The same by a module's alias. Of the experts' modules it finds the first. */
const char *module_alias_find(const struct model_config *model, const char *name, uint32_t *module);

/* Whether a tensor belongs to k, v or k's norm in a layer that borrows its KV. Early versions of
 * transformers made those modules, so checkpoints and adapters have them, and nothing reads them.
 */
bool module_is_unused(const struct model_config *model, const char *name);

/* Finds the module whose whole path is `name`. */
bool module_path_is(const struct model_config *model, const char *name, uint32_t *module);

/* Finds the first of the modules whose source is `name`. */
bool module_source_find(const struct model_config *model, const char *name, uint32_t *module);

/* The same for a tensor whose name is that of an interleaved source with this ending. */
bool module_source_find_with(const struct model_config *model, const char *name, const char *ending,
                             uint32_t *module);

/* Row i of a module is row first + i * step of its source. */
struct source_rows {
    uint32_t first;
    uint32_t step;
};
struct source_rows spec_source_rows(const struct module_spec *spec);

/* Moves on to the next module with the same source. False after the last. */
bool module_source_next(const struct model_config *model, uint32_t *module);

/* Finds the sources whose names are `holder`, a dot and one more step. Returns how many there are,
 * with the first module of each in the table's order. */
uint32_t module_sources_in(const struct model_config *model, const char *holder,
                           uint32_t modules[MAX_SPECS]);
