/* tinker.h - adapters as Tinker saves them, which are PEFT's but for four things.
 *
 * Some modules have other names. A projection of a layer's experts has one pair of factors with
 * three dimensions, where a first of 1 stands for a factor that the experts share. Each part of a
 * fused linear layer has a pair of its own. And target_modules says "all-linear" whatever was
 * trained.
 */
#pragma once

#include "formats/peft/config.h"
#include "formats/peft/parts.h"

/* Whether a tensor's name, without wrappers, is that of a factor which Tinker alone names so. */
bool tinker_has_name(const struct model_config *model, const char *name);

/* Gives the modules their parts of such a tensor. The file owns the parts. */
bool tinker_sort_tensor(struct tensor_file *file, const struct tensor *tensor, const char *name,
                        const struct model_config *model, struct peft_parts *out,
                        struct error *err);

/* Whether a later part of a fused linear layer has a factor, which only Tinker's names give it. */
bool tinker_has_parts_apart(const struct model_config *model, const struct peft_parts *parts);

/* Sets target_modules to the modules that have factors, and to their like in all other layers and
 * experts, so that an adapter for a smaller base is still refused. */
void tinker_set_targets(struct peft_config *config, const struct model_config *model,
                        const struct peft_parts *parts);
