/* grid.h - tables. Cells are added row by row, and a column is as wide as its widest.
 *
 * On a terminal a table is fitted to the width: optional columns are left out and named below it,
 * and the last column's text wraps. A pipe or a file gets every column and one line for each row.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/buffer.h"
#include "base/json/json.h"

#define MAX_COLUMNS 16

struct grid {
    size_t columns;
    bool right_aligned[MAX_COLUMNS];
    bool optional[MAX_COLUMNS];
    size_t widths[MAX_COLUMNS];
    size_t count;
    struct buffer cells; /* each followed by a NUL */
};

/* "NAME|?>SIZE": '?' marks a column that a narrow terminal may lose, the leftmost first, and '>'
 * a right-aligned one. With empty headings, such as "|", there is no heading row. */
struct grid grid_start(const char *headings);

void grid_add(struct grid *grid, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* A cell from an object's member, in human units, or "-" when it is null. */
void grid_text(struct grid *grid, const json_t *object, const char *key);
void grid_count(struct grid *grid, const json_t *object, const char *key);
void grid_size(struct grid *grid, const json_t *object, const char *key);
void grid_duration(struct grid *grid, const json_t *object, const char *key); /* of milliseconds */
void grid_age(struct grid *grid, const json_t *object, const char *key);      /* of a time_ms */

/* Prints the table and frees it. */
void grid_finish(struct grid *grid);
