#include "tui/load/workload.h"

#include <ctype.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/memory.h"
#include "base/os/clock.h"
#include "tui/client/reply.h"

#define MOST_TOKENS (1U << 24)

/* Prompts are token ids, which need no tokenizer. Every vocabulary has this many. */
#define PROMPT_VOCABULARY 256

/* ---- Options */

static const struct number_rule {
    enum option option;
    bool whole;
    double lowest, highest;
} number_rules[] = {
    {OPTION_CONCURRENCY, true, 1, MOST_IN_FLIGHT},
    {OPTION_RATE, false, 0.001, 1e6},
    {OPTION_REQUESTS, true, 1, 1e12},
    {OPTION_DURATION, false, 0, 1e9},
    {OPTION_ZIPF_EXPONENT, false, 0, 10},
    {OPTION_SEED, true, 0, UINT32_MAX},
};

static double number_or(json_t *const *options, enum option option, double fallback)
{
    return options[option] ? json_number_value(options[option]) : fallback;
}

static bool check_numbers(json_t *const *options, struct error *err)
{
    for (size_t i = 0; i < COUNT_OF(number_rules); i++) {
        const struct number_rule *rule = &number_rules[i];
        double value = number_or(options, rule->option, rule->lowest);
        if (value < rule->lowest || value > rule->highest || (rule->whole && value != floor(value)))
            return fail(err, ERR_INVALID, "--%s takes a %snumber from %.15g to %.15g, not %.15g",
                        option_rows[rule->option].name, rule->whole ? "whole " : "", rule->lowest,
                        rule->highest, value);
    }
    if (options[OPTION_RATE] && options[OPTION_CONCURRENCY])
        return fail(err, ERR_INVALID, "give --rate or --concurrency, not both");
    return true;
}

static bool read_lengths(json_t *const *options, enum option option, struct length_range *range,
                         struct error *err)
{
    const char *text = json_string_value(options[option]);
    if (!text)
        return true;
    char *end;
    unsigned long long shortest = strtoull(text, &end, 10), longest = shortest;
    if (*end == '-' && isdigit((unsigned char)end[1]))
        longest = strtoull(end + 1, &end, 10);
    if (*end || shortest < 1 || shortest > longest || longest > MOST_TOKENS)
        return fail(err, ERR_INVALID,
                    "--%s takes a length such as 128 or a range such as 16-512, not '%s'",
                    option_rows[option].name, text);
    *range = (struct length_range){shortest, longest};
    return true;
}

static bool read_popularity(json_t *const *options, double *exponent, struct error *err)
{
    const char *law = json_string_value(options[OPTION_POPULARITY]);
    *exponent = 0;
    if (!law || strcmp(law, "zipf") == 0)
        *exponent = number_or(options, OPTION_ZIPF_EXPONENT, 1);
    else if (strcmp(law, "uniform") != 0)
        return fail(err, ERR_INVALID, "--popularity is zipf or uniform, not '%s'", law);
    else if (options[OPTION_ZIPF_EXPONENT])
        return fail(err, ERR_INVALID, "--zipf-exponent needs --popularity zipf");
    return true;
}

bool workload_read(struct invocation *invocation, struct workload *out, struct error *err)
{
    json_t *const *options = invocation->options;
    *out = (struct workload){.prompt_tokens = {128, 128}, .output_tokens = {64, 64}};
    if (!check_numbers(options, err) || !read_popularity(options, &out->exponent, err) ||
        !read_lengths(options, OPTION_PROMPT_TOKENS, &out->prompt_tokens, err) ||
        !read_lengths(options, OPTION_OUTPUT_TOKENS, &out->output_tokens, err)) {
        invocation->misused = true;
        return false;
    }
    double requests = number_or(options, OPTION_REQUESTS, 0);
    double duration_s = number_or(options, OPTION_DURATION, requests > 0 ? 0 : 30);
    out->requests = requests > 0 ? (uint64_t)requests : UINT64_MAX;
    out->duration_us = duration_s > 0 ? (int64_t)ceil(duration_s * 1e6) : INT64_MAX;
    out->rate = number_or(options, OPTION_RATE, 0);
    out->concurrency = (uint32_t)number_or(options, OPTION_CONCURRENCY, out->rate > 0 ? 0 : 8);
    out->seed = (uint64_t)number_or(options, OPTION_SEED, 0);
    snprintf(out->run_id, sizeof out->run_id, "load-%" PRId64 "-%d", clock_wall_ms(), getpid());
    return true;
}

/* ---- Names. `models` has the base first, and `chosen` is a set in the order of insertion. */

static bool choose_matches(const json_t *models, const char *glob, json_t *chosen)
{
    bool matched = false;
    const json_t *model;
    size_t i;
    json_array_foreach (models, i, model) {
        const char *name = text_at(model, "id");
        bool is_adapter = json_is_string(json_object_get(model, "parent"));
        if (strcmp(glob, name) == 0 ||
            (is_adapter && generates_text(model) && fnmatch(glob, name, 0) == 0)) {
            json_object_set_new(chosen, name, json_true());
            matched = true;
        }
    }
    return matched;
}

static bool choose(const json_t *models, const struct invocation *invocation, json_t *chosen,
                   struct error *err)
{
    for (size_t i = 0; i < invocation->operand_count; i++)
        if (!choose_matches(models, operand(invocation, i), chosen))
            return fail(err, ERR_NOT_FOUND,
                        "no adapter that can be served matches '%s'; `loractl ls` lists them",
                        operand(invocation, i));
    if (invocation->operand_count == 0)
        choose_matches(models, "*", chosen);
    if (invocation->options[OPTION_BASE] || json_object_size(chosen) == 0)
        json_object_set_new(chosen, text_at(json_array_get(models, 0), "id"), json_true());
    return true;
}

static void rank_names(struct workload *workload, json_t *chosen)
{
    workload->names = json_array();
    workload->cumulative = xcalloc(json_object_size(chosen), sizeof *workload->cumulative);
    double sum = 0;
    const char *name;
    json_t *unused;
    json_object_foreach (chosen, name, unused) {
        size_t rank = json_array_size(workload->names);
        json_array_append_new(workload->names, json_string(name));
        sum += pow((double)rank + 1, -workload->exponent);
        workload->cumulative[rank] = sum;
    }
}

bool workload_find_names(struct workload *workload, const struct invocation *invocation,
                         struct error *err)
{
    json_t *reply = client_get(invocation->client, "/v1/models", NULL, err);
    json_t *chosen = json_object();
    bool ok = reply && choose(json_object_get(reply, "data"), invocation, chosen, err);
    if (ok)
        rank_names(workload, chosen);
    json_decref(chosen);
    json_decref(reply);
    return ok;
}

void workload_free(struct workload *workload)
{
    json_decref(workload->names);
    free(workload->cumulative);
}

/* ---- Requests */

enum draw {
    DRAW_NAME,
    DRAW_PAUSE,
    DRAW_PROMPT_LENGTH,
    DRAW_OUTPUT_LENGTH,
    DRAW_TOKENS, /* and one more for each position */
};

static uint64_t draw_bits(const struct workload *workload, uint64_t request, uint64_t draw)
{
    uint64_t counters[] = {request, draw};
    return XXH3_64bits_withSeed(counters, sizeof counters, workload->seed);
}

/* In [0, 1). */
static double draw_share(const struct workload *workload, uint64_t request, enum draw draw)
{
    return (double)(draw_bits(workload, request, draw) >> 11) * 0x1p-53;
}

static uint32_t length_within(struct length_range range, uint64_t bits)
{
    return range.shortest + bits % (range.longest - range.shortest + 1);
}

size_t workload_name(const struct workload *workload, uint64_t request)
{
    size_t low = 0, high = json_array_size(workload->names) - 1;
    double point = draw_share(workload, request, DRAW_NAME) * workload->cumulative[high];
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (point < workload->cumulative[middle])
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

/* The pauses are exponentially distributed, so requests arrive as a Poisson process. */
int64_t workload_pause_us(const struct workload *workload, uint64_t request)
{
    return llround(-log1p(-draw_share(workload, request, DRAW_PAUSE)) / workload->rate * 1e6);
}

/* Random tokens make the prompts distinct. The salt keeps the prefix cache out of the figures even
 * when a seed is used again. */
void workload_body(const struct workload *workload, uint64_t request, struct buffer *out)
{
    uint32_t prompt_tokens =
        length_within(workload->prompt_tokens, draw_bits(workload, request, DRAW_PROMPT_LENGTH));
    uint32_t output_tokens =
        length_within(workload->output_tokens, draw_bits(workload, request, DRAW_OUTPUT_LENGTH));
    buffer_append_text(out, "{\"model\":");
    json_append(out, json_array_get(workload->names, workload_name(workload, request)));
    buffer_printf(out,
                  ",\"max_tokens\":%u,\"ignore_eos\":true,\"temperature\":0,\"stream\":true,"
                  "\"stream_options\":{\"include_usage\":true},\"cache_salt\":\"%s-%" PRIu64 "\","
                  "\"prompt\":[",
                  output_tokens, workload->run_id, request);
    for (uint32_t i = 0; i < prompt_tokens; i++)
        buffer_printf(out, "%s%" PRIu64, i ? "," : "",
                      draw_bits(workload, request, DRAW_TOKENS + i) % PROMPT_VOCABULARY);
    buffer_append_text(out, "]}");
}
