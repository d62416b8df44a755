#include "api/access/redaction.h"

/* NULL for a kind of failure whose messages speak only of the request. */
static const char *plain_cause(enum error_code code, bool is_serving)
{
    switch (code) {
    case ERR_IO:
    case ERR_CORRUPT:
    case ERR_DISK_FULL:
        return "the server could not read or write an adapter's files";
    case ERR_MEMORY:
        return "the server is short of memory";
    case ERR_NETWORK:
    case ERR_TIMEOUT:
        return "the adapter's source could not be reached in time";
    case ERR_DEVICE:
        return "the server's worker failed under this request";
    case ERR_UNAVAILABLE:
        return is_serving ? "the server has no worker" : NULL;
    default:
        return NULL;
    }
}

void error_redact(const struct caller *caller, bool is_serving, struct error *err)
{
    const char *cause = plain_cause(err->code, is_serving);
    if (cause && !caller->is_admin)
        error_set(err, err->code, err->field, "%s; its log has the cause", cause);
}

void error_redact_load(const struct caller *caller, const char *adapter, struct error *err)
{
    if (!caller || !caller->is_admin)
        error_set(err, err->code, "model", "%s could not be loaded; the server's log has the cause",
                  adapter);
}
