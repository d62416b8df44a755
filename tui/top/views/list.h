/* list.h - the rows of one view, with its selection and scroll position.
 *
 * A row is a JSON object whose "key" is its identity. The selection is a key, never a position, and
 * the order holds still for a while after the user moves, so that a row cannot slip from under an
 * action. A list may hold only a part of its rows: `rows` starts at position `first` of `count`.
 */
#pragma once

#include "base/json/json.h"

#define NO_ROW (-1L)

struct list {
    json_t *rows;
    long first, count;
    long top; /* the first position on screen */
    int height;
    long cursor;    /* or NO_ROW */
    char *selected; /* NULL with a cursor means that its row is yet to arrive */
    bool outdated;  /* the rows are of an earlier filter or order */
    bool tails;     /* without a cursor, it shows its end */
    int64_t held_until_us;

    struct buffer filter;
    int sort; /* a column of the view */
    bool reverse;
};

void list_free(struct list *list);

/* NULL when it is not here. */
json_t *list_row(const struct list *list, long position);
json_t *list_selection(const struct list *list);

/* Whether all that should be on screen is here. */
bool list_is_complete(const struct list *list);

void list_resize(struct list *list, int height);
void list_select(struct list *list, long position, int64_t now_us);
void list_move(struct list *list, long rows, int64_t now_us);
void list_deselect(struct list *list);

/* After a change of filter or order: the first row to arrive will be selected. */
void list_restart(struct list *list);

/* Takes the reference to fresh rows, which hold the selected one if it still exists. Returns its
 * last known row, to be released, if it does not. */
json_t *list_update(struct list *list, json_t *rows, long first, long count, int64_t now_us);
