/* peft.h - a PEFT LoRA adapter's folder, bound to a base model.
 *
 * Every tensor and every key of adapter_config.json is used, known to be irrelevant, or the reason
 * for a refusal that names it. The weights are mapped, so the files must not change while it is
 * open. Values are checked for NaN when they are packed.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/digest.h"
#include "base/error.h"
#include "formats/checkpoint.h"
#include "formats/head/head.h"
#include "formats/tensors/tensor.h"
#include "model/model.h"

/* ---- Files */

#define PEFT_CONFIG_FILE "adapter_config.json"

/* The static name of a source's weights: safetensors if it has both kinds. NULL if it lacks them or
 * the config; `source` is for that message. To say what the source is instead, it asks `exists`
 * about patterns, which start with a star. */
const char *peft_choose_weights(const char *source, bool (*exists)(void *context, const char *name),
                                void *context, struct error *err);

/* `exists` for a local folder, whose path is the context. */
bool exists_in_folder(void *folder, const char *name);

/* The folder that a user means by `path`, which may end in slashes or name the config or weights
 * file. The caller frees it. NULL with ERR_NOT_FOUND when there is no such path. */
char *peft_find_folder(const char *path, struct error *err);

/* What the adapter in a folder is for, without opening it. A damaged one is found out later. */
enum task peft_folder_task(const char *folder);

/* ---- Opening */

/* All of it is borrowed. The model and the checkpoint must outlive the adapter. */
struct peft_options {
    const struct model_config *model;
    const struct checkpoint *base; /* NULL under dummy weights: what needs it is refused */
    const char *base_name;         /* NULL, or the id or path to compare the declared base with */
    const char *const *ignore_keys;
    size_t ignore_key_count;
    uint32_t max_added_tokens;
};

#define PEFT_MAX_WARNINGS 8

struct peft_summary {
    enum task task;
    uint32_t largest_rank;
    double alpha; /* lora_alpha */
    const char
        *targets; /* the changed modules' last names, in the model's order: "q_proj,v_proj" */
    const char *declared_base;     /* base_model_name_or_path, or NULL */
    const char *declared_revision; /* of the base, or NULL */
    json_t *head; /* its description, as in formats/head/head.h; NULL if it generates */
    uint32_t vocab;
    bool saves_weights;    /* whole ones, which count only where they differ from the base's */
    const char *unmixable; /* NULL, or why not, to follow its name: "uses DoRA" */
    const char *warnings[PEFT_MAX_WARNINGS]; /* such as that every B is zero */
    size_t warning_count;
};

/* A row of the embedding or the head that differs from the base's, or lies beyond it. */
struct peft_row {
    uint32_t token;
    const struct tensor *tensor;
    uint32_t index; /* of the row in that tensor */
};

/* What the adapter does to one module. Tensors are NULL where it does nothing, which includes
 * saved copies that equal the base. */
struct peft_module {
    uint32_t inputs; /* as in module_info, but with the adapter's vocabulary */
    uint32_t outputs;
    uint32_t rank;
    float scale;
    const struct tensor *a;         /* [rank, inputs] */
    const struct tensor *b;         /* [outputs, rank] */
    const struct tensor *b_bias;    /* [outputs], added with the scale */
    const struct tensor *magnitude; /* [outputs], DoRA's */
    const struct tensor *bias;      /* [outputs], in place of the base's */
    const struct tensor *norm;      /* [outputs], in place of a norm's weight */
    struct peft_row *rows;          /* by ascending token */
    uint32_t row_count;
};

struct peft_adapter;

/* ERR_UNSUPPORTED for a feature that lorad lacks, ERR_TOO_LARGE past a limit, ERR_INVALID for
 * damaged files or another base. Messages name files without their folder. */
struct peft_adapter *peft_open(const char *folder, const struct peft_options *options,
                               struct error *err);

/* NULL is allowed. */
void peft_close(struct peft_adapter *adapter);

/* What these return belongs to the adapter. */
const struct peft_summary *peft_summary(const struct peft_adapter *adapter);
const struct peft_module *peft_module(const struct peft_adapter *adapter, uint32_t module);

/* The same as a file has it: a fused linear layer is whole in its first part, and the others are
 * unchanged. */
const struct peft_module *peft_whole_module(const struct peft_adapter *adapter, uint32_t module);

const struct model_config *peft_model(const struct peft_adapter *adapter);
const struct checkpoint *peft_base(const struct peft_adapter *adapter);

/* The SHA-256 of what the config and the tensors do to this base. Spelling, order, the container
 * and irrelevant keys don't count. It reads every weight. The tokenizer's files are not in it. */
struct digest peft_digest(const struct peft_adapter *adapter);
