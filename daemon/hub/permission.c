/* permission.c - asks the hub whether a token may read a source. */
#include <stdlib.h>

#include "base/files/file.h"
#include "base/memory.h"
#include "hub/http/client.h"
#include "hub/http/url.h"

/* A file rather than the listing, because anyone may list a gated repository. */
static bool read_file(struct hub_client *client, const char *name, struct error *err)
{
    const struct hub_source *source = &client->request->source;
    char *path = path_join(source->subfolder, name);
    char *revision = url_escape(source->revision, false), *escaped = url_escape(path, true);
    char *url = xasprintf("%s/%s/resolve/%s/%s", client->settings->endpoint, source->repository,
                          revision, escaped);
    json_t *content = hub_client_get_json(client, url, NULL, err);
    bool ok = content != NULL;
    json_decref(content);
    free(url);
    free(escaped);
    free(revision);
    free(path);
    return ok;
}

bool hub_check_readable(const char *source, const char *json_file, const char *token,
                        struct error *err)
{
    struct hub_settings settings;
    struct hub_request request = {.token = token};
    if (!hub_source_parse(source, false, &request.source, err) ||
        !hub_settings_from_environment(&settings, err))
        return false;
    if (settings.offline)
        return fail(err, ERR_UNAVAILABLE, "HF_HUB_OFFLINE is set, so no token can be checked");
    *settings.token = '\0';
    settings.retries = 1;
    struct hub_client client;
    bool ok =
        hub_client_open(&client, &settings, &request, err) && read_file(&client, json_file, err);
    hub_client_close(&client);
    return ok;
}
