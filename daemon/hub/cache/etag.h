/* etag.h - the digests by which the hub names a file's content. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* Whether the file has this SHA-1 or SHA-256, given as 40 or 64 hex digits: either plain, as LFS
 * has it, or with git's header. False too if it can't be read, or once `cancel` is set. */
bool etag_matches(const char *etag, int fd, uint64_t size_bytes, const atomic_bool *cancel);
