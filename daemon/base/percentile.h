/* percentile.h - the one definition of a percentile among exact samples. */
#pragma once

#include <stddef.h>

/* By nearest rank: its index among `count` > 0 ascending samples, for `percent` from 1 to 100. */
static inline size_t percentile_index(size_t count, size_t percent)
{
    return (count * percent + 99) / 100 - 1;
}
