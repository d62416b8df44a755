#include "base/text/duration.h"

#include <stdio.h>

struct duration_text duration_text(int64_t duration_us)
{
    struct duration_text out;
    double ms = duration_us > 0 ? (double)duration_us / 1000 : 0;
    long long minutes = duration_us / 60000000, hours = minutes / 60;
    if (ms < 999.5)
        snprintf(out.text, sizeof out.text, "%.*f ms", ms < 99.95, ms);
    else if (minutes < 2)
        snprintf(out.text, sizeof out.text, "%.*f s", ms < 9950, ms / 1000);
    else if (hours < 2)
        snprintf(out.text, sizeof out.text, "%lld min", minutes);
    else if (hours < 48)
        snprintf(out.text, sizeof out.text, "%lld h %lld min", hours, minutes % 60);
    else
        snprintf(out.text, sizeof out.text, "%lld days", hours / 24);
    return out;
}
