/* data.h - a data set in JSONL or CSV, read a row at a time and as often as needed.
 *
 * Rows come in the forms that /admin/score takes, whichever way the file spells them: {"messages"},
 * {"prompt", "completion"} or {"text"}, each with its "line", and perhaps with a "label".
 */
#pragma once

#include "base/digest.h"
#include "tui/eval/csv_rows.h"

/* Fewer different rows can't show how much rows vary, so an interval from them gives no verdict. */
#define FEWEST_ROWS 10

struct data {
    const char *path; /* "-" is standard input */
    const char *name; /* without its folder */

    /* Of the whole, from data_open. The digest is of the rows, not of their spelling. */
    struct digest digest;
    uint64_t rows, size_bytes;
    struct digest different[FEWEST_ROWS]; /* of the first rows that repeat no other */
    size_t different_rows;

    /* The reading under way. */
    FILE *file;
    struct lines lines;
    struct csv_rows *csv; /* NULL for JSONL */
    bool line_waits;      /* the present line has not been read as a row */
    struct hasher *hasher;
};

/* Reads it all once, so that a bad row is found before any work is done. Close it after a failure
 * too. Errors start with the path, here and below. */
bool data_open(const char *path, struct data *out, struct error *err);
void data_close(struct data *data);

bool data_rewind(struct data *data, struct error *err);

/* A new array of up to `most` rows, and fewer if they are large. It is empty at the end. */
json_t *data_read(struct data *data, size_t most, struct error *err);
