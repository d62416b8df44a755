/* vllm_series.c - the series that gateways, autoscalers and dashboards made for vLLM read. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api/metrics/counts.h"
#include "base/memory.h"
#include "base/os/clock.h"

static void model_family(struct scrape *scrape, const char *name, const char *type,
                         const char *help)
{
    expose_family(&scrape->out, name, type, help);
    expose_label(&scrape->out, "engine", "0");
    expose_label(&scrape->out, "model_name", scrape->sources->base->served_name);
}

static void add_count_label(struct exposition *out, const char *name, uint64_t count)
{
    char text[24];
    snprintf(text, sizeof text, "%" PRIu64, count);
    expose_label(out, name, text);
}

static void expose_totals(struct scrape *scrape)
{
    const struct engine_status *status = &scrape->status;
    const struct memory_status *memory = &status->memory;
    const struct engine_totals *totals = &status->totals;

    /* Idle adapters and cached prefixes give way to KV, so only pinned bytes are out of its reach.
     */
    double usage =
        (double)memory->kv_bytes / (double)MAX(memory->pool_bytes - memory->pinned_bytes, 1);
    const struct {
        const char *name, *type;
        double value;
        const char *help;
    } series[] = {
        {"vllm:num_requests_running", "gauge", status->running, "Sequences that are running."},
        {"vllm:num_requests_waiting", "gauge", status->waiting, "Sequences that wait."},
        {"vllm:kv_cache_usage_perc", "gauge", usage, "KV in use, from 0 to 1."},
        {"vllm:gpu_cache_usage_perc", "gauge", usage, "The former name of kv_cache_usage_perc."},
        {"vllm:prompt_tokens_total", "counter", (double)totals->prompt_tokens, "Prompt tokens."},
        {"vllm:generation_tokens_total", "counter", (double)totals->generated_tokens,
         "Generated tokens."},
        {"vllm:num_preemptions_total", "counter", (double)totals->preemptions,
         "Sequences put back in the queue."},
        {"vllm:prefix_cache_queries_total", "counter", (double)totals->prompt_tokens,
         "Tokens looked for in the prefix cache."},
        {"vllm:prefix_cache_hits_total", "counter", (double)totals->cached_tokens,
         "Tokens found there."},
        {"vllm:prompt_tokens_cached_total", "counter", (double)totals->cached_tokens,
         "Prompt tokens that were not computed."},
        {"vllm:spec_decode_num_draft_tokens_total", "counter", (double)totals->drafted_tokens,
         "Tokens guessed ahead."},
        {"vllm:spec_decode_num_accepted_tokens_total", "counter", (double)totals->accepted_tokens,
         "Guesses that were right."},
    };
    for (size_t i = 0; i < COUNT_OF(series); i++) {
        model_family(scrape, series[i].name, series[i].type, series[i].help);
        expose_sample(&scrape->out, "", series[i].value);
    }

    uint32_t deferred =
        status->waits[WAIT_DISK_TO_HOST].count + status->waits[WAIT_HOST_TO_DEVICE].count +
        status->waits[WAIT_ADAPTER_CEILING].count + status->waits[WAIT_WORKER_RESTART].count;
    deferred = MIN(deferred, status->waiting);
    model_family(scrape, "vllm:num_requests_waiting_by_reason", "gauge",
                 "Sequences that wait, by why.");
    expose_labelled(&scrape->out, "reason", "capacity", status->waiting - deferred);
    expose_labelled(&scrape->out, "reason", "deferred", deferred);

    model_family(scrape, "vllm:prompt_tokens_by_source_total", "counter",
                 "Prompt tokens, by origin.");
    expose_labelled(&scrape->out, "source", "local_compute",
                    (double)(totals->prompt_tokens - totals->cached_tokens));
    expose_labelled(&scrape->out, "source", "local_cache_hit", (double)totals->cached_tokens);

    model_family(scrape, "vllm:engine_sleep_state", "gauge", "lorad is always awake.");
    expose_labelled(&scrape->out, "sleep_state", "awake", 1);

    const struct metrics *metrics = scrape->metrics;
    model_family(scrape, "vllm:request_success_total", "counter", "Choices, by how they ended.");
    expose_labelled(&scrape->out, "finished_reason", "stop", (double)metrics->stopped);
    expose_labelled(&scrape->out, "finished_reason", "length", (double)metrics->cut_off);
    expose_labelled(&scrape->out, "finished_reason", "abort", (double)metrics->aborted);

    const struct page_layout *layout = &scrape->sources->base->page;
    expose_family(&scrape->out, "vllm:cache_config_info", "gauge", "The pool, as labels.");
    add_count_label(&scrape->out, "block_size", layout->tokens);
    uint64_t pages = memory->pool_bytes / page_group_bytes(*layout);
    add_count_label(&scrape->out, "num_gpu_blocks", pages);
    add_count_label(&scrape->out, "kv_cache_size_tokens", pages * layout->tokens);
    expose_sample(&scrape->out, "", 1);
}

static void expose_histograms(struct scrape *scrape)
{
    static const struct {
        const char *name;
        enum measure measure;
        const char *help;
    } series[] = {
        {"vllm:time_to_first_token_seconds", MEASURE_FIRST_TOKEN, "From arrival to a token."},
        {"vllm:inter_token_latency_seconds", MEASURE_TOKEN_GAP, "From one token to the next."},
        {"vllm:time_per_output_token_seconds", MEASURE_TOKEN_GAP,
         "The former name of inter_token_latency_seconds."},
        {"vllm:e2e_request_latency_seconds", MEASURE_TOTAL, "From arrival to the end."},
        {"vllm:request_queue_time_seconds", MEASURE_WAIT, "Before a request first ran."},
        {"vllm:request_prefill_time_seconds", MEASURE_PREFILL, "From then to its first token."},
        {"vllm:request_decode_time_seconds", MEASURE_DECODE, "From its first token to its last."},
        {"vllm:request_inference_time_seconds", MEASURE_INFERENCE, "Prefill and decode."},
        {"vllm:request_prompt_tokens", MEASURE_PROMPT_TOKENS, "A choice's prompt tokens."},
        {"vllm:request_generation_tokens", MEASURE_OUTPUT_TOKENS, "A choice's generated tokens."},
        {"vllm:request_time_per_output_token_seconds", MEASURE_MEAN_TOKEN_GAP,
         "A choice's mean time from one token to the next."},
        {"vllm:request_prefill_kv_computed_tokens", MEASURE_COMPUTED_TOKENS,
         "A choice's prompt tokens that were not cached."},
        {"vllm:request_params_max_tokens", MEASURE_MAX_TOKENS, "A choice's limit on its output."},
        {"vllm:request_num_preemptions", MEASURE_PREEMPTIONS, "How often a choice was preempted."},
        {"vllm:request_params_n", MEASURE_SAMPLES, "A prompt's choices."},
        {"vllm:request_max_num_generation_tokens", MEASURE_LONGEST_OUTPUT,
         "The longest of a prompt's choices."},
    };
    for (size_t i = 0; i < COUNT_OF(series); i++) {
        enum measure measure = series[i].measure;
        model_family(scrape, series[i].name, "histogram", series[i].help);
        expose_histogram(&scrape->out, &scrape->metrics->histograms[measure],
                         measure_buckets[measure]);
    }
}

/* ---- Where adapters are, for gateways that route by it */

static int busiest_first(const void *left, const void *right)
{
    const struct resident_status *a = left, *b = right;
    return (a->idle_us > b->idle_us) - (a->idle_us < b->idle_us);
}

static int by_name(const void *left, const void *right)
{
    const struct resident_status *a = left, *b = right;
    return strcmp(a->name, b->name);
}

/* Returns how many it listed. The list has no escape, so a name with a comma is left out. */
static size_t add_names_label(struct scrape *scrape, const char *label, size_t candidates,
                              bool on_device)
{
    struct buffer list = {0};
    size_t listed = 0;
    const char *last = "";
    for (size_t i = 0; i < candidates; i++) {
        const struct resident_status *resident = &scrape->residents[i];
        if (resident_is_on_device(resident) != on_device || strchr(resident->name, ',') ||
            strcmp(resident->name, last) == 0 ||
            !catalog_is_listed(scrape->sources->catalog, resident->name) ||
            !catalog_name_matches(scrape->visible, resident->name))
            continue;
        buffer_printf(&list, "%s%s", listed++ ? "," : "", resident->name);
        last = resident->name;
    }
    expose_label(&scrape->out, label, buffer_text(&list));
    buffer_free(&list);
    return listed;
}

/* How many more adapters of the residents' mean size fit without an eviction. */
static uint64_t adapters_that_still_fit(const struct scrape *scrape)
{
    const struct memory_status *memory = &scrape->status.memory;
    uint64_t total_bytes = 0;
    for (size_t i = 0; i < scrape->resident_count; i++)
        total_bytes += scrape->residents[i].size_bytes;
    uint64_t typical_bytes = scrape->resident_count
                                 ? total_bytes / scrape->resident_count
                                 : scrape->sources->layout->replicas->memory.adapter_bytes *
                                       scrape->sources->layout->shard_count;
    uint64_t room_bytes = memory->ceiling_bytes - MIN(memory->adapter_bytes, memory->ceiling_bytes);
    return room_bytes / MAX(typical_bytes, 1);
}

static void expose_adapter_places(struct scrape *scrape)
{
    struct resident_status *residents = scrape->residents;
    size_t candidates = MIN(scrape->resident_count, MAX_NAMED_ADAPTERS);
    qsort(residents, scrape->resident_count, sizeof *residents, busiest_first);
    for (size_t i = 0; i < candidates; i++)
        *strchrnul(residents[i].name, '@') = '\0';
    /* By name, because each new order would be a new series. */
    qsort(residents, candidates, sizeof *residents, by_name);

    expose_family(&scrape->out, "vllm:lora_requests_info", "gauge",
                  "Adapters on the device and on their way, as labels. The value is the time.");
    size_t listed = add_names_label(scrape, "running_lora_adapters", candidates, true);
    listed += add_names_label(scrape, "waiting_lora_adapters", candidates, false);
    add_count_label(&scrape->out, "max_lora", listed + adapters_that_still_fit(scrape));
    expose_sample(&scrape->out, "", (double)clock_wall_ms() / 1000);
}

void expose_vllm_series(struct scrape *scrape)
{
    expose_totals(scrape);
    expose_histograms(scrape);
    expose_adapter_places(scrape);
}
