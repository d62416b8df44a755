/* experts.h - LoRA on a mixture's fused parameters, as PEFT saves it under transformers 5.
 *
 * There, a parameter holds a projection or two of all a layer's experts, and has one pair of
 * factors. These are cut into a pair for each module that has the parameter as its source.
 */
#pragma once

#include "formats/peft/parts.h"
#include "formats/peft/select.h"

/* Whether a tensor's name, without wrappers, is that of a factor of a parameter of this model, or
 * of its bias. */
bool peft_is_fused(const struct model_config *model, const char *name);

/* Gives the modules their parts of such a tensor. The file owns the parts. */
bool peft_split_fused(struct tensor_file *file, const struct tensor *tensor, const char *name,
                      const struct model_config *model, const struct peft_selection *selections,
                      struct peft_parts *out, struct error *err);
