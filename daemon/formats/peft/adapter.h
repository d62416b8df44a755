/* adapter.h - the inside of an opened adapter, shared by the steps that open it. */
#pragma once

#include "formats/peft/config.h"
#include "formats/peft/names.h"
#include "formats/peft/peft.h"
#include "formats/peft/select.h"

#define WRONG_BASE "serve the base that the adapter was trained on"

struct peft_adapter {
    const struct model_config *model;
    const struct checkpoint *base;
    struct peft_config config;
    struct tensor_file weights;
    struct tensor score; /* a classifier's head, or zeros */

    /* For each module: what the config asks, what the file holds, and the two combined. */
    uint32_t module_count;
    struct peft_selection *selections;
    struct peft_parts *parts;
    struct peft_module *modules; /* with a fused linear layer whole, in its first part */
    struct peft_module *split;   /* the same, with each part on its own */

    struct peft_summary summary;
};

/* bind.c: fills a module's entry, but for its rows. summary.vocab must be set. */
bool peft_bind_module(struct peft_adapter *adapter, uint32_t module, struct error *err);

/* Fills `split`, once every module is bound. */
void peft_split_parts(struct peft_adapter *adapter);

/* rows.c: the first sets summary.vocab, the second the rows of the embedding and the head. */
bool peft_find_vocab(struct peft_adapter *adapter, uint32_t max_added_tokens, struct error *err);
bool peft_bind_rows(struct peft_adapter *adapter, struct error *err);

/* task.c: the first sets summary.head, before any module is selected. The others are for an adapter
 * that has one, and come before the binding of modules and in place of the head's rows. */
bool peft_read_head(struct peft_adapter *adapter, const char *folder, struct error *err);
void peft_deselect_head(struct peft_adapter *adapter);
void peft_bind_score(struct peft_adapter *adapter);

/* summary.c */
void peft_summarize(struct peft_adapter *adapter, const char *base_name);
void peft_summary_free(struct peft_summary *summary);
