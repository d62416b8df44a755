/* arguments.h - turns a call's arguments, in the model's notation, into JSON as they arrive. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/buffer.h"
#include "text/grammar/schema/notation.h"

/* Where a byte of JSON stands. A zeroed struct is outside everything. */
struct json_nesting {
    size_t depth;
    bool in_string, escaped;
};

void json_nesting_follow(struct json_nesting *nesting, char byte);

/* Set the first three fields and zero the rest. */
struct argument_reader {
    enum notation notation;
    const json_t *schema; /* of the arguments, which gives XML's values their types; or NULL */
    bool constrained;     /* a grammar of that schema wrote them */

    enum {
        ARGUMENTS_AT_START,
        ARGUMENTS_AT_KEY,
        ARGUMENTS_AT_COLON,
        ARGUMENTS_AT_VALUE,
        ARGUMENTS_AT_COMMA,
    } place;
    struct json_nesting nesting;
    struct buffer held;
    struct buffer closers; /* of the open arrays and objects */
    unsigned types;        /* that the present value may have */
    size_t matched;        /* bytes of the mark that ends a text */
    bool in_text, needs_comma, at_first_byte, holds_newline;
};

/* Appends the JSON that this byte settles. True when it is the last of the arguments. */
bool argument_reader_feed(struct argument_reader *reader, char byte, struct buffer *out);
void argument_reader_free(struct argument_reader *reader);
