/* state.c - what every stage of an import uses. */
#include "adapters/import/state.h"

#include "adapters/catalog/state.h"

bool import_advance(const struct import *import, enum import_stage stage, uint64_t done_bytes,
                    uint64_t total_bytes, struct error *err)
{
    const struct import_request *request = import->request;
    if (request->progress)
        request->progress(request->progress_context, stage, done_bytes, total_bytes);
    return !request->cancel || !*request->cancel ||
           fail(err, ERR_CANCELLED, "the import was cancelled; nothing was changed");
}

char *import_new_folder(const struct import *import, struct error *err)
{
    return import->in_memory ? store_memory_folder(err)
                             : store_staging_folder(import->catalog->contents.store, err);
}
