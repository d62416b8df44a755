#include "tui/load/report.h"

#include <math.h>

#include "base/memory.h"
#include "base/text/cstring.h"
#include "base/text/duration.h"
#include "tui/cli/grid.h"
#include "tui/cli/output.h"
#include "tui/client/reply.h"

static double per_second(const struct measurements *measurements, int64_t count)
{
    return round((double)count * 1e9 / fmax((double)measurements->elapsed_us, 1)) / 1000;
}

static json_t *values_of(json_t *object)
{
    json_t *values = json_array(), *value;
    const char *key;
    json_object_foreach (object, key, value)
        json_array_append(values, value);
    return values;
}

json_t *load_report(const struct measurements *run, json_t *swaps)
{
    /* clang-format off */
    return json_pack("{s:f, s:b, s:{s:I, s:I, s:I, s:I, s:I}, s:{s:I, s:I}, s:{s:f, s:f, s:f},"
                     " s:o, s:o, s:o, s:o, s:o?, s:o, s:O}",
        "elapsed_ms", (double)run->elapsed_us / 1000,
        "interrupted", run->interrupted,
        "requests",
            "sent", (json_int_t)run->sent,
            "completed", (json_int_t)run->completed,
            "failed", (json_int_t)run->failed,
            "unfinished", (json_int_t)(run->sent - run->completed - run->failed),
            "most_in_flight", (json_int_t)run->most_in_flight,
        "tokens",
            "prompt", (json_int_t)run->prompt_tokens,
            "output", (json_int_t)run->output_tokens,
        "per_second",
            "requests", per_second(run, run->completed),
            "prompt_tokens", per_second(run, run->prompt_tokens),
            "output_tokens", per_second(run, run->output_tokens),
        "first_token", latencies_json(&run->first_token),
        "per_token", latencies_json(&run->per_token),
        "token_gap", latencies_json(&run->token_gap),
        "whole_request", latencies_json(&run->whole_request),
        "swaps", swaps,
        "errors", values_of(run->errors),
        "models", run->completed_by_name);
    /* clang-format on */
}

static void print_totals(const json_t *report)
{
    const json_t *requests = json_object_get(report, "requests");
    const json_t *rates = json_object_get(report, "per_second");
    size_t models = json_object_size(json_object_get(report, "models"));
    print_line(
        "Requests    %lld completed in %s on %zu model%s, %lld failed, at most %lld in flight",
        integer_at(requests, "completed"),
        duration_text((int64_t)(number_at(report, "elapsed_ms") * 1000)).text, models,
        plural(models), integer_at(requests, "failed"), integer_at(requests, "most_in_flight"));
    if (true_at(report, "interrupted"))
        print_line("            interrupted, with %lld unfinished",
                   integer_at(requests, "unfinished"));
    print_line("Throughput  %.1f output tokens/s, %.1f prompt tokens/s, %.2f requests/s",
               number_at(rates, "output_tokens"), number_at(rates, "prompt_tokens"),
               number_at(rates, "requests"));
}

static void add_row(struct grid *grid, const char *label, const json_t *latencies)
{
    static const char *const keys[] = {"mean_ms", "p50_ms", "p90_ms", "p99_ms", "max_ms"};
    grid_add(grid, "%s", label);
    grid_count(grid, latencies, "count");
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        grid_duration(grid, latencies, keys[i]);
}

static void print_latencies(const json_t *report)
{
    const json_t *swaps = json_object_get(report, "swaps");
    struct grid grid = grid_start("|>COUNT|>MEAN|>P50|>P90|>P99|>MAX");
    add_row(&grid, "time to first token", json_object_get(report, "first_token"));
    add_row(&grid, "time per token", json_object_get(report, "per_token"));
    add_row(&grid, "gap between tokens", json_object_get(report, "token_gap"));
    add_row(&grid, "whole request", json_object_get(report, "whole_request"));
    add_row(&grid, "swap, disk to host", json_object_get(swaps, "disk_to_host"));
    add_row(&grid, "swap, host to device", json_object_get(swaps, "host_to_device"));
    putchar('\n');
    grid_finish(&grid);
}

static void print_errors(const json_t *errors)
{
    if (json_array_size(errors) == 0)
        return;
    struct grid grid = grid_start(">FAILED|>STATUS|FIRST MESSAGE");
    const json_t *error;
    size_t i;
    json_array_foreach (errors, i, error) {
        grid_count(&grid, error, "count");
        grid_count(&grid, error, "status");
        grid_text(&grid, error, "message");
    }
    putchar('\n');
    grid_finish(&grid);
}

void print_load_report(const json_t *report)
{
    print_totals(report);
    print_latencies(report);
    print_errors(json_object_get(report, "errors"));
}
