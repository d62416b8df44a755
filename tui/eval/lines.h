/* lines.h - a text file, a line at a time, as UTF-8.
 *
 * A byte order mark says whether it is UTF-16 or UTF-32. Lines end with LF, CRLF or CR.
 */
#pragma once

#include <iconv.h>
#include <stdint.h>
#include <stdio.h>

#include "base/buffer.h"
#include "base/error.h"
#include "base/size.h"

#define MAX_ROW_BYTES (8 * MIB)

struct lines {
    struct buffer line; /* without its ending */
    uint64_t number;    /* of that line, from 1 */
    uint64_t read_bytes;

    /* The rest is private. */
    FILE *file;
    iconv_t decoder; /* NULL for UTF-8 */
    struct buffer raw, text;
    size_t taken; /* of the text */
    bool after_cr;
};

/* From the start of a file that can seek. Close it after a failure too. */
bool lines_open(FILE *file, struct lines *out, struct error *err);
void lines_close(struct lines *lines);

/* False with ERR_NONE at the end. */
bool lines_next(struct lines *lines, struct error *err);

bool line_is_blank(const struct buffer *line);
