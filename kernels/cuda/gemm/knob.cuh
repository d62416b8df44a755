/* knob.cuh - experiments. KNOB: the whole file goes. */
#pragma once

#include <stdlib.h>

inline unsigned sm_knob(const char *name, unsigned otherwise)
{
    return getenv(name) ? atoi(getenv(name)) : otherwise;
}
