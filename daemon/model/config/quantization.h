/* quantization.h - how config.json says that a checkpoint is quantized. */
#pragma once

#include "base/json/json.h"
#include "model/model.h"

/* Fills a zeroed *out from quantization_config's object. A scheme that lorad lacks is refused by
 * the key that names it. Of the settings for activations, only whether they are FP8 counts. */
bool quantization_config_read(const json_t *config, struct quantization *out, struct error *err);
