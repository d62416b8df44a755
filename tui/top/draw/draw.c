/* draw.c - the header and the frame, and the order in which the parts are drawn. */
#include "tui/top/draw/draw.h"

#include <math.h>

#include "tui/top/draw/parts.h"
#include "tui/top/input/input.h"
#include "tui/top/views/views.h"

#define RATE_SECONDS 5
#define NAMED_TABS_WIDTH 68
#define LONGEST_MODEL_NAME 40

static void draw_too_small(struct canvas *canvas)
{
    struct area area = {1, MAX(canvas->height / 2 - 2, 0), canvas->width - 2, 4};
    canvas_wrap(canvas, area, 0, BOLD,
                short_print("loractl top needs %dx%d, and this terminal is %dx%d. q quits.",
                            SMALLEST_WIDTH, SMALLEST_HEIGHT, canvas->width, canvas->height)
                    .text);
}

/* ---- The header */

/* Returns where it starts. */
static int draw_liveness(struct canvas *canvas, const struct console *console)
{
    struct pen pen = {canvas, 0, 0, canvas->width - 1};
    long long silent_s = (console->now_us - console->heard_us) / 1000000;
    struct short_text clock = clock_text(console_time_ms(console));
    if (console->stale)
        pen_write_last(&pen, HUE_FAILED | BOLD | REVERSE,
                       short_print(" STALE %lld s, retrying ", silent_s).text);
    else if (console->frozen)
        pen_write_last(&pen, HUE_WAITING | BOLD | REVERSE,
                       short_print(" FROZEN %s ", clock.text).text);
    else
        pen_write_last(&pen, PLAIN, short_print("live %s", clock.text).text);
    return pen.end;
}

static void pen_figure(struct pen *pen, const char *before, const char *value, const char *after)
{
    if (!pen_has_room(pen, short_print("   %s%s%s", before, value, after).text))
        return;
    pen_print(pen, PLAIN, "   %s", before);
    pen_write(pen, BOLD, value);
    pen_write(pen, PLAIN, after);
}

static void draw_headline(struct canvas *canvas, const struct console *console)
{
    const json_t *status = console->replies[SOURCE_STATUS];
    const json_t *first_token = json_field(json_field(status, "last_minute"), "first_token");
    struct pen pen = {canvas, 1, 0, draw_liveness(canvas, console) - 2};
    const char *model = text_at(status, "model"), *slash = strrchr(model, '/');
    model = slash && slash[1] ? slash + 1 : model;
    pen_write(&pen, HUE_KEY | BOLD, "lorad  ");
    pen_cell(&pen, MIN(canvas_measure(canvas, model), MIN(canvas->width / 3, LONGEST_MODEL_NAME)),
             FIT_NAME, BOLD, model);

    double rate = recent_mean(console_reply(console, SOURCE_TRENDS, "tokens_per_s"), RATE_SECONDS);
    pen_figure(&pen, "", isnan(rate) ? "-" : figure_text(rate).text, " tok/s");
    pen_figure(&pen, "first token p99 ",
               integer_at(first_token, "count") ? duration_at(first_token, "p99_ms").text : "-",
               "");
    double up_ms = number_at(status, "time_ms") - number_at(status, "started_ms");
    if (up_ms >= 1000)
        pen_figure(&pen, "up ", span_text(up_ms).text, "");
}

/* Shows the problem's summary, or only its kind if the summary does not fit. The Why panel has the
 * whole text. */
static void draw_alert(struct pen *pen, const json_t *problem)
{
    unsigned style = BOLD | (text_is(problem, "severity", "error") ? HUE_FAILED : HUE_WAITING);
    struct short_text alert = short_print(" ! %s", text_at(problem, "summary"));
    if (!pen_has_room(pen, alert.text)) {
        alert = short_print(" ! %s", text_at(problem, "kind"));
        for (char *gap = alert.text; (gap = strchr(gap, '_'));)
            *gap = ' ';
    }
    pen_write_last(pen, style, alert.text);
}

/* A narrow terminal has no room for the other views' names, least of all beside an alert. */
static void draw_tabs(struct canvas *canvas, const struct console *console)
{
    const json_t *problem = console_reply(console, SOURCE_STATUS, "problem");
    struct pen pen = {canvas, 1, 1, canvas->width - 1};
    for (enum view view = 0; view < VIEW_COUNT; view++) {
        int start = pen.x;
        if (view == console->view) {
            pen_print(&pen, BOLD | REVERSE, "[%d %s]", view + 1, views[view].name);
        } else {
            pen_print(&pen, HUE_KEY | BOLD, " %d ", view + 1);
            if (canvas->width >= (problem ? ROOMY_WIDTH : NAMED_TABS_WIDTH))
                pen_print(&pen, PLAIN, "%s ", views[view].name);
        }
        pen_add_spot(&pen, start, SPOT_KEY, '1' + view);
        pen.x += canvas->width >= ROOMY_WIDTH;
    }
    if (problem)
        draw_alert(&pen, problem);
}

/* ---- The frame */

static void draw_outline(struct canvas *canvas, const struct layout *layout)
{
    struct pen top = {canvas, 0, layout->memory.y - 1, canvas->width};
    pen_write(&top, FAINT, "┌");
    pen_write_last(&top, FAINT, "┐");
    struct pen bottom = {canvas, 0, layout->bottom, canvas->width};
    pen_write(&bottom, FAINT, "└");
    pen_write_last(&bottom, FAINT, "┘");
    pen_repeat(&bottom, canvas->width, FAINT, "─");
}

void draw_frame(struct canvas *canvas, const struct console *console)
{
    canvas_reset(canvas, console->width, console->height);
    if (!layout_fits(console->width, console->height)) {
        draw_too_small(canvas);
        return;
    }
    struct layout layout = layout_of(console);
    draw_headline(canvas, console);
    draw_tabs(canvas, console);
    draw_memory(canvas, console, &layout);
    if (layout.graphs.height)
        draw_graphs(canvas, console, &layout);
    if (layout.summary.height)
        (console->view == VIEW_SWAPS ? draw_histograms : draw_summary)(canvas, console, &layout);
    draw_list(canvas, console, &layout);
    if (layout.why.height)
        draw_why(canvas, console, &layout);
    join_dividers(canvas);
    if (console->stale) {
        canvas_restyle(canvas, (struct area){0, 0, canvas->width, layout.bottom}, FAINT);
        draw_liveness(canvas, console);
    }
    draw_dialog(canvas, console, &layout);
    draw_outline(canvas, &layout);
    draw_footer(canvas, console, &layout);
}
