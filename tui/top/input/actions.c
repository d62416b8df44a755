#include "tui/top/input/actions.h"

#include <stdlib.h>

#include "base/files/home.h"
#include "base/memory.h"
#include "tui/top/sources.h"
#include "tui/top/views/format.h"
#include "tui/top/views/views.h"

/* ---- Sending and concluding */

static void submit(struct console *console, struct action *action)
{
    action->next = console->actions;
    console->actions = action;
    console->frozen = false;
    dialog_close(&console->dialog);
}

void consent_confirm(struct console *console, int key)
{
    (void)key;
    struct action *action = console->dialog.action;
    console->dialog.action = NULL;
    submit(console, action);
}

static void report_failure(struct console *console, const char *doing, const char *outcome,
                           const char *message, json_t *form)
{
    char *title = xasprintf("%s: %s", doing, outcome);
    console_refuse(console, title, message);
    console->refused_form = json_incref(form);
    free(title);
}

static void unmark(struct console *console, const json_t *names)
{
    for (size_t i = 0; i < json_array_size(names); i++)
        json_object_del(console->marks, json_string_value(json_array_get(names, i)));
}

/* What to add to the report of a change. One that is meant to end a canary has said so already. */
static struct short_text canary_end(const json_t *reply, const json_t *arguments)
{
    long long ended = integer_at(reply, "ended_canary");
    if (json_field(arguments, "share") && number_at(arguments, "share") == 0)
        return short_print("%s", ended ? "" : "; it was over already");
    return ended ? short_print("; this ended the canary @%lld", ended) : short_print("%s", "");
}

void actions_conclude(struct console *console, struct action *action, const json_t *reply,
                      const struct error *err)
{
    if (reply && action->source) {
        json_object_set_new(
            console->imports, text_at(reply, "id"),
            json_pack("{s:o, s:O}", "doing", json_text(action->doing), "form", action->form));
    } else if (reply) {
        console_notify(
            console, BOLD, "%s%s%s", action->done, canary_end(reply, action->arguments).text,
            true_at(reply, "returns_at_start") ? "; --lora-modules brings it back at the next start"
                                               : "");
        console->acted_us = console->now_us;
        unmark(console, json_field(action->arguments, "names"));
    } else {
        bool unknown = err->code == ERR_NETWORK || err->code == ERR_TIMEOUT;
        report_failure(console, action->doing, unknown ? "outcome unknown" : "refused",
                       err->message, action->form);
    }
    struct action **link = &console->actions;
    while (*link != action)
        link = &(*link)->next;
    *link = action->next;
    action_free(action);
}

void actions_follow_import(struct console *console, const json_t *job)
{
    const char *id = text_at(job, "id");
    const json_t *started = json_field(console->imports, id);
    if (!started || text_is(job, "state", "running"))
        return;
    const json_t *result = json_field(job, "result");
    const char *name = text_at(result, "name");
    const char *warning = json_string_value(json_array_get(json_field(result, "warnings"), 0));
    if (text_is(job, "state", "failed"))
        report_failure(console, text_at(started, "doing"), "failed",
                       text_at(json_field(job, "error"), "message"), json_field(started, "form"));
    else if (true_at(result, "removed"))
        console_notify(console, HUE_WAITING,
                       "Nothing changed: this was %s@%lld, which was removed; `loractl add "
                       "--force` adds it again",
                       name, integer_at(result, "version"));
    else if (result && !true_at(result, "added"))
        console_notify(console, true_at(result, "live") ? BOLD : HUE_WAITING,
                       "Nothing changed: %s@%lld has this content already%s", name,
                       integer_at(result, "version"),
                       true_at(result, "live") ? "" : ", and is not live; v promotes it");
    else if (result)
        console_notify(console, warning ? HUE_WAITING : BOLD, "Added %s@%lld, %s%s%s%s", name,
                       integer_at(result, "version"),
                       true_at(result, "live") ? "now live" : "not live; v promotes it",
                       canary_end(result, NULL).text, warning ? ". Warning: " : "",
                       warning ? warning : "");
    json_object_del(console->imports, id);
}

/* Takes the title and the action. */
static void ask(struct console *console, char *title, const char *consent, struct action *action)
{
    struct dialog *dialog = &console->dialog;
    if (dialog->kind == DIALOG_NONE)
        dialog_open(dialog, DIALOG_CONFIRM, NULL);
    dialog->title = title;
    dialog->consent = consent;
    dialog->action = action;
}

/* ---- Targets */

/* A new reference, or NULL after a hint. */
static json_t *selected_row(struct console *console)
{
    json_t *row = list_selection(&console->lists[console->view]);
    if (!row)
        console_notify(console, HUE_WAITING, "Select a row first, with ↑ or ↓.");
    return json_incref(row);
}

/* The marked adapters, or else the one that the selected row is of. NULL after a hint. */
static json_t *chosen_rows(struct console *console)
{
    if (json_object_size(console->marks) && view_is_catalog(console->view)) {
        json_t *rows = json_array(), *row;
        const char *name;
        json_object_foreach (console->marks, name, row)
            json_array_append(rows, row);
        return rows;
    }
    json_t *row = selected_row(console), *rows = NULL;
    const char *label = text_at(row, console->view == VIEW_REQUESTS ? "adapter" : "subject");
    if (row && view_is_catalog(console->view))
        rows = json_pack("[O]", row);
    else if (*label)
        rows = json_pack("[{s:s%}]", "name", label, strcspn(label, "@"));
    else if (row)
        console_notify(console, HUE_WAITING, "That request uses no adapter.");
    json_decref(row);
    return rows;
}

static long long sum_of(const json_t *rows, const char *key)
{
    long long sum = 0;
    for (size_t i = 0; i < json_array_size(rows); i++)
        sum += integer_at(json_array_get(rows, i), key) + true_at(json_array_get(rows, i), key);
    return sum;
}

/* "sql" or "3 adapters", to be freed. */
static char *name_rows(const json_t *rows)
{
    long long count = (long long)json_array_size(rows);
    return xstrdup(count == 1 ? text_at(json_array_get(rows, 0), "name")
                              : counted(count, "adapter").text);
}

static struct action *action_on_rows(const char *path, const json_t *rows, const char *doing,
                                     const char *done)
{
    json_t *names = json_array();
    for (size_t i = 0; i < json_array_size(rows); i++)
        json_array_append(names, json_object_get(json_array_get(rows, i), "name"));
    char *what = name_rows(rows);
    struct action *action = action_new(path, json_pack("{s:o}", "names", names), doing, done, what);
    free(what);
    return action;
}

static void ask_about_rows(struct console *console, const char *verb, const json_t *rows,
                           struct action *action)
{
    char *what = name_rows(rows);
    ask(console, xasprintf("%s %s, %s?", verb, what, size_text(sum_of(rows, "bytes")).text), verb,
        action);
    free(what);
    struct buffer names = {0};
    for (size_t i = 0; i < json_array_size(rows); i++)
        buffer_printf(&names, "%s%s", i ? ", " : "", text_at(json_array_get(rows, i), "name"));
    if (json_array_size(rows) > 1)
        dialog_say(&console->dialog, "%s", buffer_text(&names));
    buffer_free(&names);
}

/* `how` follows "finish". */
static void say_running(struct dialog *dialog, long long running, const char *how)
{
    if (running)
        dialog_say(dialog, "%s finish%s %s.", counted(running, "running request").text,
                   running == 1 ? "es" : "", how);
    else
        dialog_say(dialog, "No running request is affected.");
}

/* ---- Memory */

/* Acts at once on the selected row, but asks first for marked rows. Takes the reference to the
 * rows. */
static void bring_to_device(struct console *console, json_t *rows, const char *verb,
                            struct action *action)
{
    if (json_object_size(console->marks) && view_is_catalog(console->view)) {
        ask_about_rows(console, verb, rows, action);
        dialog_say(&console->dialog, "Idle adapters are evicted if the room is needed.");
    } else {
        submit(console, action);
    }
    json_decref(rows);
}

void act_preload(struct console *console, int key)
{
    (void)key;
    json_t *rows = chosen_rows(console);
    if (rows)
        bring_to_device(console, rows, "Preload",
                        action_on_rows("/admin/preload", rows, "Preloading", "Preloaded"));
}

void act_pin(struct console *console, int key)
{
    (void)key;
    json_t *rows = chosen_rows(console);
    if (!rows)
        return;
    if (sum_of(rows, "pinned") < (long long)json_array_size(rows)) {
        bring_to_device(console, rows, "Pin",
                        action_on_rows("/admin/pin", rows, "Pinning", "Pinned"));
        return;
    }
    ask_about_rows(console, "Unpin", rows,
                   action_on_rows("/admin/unpin", rows, "Unpinning", "Unpinned"));
    dialog_say(&console->dialog,
               "Once unpinned, an idle adapter is evicted when its room is needed.");
    json_decref(rows);
}

void act_evict(struct console *console, int key)
{
    (void)key;
    json_t *rows = chosen_rows(console);
    if (!rows)
        return;
    struct dialog *dialog = &console->dialog;
    dialog_open(dialog, DIALOG_EVICT, rows);
    dialog->toggled = true;
    for (size_t i = 0; i < json_array_size(rows); i++)
        dialog->toggled &= !text_is(json_array_get(rows, i), "tier", "device");
    ask_about_rows(console, "Evict", rows,
                   action_on_rows("/admin/evict", rows, "Evicting", "Evicted"));
    say_running(dialog, sum_of(rows, "running"), "first");
    if (sum_of(rows, "pinned"))
        dialog_say(dialog, "The daemon refuses to evict what is pinned; P unpins.");
}

void consent_evict(struct console *console, int key)
{
    json_object_set_new(console->dialog.action->arguments, "to",
                        json_string(console->dialog.toggled ? "disk" : "host"));
    consent_confirm(console, key);
}

void act_fraction(struct console *console, int key)
{
    (void)key;
    struct dialog *dialog = &console->dialog;
    dialog_open(dialog, DIALOG_FRACTION, NULL);
    ask(console, xstrdup("Change the adapter memory fraction?"), "Change it", NULL);
    buffer_printf(dialog->fields, "%g",
                  number_at(console->replies[SOURCE_STATUS], "adapter_memory_fraction"));
    dialog->suggested = true;
}

/* Submits the fraction only once the daemon's preview of that value has arrived and allows it. */
void consent_fraction(struct console *console, int key)
{
    (void)key;
    double value;
    if (dialog_fraction(&console->dialog, &value) &&
        true_at(source_current(console, SOURCE_FRACTION), "allowed"))
        submit(console, action_new("/admin/fraction", json_pack("{s:f}", "value", value),
                                   "Setting the adapter memory fraction to",
                                   "The adapter memory fraction is now",
                                   buffer_text(console->dialog.fields)));
}

/* ---- Names. Each change holds only if the version that the user saw is still the live one. */

static json_t *expecting(const char *name, long long live)
{
    return json_pack("{s:s, s:I}", "name", name, "expected_version", (json_int_t)live);
}

/* A row without a live version describes the newest. */
static long long live_version(const json_t *row)
{
    return true_at(row, "live") ? integer_at(row, "version") : 0;
}

void act_versions(struct console *console, int key)
{
    (void)key;
    json_t *row = selected_row(console);
    if (!row)
        return;
    dialog_open(&console->dialog, DIALOG_VERSIONS, row);
    console->dialog.choice = (int)MAX(integer_at(row, "versions") - 1, 0);
}

void act_promote(struct console *console, int key)
{
    (void)key;
    const json_t *adapter = source_current(console, SOURCE_ADAPTER);
    const json_t *chosen = json_array_get(json_field(adapter, "versions"), console->dialog.choice);
    long long live = integer_at(adapter, "version"), number = integer_at(chosen, "version");
    if (!chosen)
        return;
    char *label = xasprintf("%s@%lld", text_at(adapter, "name"), number);
    if (number == live) {
        console_notify(console, PLAIN, "%s is live already.", label);
    } else {
        dialog_close(&console->dialog);
        ask(console, xasprintf("Promote %s?", label), "Promote",
            action_new("/admin/promote", expecting(label, live), "Promoting", "Promoted", label));
        dialog_say(&console->dialog, "New requests go to version %lld, from %s.", number,
                   text_at(chosen, "source"));
        if (json_field(adapter, "canary"))
            dialog_say(&console->dialog, "This ends the canary @%lld.",
                       integer_at(json_field(adapter, "canary"), "version"));
        say_running(&console->dialog, integer_at(adapter, "running"),
                    short_print("on %lld", live).text);
    }
    free(label);
}

void act_roll_back(struct console *console, int key)
{
    (void)key;
    json_t *row = selected_row(console);
    if (!row)
        return;
    const char *name = text_at(row, "name");
    long long live = live_version(row), canary = integer_at(row, "canary");
    if (canary) {
        /* Not a rollback, which would move the live version if the guard came first. */
        char *label = xasprintf("%s@%lld", name, canary);
        json_t *arguments = expecting(label, live);
        json_object_set_new(arguments, "share", json_integer(0));
        ask(console, xasprintf("End the canary %s?", label), "End it",
            action_new("/admin/promote", arguments, "Ending the canary of", "Ended the canary of",
                       name));
        free(label);
        dialog_say(&console->dialog, "All new requests go to version %lld.", live);
    } else if (json_field(row, "previous")) {
        json_t *arguments = expecting(name, live);
        json_object_set_new(arguments, "force",
                            json_true()); /* The question names both versions. */
        ask(console,
            xasprintf("Roll back %s from version %lld to %lld?", name, live,
                      integer_at(row, "previous")),
            "Roll back",
            action_new("/admin/rollback", arguments, "Rolling back", "Rolled back", name));
        say_running(&console->dialog, integer_at(row, "running"),
                    short_print("on %lld", live).text);
    } else {
        console_notify(console, HUE_WAITING, "%s has no version to go back to; v lists them.",
                       name);
    }
    json_decref(row);
}

void act_remove(struct console *console, int key)
{
    (void)key;
    json_t *row = selected_row(console);
    if (!row)
        return;
    const char *name = text_at(row, "name");
    dialog_open(&console->dialog, DIALOG_REMOVE, row);
    ask(console, xasprintf("Remove %s?", name), "Remove",
        action_new("/admin/remove", expecting(name, live_version(row)), "Removing", "Removed",
                   name));
    dialog_say(&console->dialog, "This removes %s for good. New requests get an error.",
               counted(integer_at(row, "versions"), "version").text);
    say_running(&console->dialog, integer_at(row, "running"), "first");
}

void consent_remove(struct console *console, int key)
{
    if (text_is(console->dialog.target, "name", buffer_text(console->dialog.fields)))
        consent_confirm(console, key);
    else
        console_notify(console, HUE_WAITING, "That is not its name, so nothing was removed.");
}

void act_add(struct console *console, int key)
{
    (void)key;
    dialog_open(&console->dialog, DIALOG_ADD, NULL);
    ask(console, xstrdup("Add an adapter"), "Add", NULL);
    const json_t *form = console->refused_form;
    buffer_append_text(&console->dialog.fields[ADD_NAME], text_at(form, "name"));
    buffer_append_text(&console->dialog.fields[ADD_SOURCE], text_at(form, "source"));
    console->dialog.toggled = true_at(form, "toggled");
    console->dialog.choice = form ? ADD_SOURCE : ADD_NAME;
}

void consent_add(struct console *console, int key)
{
    (void)key;
    struct dialog *dialog = &console->dialog;
    if (!dialog->fields[ADD_NAME].length || !dialog->fields[ADD_SOURCE].length) {
        dialog->choice = dialog->fields[ADD_NAME].length ? ADD_SOURCE : ADD_NAME;
        return;
    }
    const char *name = buffer_text(&dialog->fields[ADD_NAME]);
    json_t *arguments =
        json_pack("{s:o, s:b}", "name", json_text(name), "promote", !dialog->toggled);
    struct action *action = action_new(NULL, arguments, "Adding", "Added", name);
    action->form =
        json_pack("{s:o, s:o, s:b}", "name", json_text(name), "source",
                  json_text(buffer_text(&dialog->fields[ADD_SOURCE])), "toggled", dialog->toggled);
    action->source = expand_home(buffer_text(&dialog->fields[ADD_SOURCE]));
    submit(console, action);
}

/* ---- Cancelling */

static struct action *cancellation(const char *id, const char *what)
{
    return action_new("/admin/cancel", json_pack("{s:s}", "id", id), "Cancelling", "Cancelled",
                      what);
}

static long long others_waiting_with(const struct console *console, const json_t *request)
{
    const json_t *all = console_reply(console, SOURCE_REQUESTS, "requests");
    long long count = 0;
    for (size_t i = 0; i < json_array_size(all); i++) {
        const json_t *other = json_array_get(all, i);
        count += text_is(other, "digest", text_at(request, "digest")) &&
                 text_is(other, "state", "waiting") &&
                 !text_is(other, "id", text_at(request, "id"));
    }
    return count;
}

static void ask_to_cancel_request(struct console *console, const json_t *request)
{
    struct dialog *dialog = &console->dialog;
    char *what = xasprintf("request %s", request_name(request).text);
    ask(console, xasprintf("Cancel %s?", what), "Cancel request",
        cancellation(text_at(request, "id"), what));
    free(what);
    long long tokens = integer_at(request, "generated_tokens");
    const char *client = text_at(request, "client"), *adapter = text_at(request, "adapter");
    dialog_say(dialog, "%s%s%s %s; %s so far.", *client ? "From " : "", client,
               *client ? " for" : "For", *adapter ? adapter : "the base model",
               tokens ? counted(tokens, "token").text : "no tokens");
    long long others = others_waiting_with(console, request);
    if (others && strstr(text_at(request, "cause"), "adapter load"))
        dialog_say(dialog, "Its client gets an error. The load continues for %s.",
                   counted(others, "other request").text);
    else
        dialog_say(dialog, "Its client gets an error.");
}

static void ask_to_cancel_import(struct console *console, const char *id, const char *name)
{
    char *what = xasprintf("the import of %s", name);
    ask(console, xasprintf("Cancel %s?", what), "Cancel import", cancellation(id, what));
    free(what);
    dialog_say(&console->dialog, "The import stops, and the live version stays as it is.");
}

/* The selected request or import, or else the import at the foot of the screen. */
void act_cancel(struct console *console, int key)
{
    (void)key;
    const json_t *row = console_selection(console), *job = console_running_import(console);
    if (row && console->view == VIEW_REQUESTS)
        ask_to_cancel_request(console, row);
    else if (json_field(row, "import") && text_is(row, "state", "running"))
        ask_to_cancel_import(console, text_at(row, "import"), text_at(row, "subject"));
    else if (job && console->view != VIEW_REQUESTS)
        ask_to_cancel_import(console, text_at(job, "id"), text_at(job, "name"));
    else
        console_notify(console, HUE_WAITING, "Select a request or a running import first.");
}
