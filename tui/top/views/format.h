/* format.h - numbers and words as the console spells them. Each is returned by value, for use as
 * count_text(n).text in a call. */
#pragma once

#include "base/size.h"
#include "base/text/duration.h"
#include "tui/client/reply.h"

struct short_text {
    char text[96];
};

struct short_text short_print(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* "10,000" */
struct short_text count_text(long long count);

/* "1 request", "3 requests" */
struct short_text counted(long long count, const char *noun);

/* One decimal below 100, and none from there. */
struct short_text figure_text(double value);

/* Whole seconds or more: "2 s", "3 h 12 min". */
struct short_text span_text(double ms);

/* "14:02:31", in local time. */
struct short_text clock_text(long long time_ms);

/* Members of a reply. One that is null gives "-". */
struct short_text figure_at(const json_t *object, const char *key);
struct short_text size_at(const json_t *object, const char *key);
struct short_text duration_at(const json_t *object, const char *key); /* of milliseconds */
struct short_text age_at(const json_t *object, const char *key, long long now_ms);

/* Enough of an id that the daemon made, or all of one that the client chose. */
struct short_text request_name(const json_t *request);

/* A swap stage or a wait cause of the API, in fewer cells. */
const char *brief_name(const char *name);
