#include "api/http/errors.h"

#include "base/memory.h"

json_t *http_error_json(const struct error *err, int status)
{
    static const struct {
        int status;
        const char *type;
    } types[] = {
        {401, "AuthenticationError"},     {403, "PermissionDeniedError"}, {404, "NotFoundError"},
        {409, "ConflictError"},           {429, "RateLimitError"},        {499, "CancelledError"},
        {503, "ServiceUnavailableError"},
    };
    const char *type = status < 500 ? "BadRequestError" : "InternalServerError";
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (types[i].status == status)
            type = types[i].type;
    return json_pack("{s:{s:o, s:s, s:o, s:i}}", "error", "message", json_text(err->message),
                     "type", type, "param", json_text(*err->field ? err->field : NULL), "code",
                     status);
}

void http_refuse(struct exchange *exchange, const struct error *err)
{
    int status = http_status_of(err->code);
    if (status == 409) /* openai-python would try again at once, to no purpose */
        exchange_add_header(exchange, "X-Should-Retry", "false");
    exchange_refuse(exchange, status, http_error_json(err, status));
}

void http_refuse_unrouted(struct exchange *exchange, const char *allowed_methods)
{
    struct error err;
    if (allowed_methods) {
        error_set(&err, ERR_INVALID, "", "%s takes %s, not %s", exchange->path, allowed_methods,
                  exchange->method);
        exchange_add_header(exchange, "Allow", allowed_methods);
    } else {
        error_set(&err, ERR_NOT_FOUND, "", "there is no route %s", exchange->path);
    }
    int status = allowed_methods ? 405 : 404;
    exchange_reply_json(exchange, status,
                        http_error_for(exchange->http, exchange->path, &err, status));
}
