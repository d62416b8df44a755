/* moment.h - a point in time, as people write it on a command line. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* To seconds since 1970, from:
 *   2026-10, 2026-10-05, today, yesterday     the start of it, in UTC
 *   2026-10-05T14:30[:15[.5]][Z|+02:00]       UTC without a zone; a space may stand for the T
 *   now, 90s, 15m, 24h, 7d, 2w                so long ago
 *   1791210600, @1791210600                   itself; without the @ it needs nine digits */
bool moment_parse(const char *text, int64_t now_s, int64_t *out);
