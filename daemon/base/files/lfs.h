/* lfs.h - the small text file that a clone without Git LFS has in place of a large one. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/error.h"

/* Fails if the bytes are such a pointer. `name` is for the message. */
bool lfs_check_not_pointer(const void *bytes, size_t size_bytes, const char *name,
                           struct error *err);
