#include "tui/cli/moment.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/size.h"

#define DIGITS "0123456789"
#define DAY_S 86400

static const char *after_fraction(const char *text)
{
    return *text == '.' ? text + 1 + strspn(text + 1, DIGITS) : text;
}

/* Moves past the part only if all of it is there. */
static bool take(const char **text, const char *format, struct tm *parts)
{
    struct tm read = *parts;
    const char *rest = strptime(*text, format, &read);
    if (rest) {
        *text = rest;
        *parts = read;
    }
    return rest != NULL;
}

static void take_time_of_day(const char **text, struct tm *parts)
{
    if (!take(text, **text == ' ' ? " %H:%M" : "T%H:%M", parts))
        return;
    if (take(text, ":%S", parts))
        *text = after_fraction(*text);
    take(text, "%z", parts);
}

static bool parse_date(const char *text, int64_t *out)
{
    struct tm parts = {.tm_mday = 1};
    if (strspn(text, DIGITS) != 4 || !take(&text, "%Y-%m", &parts))
        return false;
    if (take(&text, "-%d", &parts))
        take_time_of_day(&text, &parts);
    int day = parts.tm_mday;
    long offset_s = parts.tm_gmtoff;
    *out = timegm(&parts) - offset_s;
    return !*text && parts.tm_mday == day; /* timegm moves February's 30th to March. */
}

static bool parse_count(const char *text, int64_t now_s, int64_t *out)
{
    static const char units[] = "smhdw";
    static const int64_t unit_s[] = {1, 60, 3600, DAY_S, 7 * (int64_t)DAY_S};
    bool marked = *text == '@';
    size_t digits = strspn(text += marked, DIGITS);
    if (digits == 0 || digits > 10)
        return false;
    *out = strtoll(text, NULL, 10);
    if (!*after_fraction(text + digits))
        return marked || digits >= 9; /* 20261005 was not meant as a day in 1970. */
    const char *unit = strchr(units, text[digits]);
    if (marked || !unit || text[digits + 1])
        return false;
    *out = now_s - *out * unit_s[unit - units];
    return true;
}

bool moment_parse(const char *text, int64_t now_s, int64_t *out)
{
    if (strcmp(text, "now") == 0)
        *out = now_s + 1; /* so that a period until now has this second in it */
    else if (strcmp(text, "today") == 0)
        *out = now_s - now_s % DAY_S;
    else if (strcmp(text, "yesterday") == 0)
        *out = now_s - now_s % DAY_S - DAY_S;
    else if (!parse_date(text, out) && !parse_count(text, now_s, out))
        return false;
    *out = MAX(*out, 0);
    return true;
}
