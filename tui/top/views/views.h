/* views.h - the views as tables: their columns, and how each cell is spelled. */
#pragma once

#include "tui/top/console.h"
#include "tui/top/draw/canvas.h"

#define MOST_COLUMNS 16

struct cell_source {
    const struct console *console;
    const json_t *row;
    const char *key;
};

/* Appends the cell's text, and returns its style. */
typedef unsigned cell_writer(struct cell_source source, struct buffer *out);

struct column {
    const char *heading;
    const char *key; /* what it sorts by, and usually shows */
    cell_writer *write;
    enum fit fit;
    int width;
    int growth;     /* its share of the spare cells */
    int from_width; /* the narrowest terminal that shows it */
};

struct view_row {
    const char *name;
    const struct column *columns;
    int column_count;
    const char *sort;    /* the key that it opens with */
    const char *label;   /* the member that names a row to the user */
    const char *subject; /* the member that /admin/why can explain */
    const char *empty;   /* what it says without rows */
};

extern const struct view_row views[VIEW_COUNT];

/* These views list adapters, which the daemon filters, sorts and pages. */
bool view_is_catalog(enum view view);

struct list view_new_list(enum view view);

/* Numbers start with the largest, and text with the first. */
void view_sort_by(enum view view, struct list *list, int column);
