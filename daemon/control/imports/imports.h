/* imports.h - imports as jobs, which belong to the daemon and outlive the client that asked. */
#pragma once

#include "control/state.h"

/* False unless an import with this id is under way. */
bool import_cancel(struct admin *admin, const char *id);

bool name_is_in_catalog(struct admin *admin, const char *name);

/* From a path, the hub or S3, as a job. Returns the job's result as new JSON. Unless it `replaces`,
 * a name that has a live version is ERR_CONFLICT. */
json_t *import_and_wait(struct admin *admin, const char *name, const char *source, bool replaces,
                        struct error *err);

/* With the lock held. */
void imports_cancel_all(struct admin *admin);

void imports_free(struct admin *admin);
