/* duration.h - lengths of time, spelled for people. */
#pragma once

#include <stdint.h>

/* "2.1 ms", "380 ms", "6.2 s", "52 min", "3 h 12 min", "9 days". Returned by value, for use as
 * duration_text(duration_us).text in a call. */
struct duration_text {
    char text[32];
};
struct duration_text duration_text(int64_t duration_us);
