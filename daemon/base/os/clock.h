/* clock.h - time, for durations and for records. */
#pragma once

#include <stdint.h>

/* Monotonic, and the same in every process of the machine. */
int64_t clock_now_us(void);

/* Milliseconds since 1970. */
int64_t clock_wall_ms(void);

void clock_sleep_us(int64_t duration_us);
