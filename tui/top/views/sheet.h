/* sheet.h - what a dialog says, as lines that are not yet wrapped or placed. */
#pragma once

#include "tui/top/console.h"
#include "tui/top/draw/canvas.h"

#define NO_CHOICE (-1)

enum line_kind {
    LINE_TEXT,
    LINE_ITEM,  /* of a list: one line, marked while it has the focus */
    LINE_FIELD, /* the text is being typed */
};

struct sheet_line {
    enum line_kind kind;
    char *label; /* in a column before the text; with "", the text takes the whole width */
    char *text;
    unsigned label_style, style;
    int choice; /* what a click on it chooses, or NO_CHOICE */
    bool focused;
};

struct sheet {
    char *title; /* NULL when nothing is open */
    unsigned title_style;
    struct sheet_line *lines;
    size_t count, capacity;
};

/* Of the open dialog, or else of the refusal. */
struct sheet sheet_describe(const struct console *console);
void sheet_free(struct sheet *sheet);

/* The line is valid until the next is added. */
struct sheet_line *sheet_add(struct sheet *sheet, const char *label, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* One line for each string of the array. */
void sheet_add_all(struct sheet *sheet, const json_t *texts);

/* One of the dialog's fields, and the choice that `toggled` makes. */
void sheet_add_field(struct sheet *sheet, const struct dialog *dialog, const char *label,
                     int field);
struct sheet_line *sheet_add_toggle(struct sheet *sheet, const struct dialog *dialog,
                                    const char *label, const char *usual, const char *other);

/* canary.c. The second adds the comparison, or without a canary the guard's last verdict. */
void describe_canary(struct sheet *sheet, const struct console *console);
void describe_comparison(struct sheet *sheet, const struct console *console, const json_t *adapter);

/* details.c */
void describe_details(struct sheet *sheet, const struct console *console);
void describe_versions(struct sheet *sheet, const struct console *console);
