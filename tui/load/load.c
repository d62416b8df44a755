/* load.c - `loractl load`: sends a workload, and reports it with the swaps that the daemon made. */
#include <inttypes.h>

#include "base/memory.h"
#include "base/os/clock.h"
#include "tui/client/reply.h"
#include "tui/commands/runners.h"
#include "tui/load/report.h"

/* A daemon that hangs must not hold the report back for long. */
#define SWAPS_TIMEOUT_MS 10000

/* The daemon counts a window back from when it gets the question, which is a little later. */
#define WINDOW_MARGIN_S 0.25

static bool check_context(const struct workload *workload, const json_t *status, struct error *err)
{
    uint32_t longest = workload->prompt_tokens.longest + workload->output_tokens.longest;
    return longest <= integer_at(status, "max_model_len") ||
           fail(err, ERR_INVALID,
                "a request of %u tokens does not fit the context of %lld; lower --prompt-tokens or "
                "--output-tokens",
                longest, integer_at(status, "max_model_len"));
}

static json_int_t swap_count(const json_t *status, const char *stage)
{
    return integer_at(json_object_get(json_object_get(status, "swaps"), stage), "count");
}

/* The counters give an exact count, and the history gives the times. */
static json_t *stage_json(const char *stage, const json_t *before, const json_t *after,
                          const json_t *history)
{
    static const char *const times[] = {"p50_ms", "p99_ms", "max_ms"};
    bool restarted = integer_at(before, "started_ms") != integer_at(after, "started_ms");
    json_int_t count = swap_count(after, stage) - (restarted ? 0 : swap_count(before, stage));
    json_t *summary = json_pack("{s:I}", "count", count);
    for (size_t i = 0; i < COUNT_OF(times); i++) {
        json_t *time = json_object_get(json_object_get(history, stage), times[i]);
        json_object_set(summary, times[i], count && time ? time : json_null());
    }
    return summary;
}

static json_t *swaps_since(struct client *client, const json_t *before, int64_t started_us,
                           struct error *err)
{
    static const char *const stages[] = {"disk_to_host", "host_to_device"};
    client_set_timeout(client, SWAPS_TIMEOUT_MS);
    json_t *after = client_get(client, "/admin/status", NULL, err);
    if (!after)
        return NULL;
    double window_s = (double)(clock_now_us() - started_us) / 1e6 + WINDOW_MARGIN_S;
    json_t *history =
        client_get(client, "/admin/swaps", json_pack("{s:f}", "window_s", window_s), err);
    json_t *swaps = history ? json_object() : NULL;
    for (size_t i = 0; swaps && i < COUNT_OF(stages); i++)
        json_object_set_new(swaps, stages[i], stage_json(stages[i], before, after, history));
    json_decref(history);
    json_decref(after);
    return swaps;
}

/* Whatever goes wrong, what was measured is printed. */
static bool measure(const struct invocation *invocation, const struct workload *workload,
                    const json_t *status, struct error *err)
{
    int64_t started_us = clock_now_us();
    struct measurements *run = traffic_run(invocation->client, workload, catch_interrupt());
    json_t *swaps = swaps_since(invocation->client, status, started_us, err);
    bool ok = swaps != NULL;
    if (ok && run->failed > 0)
        ok = fail(err, ERR_INTERNAL, "%" PRId64 " of %" PRId64 " requests failed", run->failed,
                  run->sent);
    present(invocation, load_report(run, swaps), print_load_report);
    fflush(stdout);
    measurements_free(run);
    return ok;
}

bool run_load(struct invocation *invocation, struct error *err)
{
    struct workload workload;
    if (!workload_read(invocation, &workload, err))
        return false;
    json_t *status = client_get(invocation->client, "/admin/status", NULL, err);
    bool ok = status && check_context(&workload, status, err) &&
              workload_find_names(&workload, invocation, err) &&
              measure(invocation, &workload, status, err);
    json_decref(status);
    workload_free(&workload);
    return ok;
}
