#include "tui/top/views/sheet.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "tui/top/input/keys.h"
#include "tui/top/sources.h"
#include "tui/top/views/format.h"
#include "tui/top/views/views.h"

struct sheet_line *sheet_add(struct sheet *sheet, const char *label, const char *format, ...)
{
    sheet->lines =
        array_reserve(sheet->lines, &sheet->capacity, sheet->count + 1, sizeof *sheet->lines);
    struct sheet_line *line = &sheet->lines[sheet->count++];
    *line = (struct sheet_line){.label = xstrdup(label), .label_style = FAINT, .choice = NO_CHOICE};
    va_list values;
    va_start(values, format);
    if (vasprintf(&line->text, format, values) < 0)
        line->text = xstrdup("");
    va_end(values);
    return line;
}

void sheet_add_all(struct sheet *sheet, const json_t *texts)
{
    for (size_t i = 0; i < json_array_size(texts); i++)
        if (json_is_string(json_array_get(texts, i)))
            sheet_add(sheet, "", "%s", json_string_value(json_array_get(texts, i)));
}

void sheet_free(struct sheet *sheet)
{
    for (size_t i = 0; i < sheet->count; i++) {
        free(sheet->lines[i].label);
        free(sheet->lines[i].text);
    }
    free(sheet->lines);
    free(sheet->title);
}

void sheet_add_field(struct sheet *sheet, const struct dialog *dialog, const char *label, int field)
{
    struct sheet_line *line = sheet_add(sheet, label, "%s", buffer_text(&dialog->fields[field]));
    line->kind = LINE_FIELD;
    line->choice = field;
    line->focused = dialog->choice == field;
    line->label_style = line->focused ? BOLD : PLAIN;
}

struct sheet_line *sheet_add_toggle(struct sheet *sheet, const struct dialog *dialog,
                                    const char *label, const char *usual, const char *other)
{
    struct sheet_line *line =
        sheet_add(sheet, label, "(%c) %s   (%c) %s", dialog->toggled ? ' ' : '*', usual,
                  dialog->toggled ? '*' : ' ', other);
    line->label_style = PLAIN;
    return line;
}

/* ---- One function for each dialog */

static void describe_help(struct sheet *sheet, const struct console *console)
{
    (void)console;
    sheet->title = xstrdup("Keys");
    for (const struct binding *binding = bindings; binding < bindings + binding_count; binding++)
        if (binding->help)
            sheet_add(sheet, binding->label, "%s", binding->help)->label_style = HUE_KEY | BOLD;
}

static void describe_sort(struct sheet *sheet, const struct console *console)
{
    const struct view_row *view = &views[console->view];
    sheet->title = xstrdup("Sort by");
    for (int i = 0; i < view->column_count; i++) {
        struct sheet_line *line = sheet_add(sheet, "", "%s", view->columns[i].heading);
        line->kind = LINE_ITEM;
        line->choice = i;
        line->focused = i == console->dialog.choice;
    }
}

static void describe_add(struct sheet *sheet, const struct console *console)
{
    const struct dialog *dialog = &console->dialog;
    sheet_add_field(sheet, dialog, "Name", ADD_NAME);
    sheet_add_field(sheet, dialog, "Source", ADD_SOURCE);
    sheet_add(sheet, " ", "ORG/NAME[/SUBFOLDER][@REVISION], or a folder here")->style = FAINT;
    struct sheet_line *line =
        sheet_add_toggle(sheet, dialog, "Goes live", "once it is in", "when promoted");
    line->choice = ADD_LIVE;
    line->focused = dialog->choice == ADD_LIVE;
    line->style = line->focused ? REVERSE : PLAIN;
}

static void describe_evict(struct sheet *sheet, const struct console *console)
{
    sheet_add_toggle(sheet, &console->dialog, "Down to", "the host cache", "the disk")->style =
        BOLD;
}

static void describe_remove(struct sheet *sheet, const struct console *console)
{
    sheet_add_field(sheet, &console->dialog, "Type its name", 0);
}

static void describe_effect(struct sheet *sheet, const json_t *preview)
{
    const json_t *evicts = json_field(preview, "evicts");
    long long count = integer_at(evicts, "adapters"), busy = integer_at(evicts, "in_use");
    struct short_text change =
        short_print("%.2f to %.2f", number_at(preview, "current"), number_at(preview, "value"));
    if (!true_at(preview, "allowed"))
        sheet_add(sheet, "", "%s leaves too little for the pinned adapters; unpin some first.",
                  change.text)
            ->style = HUE_FAILED;
    else if (busy)
        sheet_add(sheet, "", "%s evicts about %s, %s; %lld once their requests end.", change.text,
                  counted(count, "adapter").text, size_at(evicts, "bytes").text, busy)
            ->style = HUE_WAITING;
    else if (count)
        sheet_add(sheet, "", "%s evicts about %s, %s.", change.text,
                  counted(count, "idle adapter").text, size_at(evicts, "bytes").text)
            ->style = HUE_WAITING;
    else if (number_at(preview, "current") == number_at(preview, "value"))
        sheet_add(sheet, "", "That is the share of the pool that adapters may take now.");
    else
        sheet_add(sheet, "", "%s evicts nothing.", change.text);
}

static void describe_unfit(struct sheet *sheet, const json_t *preview)
{
    const json_t *unfit = json_field(preview, "unfit");
    long long count = integer_at(unfit, "versions");
    const char *first = json_string_value(json_array_get(json_field(unfit, "first"), 0));
    if (first && true_at(preview, "allowed"))
        sheet_add(sheet, "", "Requests are refused for %s without room: %s%s",
                  counted(count, "version").text, first, count > 1 ? ", …" : "")
            ->style = HUE_FAILED;
}

static void describe_fraction(struct sheet *sheet, const struct console *console)
{
    const json_t *preview = source_current(console, SOURCE_FRACTION);
    double value;
    sheet_add_field(sheet, &console->dialog, "Fraction", 0);
    if (json_field(preview, "evicts")) {
        describe_effect(sheet, preview);
        describe_unfit(sheet, preview);
        sheet_add(sheet, "", "Ceiling %s. Adapters hold %s: %s pinned, %s in use.",
                  size_at(preview, "ceiling").text, size_at(preview, "adapters").text,
                  size_at(preview, "pinned").text, size_at(preview, "in_use").text);
        return;
    }
    sheet_add(sheet, "", "%s",
              preview                                     ? text_at(preview, "failure")
              : dialog_fraction(&console->dialog, &value) ? "Estimating…"
                                                          : "Type a number from 0 to 1.");
    sheet_add(sheet, "", " ");
}

struct sheet sheet_describe(const struct console *console)
{
    static void (*const describers[DIALOG_COUNT])(struct sheet * sheet,
                                                  const struct console *console) = {
        [DIALOG_SORT] = describe_sort,       [DIALOG_HELP] = describe_help,
        [DIALOG_DETAILS] = describe_details, [DIALOG_VERSIONS] = describe_versions,
        [DIALOG_ADD] = describe_add,         [DIALOG_EVICT] = describe_evict,
        [DIALOG_REMOVE] = describe_remove,   [DIALOG_FRACTION] = describe_fraction,
        [DIALOG_CANARY] = describe_canary,
    };
    const struct dialog *dialog = &console->dialog;
    struct sheet sheet = {.title_style = BOLD};
    if (dialog->title) {
        sheet.title = xstrdup(dialog->title);
        sheet.title_style |= dialog_awaits_consent(dialog) ? HUE_WAITING : PLAIN;
        sheet_add_all(&sheet, dialog->lines);
    }
    if (describers[dialog->kind])
        describers[dialog->kind](&sheet, console);
    if (!dialog->kind && console->refusal) {
        sheet.title = xasprintf("! %s", console->refusal_title);
        sheet.title_style |= HUE_FAILED;
        sheet_add(&sheet, "", "%s", console->refusal);
        if (console->refused_form)
            sheet_add(&sheet, "", "Enter returns to the form, as you left it.");
    }
    return sheet;
}
