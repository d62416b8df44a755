#include "api/routes.h"

#include <event2/http.h>
#include <stdlib.h>
#include <string.h>

#include "api/admin/admin.h"
#include "api/admin/trainers.h"
#include "api/dialects/anthropic/anthropic.h"
#include "api/dialects/lorax/lorax.h"
#include "api/dialects/openai/openai.h"
#include "api/dialects/openai/tokenize.h"
#include "api/dialects/openai/tokens.h"
#include "api/dialects/pooling/pooling.h"
#include "api/dialects/responses/responses.h"
#include "api/dialects/responses/stored.h"
#include "api/generation/generation.h"
#include "api/metrics/metrics.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/release.h"
#include "base/text/cstring.h"

#define MODEL_PATH "/v1/models/"
#define MESSAGES_PATH "/v1/messages"

enum need {
    NEED_NOTHING,
    NEED_SERVICE, /* start-up is done; it may be draining, or have lost its worker */
    NEED_READY,
};

/* A route has one of the last four members. */
struct route {
    const char *method; /* NULL for any */
    const char *path;   /* one that ends in a slash is a prefix, unless that is all of it */
    enum right right;
    enum need need;
    error_replier *refuse;
    void (*handle)(const struct router *router, struct exchange *exchange); /* on the loop */
    json_answerer *answer;                                                  /* off it */
    const struct dialect *generate;
    trainer_route *train;
};

/* The rest of the path is the name. Clients differ in whether they encode its slashes. */
static void handle_model(const struct router *router, struct exchange *exchange)
{
    size_t length = 0;
    char *name = evhttp_uridecode(text_after(exchange->path, MODEL_PATH), false, &length);
    question_start(router->api, &router->service->inference, exchange,
                   json_pack("{s:o}", "name", json_bytes(name, length)), openai_show_model,
                   http_refuse);
    free(name);
}

static void handle_fetch_response(const struct router *router, struct exchange *exchange)
{
    stored_response_fetch(router->service->inference.responses, exchange);
}

static void handle_delete_response(const struct router *router, struct exchange *exchange)
{
    stored_response_delete(router->service->inference.responses, exchange);
}

/* The route's need has already turned away a daemon that is not ready. */
static void handle_health(const struct router *router, struct exchange *exchange)
{
    (void)router;
    exchange_reply(exchange, 200, "text/plain", &(struct buffer){0});
}

static void handle_version(const struct router *router, struct exchange *exchange)
{
    (void)router;
    exchange_reply_json(exchange, 200, json_pack("{s:s}", "version", LORAD_VERSION));
}

static void handle_metrics(const struct router *router, struct exchange *exchange)
{
    metrics_scrape(&router->service->metric_sources, exchange);
}

static void handle_admin(const struct router *router, struct exchange *exchange)
{
    admin_dispatch(router->api, &router->service->admin, exchange);
}

/* clang-format off */
static const struct route routes[] = {
    {"POST", "/v1/completions",      RIGHT_INFERENCE, NEED_READY,   http_refuse,   .generate = &openai_completions},
    {"POST", "/v1/chat/completions", RIGHT_INFERENCE, NEED_READY,   http_refuse,   .generate = &openai_chat},
    {"POST", "/v1/responses",        RIGHT_INFERENCE, NEED_READY,   http_refuse,   .generate = &openai_responses},
    {"POST", "/inference/v1/generate", RIGHT_INFERENCE, NEED_READY, http_refuse,   .generate = &openai_tokens},
    {"GET",  "/v1/models",           RIGHT_INFERENCE, NEED_SERVICE, http_refuse,   .answer = openai_list_models},
    {"GET",  MODEL_PATH,             RIGHT_INFERENCE, NEED_SERVICE, http_refuse,   .handle = handle_model},
    {"POST", "/tokenize",            RIGHT_INFERENCE, NEED_SERVICE, http_refuse,   .answer = answer_tokenize},
    {"POST", "/detokenize",          RIGHT_INFERENCE, NEED_SERVICE, http_refuse,   .answer = answer_detokenize},
    {"GET",  "/tokenizer_info",      RIGHT_INFERENCE, NEED_SERVICE, http_refuse,   .answer = answer_tokenizer_info},
    {"GET",  "/metrics",             RIGHT_NONE,      NEED_SERVICE, http_refuse,   .handle = handle_metrics},
    {"GET",  "/health",              RIGHT_NONE,      NEED_READY,   http_refuse,   .handle = handle_health},
    {"GET",  "/version",             RIGHT_NONE,      NEED_NOTHING, http_refuse,   .handle = handle_version},

    {"POST", "/classify",            RIGHT_INFERENCE, NEED_READY,   http_refuse,   .generate = &pooling_classify},
    {"POST", "/v1/embeddings",       RIGHT_INFERENCE, NEED_READY,   http_refuse,   .generate = &pooling_embeddings},
    {"POST", "/pooling",             RIGHT_INFERENCE, NEED_READY,   http_refuse,   .generate = &pooling_raw},
    {"POST", "/score",               RIGHT_INFERENCE, NEED_READY,   http_refuse,   .generate = &pooling_score},
    {"POST", "/v1/score",            RIGHT_INFERENCE, NEED_READY,   http_refuse,   .generate = &pooling_score},
    {"POST", "/rerank",              RIGHT_INFERENCE, NEED_READY,   http_refuse,   .generate = &pooling_rerank},
    {"POST", "/v1/rerank",           RIGHT_INFERENCE, NEED_READY,   http_refuse,   .generate = &pooling_rerank},
    {"POST", "/v2/rerank",           RIGHT_INFERENCE, NEED_READY,   http_refuse,   .generate = &pooling_rerank},

    {"POST",   "/v1/responses/input_tokens", RIGHT_INFERENCE, NEED_SERVICE, http_refuse, .answer = responses_count_tokens},
    {"GET",    RESPONSE_PATH,                RIGHT_INFERENCE, NEED_SERVICE, http_refuse, .handle = handle_fetch_response},
    {"DELETE", RESPONSE_PATH,                RIGHT_INFERENCE, NEED_SERVICE, http_refuse, .handle = handle_delete_response},

    {"POST", "/v1/messages",              RIGHT_INFERENCE, NEED_READY,   anthropic_refuse, .generate = &anthropic_messages},
    {"POST", "/v1/messages/count_tokens", RIGHT_INFERENCE, NEED_SERVICE, anthropic_refuse, .answer = anthropic_count_tokens},

    {"POST", "/generate",            RIGHT_INFERENCE, NEED_READY,   lorax_refuse,  .generate = &lorax_generate},
    {"POST", "/generate_stream",     RIGHT_INFERENCE, NEED_READY,   lorax_refuse,  .generate = &lorax_generate_stream},
    {"POST", "/",                    RIGHT_INFERENCE, NEED_READY,   lorax_refuse,  .generate = &lorax_invoke},
    {"POST", "/invocations",         RIGHT_INFERENCE, NEED_READY,   lorax_refuse,  .generate = &lorax_invoke},
    {"GET",  "/info",                RIGHT_INFERENCE, NEED_SERVICE, lorax_refuse,  .answer = lorax_info},
    {"GET",  "/",                    RIGHT_NONE,      NEED_READY,   lorax_refuse_unhealthy, .handle = handle_health},
    {"GET",  "/ping",                RIGHT_NONE,      NEED_READY,   lorax_refuse_unhealthy, .handle = handle_health},

    {"POST", "/v1/load_lora_adapter",            RIGHT_ADMIN, NEED_READY,   http_refuse, .train = trainer_load},
    {"POST", "/v1/unload_lora_adapter",          RIGHT_ADMIN, NEED_READY,   http_refuse, .train = trainer_unload},
    {"POST", "/load_lora_adapter",               RIGHT_ADMIN, NEED_READY,   http_refuse, .train = trainer_replace},
    {"POST", "/skyrl/v1/load_lora_adapter",      RIGHT_ADMIN, NEED_READY,   http_refuse, .train = trainer_replace},
    {"POST", "/pause",                           RIGHT_ADMIN, NEED_SERVICE, http_refuse, .train = trainer_pause},
    {"POST", "/resume",                          RIGHT_ADMIN, NEED_SERVICE, http_refuse, .train = trainer_resume},
    {"GET",  "/is_paused",                       RIGHT_ADMIN, NEED_SERVICE, http_refuse, .train = trainer_is_paused},
    {"POST", "/reset_prefix_cache",              RIGHT_ADMIN, NEED_SERVICE, http_refuse, .train = trainer_reset_prefix_cache},
    {"GET",  "/server_info",                     RIGHT_ADMIN, NEED_SERVICE, http_refuse, .train = trainer_server_info},
    {"GET",  "/get_world_size",                  RIGHT_ADMIN, NEED_SERVICE, http_refuse, .train = trainer_world_size},

    {NULL,   "/init_weight_transfer_engine",     RIGHT_ADMIN, NEED_NOTHING, http_refuse, .train = trainer_refuse_weights},
    {NULL,   "/shutdown_weight_transfer_engine", RIGHT_ADMIN, NEED_NOTHING, http_refuse, .train = trainer_refuse_weights},
    {NULL,   "/start_weight_update",             RIGHT_ADMIN, NEED_NOTHING, http_refuse, .train = trainer_refuse_weights},
    {NULL,   "/start_draft_weight_update",       RIGHT_ADMIN, NEED_NOTHING, http_refuse, .train = trainer_refuse_weights},
    {NULL,   "/update_weights",                  RIGHT_ADMIN, NEED_NOTHING, http_refuse, .train = trainer_refuse_weights},
    {NULL,   "/finish_weight_update",            RIGHT_ADMIN, NEED_NOTHING, http_refuse, .train = trainer_refuse_weights},
    {NULL,   "/update_weight_version",           RIGHT_ADMIN, NEED_NOTHING, http_refuse, .train = trainer_refuse_weights},
    {NULL,   "/weight_info",                     RIGHT_ADMIN, NEED_NOTHING, http_refuse, .train = trainer_refuse_weights},
    {NULL,   "/weight_checker",                  RIGHT_ADMIN, NEED_NOTHING, http_refuse, .train = trainer_refuse_weights},
    {NULL,   "/fetch_weights",                   RIGHT_ADMIN, NEED_NOTHING, http_refuse, .train = trainer_refuse_weights},
    {NULL,   "/init_broadcaster",                RIGHT_ADMIN, NEED_NOTHING, http_refuse, .train = trainer_refuse_weights},
    {NULL,   "/collective_rpc",                  RIGHT_ADMIN, NEED_NOTHING, http_refuse, .train = trainer_refuse_weights},
    {NULL,   "/sleep",                           RIGHT_ADMIN, NEED_NOTHING, http_refuse, .train = trainer_refuse_sleep},
    {NULL,   "/wake_up",                         RIGHT_ADMIN, NEED_NOTHING, http_refuse, .train = trainer_refuse_sleep},
    {NULL,   "/is_sleeping",                     RIGHT_ADMIN, NEED_NOTHING, http_refuse, .train = trainer_refuse_sleep},
    {NULL,   "/release_kv_cache_memory",         RIGHT_ADMIN, NEED_NOTHING, http_refuse, .train = trainer_refuse_sleep},
    {NULL,   "/art/in_flight_lora_update",       RIGHT_ADMIN, NEED_NOTHING, http_refuse, .train = trainer_refuse_in_flight},
    {NULL,   "/load_lora_adapter_from_tensors",  RIGHT_ADMIN, NEED_NOTHING, http_refuse, .train = trainer_refuse_tensors},
    {NULL,   "/skyrl/v1/generate",               RIGHT_ADMIN, NEED_NOTHING, http_refuse, .train = trainer_refuse_replay},

    {NULL,   "/admin/",              RIGHT_ADMIN,     NEED_SERVICE, http_refuse,   .handle = handle_admin},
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

static void refuse_unrouted(struct exchange *exchange)
{
    struct buffer methods = {0};
    for (size_t i = 0; i < COUNT_OF(routes); i++)
        if (matches(&routes[i], NULL, exchange->path))
            buffer_printf(&methods, "%s%s", methods.length ? "," : "", routes[i].method);
    http_refuse_unrouted(exchange, methods.data);
    buffer_free(&methods);
}

static void refuse_routed(const struct api *api, struct exchange *exchange,
                          const struct route *route, struct error *err)
{
    api_redact_error(api, exchange, err);
    route->refuse(exchange, err);
}

static bool check_need(const struct api *api, enum need need, struct error *err)
{
    if (need == NEED_NOTHING || (need == NEED_SERVICE && api->replicas))
        return true;
    return api_check_ready(api, err);
}

/* A proxy may or may not take its prefix off, so both forms of a path are served. */
static const char *without_root(const char *path, const char *root)
{
    size_t length = root ? strlen(root) - text_ends_with(root, "/") : 0;
    if (length == 0 || strncmp(path, root, length) != 0 || (path[length] && path[length] != '/'))
        return path;
    return path[length] ? path + length : "/";
}

static void drop_root_path(struct exchange *exchange, const char *root)
{
    char *path = exchange->path;
    exchange->path = xstrdup(without_root(path, root));
    free(path);
}

json_t *routes_error_json(const char *path, const struct error *err, int status, void *context)
{
    const struct router *router = context;
    path = without_root(path, router->root_path);
    bool is_anthropic =
        strcmp(path, MESSAGES_PATH) == 0 || text_starts_with(path, MESSAGES_PATH "/");
    return is_anthropic ? anthropic_error_json(err, status) : http_error_json(err, status);
}

static void follow_route(const struct router *router, const struct route *route,
                         struct exchange *exchange)
{
    const struct inference *inference = &router->service->inference;
    struct actor before = actor_set(exchange->caller.actor);
    if (route->generate)
        generation_start(router->api, inference, exchange, route->generate);
    else if (route->answer)
        question_start(router->api, inference, exchange, NULL, route->answer, route->refuse);
    else if (route->train)
        route->train(router->api, &router->service->admin, exchange);
    else
        route->handle(router, exchange);
    actor_set(before);
}

void routes_dispatch(struct exchange *exchange, void *context)
{
    const struct router *router = context;
    struct api *api = router->api;
    drop_root_path(exchange, router->root_path);
    const char *method = strcmp(exchange->method, "HEAD") == 0 ? "GET" : exchange->method;
    const struct route *route = find_route(method, exchange->path);
    struct error err;
    log_debug("%s %s id=%s", exchange->method, exchange->path, exchange->id);
    if (!route)
        refuse_unrouted(exchange);
    else if (!access_check(&api->access, exchange, route->right, &err) ||
             !check_need(api, route->need, &err))
        refuse_routed(api, exchange, route, &err);
    else
        follow_route(router, route, exchange);
}
