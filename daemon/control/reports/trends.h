/* trends.h - a sample of the traffic each second, so that a console's graphs are full on opening.
 */
#pragma once

#include "control/control.h"

#define TREND_SECONDS 600

enum series {
    SERIES_TOKENS,
    SERIES_EVICTIONS,
    SERIES_FIRST_TOKEN,
    SERIES_RUNNING,
    SERIES_WAITING,
    SERIES_COUNT,
};

/* One second. A value is NaN where there was nothing to measure, or no sample was taken. */
struct trend_point {
    double values[SERIES_COUNT];
};

/* Free it with free(). */
struct trends *trends_new(void);

/* A job whose context is the control. It samples until that stops. */
void trends_record(void *context);

/* The last `window_s` points, oldest first. The caller frees them. */
struct trend_point *trends_read(struct control *control, uint32_t window_s);
