#include "api/routes.h"

#include <event2/http.h>
#include <stdlib.h>
#include <string.h>

#include "api/access/discretion.h"
#include "api/admin/admin.h"
#include "api/dialects/lorax/lorax.h"
#include "api/dialects/openai/openai.h"
#include "api/dialects/openai/tokenize.h"
#include "api/generation/generation.h"
#include "api/metrics/metrics.h"
#include "api/status.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/text/cstring.h"

#define MODEL_PATH "/v1/models/"

enum need {
    NEED_NOTHING,
    NEED_SERVICE, /* start-up is done; it may be draining, or have lost its worker */
    NEED_READY,
};

/* A route has one of the last three members. */
struct route {
    const char *method; /* NULL for any */
    const char *path;   /* one that ends in a slash is a prefix, unless that is all of it */
    enum right right;
    enum need need;
    error_replier *refuse;
    void (*handle)(struct api *api, struct exchange *exchange); /* on the loop */
    json_answerer *answer;                                      /* off it */
    const struct dialect *generate;
};

/* The rest of the path is the name. Clients differ in whether they encode its slashes. */
static void handle_model(struct api *api, struct exchange *exchange)
{
    size_t length = 0;
    char *name = evhttp_uridecode(text_after(exchange->path, MODEL_PATH), false, &length);
    api_answer(api, exchange, json_pack("{s:o}", "name", json_bytes(name, length)),
               openai_show_model, openai_refuse);
    free(name);
}

/* clang-format off */
static const struct route routes[] = {
    {"POST", "/v1/completions",      RIGHT_INFERENCE, NEED_READY,   openai_refuse, .generate = &openai_completions},
    {"POST", "/v1/chat/completions", RIGHT_INFERENCE, NEED_READY,   openai_refuse, .generate = &openai_chat},
    {"GET",  "/v1/models",           RIGHT_INFERENCE, NEED_SERVICE, openai_refuse, .answer = openai_list_models},
    {"GET",  MODEL_PATH,             RIGHT_INFERENCE, NEED_SERVICE, openai_refuse, .handle = handle_model},
    {"POST", "/tokenize",            RIGHT_INFERENCE, NEED_SERVICE, openai_refuse, .answer = answer_tokenize},
    {"POST", "/detokenize",          RIGHT_INFERENCE, NEED_SERVICE, openai_refuse, .answer = answer_detokenize},
    {"GET",  "/tokenizer_info",      RIGHT_INFERENCE, NEED_SERVICE, openai_refuse, .answer = answer_tokenizer_info},
    {"GET",  "/metrics",             RIGHT_NONE,      NEED_SERVICE, openai_refuse, .handle = handle_metrics},
    {"GET",  "/health",              RIGHT_NONE,      NEED_READY,   openai_refuse, .handle = handle_health},
    {"GET",  "/version",             RIGHT_NONE,      NEED_NOTHING, openai_refuse, .handle = handle_version},

    {"POST", "/generate",            RIGHT_INFERENCE, NEED_READY,   lorax_refuse,  .generate = &lorax_generate},
    {"POST", "/generate_stream",     RIGHT_INFERENCE, NEED_READY,   lorax_refuse,  .generate = &lorax_generate_stream},
    {"POST", "/",                    RIGHT_INFERENCE, NEED_READY,   lorax_refuse,  .generate = &lorax_invoke},
    {"POST", "/invocations",         RIGHT_INFERENCE, NEED_READY,   lorax_refuse,  .generate = &lorax_invoke},
    {"GET",  "/info",                RIGHT_INFERENCE, NEED_SERVICE, lorax_refuse,  .answer = lorax_info},
    {"GET",  "/",                    RIGHT_NONE,      NEED_READY,   lorax_refuse_unhealthy, .handle = handle_health},
    {"GET",  "/ping",                RIGHT_NONE,      NEED_READY,   lorax_refuse_unhealthy, .handle = handle_health},

    {"POST", "/v1/load_lora_adapter",   RIGHT_ADMIN,  NEED_READY,   openai_refuse, .handle = handle_load_adapter},
    {"POST", "/v1/unload_lora_adapter", RIGHT_ADMIN,  NEED_READY,   openai_refuse, .handle = handle_unload_adapter},
    {NULL,   "/admin/",              RIGHT_ADMIN,     NEED_SERVICE, openai_refuse, .handle = admin_dispatch},
};
/* clang-format on */

static bool matches(const struct route *route, const char *method, const char *path)
{
    bool is_prefix = text_ends_with(route->path + 1, "/");
    return (is_prefix ? text_starts_with(path, route->path) : strcmp(route->path, path) == 0) &&
           (!route->method || !method || strcmp(route->method, method) == 0);
}

static const struct route *find_route(const char *method, const char *path)
{
    for (size_t i = 0; i < COUNT_OF(routes); i++)
        if (matches(&routes[i], method, path))
            return &routes[i];
    return NULL;
}

void routes_refuse(struct exchange *exchange, const char *allowed_method)
{
    struct error err;
    if (allowed_method) {
        error_set(&err, ERR_INVALID, "", "%s takes %s, not %s", exchange->path, allowed_method,
                  exchange->method);
        exchange_add_header(exchange, "Allow", allowed_method);
    } else {
        error_set(&err, ERR_NOT_FOUND, "", "there is no route %s", exchange->path);
    }
    int status = allowed_method ? 405 : 404;
    exchange_reply_json(exchange, status, openai_error(&err, status));
}

static void refuse_unrouted(struct exchange *exchange)
{
    const struct route *other = find_route(NULL, exchange->path);
    routes_refuse(exchange, other ? other->method : NULL);
}

static void refuse_routed(const struct api *api, struct exchange *exchange,
                          const struct route *route, struct error *err)
{
    error_veil(api, exchange, err);
    route->refuse(exchange, err);
}

static bool check_need(const struct api *api, enum need need, struct error *err)
{
    if (need == NEED_NOTHING || (need == NEED_SERVICE && api->service && api->service->replicas))
        return true;
    return api_check_ready(api, err);
}

/* A proxy may or may not take its prefix off, so both forms of a path are served. */
static void drop_root_path(struct exchange *exchange, const char *root)
{
    size_t length = root ? strlen(root) - text_ends_with(root, "/") : 0;
    char *path = exchange->path;
    if (length == 0 || strncmp(path, root, length) != 0 || (path[length] && path[length] != '/'))
        return;
    exchange->path = xstrdup(path[length] ? path + length : "/");
    free(path);
}

void routes_dispatch(struct exchange *exchange, void *context)
{
    struct api *api = context;
    drop_root_path(exchange, api->root_path);
    const char *method = strcmp(exchange->method, "HEAD") == 0 ? "GET" : exchange->method;
    const struct route *route = find_route(method, exchange->path);
    struct error err;
    log_debug("%s %s id=%s", exchange->method, exchange->path, exchange->id);
    if (!route)
        refuse_unrouted(exchange);
    else if (!access_check(&api->access, exchange, route->right, &err) ||
             !check_need(api, route->need, &err))
        refuse_routed(api, exchange, route, &err);
    else if (route->generate)
        generation_start(api, exchange, route->generate);
    else if (route->answer)
        api_answer(api, exchange, NULL, route->answer, route->refuse);
    else
        route->handle(api, exchange);
}
