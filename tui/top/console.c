#include "tui/top/console.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "tui/client/reply.h"
#include "tui/top/draw/layout.h"
#include "tui/top/views/format.h"
#include "tui/top/views/views.h"

#define SECOND_US 1000000L
#define SILENCE_US (2 * SECOND_US)
#define NOTICE_US (10 * SECOND_US)

void console_init(struct console *console, int64_t now_us)
{
    *console = (struct console){
        .now_us = now_us,
        .heard_us = now_us,
        .events = json_array(),
        .marks = json_object(),
        .imports = json_object(),
    };
    for (enum view view = 0; view < VIEW_COUNT; view++)
        console->lists[view] = view_new_list(view);
}

void console_free(struct console *console)
{
    for (enum source source = 0; source < SOURCE_COUNT; source++) {
        json_decref(console->replies[source]);
        json_decref(console->questions[source]);
    }
    for (enum view view = 0; view < VIEW_COUNT; view++)
        list_free(&console->lists[view]);
    while (console->actions) {
        struct action *action = console->actions;
        console->actions = action->next;
        action_free(action);
    }
    dialog_close(&console->dialog);
    console_dismiss_refusal(console);
    json_decref(console->events);
    json_decref(console->marks);
    json_decref(console->imports);
    free(console->notice);
}

void console_go_stale(struct console *console)
{
    console->stale = true;
    if (dialog_awaits_consent(&console->dialog)) {
        dialog_close(&console->dialog);
        console_notify(console, HUE_WAITING,
                       "Lost the daemon, so the dialog closed. Nothing was sent.");
    }
}

bool console_advance(struct console *console, int64_t now_us, int width, int height)
{
    int64_t silent_us = now_us - console->heard_us;
    bool changed = console->stale &&
                   silent_us / SECOND_US != (console->now_us - console->heard_us) / SECOND_US;
    console->now_us = now_us;
    console->width = width;
    console->height = height;
    if (!console->stale && silent_us >= SILENCE_US) {
        console_go_stale(console);
        changed = true;
    }
    if (console->notice && now_us >= console->notice_until_us) {
        free(console->notice);
        console->notice = NULL;
        changed = true;
    }
    if (layout_fits(width, height))
        list_resize(&console->lists[console->view], layout_of(console).list.height - 1);
    return changed;
}

/* ---- Messages */

void console_notify(struct console *console, unsigned style, const char *format, ...)
{
    char text[1024];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    free(console->notice);
    console->notice = xstrdup(text);
    console->notice_style = style;
    console->notice_until_us = console->now_us + NOTICE_US;
}

void console_dismiss_refusal(struct console *console)
{
    free(console->refusal_title);
    free(console->refusal);
    json_decref(console->refused_form);
    console->refusal_title = console->refusal = NULL;
    console->refused_form = NULL;
}

void console_refuse(struct console *console, const char *title, const char *message)
{
    console_dismiss_refusal(console);
    console->refusal_title = xstrdup(title);
    console->refusal = xstrdup(message);
    console->notice_until_us = 0;
}

/* ---- What is known */

void console_take_rows(struct console *console, json_t *rows, long first, long count)
{
    json_t *lost = list_update(&console->lists[console->view], rows, first, count, console->now_us);
    /* Within a second of an action, that action's own notice explains why the row has gone. */
    if (lost && console->now_us - console->acted_us > SECOND_US)
        console_notify(console, HUE_WAITING, "%s is no longer listed; nothing is selected.",
                       console->view == VIEW_REQUESTS
                           ? short_print("Request %s", request_name(lost).text).text
                           : text_at(lost, views[console->view].label));
    json_decref(lost);
}

json_t *console_reply(const struct console *console, enum source source, const char *key)
{
    return json_field(console->replies[source], key);
}

long long console_time_ms(const struct console *console)
{
    return integer_at(console->replies[SOURCE_STATUS], "time_ms");
}

const json_t *console_selection(const struct console *console)
{
    return list_selection(&console->lists[console->view]);
}

const json_t *console_running_import(const struct console *console)
{
    const json_t *imports = console_reply(console, SOURCE_IMPORTS, "imports");
    for (size_t i = json_array_size(imports); i-- > 0;)
        if (text_is(json_array_get(imports, i), "state", "running"))
            return json_array_get(imports, i);
    return NULL;
}
