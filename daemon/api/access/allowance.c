#include "api/access/allowance.h"

#include <math.h>

void allowance_refill(struct allowance *allowance, uint32_t per_minute, int64_t now_us)
{
    double minutes = (double)(now_us - allowance->at_us) / 60e6;
    allowance->spent = per_minute ? fmax(allowance->spent - minutes * per_minute, 0) : 0;
    allowance->at_us = now_us;
}

uint32_t allowance_wait_s(const struct allowance *allowance, uint32_t per_minute, uint64_t tokens)
{
    double lacking = allowance->spent + fmin((double)tokens, per_minute) - per_minute;
    return lacking > 0 ? (uint32_t)fmin(ceil(lacking * 60 / per_minute), UINT32_MAX) : 0;
}

void allowance_spend(struct allowance *allowance, int64_t tokens)
{
    allowance->spent = fmax(allowance->spent + (double)tokens, 0);
}
