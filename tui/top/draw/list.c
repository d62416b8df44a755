/* list.c - the current view's table, and the panel that explains its selection. */
#include <stdlib.h>

#include "base/memory.h"
#include "tui/top/draw/parts.h"
#include "tui/top/sources.h"
#include "tui/top/views/views.h"

#define MARKER_WIDTH 2
#define GAP 2

/* ---- The title */

static struct short_text name_list(const struct console *console)
{
    const json_t *catalog = console->replies[SOURCE_ADAPTERS],
                 *tiers = json_field(catalog, "tiers");
    const json_t *requests = console_reply(console, SOURCE_STATUS, "requests");
    bool brief = console->width < NARROW_WIDTH || console->lists[console->view].filter.length ||
                 json_object_size(console->marks);
    if (view_is_catalog(console->view) && tiers && !brief)
        return short_print("Adapters %s: device %s, host %s, disk %s",
                           count_text(integer_at(catalog, "total")).text,
                           count_text(integer_at(tiers, "device")).text,
                           count_text(integer_at(tiers, "host")).text,
                           count_text(integer_at(tiers, "disk")).text);
    if (view_is_catalog(console->view))
        return short_print(
            "Adapters %s",
            count_text(integer_at(console->replies[SOURCE_STATUS], "adapters")).text);
    if (console->view == VIEW_REQUESTS)
        return short_print("%s waiting, %s running",
                           count_text(integer_at(requests, "waiting")).text,
                           count_text(integer_at(requests, "running")).text);
    if (console->view == VIEW_TENANTS && console_reply(console, SOURCE_USAGE, "failure"))
        return short_print("Tenants; the daemon gave no usage");
    if (console->view == VIEW_TENANTS)
        return short_print("Tenants, last %d hours", USAGE_HOURS);
    if (console->view == VIEW_SWAPS)
        return short_print("Under way, then the slowest");
    return short_print(console->lists[VIEW_EVENTS].cursor == NO_ROW ? "Events, following"
                                                                    : "Events, End follows");
}

static struct short_text name_marks(const json_t *marks)
{
    long long bytes = 0;
    const char *name;
    json_t *row;
    json_object_foreach ((json_t *)marks, name, row)
        bytes += integer_at(row, "bytes");
    return short_print("%zu marked, %s", json_object_size(marks), size_text(bytes).text);
}

static void draw_list_title(struct pen pen, const struct console *console)
{
    const struct list *list = &console->lists[console->view];
    pen_title(&pen, BOLD, name_list(console).text);
    if (list->filter.length) {
        struct buffer filter = {0};
        buffer_printf(&filter, "/%s: %s match%s", buffer_text(&list->filter),
                      count_text(list->count).text, list->count == 1 ? "" : "es");
        pen.x++;
        pen_title(&pen, HUE_KEY | BOLD, buffer_text(&filter));
        buffer_free(&filter);
    }
    if (view_is_catalog(console->view) && json_object_size(console->marks)) {
        pen.x++;
        pen_title(&pen, HUE_KEY | BOLD, name_marks(console->marks).text);
    }
    if (list->count > 0)
        pen_title_last(&pen, PLAIN,
                       short_print("%s-%s of %s", count_text(list->top + 1).text,
                                   count_text(MIN(list->top + list->height, list->count)).text,
                                   count_text(list->count).text)
                           .text);
}

/* ---- The table */

/* A column that is left out has no width. */
static void share_widths(const struct view_row *view, int screen_width, int width, int *widths)
{
    int spare = width - MARKER_WIDTH + GAP, growth = 0;
    for (int i = 0; i < view->column_count; i++) {
        const struct column *column = &view->columns[i];
        widths[i] = screen_width >= column->from_width ? column->width : 0;
        spare -= widths[i] ? widths[i] + GAP : 0;
        growth += widths[i] ? column->growth : 0;
    }
    for (int i = 0; i < view->column_count && growth > 0; i++) {
        int share = widths[i] ? view->columns[i].growth : 0, extra = spare * share / growth;
        widths[i] += extra;
        spare -= extra;
        growth -= share;
    }
}

static void draw_headings(struct pen pen, const struct console *console, const int *widths)
{
    const struct view_row *view = &views[console->view];
    const struct list *list = &console->lists[console->view];
    pen.x += MARKER_WIDTH;
    pen.end++; /* for the last column's arrow */
    for (int i = 0; i < view->column_count; i++) {
        if (!widths[i])
            continue;
        const struct column *column = &view->columns[i];
        int start = pen.x;
        pen.x += column->fit == FIT_NUMBER ? widths[i] - (int)strlen(column->heading) : 0;
        pen_write(&pen, i == list->sort ? HUE_KEY | BOLD : FAINT, column->heading);
        if (i == list->sort)
            pen_write(&pen, HUE_KEY | BOLD, list->reverse ? "▼" : "▲");
        pen.x = start + widths[i] + GAP;
        pen_add_spot(&pen, start, SPOT_COLUMN, i);
    }
}

static void draw_row(struct pen pen, const struct console *console, const int *widths,
                     long position)
{
    const struct view_row *view = &views[console->view];
    const struct list *list = &console->lists[console->view];
    const json_t *row = list_row(list, position);
    bool marked = json_object_get(console->marks, text_at(row, "name"));
    struct area whole = {pen.x - 1, pen.y, pen.end - pen.x + 2, 1};
    pen_write(&pen, BOLD, position == list->cursor ? ">" : " ");
    pen_write(&pen, HUE_KEY | BOLD, marked ? "*" : " ");
    struct buffer text = {0};
    for (int i = 0; row && i < view->column_count; i++) {
        if (!widths[i])
            continue;
        const struct column *column = &view->columns[i];
        buffer_truncate(&text, 0);
        unsigned style = column->write((struct cell_source){console, row, column->key}, &text);
        pen_cell(&pen, widths[i], column->fit, marked && i == 0 ? HUE_KEY | BOLD : style,
                 buffer_text(&text));
        pen.x += GAP;
    }
    buffer_free(&text);
    if (position == list->cursor)
        canvas_restyle(pen.canvas, whole, REVERSE);
    canvas_add_spot(pen.canvas, (struct spot){whole.x, whole.y, whole.width, SPOT_ROW, position});
}

static const char *explain_emptiness(const struct console *console)
{
    const struct list *list = &console->lists[console->view];
    const char *failure = text_at(console->replies[SOURCE_ADAPTERS], "failure");
    if (view_is_catalog(console->view) && *failure)
        return failure;
    if (!list->rows)
        return "Asking the daemon…";
    const char *filter = buffer_text(&list->filter);
    if (view_is_catalog(console->view) && strcasestr(filter, "tier:"))
        return "Nothing matches the filter. The tiers are device, host and disk. Esc clears it.";
    if (view_is_catalog(console->view) && strcasestr(filter, "state:"))
        return "Nothing matches the filter. The states are failed, loading, waiting, evicting, "
               "needs-rebase, disabled, not-live, canary and pinned. Esc clears it.";
    return list->filter.length ? "Nothing matches the filter. Esc clears it."
                               : views[console->view].empty;
}

void draw_list(struct canvas *canvas, const struct console *console, const struct layout *layout)
{
    const struct list *list = &console->lists[console->view];
    struct area area = layout->list;
    int widths[MOST_COLUMNS] = {0};
    share_widths(&views[console->view], canvas->width, area.width, widths);
    draw_list_title(draw_panel(canvas, area), console);
    draw_headings(pen_at(canvas, area, 0), console, widths);
    for (int line = 1; line < area.height && list->top + line - 1 < list->count; line++)
        draw_row(pen_at(canvas, area, line), console, widths, list->top + line - 1);
    area.x += MARKER_WIDTH;
    area.width -= MARKER_WIDTH;
    if (list->count == 0)
        canvas_wrap(canvas, area, 1, PLAIN, explain_emptiness(console));
}

/* ---- Why */

/* Draws a hint for the key that would help. It takes the first remedy that matches the daemon's
 * explanation or its problem. */
static void draw_remedy(struct pen pen, const struct console *console, const json_t *why)
{
    static const struct {
        const char *member, *value, *key, *hint;
        bool of_catalog;
    } remedies[] = {
        {"state", "failed", "a", "add it again", true},
        {"state", "not-live", "v", "promote a version", true},
        {"state", "waiting", "f", "raise the ceiling", false},
        {"state", "loading", "P", "pin it, so that it stays", false},
        {"tier", "disk", "p", "preload it", true},
        {"tier", "host", "p", "preload it", true},
        {"cause", "adapter load, disk to host", "P", "pin its adapter", false},
        {"cause", "adapter load, host to device", "P", "pin its adapter", false},
        {"cause", "adapter ceiling", "f", "raise the ceiling", false},
        {"cause", "KV pages", "f", "lower the ceiling", false},
        {"cause", "worker restart", "5", "see the events", false},
        {"kind", "thrashing", "f", "raise the ceiling", false},
        {"kind", "over_ceiling", "f", "raise the ceiling", false},
        {"kind", "worker_down", "5", "see the events", false},
        {"kind", "failed_adapter", "/", "then state:failed finds it", true},
        {"kind", "long_wait", "3", "see who waits", false},
        {"kind", "overload", "3", "see who waits", false},
    };
    const json_t *facts = json_field(why, "problem") ? json_field(why, "problem") : why;
    for (size_t i = 0; i < COUNT_OF(remedies); i++) {
        if (!text_is(facts, remedies[i].member, remedies[i].value) ||
            (remedies[i].of_catalog && !view_is_catalog(console->view)))
            continue;
        int width = (int)strlen(remedies[i].hint) + 4;
        if (pen.end - width <= pen.x)
            return;
        pen.x = pen.end - width;
        pen_write(&pen, PLAIN, " ");
        pen_hint(&pen, *remedies[i].key, remedies[i].key, remedies[i].hint, !console->stale);
        pen_write(&pen, PLAIN, " ");
        return;
    }
}

static void draw_explanation(struct canvas *canvas, struct area area, const char *text)
{
    if (canvas_wrap(canvas, area, 0, PLAIN, text) > area.height) {
        struct pen pen = pen_at(canvas, area, area.height - 1);
        pen_write_last(&pen, FAINT, "… Enter for more");
    }
}

/* Of the selected event, or else the last. */
static void draw_cause(struct canvas *canvas, const struct console *console, struct area area)
{
    const struct list *list = &console->lists[VIEW_EVENTS];
    const json_t *event = list_selection(list);
    struct pen title = draw_panel(canvas, area);
    pen_title(&title, BOLD, event ? "Cause" : "Last cause; ↑ shows the others");
    draw_explanation(canvas, area,
                     text_at(event ? event : list_row(list, list->count - 1), "message"));
}

void draw_why(struct canvas *canvas, const struct console *console, const struct layout *layout)
{
    if (console->view == VIEW_EVENTS) {
        draw_cause(canvas, console, layout->why);
        return;
    }
    const json_t *row = console_selection(console), *why = source_current(console, SOURCE_WHY);
    const char *subject = text_at(row, views[console->view].subject);
    struct pen title = draw_panel(canvas, layout->why);
    char *name = xasprintf("Why%s%s", row ? " " : "",
                           json_field(why, "subject") ? text_at(why, "subject") : subject);
    pen_title(&title, BOLD, name);
    free(name);
    draw_remedy(title, console, why);

    struct buffer text = {0};
    const json_t *lines = json_field(why, "lines");
    for (size_t i = 0; i < json_array_size(lines); i++)
        if (json_is_string(json_array_get(lines, i)))
            buffer_printf(&text, "%s ", json_string_value(json_array_get(lines, i)));
    buffer_printf(&text, "%s%s", text_at(why, "failure"), text_at(row, "message"));
    draw_explanation(canvas, layout->why, buffer_text(&text));
    buffer_free(&text);
}
