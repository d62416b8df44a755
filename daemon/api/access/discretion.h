/* discretion.h - what a caller who is no administrator may read of a failure.
 *
 * When the daemon's own disk, network or device fails, the message has paths, hosts and the names
 * of whoever else has the same content. Such a caller gets the status and a plain sentence, and the
 * operator finds the whole in the log.
 */
#pragma once

#include "api/api.h"

/* Rewrites the message for the exchange's caller, if the failure is of that kind. */
void error_veil(const struct api *api, const struct exchange *exchange, struct error *err);

/* For a failure to read the files of `adapter`, whatever its code. */
void error_veil_load(const struct caller *caller, const char *adapter, struct error *err);
