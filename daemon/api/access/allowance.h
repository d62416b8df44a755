/* allowance.h - a limit in tokens a minute, as a token bucket. It has no clock or lock of its own.
 *
 * The bucket holds a minute's tokens and refills evenly. A reply is never cut off, so it may
 * overdraw the bucket, and the next request then waits until that debt is paid.
 */
#pragma once

#include <stdint.h>

/* A zeroed struct is a full bucket. */
struct allowance {
    double spent; /* and not yet refilled */
    int64_t at_us;
};

/* Brings it up to date. Call this before the others. */
void allowance_refill(struct allowance *allowance, uint32_t per_minute, int64_t now_us);

/* Whole seconds until there is room for `tokens`, or 0 if there is now. More than a minute's
 * tokens need a full bucket. */
uint32_t allowance_wait_s(const struct allowance *allowance, uint32_t per_minute, uint64_t tokens);

/* A negative count gives tokens back. */
void allowance_spend(struct allowance *allowance, int64_t tokens);
