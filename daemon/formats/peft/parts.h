/* parts.h - the tensors that an adapter may have for one module, and PEFT's names for them. */
#pragma once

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

/* Refuses a tensor that differs from the one that is already there. */
bool peft_set_part(struct peft_parts *parts, enum peft_part part, const struct tensor *tensor,
                   struct error *err);

/* How PEFT spells the part after a module's path. */
const char *peft_part_name(enum peft_part part, enum module_kind kind);

/* The part that a module of this kind has under that spelling, if any. */
bool peft_find_part(const char *name, enum module_kind kind, enum peft_part *part);

/* Whether two tensors have the same shape and values. */
bool peft_are_copies(const struct tensor *a, const struct tensor *b);
