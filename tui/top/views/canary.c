/* canary.c - the comparison of a canary with the live version, and the dialog around it. */
#include "tui/top/input/canary.h"

#include <stdlib.h>

#include "base/memory.h"
#include "tui/cli/rollout.h"
#include "tui/top/sources.h"
#include "tui/top/views/format.h"
#include "tui/top/views/sheet.h"

static void add_verdict(struct sheet *sheet, const struct console *console, const json_t *adapter,
                        const json_t *verdict)
{
    char *sentence = verdict_sentence(adapter, verdict, console_time_ms(console));
    sheet_add(sheet, "", "! %s.", sentence)->style = HUE_FAILED;
    free(sentence);
}

static void add_table(struct sheet *sheet, const struct comparison_table *table)
{
    for (size_t i = 0; i < COMPARISON_ROWS; i++) {
        const struct comparison_row *row = &table->rows[i];
        struct sheet_line *line =
            sheet_add(sheet, "", "%-18s %15s %17s", row->label, row->live, row->canary);
        line->kind = LINE_ITEM;
        line->style = i ? PLAIN : BOLD;
    }
}

void describe_comparison(struct sheet *sheet, const struct console *console, const json_t *adapter)
{
    struct comparison_table table;
    const json_t *verdicts = json_field(adapter, "ended_by_guard");
    if (comparison_table(adapter, console_time_ms(console), &table)) {
        sheet_add(sheet, "", " ");
        sheet_add(sheet, "", "%s:", table.title);
        add_table(sheet, &table);
    } else if (json_array_size(verdicts)) {
        sheet_add(sheet, "", " ");
        add_verdict(sheet, console, adapter,
                    json_array_get(verdicts, json_array_size(verdicts) - 1));
    }
}

static void add_effect(struct sheet *sheet, const struct dialog *dialog, long long canary)
{
    long long number = integer_at(dialog->target, "version"),
              live = integer_at(dialog->target, "live");
    struct short_text rival = {""};
    if (canary && canary != number)
        rival = short_print(" This ends the canary @%lld.", canary);
    struct sheet_line *line;
    double percent;
    if (!canary_dialog_percent(dialog, &percent))
        line = sheet_add(sheet, "", "Type a number from 0 to 100.");
    else if (percent == 0 && canary == number)
        line = sheet_add(sheet, "", "Ends the canary: @%lld gets every request.", live);
    else if (percent == 0)
        line = sheet_add(sheet, "", "Changes nothing: @%lld is not the canary.", number);
    else if (percent == 100)
        line = sheet_add(sheet, "", "Promotes @%lld: it becomes the live version.%s", number,
                         rival.text);
    else
        line = sheet_add(sheet, "", "Sends %g%% of requests to @%lld, and the rest to @%lld.%s",
                         percent, number, live, rival.text);
    line->style = HUE_WAITING;
}

void describe_canary(struct sheet *sheet, const struct console *console)
{
    const struct dialog *dialog = &console->dialog;
    const json_t *adapter = source_current(console, SOURCE_ADAPTER);
    long long number = integer_at(dialog->target, "version");
    long long canary = integer_at(json_field(adapter, "canary"), "version");
    sheet_add_field(sheet, dialog, "Share, %", 0);
    sheet_add_toggle(sheet, dialog, "Guard", "ends it if clearly worse", "off");
    if (guard_verdict(adapter, number) && true_at(dialog->target, "running"))
        sheet_add(sheet, "", "To start it again all the same, close this and press c.");
    else
        add_effect(sheet, dialog, canary);

    struct comparison_table table;
    if (guard_verdict(adapter, number))
        add_verdict(sheet, console, adapter, guard_verdict(adapter, number));
    else if (canary == number && comparison_table(adapter, console_time_ms(console), &table))
        add_table(sheet, &table);
    else if (json_field(adapter, "failure"))
        sheet_add(sheet, "", "%s", text_at(adapter, "failure"));
}
