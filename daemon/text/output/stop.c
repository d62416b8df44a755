/* stop.c - one Knuth-Morris-Pratt automaton for each stop string. */
#include "text/output/stop.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/size.h"

struct stop {
    char *text;
    size_t length;
    size_t *borders; /* [i]: the longest proper prefix of text[0..i] that is also its suffix */
    size_t progress; /* how many of its bytes the input now ends with */
};

struct stop_matcher {
    struct stop *stops;
    size_t count;
    bool include_stop;
    int matched;
    /* The text held back is always the start of some stop string, so it needs no copy. */
    const char *held;
    size_t held_length;
};

struct stop_matcher *stop_matcher_new(bool include_stop)
{
    struct stop_matcher *matcher = xcalloc(1, sizeof *matcher);
    matcher->include_stop = include_stop;
    matcher->matched = -1;
    matcher->held = "";
    return matcher;
}

static size_t advance(const struct stop *stop, size_t progress, char byte)
{
    while (progress > 0 && stop->text[progress] != byte)
        progress = stop->borders[progress - 1];
    return progress + (stop->text[progress] == byte);
}

void stop_matcher_add(struct stop_matcher *matcher, const char *stop, size_t length)
{
    matcher->stops = xreallocarray(matcher->stops, matcher->count + 1, sizeof *matcher->stops);
    struct stop *added = &matcher->stops[matcher->count++];
    *added = (struct stop){
        .text = xmemdup(stop, length),
        .length = length,
        .borders = xcalloc(length + 1, sizeof *added->borders),
    };
    for (size_t i = 1; i < length; i++)
        added->borders[i] = advance(added, added->borders[i - 1], stop[i]);
}

/* Advances every string by one byte. Returns the one that is furthest along, a whole one first. */
static const struct stop *advance_all(struct stop_matcher *matcher, char byte)
{
    const struct stop *furthest = NULL;
    const struct stop *whole = NULL;
    for (size_t i = 0; i < matcher->count; i++) {
        struct stop *stop = &matcher->stops[i];
        if (stop->length == 0)
            continue;
        stop->progress = advance(stop, stop->progress, byte);
        if (!furthest || stop->progress > furthest->progress)
            furthest = stop;
        if (stop->progress == stop->length && (!whole || stop->length > whole->length))
            whole = stop;
    }
    return whole ? whole : furthest;
}

bool stop_matcher_feed(struct stop_matcher *matcher, const char *text, size_t length,
                       struct buffer *out)
{
    if (matcher->matched >= 0)
        return true;

    const struct stop *leader = NULL;
    size_t taken = 0;
    while (taken < length && matcher->matched < 0) {
        leader = advance_all(matcher, text[taken++]);
        if (leader && leader->progress == leader->length)
            matcher->matched = (int)(leader - matcher->stops);
    }
    if (taken == 0)
        return false;

    size_t withheld = leader && !matcher->include_stop ? leader->progress : 0;
    size_t shown = matcher->held_length + taken - withheld;
    size_t shown_of_held = MIN(shown, matcher->held_length);
    buffer_append(out, matcher->held, shown_of_held);
    buffer_append(out, text, shown - shown_of_held);

    matcher->held = leader ? leader->text : "";
    matcher->held_length = matcher->matched < 0 ? withheld : 0;
    return matcher->matched >= 0;
}

void stop_matcher_flush(struct stop_matcher *matcher, struct buffer *out)
{
    buffer_append(out, matcher->held, matcher->held_length);
    matcher->held_length = 0;
    for (size_t i = 0; i < matcher->count; i++)
        matcher->stops[i].progress = 0;
}

int stop_matcher_matched(const struct stop_matcher *matcher)
{
    return matcher->matched;
}

void stop_matcher_free(struct stop_matcher *matcher)
{
    if (!matcher)
        return;
    for (size_t i = 0; i < matcher->count; i++) {
        free(matcher->stops[i].text);
        free(matcher->stops[i].borders);
    }
    free(matcher->stops);
    free(matcher);
}
