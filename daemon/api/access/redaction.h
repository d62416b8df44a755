/* redaction.h - what a caller who is no administrator may read of a failure.
 *
 * When the daemon's own disk, network or device fails, the message has paths, hosts and the names
 * of whoever else has the same content. Such a caller gets the status and a plain sentence, and the
 * operator finds the whole in the log.
 */
#pragma once

#include "api/http/caller.h"
#include "base/error.h"

/* Rewrites the message for the caller, if the failure is of that kind. `is_serving` is false while
 * the daemon starts or stops, which anyone may be told. */
void error_redact(const struct caller *caller, bool is_serving, struct error *err);

/* For a failure to read the files of `adapter`, whatever its code. */
void error_redact_load(const struct caller *caller, const char *adapter, struct error *err);
