/* dispatch.c - the table of admin routes. Names travel in the query or the body, never the path. */
#include <event2/http.h>
#include <event2/keyvalq_struct.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "api/admin/answers.h"
#include "api/http/errors.h"
#include "base/memory.h"
#include "base/text/utf8.h"

#define LONGEST_TIMEOUT_S 86400

struct admin_route {
    const char *method;
    const char *path;
    enum lane lane;
    answer *answer;
    const char *keys; /* in a query, a key with '#' before it is a number or a boolean */
};

/* clang-format off */
static const struct admin_route routes[] = {
    {"GET",  "status",   LANE_QUICK, answer_status,   ""},
    {"GET",  "adapters", LANE_QUICK, answer_adapters, "glob filter sort #reverse #offset #limit locate #follow fields #bare"},
    {"GET",  "adapter",  LANE_SLOW,  answer_adapter,  "name"},
    {"GET",  "requests", LANE_QUICK, answer_requests, "#limit"},
    {"GET",  "events",   LANE_QUICK, answer_events,   "#after #limit name"},
    {"GET",  "swaps",    LANE_QUICK, answer_swaps,    "#window_s #slices name"},
    {"GET",  "memory",   LANE_QUICK, answer_memory,   "#window_s #step_s"},
    {"GET",  "trends",   LANE_QUICK, answer_trends,   "#window_s"},
    {"GET",  "why",      LANE_QUICK, answer_why,      "subject"},
    {"GET",  "export",   LANE_SLOW,  answer_export,   ""},

    {"POST", "uploads",         LANE_QUICK, answer_start_upload,   "files source"},
    {"PUT",  "upload",          LANE_SLOW,  answer_upload_piece,   "id file #offset"},
    {"POST", "uploads/discard", LANE_SLOW,  answer_discard_upload, "id"},
    {"POST", "imports",         LANE_QUICK, answer_start_import,
     "name upload hub path merge promote dry_run ignore_keys version digest expected_version "
     "force repeat defaults restricted keep files_digest labels multi_label"},
    {"GET",  "imports",         LANE_QUICK, answer_imports,        "#ended"},
    {"GET",  "import",          LANE_SLOW,  answer_import,         "id #wait_s"},

    {"POST", "promote",  LANE_SLOW, answer_promote,  "name share guard unless_ended force previous keep expected_version timeout_s"},
    {"POST", "rollback", LANE_SLOW, answer_rollback, "name force expected_version timeout_s"},
    {"POST", "remove",   LANE_SLOW, answer_remove,   "name expected_version timeout_s"},
    {"POST", "disable",  LANE_SLOW, answer_disable,  "name expected_version"},
    {"POST", "enable",   LANE_SLOW, answer_enable,   "name expected_version"},
    {"POST", "rebase",   LANE_SLOW, answer_rebase,   "glob timeout_s"},
    {"GET",  "retention", LANE_SLOW, answer_retention,     ""},
    {"POST", "retention", LANE_SLOW, answer_set_retention, "rules prune dry_run timeout_s"},

    {"POST", "preload",  LANE_SLOW,  answer_preload,      "names timeout_s"},
    {"POST", "evict",    LANE_SLOW,  answer_evict,        "names to timeout_s"},
    {"POST", "pin",      LANE_SLOW,  answer_pin,          "names timeout_s"},
    {"POST", "unpin",    LANE_SLOW,  answer_unpin,        "names timeout_s"},
    {"GET",  "fraction", LANE_QUICK, answer_fraction,     "#value"},
    {"POST", "fraction", LANE_SLOW,  answer_set_fraction, "value timeout_s"},
    {"POST", "cancel",   LANE_QUICK, answer_cancel,       "id"},

    {"GET",  "keys",        LANE_QUICK, answer_keys,       ""},
    {"POST", "keys",        LANE_SLOW,  answer_add_key,    "name adapters max_concurrent tokens_per_minute digest"},
    {"POST", "keys/change", LANE_SLOW,  answer_change_key, "name adapters max_concurrent tokens_per_minute"},
    {"POST", "keys/remove", LANE_SLOW,  answer_remove_key, "name digest"},
    {"GET",  "usage",       LANE_SLOW,  answer_usage,      "by #since_ms #until_ms key"},

    {"POST", "score",       LANE_SCORE, answer_score, "name rows generate max_tokens dry_run timeout_s"},
    {"POST", "evaluations", LANE_SLOW,  answer_keep_evaluation,
     "name data file rows loss accuracy exact_match valid_json"},

    {"POST", "verify", LANE_SLOW, answer_verify, "name prompts timeout_s"},
    {"POST", "fsck",   LANE_SLOW, answer_fsck,   ""},
    {"POST", "gc",     LANE_SLOW, answer_gc,     ""},
    {"POST", "backup", LANE_SLOW, answer_backup, "folder"},
};
/* clang-format on */

static const struct admin_route *find_route(const char *method, const char *path)
{
    for (size_t i = 0; i < COUNT_OF(routes); i++)
        if (strcmp(routes[i].path, path) == 0 && (!method || strcmp(routes[i].method, method) == 0))
            return &routes[i];
    return NULL;
}

/* ---- Arguments */

/* An unknown key is refused, so that a mistyped `expected_version` is not taken for a check that
 * passed. */
static bool check_key(const struct admin_route *route, const char *key, bool *is_text,
                      struct error *err)
{
    for (const char *word = route->keys; *word; word += strspn(word, " ")) {
        *is_text = *word != '#';
        word += !*is_text;
        size_t length = strcspn(word, " ");
        if (length == strlen(key) && memcmp(word, key, length) == 0)
            return true;
        word += length;
    }
    return fail_field(err, key, "/admin/%s has no argument '%.80s'", route->path, key);
}

static bool add_parameter(const struct admin_route *route, const char *key, const char *text,
                          json_t *arguments, struct error *err)
{
    bool is_text = true;
    if (!check_key(route, key, &is_text, err))
        return false;
    if (!utf8_is_valid(text, strlen(text)))
        return fail_field(err, key, "%s must be UTF-8", key);
    /* What does not parse stays text, which the answer then refuses in its own words. */
    json_t *value = is_text ? NULL : json_parse(text, strlen(text), key, err);
    json_put(arguments, key, value ? value : json_text(text));
    return true;
}

static bool read_query(const struct admin_route *route, const char *query, json_t *arguments,
                       struct error *err)
{
    struct evkeyvalq parameters;
    if (strstr(query, "%00") || evhttp_parse_query_str(query, &parameters) != 0)
        return fail(err, ERR_INVALID,
                    "the query must be KEY=VALUE pairs joined by '&', with no NUL");
    bool ok = true;
    const struct evkeyval *parameter;
    TAILQ_FOREACH (parameter, &parameters, next)
        ok = ok && add_parameter(route, parameter->key, parameter->value, arguments, err);
    evhttp_clear_headers(&parameters);
    return ok;
}

static bool read_body(const struct admin_route *route, const struct exchange *exchange,
                      json_t *arguments, struct error *err)
{
    if (*exchange->query)
        return fail(err, ERR_INVALID, "a POST takes its arguments as a JSON body, not as a query");
    if (exchange->body.length == 0)
        return true;
    json_t *body = api_parse_body(exchange, err);
    if (!body)
        return false;
    json_object_update_new(arguments, body);
    bool is_text;
    for (void *at = json_object_iter(arguments); at; at = json_object_iter_next(arguments, at))
        if (!check_key(route, json_object_iter_key(at), &is_text, err))
            return false;
    return true;
}

static bool read_arguments(const struct admin_route *route, const struct exchange *exchange,
                           struct call *call, struct error *err)
{
    double timeout_s = DEFAULT_TIMEOUT_US / 1e6;
    bool ok = strcmp(route->method, "POST") == 0
                  ? read_body(route, exchange, call->arguments, err)
                  : read_query(route, exchange->query, call->arguments, err);
    ok = ok &&
         json_read_number(call->arguments, "timeout_s", 0.001, LONGEST_TIMEOUT_S, &timeout_s, err);
    call->timeout_us = (int64_t)(timeout_s * 1e6);
    return ok;
}

static const struct admin_route *route_of(const struct exchange *exchange)
{
    return find_route(strcmp(exchange->method, "HEAD") == 0 ? "GET" : exchange->method,
                      exchange->path + strlen("/admin/"));
}

answer *admin_read_call(const struct exchange *exchange, struct call *call, struct error *err)
{
    const struct admin_route *route = route_of(exchange);
    if (!route)
        error_set(err, ERR_NOT_FOUND, "", "there is no route %s", exchange->path);
    return route && read_arguments(route, exchange, call, err) ? route->answer : NULL;
}

/* ---- Answering */

struct admin_task {
    const struct admin *admin;
    struct exchange *exchange;
    struct buffer reply; /* empty after a failure */
    struct error error;
};

static void run_answer(void *context)
{
    struct admin_task *task = context;
    struct call call = {.admin = task->admin,

                        .arguments = json_object(),
                        .body = &task->exchange->body,
                        .reply = &task->reply};
    json_t *reply = NULL;
    answer *respond = NULL;
    if (control_check_running(task->admin->control, &task->error))
        respond = admin_read_call(task->exchange, &call, &task->error);
    if (respond)
        reply = respond(&call, &task->error);
    if (reply && task->reply.length == 0)
        json_append(&task->reply, reply);
    json_decref(reply);
    json_decref(call.arguments);
}

static void send_reply(void *context)
{
    struct admin_task *task = context;
    if (task->reply.length == 0)
        http_refuse(task->exchange, &task->error);
    else
        exchange_reply(task->exchange, 200, "application/json", &task->reply);
    buffer_free(&task->reply);
    free(task);
}

void admin_dispatch(struct api *api, const struct admin *admin, struct exchange *exchange)
{
    const struct admin_route *route = route_of(exchange);
    if (!route) {
        route = find_route(NULL, exchange->path + strlen("/admin/"));
        http_refuse_unrouted(exchange, route ? route->method : NULL);
        return;
    }
    struct admin_task *task = xmalloc(sizeof *task);
    *task = (struct admin_task){.admin = admin, .exchange = exchange};
    api_run_on(api, control_lane(admin->control, route->lane), run_answer, send_reply, task);
}
