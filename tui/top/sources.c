#include "tui/top/sources.h"

#include "base/memory.h"
#include "tui/top/draw/layout.h"
#include "tui/top/input/actions.h"
#include "tui/top/input/canary.h"
#include "tui/top/views/format.h"
#include "tui/top/views/rows.h"
#include "tui/top/views/views.h"

#define MOST_REQUESTS 1000
#define MOST_EVENTS 1000
#define ENDED_IMPORTS 8
#define TREND_SLICES 12
#define USAGE_REST_US 3000000 /* The daemon sums a day of rows for each answer. */

/* ---- Questions */

static json_t *ask_status(const struct console *console)
{
    (void)console;
    return json_object();
}

static json_t *ask_trends(const struct console *console)
{
    (void)console;
    return json_pack("{s:i}", "window_s", WINDOW_S);
}

/* A screen's worth on either side, so that paging finds its rows here already. */
static json_t *ask_adapters(const struct console *console)
{
    const struct list *list = &console->lists[console->view];
    if (!view_is_catalog(console->view))
        return NULL;
    return json_pack(
        "{s:o, s:s, s:b, s:I, s:i, s:s*, s:b, s:s}", "filter",
        json_text(buffer_text(&list->filter)), "sort", views[console->view].columns[list->sort].key,
        "reverse", list->reverse, "offset", (json_int_t)MAX(list->top - list->height, 0), "limit",
        3 * list->height, "locate", list->selected, "follow", true, "fields",
        "name,version,rank,bytes,tier,pinned,requests,last_swap_ms,state,progress,versions,"
        "live,previous,canary,running,waiting,rate,errors,last_used_ms,added_ms,source,task");
}

static json_t *ask_requests(const struct console *console)
{
    return console->view == VIEW_REQUESTS ? json_pack("{s:i}", "limit", MOST_REQUESTS) : NULL;
}

static json_t *ask_swaps(const struct console *console)
{
    if (console->view == VIEW_ADAPTERS || console->view == VIEW_EVENTS ||
        console->view == VIEW_TENANTS)
        return NULL;
    return json_pack("{s:i, s:i}", "window_s", WINDOW_S, "slices", TREND_SLICES);
}

static json_t *ask_imports(const struct console *console)
{
    (void)console;
    return json_pack("{s:i}", "ended", ENDED_IMPORTS);
}

static json_t *ask_events(const struct console *console)
{
    return json_pack("{s:i, s:O*}", "limit", MOST_EVENTS, "after",
                     console_reply(console, SOURCE_EVENTS, "cursor"));
}

/* Without a subject, the daemon explains its worst problem. */
static json_t *ask_why(const struct console *console)
{
    bool in_details = console->dialog.kind == DIALOG_DETAILS;
    const json_t *row = in_details ? console->dialog.target : console_selection(console);
    if (console->view == VIEW_EVENTS || console->view == VIEW_TENANTS ||
        json_field(row, "import") || (!in_details && !layout_of(console).why.height))
        return NULL;
    return json_pack("{s:O*}", "subject", json_field(row, views[console->view].subject));
}

static json_t *ask_adapter(const struct console *console)
{
    const struct dialog *dialog = &console->dialog;
    json_t *name = json_field(dialog->target, "name");
    bool wanted = name && (dialog->kind == DIALOG_DETAILS || dialog->kind == DIALOG_VERSIONS ||
                           dialog->kind == DIALOG_CANARY);
    return wanted ? json_pack("{s:O}", "name", name) : NULL;
}

static json_t *ask_fraction(const struct console *console)
{
    double value;
    return dialog_fraction(&console->dialog, &value) ? json_pack("{s:f}", "value", value) : NULL;
}

static json_t *ask_keys(const struct console *console)
{
    return console->view == VIEW_TENANTS ? json_object() : NULL;
}

/* From a whole minute, so that the question holds still. */
static json_t *ask_usage(const struct console *console)
{
    json_int_t since_ms = MAX(console_time_ms(console) / 60000 - USAGE_HOURS * 60L, 0) * 60000;
    return console->view == VIEW_TENANTS
               ? json_pack("{s:s, s:I}", "by", "key", "since_ms", since_ms)
               : NULL;
}

/* ---- Answers */

static void take_adapters(struct console *console, json_t *reply)
{
    json_t *rows = json_field(reply, "adapters"), *row;
    size_t i;
    json_array_foreach (rows, i, row) {
        json_object_set(row, "key", json_object_get(row, "name"));
        if (json_object_get(console->marks, text_at(row, "name")))
            json_object_set(console->marks, text_at(row, "name"), row);
    }
    console_take_rows(console, rows ? json_incref(rows) : json_array(),
                      MAX(integer_at(reply, "offset"), 0), MAX(integer_at(reply, "matched"), 0));
}

static void take_rows(struct console *console, json_t *reply)
{
    (void)reply;
    if (console->view != VIEW_EVENTS)
        rows_rebuild(console);
}

static void take_imports(struct console *console, json_t *reply)
{
    size_t i;
    json_t *job;
    json_array_foreach (json_field(reply, "imports"), i, job)
        actions_follow_import(console, job);
    if (console->view == VIEW_SWAPS)
        rows_rebuild(console);
}

static void take_events(struct console *console, json_t *reply)
{
    json_t *fresh = json_field(reply, "events");
    json_array_extend(console->events, fresh);
    while (json_array_size(console->events) > MOST_EVENTS)
        json_array_remove(console->events, 0);
    if (console->view == VIEW_EVENTS &&
        (json_array_size(fresh) || !list_is_complete(&console->lists[VIEW_EVENTS])))
        rows_rebuild(console);
}

static const struct {
    const char *path;
    json_t *(*ask)(const struct console *console);
    void (*take)(struct console *console, json_t *reply);
} sources[] = {
    [SOURCE_STATUS] = {"/admin/status", ask_status, NULL},
    [SOURCE_TRENDS] = {"/admin/trends", ask_trends, NULL},
    [SOURCE_ADAPTERS] = {"/admin/adapters", ask_adapters, take_adapters},
    [SOURCE_REQUESTS] = {"/admin/requests", ask_requests, take_rows},
    [SOURCE_SWAPS] = {"/admin/swaps", ask_swaps, take_rows},
    [SOURCE_IMPORTS] = {"/admin/imports", ask_imports, take_imports},
    [SOURCE_EVENTS] = {"/admin/events", ask_events, take_events},
    [SOURCE_WHY] = {"/admin/why", ask_why, NULL},
    [SOURCE_ADAPTER] = {"/admin/adapter", ask_adapter, canary_dialog_fill},
    [SOURCE_FRACTION] = {"/admin/fraction", ask_fraction, NULL},
    [SOURCE_KEYS] = {"/admin/keys", ask_keys, take_rows},
    [SOURCE_USAGE] = {"/admin/usage", ask_usage, take_rows},
};

const char *source_path(enum source source)
{
    return sources[source].path;
}

int64_t source_rest_us(enum source source)
{
    return source == SOURCE_USAGE ? USAGE_REST_US : 0;
}

static bool still_stands(const struct console *console, enum source source, const json_t *question)
{
    json_t *now = sources[source].ask(console);
    bool same = json_equal(now, question);
    json_decref(now);
    return same;
}

const json_t *source_current(const struct console *console, enum source source)
{
    return still_stands(console, source, console->questions[source]) ? console->replies[source]
                                                                     : NULL;
}

/* A frozen display changes only to show what the user turns to. */
static bool is_frozen(const struct console *console, enum source source)
{
    if (!console->frozen || source == SOURCE_FRACTION ||
        (source == SOURCE_ADAPTER && console->dialog.kind == DIALOG_CANARY))
        return false;
    if (source == SOURCE_ADAPTERS)
        return list_is_complete(&console->lists[console->view]);
    return source == SOURCE_EVENTS || source_current(console, source);
}

json_t *source_question(const struct console *console, enum source source)
{
    if (source != SOURCE_STATUS && (console->stale || is_frozen(console, source)))
        return NULL;
    return sources[source].ask(console);
}

bool source_is_urgent(const struct console *console, enum source source, const json_t *question,
                      const json_t *last_asked)
{
    /* The events' cursor changes with each answer, so a changed question is not urgent. */
    if (source == SOURCE_EVENTS)
        return !last_asked;
    bool unanswered = source == SOURCE_ADAPTERS && console->lists[console->view].outdated;
    return unanswered || !json_equal(question, last_asked);
}

/* A daemon that started again may have other state, and numbers its imports afresh. */
static void forget_earlier_daemon(struct console *console)
{
    json_array_clear(console->events);
    json_decref(console->replies[SOURCE_EVENTS]);
    console->replies[SOURCE_EVENTS] = NULL;
    if (json_object_size(console->imports))
        console_refuse(console, "Outcome unknown",
                       "The daemon restarted during an import. Look for the adapter, and add it "
                       "again if it is missing.");
    json_object_clear(console->imports);
    console_notify(console, HUE_WAITING, "The daemon has restarted.");
}

static void note_status(struct console *console, const json_t *status)
{
    if (!status) {
        console_go_stale(console);
        return;
    }
    console->heard_us = console->now_us;
    console->stale = false;
    const json_t *started = console_reply(console, SOURCE_STATUS, "started_ms");
    if (started && !json_equal(started, json_field(status, "started_ms"))) {
        console->frozen = false;
        forget_earlier_daemon(console);
    }
}

void source_answer(struct console *console, enum source source, json_t *question, json_t *reply,
                   const struct error *err)
{
    if (source == SOURCE_STATUS)
        note_status(console, reply);
    else if (!reply && err->code != ERR_NETWORK && err->code != ERR_UNAVAILABLE &&
             source != SOURCE_EVENTS)
        reply = json_pack("{s:o}", "failure", json_text(err->message));
    if (!reply || is_frozen(console, source) || !still_stands(console, source, question)) {
        json_decref(reply);
        return;
    }
    json_decref(console->replies[source]);
    json_decref(console->questions[source]);
    console->replies[source] = reply;
    console->questions[source] = json_incref(question);
    if (sources[source].take)
        sources[source].take(console, reply);
}
