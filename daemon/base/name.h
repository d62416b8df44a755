/* name.h - what an adapter's name and its version numbers may be, for lorad and loractl alike. */
#pragma once

#include "base/error.h"

#define MAX_NAME_BYTES 255
#define MAX_VERSION_NUMBER 999999999

/* Printable UTF-8 without '@' or a space at either end, and not `base_name`, which may be NULL. */
bool name_check(const char *name, const char *base_name, struct error *err);
