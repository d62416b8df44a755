/* csv_rows.h - the records of a CSV file, as objects with the columns that an evaluation reads. */
#pragma once

#include "base/json/json.h"
#include "tui/eval/lines.h"

struct csv_rows;

/* Looks for the header from the present line on. The separator is the one that it has. */
struct csv_rows *csv_rows_open(struct lines *lines, struct error *err);

/* NULL is allowed. */
void csv_rows_close(struct csv_rows *rows);

/* The next record that is not empty, as a new object of strings, and the line that it starts on.
 * NULL with ERR_NONE at the end. */
json_t *csv_rows_next(struct csv_rows *rows, uint64_t *line, struct error *err);
