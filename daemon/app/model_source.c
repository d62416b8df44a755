#include "app/model_source.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/cli/progress.h"

bool model_source_locate(struct model_source source, struct hub_snapshot *out, struct error *err)
{
    *out = (struct hub_snapshot){0};
    if (access(source.text, F_OK) == 0)
        return realpath(source.text, out->folder) || fail_errno(err, "--model %s", source.text);

    struct progress progress = progress_start(source.text, PROGRESS_LOG);
    struct hub_request request = {
        .select = source.select,
        .select_context = source.select_context,
        .progress = progress_report,
        .progress_context = &progress,
        .cancel = source.cancel,
    };
    if (!hub_source_parse(source.text, true, &request.source, err))
        return fail(err, ERR_NOT_FOUND,
                    "--model %s: there is no such folder, and it is not a hub id (ORG/NAME)",
                    source.text);
    if (source.commit)
        snprintf(request.source.revision, sizeof request.source.revision, "%s", source.commit);

    struct hub_settings settings;
    bool ok =
        hub_settings_from_environment(&settings, err) && hub_fetch(&settings, &request, out, err);
    progress_finish(&progress);
    return ok;
}
