/* config.h - adapter_config.json: each key is read, known to be irrelevant, or refused. */
#pragma once

#include "base/buffer.h"
#include "base/json/json.h"
#include "formats/peft/peft.h"

#define PEFT_MAX_ALPHA 1e9

struct peft_config {
    json_t *root; /* owns the strings; the keys that select modules are read from it */
    enum task task;
    uint32_t rank;
    double alpha;
    bool rslora;
    bool dora;
    bool lora_bias;
    bool keep_tied;
    bool ties_less;   /* it is from PEFT 0.18, where keep_tied only makes a head follow a saved
                         embedding */
    bool parts_apart; /* each part of a fused linear layer has factors of its own, as Tinker's do */
    const char *prefix; /* of the modules' names in training, which the tensors show */
    const char *declared_base;
    const char *declared_revision;
    struct buffer overruled_keys; /* the unknown ones that the options let pass, as a list */
};

/* Free *out whatever the result. */
bool peft_config_read(const char *folder, const struct peft_options *options,
                      struct peft_config *out, struct error *err);
void peft_config_free(struct peft_config *config);

/* task.c */
enum task peft_config_task(const json_t *config, const char *folder);
