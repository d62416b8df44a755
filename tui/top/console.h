/* console.h - all that the console knows. A frame is a function of this and nothing else.
 *
 * Input (keys.c) and replies (sources.c) change it, and the files in draw/ only read it. No part of
 * it does I/O: top.c carries questions and actions to the daemon.
 */
#pragma once

#include "base/error.h"
#include "tui/top/input/dialog.h"
#include "tui/top/views/list.h"

enum view {
    VIEW_OVERVIEW,
    VIEW_ADAPTERS,
    VIEW_REQUESTS,
    VIEW_SWAPS,
    VIEW_EVENTS,
    VIEW_TENANTS,
    VIEW_COUNT,
};

/* What the console keeps asking the daemon. */
enum source {
    SOURCE_STATUS,
    SOURCE_TRENDS,
    SOURCE_ADAPTERS,
    SOURCE_REQUESTS,
    SOURCE_SWAPS,
    SOURCE_IMPORTS,
    SOURCE_EVENTS,
    SOURCE_WHY,
    SOURCE_ADAPTER,
    SOURCE_FRACTION,
    SOURCE_KEYS,
    SOURCE_USAGE,
    SOURCE_COUNT,
};

struct console {
    int width, height;
    int64_t now_us;
    bool quitting;

    json_t *replies[SOURCE_COUNT];   /* the latest of each, or NULL */
    json_t *questions[SOURCE_COUNT]; /* the arguments that they answer */
    json_t *events;                  /* oldest first */
    int64_t heard_us;                /* when the status last came */
    bool stale;
    bool frozen;

    enum view view;
    struct list lists[VIEW_COUNT];
    json_t *marks; /* rows by name */
    size_t device;
    struct dialog dialog;

    struct action *actions; /* those without an answer, newest first */
    int64_t acted_us;       /* when one last succeeded */
    json_t *imports;        /* those started here and still running, by id: {"doing", "form"} */
    char *notice;           /* the latest outcome or hint */
    unsigned notice_style;
    int64_t notice_until_us;
    char *refusal_title, *refusal; /* shown until the next key */
    json_t *refused_form;          /* of the import that it is about, or NULL */
};

void console_init(struct console *console, int64_t now_us);
void console_free(struct console *console);

/* Brings it up to the clock and the terminal's size. True when that changes the frame. */
bool console_advance(struct console *console, int64_t now_us, int width, int height);

/* The daemon is gone or silent: nothing on screen can be acted on. */
void console_go_stale(struct console *console);

void console_notify(struct console *console, unsigned style, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
void console_refuse(struct console *console, const char *title, const char *message);
void console_dismiss_refusal(struct console *console);

/* Gives the current view fresh rows, as list_update does, and says so if its selection is gone. */
void console_take_rows(struct console *console, json_t *rows, long first, long count);

/* A member of the latest reply, or NULL. */
json_t *console_reply(const struct console *console, enum source source, const char *key);

/* The daemon's clock, at its latest status. */
long long console_time_ms(const struct console *console);

const json_t *console_selection(const struct console *console);

/* The newest import under way, or NULL. */
const json_t *console_running_import(const struct console *console);
