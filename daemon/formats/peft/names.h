/* names.h - sorts an adapter's tensors by module and role, whichever way they are spelled. */
#pragma once

#include "formats/peft/parts.h"
#include "formats/peft/select.h"

/* Fills zeroed parts, one for each module. Refuses a tensor that has no place in the model. Sets
 * *by_tinker if one has a name that only Tinker gives. */
bool peft_sort_tensors(struct tensor_file *file, const struct model_config *model,
                       const struct peft_selection *selections, struct peft_parts *out,
                       bool *by_tinker, struct error *err);
