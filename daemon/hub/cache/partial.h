/* partial.h - the file that a download writes, until it becomes a blob.
 *
 * Lustre, GPFS and some NFS mounts grant flock to everyone, so no lock can keep two machines out of
 * one file. Each download has a file of its own, BLOB.lorad.RANDOM.incomplete, and nobody else ever
 * writes to it. One that stops in good order renames its file to BLOB.lorad.paused.incomplete,
 * which the next claims by another rename. Any other file may still have a writer, so it is copied.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

struct partial {
    const char *blob_path; /* borrowed */
    char *path;
    int fd; /* for reading and appending */
};

/* The file starts with what an earlier download got, `held_bytes` of it. After a success, end with
 * partial_close. */
bool partial_open(struct partial *partial, const char *blob_path, uint64_t limit_bytes,
                  const atomic_bool *cancel, uint64_t *held_bytes, struct error *err);

/* Makes it the blob, and removes what other downloads of that blob have left. */
bool partial_publish(const struct partial *partial, struct error *err);

/* Unless it was published or is empty, the file stays for the next download. */
void partial_close(struct partial *partial);

/* How far the furthest download of the blob has come, and how much of that needs no copy. */
uint64_t partial_furthest_bytes(const char *blob_path);
uint64_t partial_paused_bytes(const char *blob_path);
