#include "control/reports/why.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/os/clock.h"
#include "base/size.h"
#include "base/text/duration.h"
#include "control/reports/problem.h"
#include "control/reports/traffic.h"
#include "control/state.h"
#include "control/tiers/placement.h"

#define SHOWN_EVENTS 6

static json_t *explanation(const char *kind, const char *subject)
{
    return json_pack("{s:s, s:o, s:[]}", "kind", kind, "subject", json_text(subject), "lines");
}

__attribute__((format(printf, 2, 3))) static void say(json_t *reply, const char *format, ...)
{
    char line[1024];
    va_list values;
    va_start(values, format);
    vsnprintf(line, sizeof line, format, values);
    va_end(values);
    json_array_append_new(json_object_get(reply, "lines"), json_text(line));
}

/* ---- An adapter */

static void say_where(const struct control *control, const struct adapter_row *row,
                      const struct placement *placement, json_t *reply)
{
    const uint64_t *in = placement->replicas;
    const char *any = control->tiers.layout->replica_count > 1
                          ? "a replica"
                          : control->tiers.layout->replicas->name;
    uint64_t arriving = in[RESIDENT_READING] | in[RESIDENT_COPYING];
    uint64_t expecting = arriving | in[RESIDENT_WANTED];
    struct replica_names holders = replica_names(&control->tiers, placement_holders(placement));
    struct size_text size = size_text(row->content->size_bytes);
    struct memory_status memory = replicas_largest_pool(control->tiers.replicas);
    if (row->needs_rebase)
        say(reply, "It was checked against another base model; `loractl rebase` checks it again.");
    else if (expecting && !(expecting & ~replicas_down(control->tiers.replicas)))
        say(reply, "Waiting for the worker of %s. %s",
            replica_names(&control->tiers, expecting).text, wait_remedy(WAIT_WORKER_RESTART));
    else if (placement_is(placement, STATE_LOADING) && placement->progress >= 0)
        say(reply, "Reading from disk: %.0f%% of %s.", 100 * placement->progress, size.text);
    else if (placement_is(placement, STATE_LOADING))
        say(reply, "Copying %s from the host cache to %s.", size.text,
            replica_names(&control->tiers, arriving).text);
    else if (placement_is(placement, STATE_WAITING))
        say(reply, "Waiting for %s of room on %s. %s", size.text,
            replica_names(&control->tiers, in[RESIDENT_WANTED]).text,
            wait_remedy(WAIT_ADAPTER_CEILING));
    else if (placement_is(placement, STATE_EVICTING))
        say(reply, "On %s, and leaving once its running requests end.", holders.text);
    else if (placement->tier == TIER_DEVICE)
        say(reply, "On %s%s, taking %s. Its requests wait for no load.", holders.text,
            placement_is(placement, STATE_PINNED) ? " and pinned" : "", size.text);
    else if (!version_has_room(&control->tiers, row->content, &memory))
        say(reply, "%s.", placement->tier == TIER_HOST ? "In the host cache" : "On disk");
    else if (placement->tier == TIER_HOST)
        say(reply, "In the host cache. Its next request waits while %s is copied to %s.", size.text,
            any);
    else if (placement_is(placement, STATE_FAILED))
        say(reply, "On disk, and its last load failed. Adding it again repairs damaged files.");
    else
        say(reply, "On disk. Its next request waits while %s is read and copied to %s.", size.text,
            any);
    if (placement->tier == TIER_DEVICE && expecting)
        say(reply, "It is already on %s.", holders.text);
}

static void say_obstacles(const struct control *control, const struct adapter_row *row,
                          json_t *reply)
{
    struct memory_status memory = replicas_largest_pool(control->tiers.replicas);
    if (row->disabled)
        say(reply, "It is disabled; `loractl enable` serves it again.");
    if (!row->live)
        say(reply, "No version is live; `loractl promote` chooses one.");
    if (row->content->size_bytes > memory.ceiling_bytes)
        say(reply, "It is larger than the adapter ceiling of %s, so its requests are refused.",
            size_text(memory.ceiling_bytes).text);
    else if (!version_has_room(&control->tiers, row->content, &memory))
        say(reply, "Pins take %s of the adapter ceiling of %s, so its requests are refused. %s",
            size_text(memory.pinned_bytes).text, size_text(memory.ceiling_bytes).text,
            wait_remedy(WAIT_ADAPTER_CEILING));
}

static void say_canary(const struct adapter_row *row, json_t *reply)
{
    if (row->canary && row->number == row->live)
        say(reply, "%g%% of the name's requests go to the canary, %s@%u, which this leaves out.",
            100 * row->canary_share, row->name, row->canary);
    else if (row->number == row->canary)
        say(reply, "It is the canary, with %g%% of the name's requests.", 100 * row->canary_share);
}

static void say_times(const struct control *control, const struct adapter_row *row, json_t *reply)
{
    int64_t read_us = history_last_swap_us(control->tiers.history, row->content, SWAP_DISK_TO_HOST);
    int64_t copy_us =
        history_last_swap_us(control->tiers.history, row->content, SWAP_HOST_TO_DEVICE);
    json_put(reply, "last_swap",
             json_pack("{s:o, s:o}", "disk_to_host_ms", json_milliseconds(read_us),
                       "host_to_device_ms", json_milliseconds(copy_us)));
    if (read_us >= 0 && copy_us >= 0)
        say(reply, "Its last swaps took %s from disk to host and %s from host to device.",
            duration_text(read_us).text, duration_text(copy_us).text);
    struct usage usage = history_usage(control->tiers.history, row->name, row->number);
    uint64_t timed = usage.requests - usage.errors;
    if (timed)
        say(reply,
            "Requests: %" PRIu64 ", the last %s ago; on average %s to the first token, %s in all.",
            usage.requests, duration_text((clock_wall_ms() - usage.last_used_ms) * 1000).text,
            duration_text((int64_t)(usage.first_token_us / timed)).text,
            duration_text((int64_t)(usage.duration_us / timed)).text);
}

/* Loads and evictions are the events that are recorded by content. */
static void say_last_move(const struct control *control, const struct adapter_row *row,
                          json_t *reply)
{
    struct error ignored;
    struct event_filter filter = {.digest = &row->content->digest, .limit = 1};
    json_t *events = history_events(control->tiers.history, filter, &ignored);
    const json_t *last = json_array_get(events, 0);
    int64_t time_ms = json_integer_value(json_object_get(last, "time_ms"));
    if (last)
        say(reply, "%s (%s ago).", json_string_value(json_object_get(last, "message")),
            duration_text((clock_wall_ms() - time_ms) * 1000).text);
    json_decref(events);
}

static json_t *explain_version(const struct control *control, const struct adapter_row *row,
                               struct error *err)
{
    struct event_filter filter = {
        .name = row->name, .digest = &row->content->digest, .limit = SHOWN_EVENTS};
    json_t *events = history_events(control->tiers.history, filter, err);
    if (!events)
        return NULL;
    struct survey survey = survey_take(&control->tiers);
    struct placement placement = survey_place(&survey, row);
    survey_free(&survey);

    char *label = xasprintf("%s@%u", row->name, row->number);
    json_t *reply = explanation("adapter", label);
    free(label);
    json_put(reply, "tier", json_string(tier_names[placement.tier]));
    json_put(reply, "replicas", replica_names_json(&control->tiers, placement_holders(&placement)));
    json_put(reply, "state", placement_state_json(&placement));
    say_obstacles(control, row, reply);
    say_where(control, row, &placement, reply);
    if (placement.running || placement.waiting)
        say(reply, "Requests now: %u running, %u waiting.", placement.running, placement.waiting);
    say_last_move(control, row, reply);
    say_times(control, row, reply);
    say_canary(row, reply);
    json_put(reply, "events", events);
    return reply;
}

static json_t *explain_adapter(const struct control *control, const char *text, struct error *err)
{
    struct selection selection = {0};
    if (strchr(text, '@') && !catalog_find(control->catalog, text, &selection, err))
        return NULL;
    struct adapter_list versions;
    json_t *reply = NULL;
    if (catalog_versions(control->catalog, selection.count ? selection.terms->name : text,
                         &versions, err)) {
        const struct adapter_row *row = adapter_list_find(
            &versions, selection.count ? selection.terms->number : versions.rows->live);
        reply = explain_version(control, row ? row : &versions.rows[versions.count - 1], err);
    }
    adapter_list_free(&versions);
    selection_free(&selection);
    return reply;
}

/* ---- A request */

static json_t *explain_live(const struct control *control, const struct request_status *request)
{
    json_t *reply = explanation("request", request->id);
    json_put(reply, "state", json_string(request_state_name(request->state)));
    json_put(reply, "cause", json_text(request->cause ? wait_cause_name(request->cause) : NULL));
    say(reply, "For %s, it arrived %s ago.", request->term_count ? request->name : "the base model",
        duration_text(request->age_us).text);
    const char *replica = control->tiers.layout->replicas[request->replica].name;
    json_put(reply, "replica", json_string(replica));
    if (control->tiers.layout->replica_count > 1)
        say(reply, "It is on %s.", replica);
    if (request->cause)
        say(reply, "It is waiting for: %s.", wait_cause_name(request->cause));
    if (request->state == REQUEST_PREFILL)
        say(reply, "Its prompt is being read: %u of %u tokens.", request->computed_tokens,
            request->prompt_tokens);
    if (request->state == REQUEST_DECODE)
        say(reply, "It is generating; tokens so far: %u.", request->generated_tokens);
    if (request->preemptions)
        say(reply, "Times put back in the queue for want of KV pages: %u.", request->preemptions);
    if (wait_remedy(request->cause))
        say(reply, "%s", wait_remedy(request->cause));
    return reply;
}

static json_t *explain_finished(const struct finished_request *request)
{
    const struct request_times *times = &request->times;
    json_t *reply = explanation("request", request->id);
    json_put(reply, "state", json_string("finished"));
    json_put_count(reply, "status", request->status);
    json_put(reply, "adapter", json_text(*request->adapter ? request->adapter : NULL));
    json_put(reply, "queue_ms", json_milliseconds(times->queue_us));
    json_put(reply, "load_ms", json_milliseconds(times->load_us));
    json_put(reply, "prefill_ms", json_milliseconds(times->prefill_us));
    json_put(reply, "decode_ms", json_milliseconds(times->decode_us));
    json_put(reply, "total_ms", json_milliseconds(request->total_us));

    say(reply, "It ended %s ago with status %d, after %s.",
        duration_text(clock_now_us() - request->ended_us).text, request->status,
        duration_text(request->total_us).text);
    if (*request->error)
        say(reply, "The error: %s", request->error);
    if (!request->usage.prompt_tokens)
        return reply;
    say(reply, "For %s: %" PRIu64 " prompt tokens (%" PRIu64 " cached) and %" PRIu64 " generated.",
        *request->adapter ? request->adapter : "the base model", request->usage.prompt_tokens,
        request->usage.cached_tokens, request->usage.generated_tokens);
    say(reply, "Queue %s, adapter load %s, prefill %s, decode %s.",
        duration_text(times->queue_us).text, duration_text(times->load_us).text,
        duration_text(times->prefill_us).text, duration_text(times->decode_us).text);
    return reply;
}

/* NULL when no request has the id. */
static json_t *explain_request(struct control *control, const char *id)
{
    size_t count;
    struct request_status *requests = replicas_list_requests(control->tiers.replicas, &count);
    json_t *reply = NULL;
    for (size_t i = 0; !reply && i < count; i++)
        if (strcmp(requests[i].id, id) == 0)
            reply = explain_live(control, &requests[i]);
    free(requests);
    struct finished_request finished;
    if (!reply && traffic_find(control->traffic, id, &finished))
        reply = explain_finished(&finished);
    return reply;
}

/* ---- The daemon */

static json_t *explain_daemon(struct control *control)
{
    struct engine_status status;
    replicas_status(control->tiers.replicas, &status);
    json_t *reply = explanation("daemon", NULL);
    json_t *problem = worst_problem(control, &status);
    if (json_is_null(problem))
        say(reply, "Nothing is wrong. Requests: %u running, %u waiting.", status.running,
            status.waiting);
    else
        say(reply, "Problem: %s.", json_string_value(json_object_get(problem, "summary")));
    if (json_field(problem, "advice"))
        say(reply, "%s", json_string_value(json_field(problem, "advice")));
    json_put(reply, "problem", problem);
    return reply;
}

json_t *why_explain(struct control *control, const char *subject, struct error *err)
{
    if (!subject)
        return explain_daemon(control);
    json_t *reply = explain_adapter(control, subject, err);
    if (reply || err->code != ERR_NOT_FOUND)
        return reply;
    reply = explain_request(control, subject);
    if (!reply)
        error_prefix(err, "no recent request has this id");
    return reply;
}
