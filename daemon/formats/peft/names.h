/* names.h - sorts an adapter's tensors by module and role, whichever way they are spelled. */
#pragma once

#include "formats/peft/select.h"
#include "formats/tensors/tensor.h"
#include "model/model.h"

enum peft_part {
    PART_A,
    PART_B,
    PART_B_BIAS,
    PART_MAGNITUDE,
    PART_TOKEN_ROWS,
    PART_WEIGHT,
    PART_BIAS,
    PART_ORIGINAL_WEIGHT, /* the frozen module that a saved copy stands in for */
    PART_COUNT,
};

struct peft_parts {
    const struct tensor *of[PART_COUNT];
};

/* Fills zeroed parts, one for each module. Refuses a tensor that has no place in the model. */
bool peft_sort_tensors(struct tensor_file *file, const struct model_config *model,
                       const struct peft_selection *selections, struct peft_parts *out,
                       struct error *err);

/* Refuses a tensor that differs from the one that is already there. */
bool peft_set_part(struct peft_parts *parts, enum peft_part part, const struct tensor *tensor,
                   struct error *err);

/* How PEFT spells the part after a module's path. */
const char *peft_part_name(enum peft_part part, enum module_kind kind);

/* Whether two tensors have the same shape and values. */
bool peft_are_copies(const struct tensor *a, const struct tensor *b);
