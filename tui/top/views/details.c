/* details.c - all that is known of the selected row, with nothing shortened. */
#include "base/memory.h"
#include "tui/cli/rollout.h"
#include "tui/eval/report.h"
#include "tui/top/sources.h"
#include "tui/top/views/format.h"
#include "tui/top/views/sheet.h"
#include "tui/top/views/views.h"

static void add_text(struct sheet *sheet, const char *label, const json_t *object, const char *key)
{
    if (*text_at(object, key))
        sheet_add(sheet, label, "%s", text_at(object, key));
}

#define VERSION_CELLS "%4s  %-12s  %-6s  %9s  %9s  %-12s  %s"

/* Of each version its latest few, so that the versions stay in view. */
#define SHOWN_EVALUATIONS 3

static void add_evaluations(struct sheet *sheet, const json_t *adapter)
{
    const char *label = "Evaluated";
    size_t i;
    json_t *version;
    json_array_foreach (json_field(adapter, "versions"), i, version) {
        const json_t *summaries = json_field(version, "evaluations");
        for (size_t j = 0; j < MIN(json_array_size(summaries), SHOWN_EVALUATIONS); j++) {
            const json_t *summary = json_array_get(summaries, j);
            char *figures = evaluation_figures(summary);
            sheet_add(sheet, label, "@%lld on %s (%.8s, %s): %s", integer_at(version, "version"),
                      text_at(summary, "file"), text_at(summary, "data"),
                      counted(integer_at(summary, "rows"), "row").text, figures);
            free(figures);
            label = " ";
        }
    }
}

static void add_versions(struct sheet *sheet, const struct console *console, const json_t *adapter)
{
    struct sheet_line *line = sheet_add(sheet, "", VERSION_CELLS, "VER", "ROLE", "TIER", "SIZE",
                                        "REQUESTS", "ADDED", "SOURCE");
    line->kind = LINE_ITEM;
    line->style = FAINT;
    size_t i;
    json_t *version;
    json_array_foreach (json_field(adapter, "versions"), i, version) {
        line = sheet_add(
            sheet, "", VERSION_CELLS, count_text(integer_at(version, "version")).text,
            role_text(adapter, integer_at(version, "version")).text, text_at(version, "tier"),
            size_at(version, "bytes").text, count_text(integer_at(version, "requests")).text,
            age_at(version, "added_ms", console_time_ms(console)).text, text_at(version, "source"));
        line->kind = LINE_ITEM;
        if (console->dialog.kind == DIALOG_VERSIONS) {
            line->choice = (int)i;
            line->focused = line->choice == console->dialog.choice;
        }
    }
    add_evaluations(sheet, adapter);
    describe_comparison(sheet, console, adapter);
}

void describe_versions(struct sheet *sheet, const struct console *console)
{
    const json_t *adapter = source_current(console, SOURCE_ADAPTER);
    sheet->title = xasprintf("Versions of %s", text_at(console->dialog.target, "name"));
    if (json_field(adapter, "versions"))
        add_versions(sheet, console, adapter);
    else
        sheet_add(sheet, "", "%s", adapter ? text_at(adapter, "failure") : "Asking the daemon…");
}

static void add_version_facts(struct sheet *sheet, const json_t *version)
{
    add_text(sheet, "Source", version, "source");
    add_text(sheet, "Commit", version, "commit");
    add_text(sheet, "Digest", version, "digest");
    add_text(sheet, "Trained on", version, "declared_base");
    char *task = task_text(version);
    if (task)
        sheet_add(sheet, "Task", "%s", task);
    free(task);
    sheet_add(sheet, "Shape", "rank %lld, alpha %g, on %s", integer_at(version, "rank"),
              number_at(version, "alpha"), text_at(version, "targets"));
    char *defaults = defaults_text(version);
    if (defaults)
        sheet_add(sheet, "Defaults", "%s", defaults);
    free(defaults);
    sheet_add(sheet, "Traffic", "%s, %s, %s in, %s out",
              counted(integer_at(version, "requests"), "request").text,
              counted(integer_at(version, "errors"), "error").text,
              counted(integer_at(version, "prompt_tokens"), "token").text,
              count_text(integer_at(version, "output_tokens")).text);
    size_t i;
    json_t *warning;
    json_array_foreach (json_field(version, "warnings"), i, warning)
        if (json_is_string(warning))
            sheet_add(sheet, "Warning", "%s", json_string_value(warning))->style = HUE_WAITING;
}

static void add_adapter(struct sheet *sheet, const struct console *console)
{
    const json_t *adapter = source_current(console, SOURCE_ADAPTER), *row = console->dialog.target;
    long long shown = integer_at(json_field(adapter, "version") ? adapter : row, "version");
    add_text(sheet, "Name", row, "name");
    size_t i;
    json_t *version;
    json_array_foreach (json_field(adapter, "versions"), i, version)
        if (integer_at(version, "version") == shown)
            add_version_facts(sheet, version);
    sheet_add(sheet, "", " ");
    if (json_field(adapter, "versions"))
        add_versions(sheet, console, adapter);
}

/* Requests, loads, imports and events: whichever of these members the row has. */
static void add_members(struct sheet *sheet, const json_t *row)
{
    static const char *const members[][2] = {
        {"Request", "id"},      {"Import", "import"},   {"Client", "client"},
        {"Adapter", "adapter"}, {"Subject", "subject"}, {"Kind", "kind"},
        {"Replica", "replica"}, {"Where", "where"},     {"Digest", "digest"},
        {"Cause", "message"},   {"By", "actor"},
    };
    if (json_field(row, "time_ms"))
        sheet_add(sheet, "Time", "%s", clock_text(integer_at(row, "time_ms")).text);
    for (size_t i = 0; i < COUNT_OF(members); i++)
        add_text(sheet, members[i][0], row, members[i][1]);
}

/* A narrow terminal leaves out most of the columns. */
static void add_tenant(struct sheet *sheet, const struct console *console, const json_t *row)
{
    const struct view_row *view = &views[VIEW_TENANTS];
    for (const struct column *column = view->columns; column < view->columns + view->column_count;
         column++) {
        struct buffer text = {0};
        column->write((struct cell_source){console, row, column->key}, &text);
        sheet_add(sheet, column->heading, "%s", buffer_text(&text));
        buffer_free(&text);
    }
}

void describe_details(struct sheet *sheet, const struct console *console)
{
    const json_t *row = console->dialog.target, *why = source_current(console, SOURCE_WHY);
    sheet->title =
        xasprintf("Details of %s", row ? text_at(row, views[console->view].label) : "the daemon");
    sheet_add_all(sheet, json_field(why, "lines"));
    add_text(sheet, "", why, "failure");
    if (sheet->count)
        sheet_add(sheet, "", " ");
    if (!row) {
        add_text(sheet, "Model", console->replies[SOURCE_STATUS], "model");
        add_text(sheet, "Commit", console->replies[SOURCE_STATUS], "commit");
        add_text(sheet, "Version", console->replies[SOURCE_STATUS], "version");
        const json_t *devices = console_reply(console, SOURCE_STATUS, "devices");
        for (size_t i = 0; i < json_array_size(devices); i++)
            add_text(sheet, text_at(json_array_get(devices, i), "name"), json_array_get(devices, i),
                     "description");
    } else if (view_is_catalog(console->view)) {
        add_adapter(sheet, console);
    } else if (console->view == VIEW_TENANTS) {
        add_tenant(sheet, console, row);
    } else {
        add_members(sheet, row);
    }
}
