#include "formats/peft/parts.h"

#include <string.h>

#include "base/memory.h"

#define LINEAR \
    (1U << MODULE_LINEAR | 1U << MODULE_CONVOLUTION) /* which is refused later, by name */
#define TABLE (1U << MODULE_TABLE)
#define ANY (LINEAR | TABLE | 1U << MODULE_NORM)

/* The first spelling of a part is PEFT's own. */
static const struct {
    const char *name;
    enum peft_part part;
    unsigned kinds;
} spellings[] = {
    {"lora_A.weight", PART_A, LINEAR},
    {"lora_B.weight", PART_B, LINEAR},
    {"lora_embedding_A", PART_A, TABLE},
    {"lora_embedding_B", PART_B, TABLE},
    {"lora_B.bias", PART_B_BIAS, LINEAR},
    {"lora_magnitude_vector", PART_MAGNITUDE, LINEAR | TABLE},
    {"lora_magnitude_vector.weight", PART_MAGNITUDE, LINEAR | TABLE},
    {"token_adapter.trainable_tokens_delta", PART_TOKEN_ROWS, LINEAR | TABLE},
    {"weight", PART_WEIGHT, ANY},
    {"bias", PART_BIAS, LINEAR},
    {"original_module.weight", PART_ORIGINAL_WEIGHT, ANY},
};

const char *peft_part_name(enum peft_part part, enum module_kind kind)
{
    for (size_t i = 0; i < COUNT_OF(spellings); i++)
        if (spellings[i].part == part && spellings[i].kinds & 1U << kind)
            return spellings[i].name;
    return NULL;
}

bool peft_find_part(const char *name, enum module_kind kind, enum peft_part *part)
{
    if (strcmp(name, "token_adapter.weight") == 0)
        name = "weight";
    for (size_t i = 0; i < COUNT_OF(spellings); i++) {
        *part = spellings[i].part;
        if (spellings[i].kinds & 1U << kind && strcmp(name, spellings[i].name) == 0)
            return true;
    }
    return false;
}

bool peft_are_copies(const struct tensor *a, const struct tensor *b)
{
    return !a->foreign_dtype && !b->foreign_dtype && a->dimensions == b->dimensions &&
           memcmp(a->shape, b->shape, sizeof a->shape) == 0 && tensors_agree(a, b, 0, a->count);
}

/* PEFT writes a saved module twice when it also saves the embeddings. */
bool peft_set_part(struct peft_parts *parts, enum peft_part part, const struct tensor *tensor,
                   struct error *err)
{
    const struct tensor *earlier = parts->of[part];
    if (earlier && !peft_are_copies(earlier, tensor))
        return fail(err, ERR_INVALID,
                    "tensors %.200s and %.200s are the same weight with different values: save "
                    "the adapter with save_pretrained",
                    earlier->name, tensor->name);
    parts->of[part] = tensor;
    return true;
}
