/* storage.c - the routes that look after the state folder. */
#include "adapters/catalog/upkeep.h"
#include "api/admin/answers.h"
#include "control/imports/uploads.h"

json_t *answer_fsck(const struct call *call, struct error *err)
{
    return upkeep_fsck(call->admin->catalog, err);
}

json_t *answer_gc(const struct call *call, struct error *err)
{
    uploads_expire(call->admin->control);
    return upkeep_gc(call->admin->catalog, err);
}

json_t *answer_backup(const struct call *call, struct error *err)
{
    const char *folder = required_text(call, "folder", err);
    if (!folder)
        return NULL;
    if (*folder != '/') {
        error_set(err, ERR_INVALID, "folder", "folder must be an absolute path, not '%s'", folder);
        return NULL;
    }
    struct error logged; /* A backup matters most when this disk takes nothing. */
    meter_flush(call->admin->meter, &logged);
    return upkeep_backup(call->admin->catalog, folder, err);
}
