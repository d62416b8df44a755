/* merging.h - from the terms of a merge to staged files, which are then imported like an upload. */
#pragma once

#include "control/imports/uploads.h"
#include "model/config/sampling_defaults.h"

/* Each term is NAME:WEIGHT, for the live version, or NAME@V:WEIGHT. Returns the new source. */
char *merge_source(struct catalog *catalog, const json_t *terms, struct error *err);

/* Blocks. `defaults` gets those that the mix has in a request. */
struct upload *merge_stage(struct catalog *catalog, struct store *store, const char *source,
                           struct sampling_defaults *defaults, struct error *err);
