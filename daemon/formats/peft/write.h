/* write.h - writes a PEFT adapter into an empty folder, in single precision. */
#pragma once

#include "base/json/json.h"
#include "formats/peft/names.h"

struct peft_output {
    uint32_t module;
    enum peft_part part;
    uint32_t rows, columns; /* one column for a bias */
};

/* Writes one whole tensor to `out`. */
typedef void peft_filler(const void *context, const struct peft_output *tensor, float *out);

/* As transformers names the module, for a config's keys. */
struct module_name peft_written_name(const struct model_config *model, uint32_t module);

/* Takes the reference to the config. */
bool peft_write_config(const char *folder, json_t *config, struct error *err);

bool peft_write_weights(const char *folder, const struct model_config *model,
                        const struct peft_output *tensors, size_t count, peft_filler *fill,
                        const void *context, struct error *err);
