/* model_source.h - from --model to a folder on this machine. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

#include "base/error.h"
#include "hub/hub.h"

struct model_source {
    const char *text;          /* a path, or ORG/NAME[@REVISION]; an existing path wins */
    hub_selector *select;      /* the files that are needed */
    void *select_context;      /* may be NULL */
    const char *commit;        /* in place of the revision; may be NULL */
    const atomic_bool *cancel; /* may be NULL */
};

/* Downloads with progress if need be. A local model has an empty commit. */
bool model_source_locate(struct model_source source, struct hub_snapshot *out, struct error *err);
