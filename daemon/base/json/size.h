/* size.h - refuses JSON whose tree would be too large, before it is built.
 *
 * A limit on bytes is not enough: jansson takes some 250 bytes of memory for the three of "{},".
 */
#pragma once

#include <stddef.h>

#include "base/error.h"

/* Each key counts as a value, and each array, object and wide number as eight. */
#define MAX_REQUEST_VALUES ((size_t)1 << 22)
#define MAX_FILE_VALUES ((size_t)1 << 24)

/* The text need not be valid. */
size_t json_count_values(const char *text, size_t length);

/* ERR_TOO_LARGE, naming `what`, for a count above the limit. */
bool json_check_values(size_t count, size_t limit, const char *what, struct error *err);
