/* dora.h - DoRA's gains: each output's magnitude over the length of its adapted weights. */
#pragma once

#include <stdint.h>

#include "formats/peft/peft.h"

/* Fills one gain for each output of a module that has a magnitude. The result does not depend on
 * the number of threads. A gain is not finite where the adapted weights are all zero. */
void dora_gains(const struct peft_adapter *adapter, uint32_t module, unsigned threads,
                float *gains);
