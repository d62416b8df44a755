/* step_memory.h - a step's arrays laid out in the one block that daemon and worker share. */
#pragma once

#include <stdint.h>

#include "kernels/step.h"

uint64_t step_memory_bytes(const struct step_limits *limits);
struct step step_in_memory(void *memory, const struct step_limits *limits);
