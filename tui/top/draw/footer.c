/* footer.c - below the frame: the import under way, the latest message, and the key bar. */
#include "tui/top/draw/parts.h"
#include "tui/top/input/keys.h"

#define PROGRESS_WIDTH 14
#define HINT_GAP 2
#define RECENT_EVENT_MS 60000

static void draw_import(struct pen pen, const struct console *console, const json_t *job)
{
    double done = number_at(job, "done_bytes"), total = number_at(job, "total_bytes");
    bool roomy = console->width >= ROOMY_WIDTH;
    pen_write(&pen, PLAIN, true_at(job, "dry_run") ? "Checking " : "Adding ");
    const char *name = text_at(job, json_field(job, "name") ? "name" : "source");
    pen_cell(&pen, MIN(canvas_measure(pen.canvas, name), console->width / 4), FIT_NAME, BOLD, name);
    if (roomy) {
        const char *source = text_at(job, "source");
        pen_write(&pen, PLAIN, " from ");
        pen_cell(&pen, MIN(canvas_measure(pen.canvas, source), pen.end - pen.x - 56), FIT_NAME,
                 PLAIN, source);
    }
    pen_print(&pen, HUE_WAITING, "  %s ", text_at(job, "stage"));
    if (total <= 0)
        return;
    pen_progress(&pen, PROGRESS_WIDTH, done / total);
    pen_print(&pen, PLAIN, " %.0f%%", 100 * done / total);
    if (console->width >= NARROW_WIDTH)
        pen_print(&pen, PLAIN, "  %s/%s MiB", figure_text(done / MIB).text,
                  figure_text(total / MIB).text);
    double spent_ms = (double)console_time_ms(console) - number_at(job, "started_ms");
    if (roomy && done > 0 && text_is(job, "stage", "download"))
        pen_print(&pen, PLAIN, "  %s left", span_text(spent_ms * (total - done) / done).text);
}

static void draw_pending(struct pen pen, const struct console *console)
{
    const struct action *action = console->actions;
    pen_print(&pen, HUE_WAITING, "%s%s", action->doing, console->stale ? ": outcome unknown" : "…");
    int more = 0;
    while ((action = action->next))
        more++;
    if (more)
        pen_print(&pen, HUE_WAITING, " and %d more", more);
}

/* Loads and evictions are too many to follow on one line. */
static void draw_latest_event(struct pen pen, const struct console *console)
{
    for (size_t i = json_array_size(console->events); i-- > 0;) {
        const json_t *event = json_array_get(console->events, i);
        if (console_time_ms(console) - integer_at(event, "time_ms") > RECENT_EVENT_MS)
            return;
        if (text_is(event, "kind", "load") || text_is(event, "kind", "evict"))
            continue;
        const char *subject = text_at(event, "subject"), *message = text_at(event, "message");
        pen_print(&pen, FAINT, "%s  ", clock_text(integer_at(event, "time_ms")).text);
        if (!strstr(message, subject))
            pen_print(&pen, FAINT, "%s: ", subject);
        pen_write(&pen, FAINT, message);
        return;
    }
}

static void draw_message(struct pen pen, const struct console *console, const json_t *import)
{
    if (console->dialog.kind == DIALOG_FILTER) {
        pen_write(&pen, HUE_KEY | BOLD, "/");
        pen_field(&pen, buffer_text(&console->lists[console->view].filter), true);
    } else if (console->actions) {
        draw_pending(pen, console);
    } else if (console->refusal && console->dialog.kind) {
        pen_print(&pen, HUE_FAILED, "! %s", console->refusal_title);
    } else if (console->notice) {
        pen_write(&pen, console->notice_style, console->notice);
    } else if (import) {
        draw_import(pen, console, import);
    } else if (console->view != VIEW_EVENTS) {
        draw_latest_event(pen, console);
    }
}

static int hint_width(const struct canvas *canvas, const struct binding *binding)
{
    return canvas_measure(canvas, binding->label) + 1 + canvas_measure(canvas, binding->hint);
}

static void draw_keys(struct pen pen, const struct console *console)
{
    struct pen right = {pen.canvas, pen.end + HINT_GAP, pen.y, pen.end};
    const struct binding *end = bindings + binding_count;
    for (const struct binding *binding = bindings; binding < end; binding++)
        if (binding->flags & AT_RIGHT && binding_applies(binding, console))
            right.x -= hint_width(pen.canvas, binding) + HINT_GAP;
    pen.end = right.x - HINT_GAP;
    for (const struct binding *binding = bindings; binding < end; binding++) {
        if (!binding->hint || !binding_applies(binding, console))
            continue;
        struct pen *side = binding->flags & AT_RIGHT ? &right : &pen;
        int start = side->x;
        pen_hint(side, binding->keys[0], binding->label, binding->hint,
                 !(console->stale && binding->flags & CHANGES));
        side->x = side->x == start ? side->end : side->x + HINT_GAP;
    }
}

void draw_footer(struct canvas *canvas, const struct console *console, const struct layout *layout)
{
    const json_t *import = console->stale ? NULL : console_running_import(console);
    if (import && layout->import.height)
        draw_import(pen_at(canvas, layout->import, 0), console, import);
    draw_message(pen_at(canvas, layout->message, 0), console,
                 layout->import.height ? NULL : import);
    draw_keys(pen_at(canvas, layout->keys, 0), console);
}
