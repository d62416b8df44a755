/* file.h - whole files and folders, with errors that name the path. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/stat.h>

#include "base/buffer.h"
#include "base/error.h"

/* "folder/name"; the caller frees it. */
char *path_join(const char *folder, const char *name);
bool path_is_file(const char *path);
bool path_is_folder(const char *path);

/* For a file that is optional. A broken link counts, so that it is an error and not an absence. So
 * does a folder above it that is a broken link or can't be searched. */
bool path_exists(const char *path);

/* Opens a regular file for reading, and refuses anything else without blocking on it. */
bool file_open(const char *path, int *fd, uint64_t *size_bytes, struct error *err);

/* ERR_CONFLICT unless the file has the size and time that it had `before` it was read. A trainer
 * may still be saving, and half of each of two checkpoints would pass for an adapter. */
bool file_check_unchanged(int fd, const char *path, const struct stat *before, struct error *err);

/* Appends the file to `out`. A file above the limit is ERR_TOO_LARGE. */
bool file_read(const char *path, uint64_t limit_bytes, struct buffer *out, struct error *err);

/* All of the bytes or an error. `path` is for the message. */
bool file_read_at(int fd, const char *path, void *bytes, size_t size_bytes, uint64_t offset,
                  struct error *err);
bool file_write_all(int fd, const char *path, const void *bytes, size_t size_bytes,
                    struct error *err);

/* "PATH.RANDOM.ENDING", which no other thread, container or machine picks. The caller frees it. */
char *path_unique(const char *path, const char *ending);

/* After a crash the path holds its old content or the new one, whole. */
bool file_replace(const char *path, const void *bytes, size_t size_bytes, struct error *err);

/* Creates the folder and its missing parents. */
bool folder_create(const char *path, struct error *err);

/* Makes the folder's entries durable. */
bool folder_sync(const char *path, struct error *err);

/* Removes the folder and all below it, following no link. A missing folder is no error. */
bool folder_remove(const char *path, struct error *err);
