/* dialog.c - the panel that rises over the foot of the view, as far as its sheet needs. */
#include <stdlib.h>

#include "base/memory.h"
#include "tui/top/draw/parts.h"
#include "tui/top/input/keys.h"
#include "tui/top/views/sheet.h"

#define LABEL_GAP 2

static int label_width(const struct canvas *canvas, const struct sheet *sheet)
{
    int width = 0;
    for (size_t i = 0; i < sheet->count; i++)
        width = MAX(width, canvas_measure(canvas, sheet->lines[i].label));
    return width + LABEL_GAP;
}

/* Returns its height. An area with no height only measures. */
static int draw_line(struct canvas *canvas, struct area area, int offset, int indent,
                     const struct sheet_line *line)
{
    struct pen pen = pen_at(canvas, area, offset);
    bool visible = offset >= 0 && offset < area.height;
    if (visible && line->choice != NO_CHOICE)
        canvas_add_spot(canvas,
                        (struct spot){area.x, pen.y, area.width, SPOT_CHOICE, line->choice});
    if (*line->label) {
        if (visible)
            pen_cell(&pen, indent, FIT_NAME, line->label_style, line->label);
        area.x += indent;
        area.width -= indent;
    }
    if (line->kind == LINE_TEXT)
        return canvas_wrap(canvas, area, offset, line->style, line->text);
    if (visible && line->kind == LINE_FIELD) {
        pen_field(&pen, line->text, line->focused);
    } else if (visible) {
        pen_write(&pen, PLAIN, line->focused ? "> " : "  ");
        pen_write(&pen, line->style, line->text);
        if (line->focused)
            canvas_restyle(canvas, (struct area){area.x - 1, pen.y, area.width + 2, 1}, REVERSE);
    }
    return 1;
}

/* Returns their height, and leaves in *focus where the one with the focus is. */
static int draw_lines(struct canvas *canvas, struct area area, int scroll,
                      const struct sheet *sheet, int *focus)
{
    int indent = label_width(canvas, sheet), height = 0;
    for (size_t i = 0; i < sheet->count; i++) {
        *focus = sheet->lines[i].focused ? height : *focus;
        height += draw_line(canvas, area, height - scroll, indent, &sheet->lines[i]);
    }
    return height;
}

/* The button that Enter would press is drawn in brackets. */
static void draw_buttons(struct pen pen, const struct console *console)
{
    const struct dialog *dialog = &console->dialog;
    for (const struct binding *binding = bindings + binding_count; binding-- > bindings;) {
        if (!(binding->flags & BUTTON) || !binding_applies(binding, console))
            continue;
        bool consents = binding->flags & CHANGES;
        bool by_enter = binding->keys[0] == PRESS_ENTER ||
                        (binding->keys[0] == 'n' && dialog->kind != DIALOG_FRACTION &&
                         dialog->kind != DIALOG_CANARY);
        const char *label = consents ? dialog->consent
                            : dialog->kind == DIALOG_ADD || dialog->kind == DIALOG_CANARY
                                ? "Close"
                                : "Keep it";
        int end = pen.end;
        pen_write_last(
            &pen, by_enter ? REVERSE : BOLD,
            short_print(by_enter ? "[ %s %s ]" : "  %s %s  ", binding->label, label).text);
        canvas_add_spot(pen.canvas,
                        (struct spot){pen.end, pen.y, end - pen.end, SPOT_KEY, binding->keys[0]});
        pen.end -= 2;
    }
}

/* A dialog covers a panel whole or not at all, since half of a panel would look like part of the
 * dialog. The list may keep some rows, and only the help and a canary's comparison cover the memory
 * panel. */
static int place_top(const struct console *console, const struct layout *layout, int height)
{
    int top = layout->bottom - height, below_memory = layout->memory.y + layout->memory.height + 1;
    if (top < below_memory)
        return console->dialog.kind == DIALOG_HELP || console->dialog.kind == DIALOG_CANARY
                   ? layout->memory.y
                   : below_memory;
    const struct area kept[] = {
        layout->graphs, layout->summary, {.y = layout->list.y, .height = 2}, layout->why};
    for (size_t i = 0; i < COUNT_OF(kept); i++)
        if (top >= kept[i].y && top <= kept[i].y + kept[i].height)
            return kept[i].y;
    return top;
}

void draw_dialog(struct canvas *canvas, const struct console *console, const struct layout *layout)
{
    struct sheet sheet = sheet_describe(console);
    if (console->dialog.kind)
        canvas->spot_count = 0;
    if (!sheet.title)
        return;
    struct area area = {layout->list.x, 0, layout->list.width, 0};
    int focus = 0, needed = MAX(draw_lines(canvas, area, 0, &sheet, &focus), 1);
    int buttons = console->dialog.consent ? 1 + (canvas->height > SMALLEST_HEIGHT + 4) : 0;
    area.y = place_top(console, layout, needed + buttons);
    area.height = layout->bottom - area.y;

    struct pen title = draw_panel(canvas, area);
    if (buttons)
        draw_buttons(pen_at(canvas, area, area.height - 1), console);
    area.height -= buttons;
    canvas->hidden_lines = MAX(needed - area.height, 0);
    int scroll = MIN(MAX(console->dialog.scroll, focus - area.height + 1), canvas->hidden_lines);
    if (canvas->hidden_lines)
        pen_title_last(&title, PLAIN,
                       short_print("%d-%d of %d", scroll + 1, scroll + area.height, needed).text);
    pen_title(&title, sheet.title_style, sheet.title);
    draw_lines(canvas, area, scroll, &sheet, &focus);
    sheet_free(&sheet);
}
