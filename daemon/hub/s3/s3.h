/* s3.h - objects from S3 and servers like it. docs/hub.md lists the variables that it reads. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "hub/hub.h"

#define S3_SCHEME "s3://"

struct s3;

bool s3_is_source(const char *text);

/* For s3://BUCKET[/PREFIX]. It makes no connection yet, and belongs to one thread. Of `watch`,
 * only `cancel`, `is_urgent`, `waiting` and `progress_context` count. */
struct s3 *s3_open(const char *source, struct hub_request watch, struct error *err);

/* NULL is allowed. */
void s3_close(struct s3 *s3);

/* Called before each piece is written, with the size that the file will then have. It may fail the
 * download. */
typedef bool s3_progress(void *context, uint64_t file_bytes, struct error *err);

/* Writes the object `name` below the prefix to a new file.
 * ERR_NOT_FOUND when there is no such object or bucket; no failure leaves a file. */
bool s3_download(struct s3 *s3, const char *name, const char *path, s3_progress *progress,
                 void *context, struct error *err);

/* ERR_CONFLICT if an object has been replaced since it was downloaded. A bucket has no commits, so
 * this is how a mix of two uploads shows. */
bool s3_check_unchanged(struct s3 *s3, struct error *err);
