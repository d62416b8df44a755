/* names.h - sorts an adapter's tensors by module and role, whichever way they are spelled. */
#pragma once

#include "formats/peft/parts.h"
#include "formats/peft/select.h"

/* The name as transformers would start it. The result points into `scratch`. */
const char *peft_plain_name(const char *name, struct buffer *scratch);

/* The prefix under which the tensors name the text model's modules; see model/module_path.h. */
const char *peft_find_prefix(const struct tensor_file *file, const struct model_config *model);

/* The tensors that can't change a text answer. */
struct peft_idle_tensors {
    struct {
        size_t count;
        const char *example;
    } in_towers, unused; /* the second as module_is_unused has it */
};

struct peft_idle_tensors peft_find_idle_tensors(const struct tensor_file *file,
                                                const struct model_config *model);

/* Fills zeroed parts, one for each module. Refuses a tensor that has no place in the model or a
 * tower. Sets *by_tinker if one has a name that only Tinker gives. */
bool peft_sort_tensors(struct tensor_file *file, const struct model_config *model,
                       const struct peft_selection *selections, struct peft_parts *out,
                       bool *by_tinker, struct error *err);
