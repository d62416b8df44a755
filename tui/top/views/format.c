#include "tui/top/views/format.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <time.h>

#include "base/memory.h"
#include "base/text/cstring.h"

#define GENERATED_ID_LENGTH 32
#define LARGEST 1e15 /* keeps any number of a reply within a long long, in microseconds too */

static const struct short_text none = {"-"};

struct short_text short_print(const char *format, ...)
{
    struct short_text out;
    va_list values;
    va_start(values, format);
    vsnprintf(out.text, sizeof out.text, format, values);
    va_end(values);
    return out;
}

struct short_text count_text(long long count)
{
    if (count < 1000)
        return short_print("%lld", count);
    return short_print("%s,%03lld", count_text(count / 1000).text, count % 1000);
}

struct short_text counted(long long count, const char *noun)
{
    return short_print("%s %s%s", count_text(count).text, noun, plural(count));
}

struct short_text figure_text(double value)
{
    return value < 99.95 ? short_print("%.1f", value) : count_text(llround(fmin(value, LARGEST)));
}

struct short_text clock_text(long long time_ms)
{
    time_t seconds = time_ms / 1000;
    struct tm local;
    if (!localtime_r(&seconds, &local))
        return none;
    return short_print("%02d:%02d:%02d", local.tm_hour, local.tm_min, local.tm_sec);
}

struct short_text figure_at(const json_t *object, const char *key)
{
    return json_field(object, key) ? figure_text(number_at(object, key)) : none;
}

struct short_text size_at(const json_t *object, const char *key)
{
    return json_field(object, key) ? short_print("%s", size_text(integer_at(object, key)).text)
                                   : none;
}

static struct short_text milliseconds_text(double ms)
{
    return short_print("%s", duration_text((int64_t)(fmin(fmax(ms, 0), LARGEST) * 1000)).text);
}

struct short_text span_text(double ms)
{
    return ms < 10000 ? short_print("%.0f s", fmax(ms / 1000, 1)) : milliseconds_text(ms);
}

struct short_text duration_at(const json_t *object, const char *key)
{
    return json_field(object, key) ? milliseconds_text(number_at(object, key)) : none;
}

struct short_text age_at(const json_t *object, const char *key, long long now_ms)
{
    if (!number_at(object, key))
        return none;
    double ms = (double)now_ms - number_at(object, key);
    return ms < 1000 ? short_print("just now") : short_print("%s ago", span_text(ms).text);
}

struct short_text request_name(const json_t *request)
{
    const char *id = text_at(request, "id");
    return short_print(strspn(id, "0123456789abcdef") == GENERATED_ID_LENGTH ? "%.8s" : "%s", id);
}

const char *brief_name(const char *name)
{
    static const char *const names[][2] = {
        {"disk_to_host", "disk→host"},
        {"host_to_device", "host→device"},
        {"adapter load, disk to host", "adapter, disk→host"},
        {"adapter load, host to device", "adapter, host→device"},
    };
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (strcmp(names[i][0], name) == 0)
            return names[i][1];
    return name;
}
