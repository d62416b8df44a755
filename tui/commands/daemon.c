/* daemon.c - status, requests, cancel, why and events: what the daemon is doing and has done. */
#include <string.h>
#include <time.h>

#include "base/os/clock.h"
#include "base/size.h"
#include "base/text/cstring.h"
#include "base/text/duration.h"
#include "tui/cli/grid.h"
#include "tui/cli/output.h"
#include "tui/client/reply.h"
#include "tui/commands/runners.h"

#define FOLLOW_POLL_US 200000
#define FOLLOW_BATCH 1000
#define DEVICE_COLUMNS \
    "DEVICE|STATE|?>WEIGHTS|?>WORKSPACE|?>POOL|>ADAPTERS|>KV|?>CACHED|>FREE|>CEILING"

static struct duration_text duration_at(const json_t *object, const char *key)
{
    return duration_text((int64_t)(number_at(object, key) * 1000));
}

/* ---- Status */

static void add_latency(struct grid *grid, const char *label, const json_t *latency)
{
    grid_add(grid, "%s", label);
    if (integer_at(latency, "count"))
        grid_add(grid, "%lld, p50 %s, p99 %s", integer_at(latency, "count"),
                 duration_at(latency, "p50_ms").text, duration_at(latency, "p99_ms").text);
    else
        grid_add(grid, "none");
}

static void add_no_role(struct grid *grid, const json_t *status)
{
    const json_t *devices = json_field(status, "devices");
    long long on_host = integer_at(json_field(status, "host_cache"), "no_role"), on_devices = 0;
    for (size_t i = 0; i < json_array_size(devices); i++)
        on_devices += integer_at(json_array_get(devices, i), "no_role");
    if (!on_devices && !on_host)
        return;
    grid_add(grid, "No role");
    grid_add(grid, "%s on devices, %s in the host cache; these leave first",
             size_text(on_devices).text, size_text(on_host).text);
}

static void add_store(struct grid *grid, const json_t *store)
{
    if (!store)
        return;
    long long limit = integer_at(store, "limit");
    grid_add(grid, "Store");
    grid_add(grid, "%s%s%s; %s free on its disk", size_text(integer_at(store, "used")).text,
             limit ? " of " : "", limit ? size_text(limit).text : "",
             size_text(integer_at(store, "disk_free")).text);
}

static void print_summary(const json_t *status)
{
    const json_t *requests = json_object_get(status, "requests"),
                 *swaps = json_object_get(status, "swaps");
    const json_t *host = json_object_get(status, "host_cache"), *wait;
    int64_t up_us = (integer_at(status, "time_ms") - integer_at(status, "started_ms")) * 1000;
    struct grid grid = grid_start("|");
    grid_add(&grid, "Model");
    grid_add(&grid, "%s, up to %lld tokens", text_at(status, "model"),
             integer_at(status, "max_model_len"));
    grid_add(&grid, "Daemon");
    grid_add(&grid, "lorad %s, up %s", text_at(status, "version"), duration_text(up_us).text);
    long long replicas = integer_at(status, "replicas"), shards = integer_at(status, "shards");
    if (replicas * shards > 1) {
        grid_add(&grid, "Layout");
        grid_add(&grid, "%lld replica%s of %lld shard%s", replicas, plural(replicas), shards,
                 plural(shards));
    }
    grid_add(&grid, "Adapters");
    grid_add(&grid, "%lld in the catalog; memory fraction %g", integer_at(status, "adapters"),
             number_at(status, "adapter_memory_fraction"));
    const json_t *device = json_array_get(json_field(status, "devices"), 0);
    if (strcmp(text_at(device, "kv_cache_dtype"), "fp8") == 0) {
        grid_add(&grid, "KV cache");
        grid_add(&grid, "in fp8");
    }
    grid_add(&grid, "Host cache");
    grid_add(&grid, "%s of %s", size_text(integer_at(host, "used")).text,
             size_text(integer_at(host, "size")).text);
    add_no_role(&grid, status);
    add_store(&grid, json_field(status, "store"));
    grid_add(&grid, "Requests");
    grid_add(&grid, "%lld running, %lld waiting", integer_at(requests, "running"),
             integer_at(requests, "waiting"));
    size_t i;
    json_array_foreach (json_object_get(status, "waits"), i, wait) {
        grid_add(&grid, "%s", "");
        grid_add(&grid, "%lld for %s, the oldest %s", integer_at(wait, "count"),
                 text_at(wait, "cause"), duration_at(wait, "oldest_ms").text);
    }
    add_latency(&grid, "Swaps", swaps);
    add_latency(&grid, "  disk to host", json_object_get(swaps, "disk_to_host"));
    add_latency(&grid, "  host to device", json_object_get(swaps, "host_to_device"));
    grid_finish(&grid);
}

/* With one group these would only repeat the device's figures. */
static void print_cache_groups(const json_t *devices)
{
    if (json_array_size(json_field(json_array_get(devices, 0), "cache_groups")) < 2)
        return;
    putchar('\n');
    struct grid grid = grid_start("DEVICE|CACHE GROUP|>KV|>CACHED");
    size_t i, j;
    const json_t *device, *group;
    json_array_foreach (devices, i, device)
        json_array_foreach (json_field(device, "cache_groups"), j, group) {
            grid_text(&grid, device, "name");
            grid_text(&grid, group, "group");
            grid_size(&grid, group, "kv");
            grid_size(&grid, group, "cached");
        }
    grid_finish(&grid);
}

static void print_status(const json_t *status)
{
    static const char *const uses[] = {"weights", "workspace", "pool", "adapters",
                                       "kv",      "cached",    "free"};
    print_summary(status);
    putchar('\n');
    bool several = integer_at(status, "replicas") > 1;
    struct grid grid = grid_start(several ? DEVICE_COLUMNS "|>RUN|>WAIT" : DEVICE_COLUMNS);
    size_t i;
    const json_t *device;
    json_array_foreach (json_object_get(status, "devices"), i, device) {
        grid_text(&grid, device, "name");
        grid_text(&grid, device, "state");
        for (size_t use = 0; use < sizeof uses / sizeof *uses; use++)
            grid_size(&grid, json_object_get(device, "memory"), uses[use]);
        grid_size(&grid, device, "adapter_ceiling");
        if (several) {
            grid_count(&grid, json_object_get(device, "requests"), "running");
            grid_count(&grid, json_object_get(device, "requests"), "waiting");
        }
    }
    grid_finish(&grid);
    print_cache_groups(json_field(status, "devices"));
    const json_t *problem = json_field(status, "problem");
    if (problem) {
        putchar('\n');
        print_line("Problem: %s. %s", text_at(problem, "summary"), text_at(problem, "advice"));
    }
}

bool run_status(struct invocation *invocation, struct error *err)
{
    return present(invocation, client_get(invocation->client, "/admin/status", NULL, err),
                   print_status);
}

/* ---- Requests */

static bool are_spread(const json_t *requests)
{
    const char *first = text_at(json_array_get(requests, 0), "replica");
    for (size_t i = 1; i < json_array_size(requests); i++)
        if (strcmp(text_at(json_array_get(requests, i), "replica"), first) != 0)
            return true;
    return false;
}

static void print_requests(const json_t *requests)
{
    bool spread = are_spread(requests);
    struct grid grid = grid_start(spread ? "ID|REPLICA|ADAPTER|>AGE|?>PROMPT|?>TOKENS|STATE"
                                         : "ID|ADAPTER|>AGE|?>PROMPT|?>TOKENS|STATE");
    size_t i;
    const json_t *request;
    json_array_foreach (requests, i, request) {
        grid_text(&grid, request, "id");
        if (spread)
            grid_text(&grid, request, "replica");
        grid_add(&grid, "%s",
                 json_field(request, "adapter") ? text_at(request, "adapter") : "(base)");
        grid_duration(&grid, request, "age_ms");
        grid_count(&grid, request, "prompt_tokens");
        grid_count(&grid, request, "generated_tokens");
        if (text_is(request, "state", "waiting") && json_field(request, "cause"))
            grid_add(&grid, "waiting: %s", text_at(request, "cause"));
        else
            grid_text(&grid, request, "state");
    }
    grid_finish(&grid);
}

bool run_requests(struct invocation *invocation, struct error *err)
{
    json_t *reply = client_get(invocation->client, "/admin/requests",
                               arguments_of(invocation, NULL, NULL), err);
    return present_member(invocation, reply, "requests", print_requests);
}

static void print_cancelled(const json_t *reply)
{
    print_line("Cancelled the %s %s", text_at(reply, "cancelled"), text_at(reply, "id"));
}

bool run_cancel(struct invocation *invocation, struct error *err)
{
    json_t *body = arguments_of(invocation, "id", operand(invocation, 0));
    return present(invocation, client_post(invocation->client, "/admin/cancel", body, err),
                   print_cancelled);
}

/* ---- Events */

/* Not a table, so that the lines of a followed log line up with those before them. */
static void print_events(const json_t *events)
{
    size_t i;
    const json_t *event;
    json_array_foreach (events, i, event) {
        time_t seconds = integer_at(event, "time_ms") / 1000;
        struct tm local = {0};
        localtime_r(&seconds, &local);
        char when[32];
        strftime(when, sizeof when, "%F %T", &local);
        const char *subject = text_at(event, "subject"), *message = text_at(event, "message");
        /* An event without a digest already names its subject in its message. */
        bool named = json_field(event, "digest");
        const char *actor = text_at(event, "actor");
        print_line("%s  %-7s  %s%s%s%s%s%s", when, text_at(event, "kind"), named ? subject : "",
                   named ? ": " : "", message, *actor ? " (by " : "", actor, *actor ? ")" : "");
    }
}

static bool follow_events(const struct invocation *invocation, json_t *query, struct error *err)
{
    for (json_t *reply;
         (reply = client_get(invocation->client, "/admin/events", json_incref(query), err));) {
        const json_t *events = json_object_get(reply, "events");
        size_t count = json_array_size(events);
        for (size_t i = 0; invocation->options[OPTION_JSON] && i < count; i++)
            print_json(json_array_get(events, i), false);
        if (!invocation->options[OPTION_JSON])
            print_events(events);
        json_object_set(query, "after", json_object_get(reply, "cursor"));
        json_object_set_new(query, "limit", json_integer(FOLLOW_BATCH));
        json_decref(reply);
        if (fflush(stdout) != 0)
            return fail_errno(err, "write the output");
        if (count < FOLLOW_BATCH)
            clock_sleep_us(FOLLOW_POLL_US);
    }
    return err->code == ERR_CANCELLED;
}

bool run_events(struct invocation *invocation, struct error *err)
{
    json_t *query = arguments_of(invocation, "name", operand(invocation, 0));
    if (!invocation->options[OPTION_FOLLOW])
        return present_member(invocation,
                              client_get(invocation->client, "/admin/events", query, err), "events",
                              print_events);
    client_set_cancel(invocation->client, catch_interrupt());
    bool ok = follow_events(invocation, query, err);
    json_decref(query);
    return ok;
}

/* ---- Why */

static void print_explanation(const json_t *reply)
{
    const json_t *events = json_object_get(reply, "events"), *line;
    const char *indent = json_field(reply, "subject") ? "  " : "";
    if (*indent)
        print_line("%s", text_at(reply, "subject"));
    size_t i;
    json_array_foreach (json_object_get(reply, "lines"), i, line)
        print_line("%s%s", indent, json_string_value(line));
    if (json_array_size(events) > 1) {
        putchar('\n');
        print_events(events);
    }
}

bool run_why(struct invocation *invocation, struct error *err)
{
    json_t *query = arguments_of(invocation, "subject", operand(invocation, 0));
    return present(invocation, client_get(invocation->client, "/admin/why", query, err),
                   print_explanation);
}
