/* reader.h - from the bytes of one request to its parts, through the http-parser library.
 *
 * It does no I/O, and refuses a request as soon as its bytes show that it is past a limit.
 */
#pragma once

#include <http_parser.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/buffer.h"
#include "base/error.h"

enum reading {
    READING_GOES_ON,
    READING_IS_WHOLE,
    READING_REFUSED,
};

struct http_reader {
    enum reading state;
    uint64_t received_bytes;
    bool awaits_continue; /* the client wants "100 Continue"; whoever sends it clears this */

    /* Once it is whole. The caller may take the body. */
    const char *method; /* a constant */
    struct buffer path; /* not decoded */
    struct buffer query;
    struct buffer body;
    bool is_http_1_0;
    bool keeps_alive;

    /* Once it is refused. */
    int status;
    struct error error;

    /* The rest is private. */
    http_parser parser;
    struct buffer target;
    struct buffer headers; /* names and values in turn, each ended by a NUL */
    bool in_value;
};

/* For a reader that is zeroed, or done with a request. It then holds no memory until it is fed, so
 * this is also how to free one. */
void http_reader_reset(struct http_reader *reader);

/* While the state is READING_GOES_ON. Returns how many of the bytes belong to this request. */
size_t http_reader_feed(struct http_reader *reader, const char *bytes, size_t size_bytes);

/* The first header of that name, or NULL. */
const char *http_reader_header(const struct http_reader *reader, const char *name);
