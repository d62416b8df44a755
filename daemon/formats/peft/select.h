/* select.h - which modules a config selects, and with what rank, by PEFT's matching rules. */
#pragma once

#include "formats/peft/config.h"
#include "model/module_path.h"

struct peft_selection {
    struct module_info info;
    struct module_name name; /* as PEFT saw it */
    bool targeted;           /* it has factors */
    bool saved;              /* modules_to_save replaces it by a trained copy */
    bool fused;              /* target_parameters selects it, and patterns then see this path: */
    struct module_name parameter;
    uint32_t rank;
    bool pattern_ranks[MAX_RANK + 1]; /* those of all the keys of rank_pattern that match */
    double alpha;
    const json_t *trained_tokens; /* NULL, or a list of integers below MAX_VOCAB */
};

/* Fills one selection for each module of the model. Of a fused linear layer, only the first part is
 * selected, and stands for the whole, unless the parts are apart. */
bool peft_select(const struct peft_config *config, const struct model_config *model,
                 struct peft_selection *out, struct error *err);
