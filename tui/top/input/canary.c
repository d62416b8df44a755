#include "tui/top/input/canary.h"

#include <stdlib.h>

#include "base/memory.h"
#include "tui/cli/command.h"
#include "tui/top/draw/canvas.h"
#include "tui/top/input/input.h"
#include "tui/top/sources.h"
#include "tui/top/views/format.h"

#define FIRST_PERCENT 10

static void suggest(struct dialog *dialog, double percent)
{
    buffer_truncate(dialog->fields, 0);
    buffer_printf(dialog->fields, "%g", percent);
    dialog->suggested = true;
}

static void open_dialog(struct console *console, const json_t *name, long long number,
                        long long live, bool running)
{
    struct dialog *dialog = &console->dialog;
    dialog_open(dialog, DIALOG_CANARY,
                json_pack("{s:O, s:I, s:I, s:b}", "name", name, "version", number, "live", live,
                          "running", running));
    dialog->title = xasprintf(running ? "The canary %s@%lld" : "Start a canary of %s@%lld?",
                              text_at(dialog->target, "name"), number);
    dialog->consent = "Do it";
    dialog->awaits_values = running;
    if (!running)
        suggest(dialog, FIRST_PERCENT);
}

void act_canary(struct console *console, int key)
{
    const json_t *row = console_selection(console);
    if (json_field(row, "canary"))
        open_dialog(console, json_field(row, "name"), integer_at(row, "canary"),
                    integer_at(row, "version"), true);
    else
        act_versions(console, key);
}

void act_chosen_canary(struct console *console, int key)
{
    (void)key;
    const json_t *adapter = source_current(console, SOURCE_ADAPTER);
    const json_t *chosen = json_array_get(json_field(adapter, "versions"), console->dialog.choice);
    long long live = integer_at(adapter, "version"), number = integer_at(chosen, "version");
    if (!chosen)
        return;
    if (!live)
        console_notify(console, HUE_WAITING, "A canary needs a live version beside it.");
    else if (number == live)
        console_notify(console, HUE_WAITING, "That is the live version; choose another.");
    else
        open_dialog(console, json_field(adapter, "name"), number, live,
                    number == integer_at(json_field(adapter, "canary"), "version"));
}

void canary_dialog_fill(struct console *console, json_t *adapter)
{
    struct dialog *dialog = &console->dialog;
    const json_t *canary = json_field(adapter, "canary");
    if (dialog->kind != DIALOG_CANARY || !dialog->awaits_values || !canary)
        return;
    dialog->awaits_values = false;
    dialog->toggled = !true_at(canary, "guard");
    if (!dialog->fields->length)
        suggest(dialog, 100 * number_at(canary, "share"));
}

bool canary_dialog_percent(const struct dialog *dialog, double *out)
{
    return parse_number(buffer_text(dialog->fields), out) && *out >= 0 && *out <= 100;
}

void control_canary_share(struct console *console, int key)
{
    static const double ladder[] = {0, 1, 5, 10, 25, 50, 75, 100};
    size_t last = COUNT_OF(ladder) - 1, step = key == 'v' ? last : 0;
    double percent;
    if (!canary_dialog_percent(&console->dialog, &percent))
        percent = 0;
    while (key == PRESS_RIGHT && step < last && ladder[step] <= percent)
        step++;
    while (key == PRESS_LEFT && step < last && ladder[step + 1] < percent)
        step++;
    suggest(&console->dialog, ladder[step]);
}

void control_canary_guard(struct console *console, int key)
{
    (void)key;
    if (!console->dialog.awaits_values)
        console->dialog.toggled ^= true;
}

/* A canary that the guard ends while the dialog is open is not started again by a late "y". */
void consent_canary(struct console *console, int key)
{
    struct dialog *dialog = &console->dialog;
    const json_t *target = dialog->target;
    double percent;
    if (!canary_dialog_percent(dialog, &percent))
        return;
    char *label = xasprintf("%s@%lld", text_at(target, "name"), integer_at(target, "version"));
    json_t *arguments = json_pack("{s:s, s:f, s:I, s:b}", "name", label, "share", percent / 100,
                                  "expected_version", integer_at(target, "live"), "unless_ended",
                                  percent > 0 && true_at(target, "running"));
    if (percent == 0) {
        dialog->action =
            action_new("/admin/promote", arguments, "Ending the canary", "Ended the canary", label);
    } else if (percent == 100) {
        json_object_set_new(arguments, "force",
                            json_true()); /* The dialog has shown any verdict. */
        dialog->action = action_new("/admin/promote", arguments, "Promoting", "Promoted", label);
    } else {
        if (!dialog->awaits_values)
            json_object_set_new(arguments, "guard", json_boolean(!dialog->toggled));
        dialog->action = action_new(
            "/admin/promote", arguments, short_print("Sending %g%% of requests to", percent).text,
            short_print("%g%% of requests go to the canary", percent).text, label);
    }
    free(label);
    consent_confirm(console, key);
}
