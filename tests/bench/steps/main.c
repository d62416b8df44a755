/* main.c - times steps with no daemon around them, for tuning and profiling kernels.
 *
 * A case is DECODES:ADAPTERS[+ROWS[@POSITION]]. Each decoding sequence ends a context of 1,024
 * tokens. A prompt may bring ROWS more, from POSITION on, and has an adapter of its own unless
 * ADAPTERS is 0. Adapters have rank 16 on every linear layer. Tokens are drawn at 0.7 with a top_p
 * of 0.9. Each time is printed beside the least that an H100's rates allow.
 */
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "adapters/pack/writer.h"
#include "base/json/json.h"
#include "base/memory.h"
#include "base/os/clock.h"
#include "base/size.h"
#include "engine/planning/memory_plan.h"
#include "model/config/config.h"
#include "protocol/step_memory.h"
#include "tests/bench/steps/cost.h"
#include "tests/bench/steps/trace.h"
#include "worker/forward.h"
#include "worker/weights.h"

#define USAGE                                                                          \
    "usage: step CONFIG.json [int8|nf4|fp8] [--layers N] [--set KEY=JSON] [--kv-fp8] " \
    "[--context N] [--page-tokens N] [--runs N] DECODES:ADAPTERS[+ROWS[@POSITION]]..."

#define READ_BYTES_PER_MS 3.22e9
#define BF16_OPERATIONS_PER_MS 689e9
#define FP8_OPERATIONS_PER_MS 1269e9
#define MIXER_OPERATIONS_PER_MS 618e9

#define NOISE_BYTES (16 * MIB)
#define LEAST_STEP_ROWS 2048 /* the daemon's default */
#define MOST_CASES 64

struct step_case {
    const char *text;
    uint32_t decodes;
    uint32_t adapters;
    uint32_t prompt_rows;
    uint32_t position;
};

struct bench {
    json_t *changes; /* to the config */
    enum quant_type quantize;
    struct plan_settings settings;
    uint32_t context;
    uint32_t runs;
    struct step_case cases[MOST_CASES];
    uint32_t case_count;

    struct model_config model;
    struct device_config config;
    struct device *device;
    struct weights weights;
    struct step step;
    uint32_t adapter_pages; /* of one */
    uint32_t first_adapter_page;
    uint32_t first_pages[CACHE_GROUPS]; /* apart, since one group's bytes are NaNs to another */
    uint32_t used_pages[CACHE_GROUPS];
};

static void require(bool ok, const char *message)
{
    if (!ok) {
        fprintf(stderr, "%s\n", message);
        exit(1);
    }
}

/* ---- The command line */

static void read_case(struct bench *bench, char *text)
{
    for (enum quant_type kind = QUANT_INT8; kind <= QUANT_FP8; kind++)
        if (strcmp(text, quant_type_name(kind)) == 0) {
            bench->quantize = kind;
            return;
        }
    struct step_case own = {.text = text};
    own.decodes = strtoul(text, &text, 10);
    own.adapters = *text == ':' ? strtoul(text + 1, &text, 10) : 0;
    own.prompt_rows = *text == '+' ? strtoul(text + 1, &text, 10) : 0;
    own.position = *text == '@' ? strtoul(text + 1, &text, 10) : 0;
    require(!*text && own.decodes + own.prompt_rows > 0 && bench->case_count < MOST_CASES &&
                own.adapters <= MAX(own.decodes, 1),
            USAGE);
    bench->cases[bench->case_count++] = own;
}

static void read_change(struct bench *bench, char *text)
{
    const char *key = strsep(&text, "=");
    json_t *value = text ? json_loads(text, JSON_DECODE_ANY, NULL) : NULL;
    require(value, USAGE);
    json_put(bench->changes, key, value);
}

/* Returns the config's path. */
static const char *read_arguments(struct bench *bench, int argc, char **argv)
{
    static const struct option options[] = {{"layers", required_argument, NULL, 'l'},
                                            {"set", required_argument, NULL, 's'},
                                            {"kv-fp8", no_argument, NULL, 'k'},
                                            {"context", required_argument, NULL, 'c'},
                                            {"page-tokens", required_argument, NULL, 'p'},
                                            {"runs", required_argument, NULL, 'r'},
                                            {0}};
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        uint32_t number = optarg ? strtoul(optarg, NULL, 10) : 0;
        if (option == 'k')
            bench->settings.kv_cache_dtype = KV_SETTING_FP8;
        else if (option == 's')
            read_change(bench, optarg);
        else if (option == '?' || !number)
            require(false, USAGE);
        else if (option == 'l')
            json_put_count(bench->changes, "num_hidden_layers", number);
        else
            *(option == 'c'   ? &bench->context
              : option == 'r' ? &bench->runs
                              : &bench->settings.page_tokens) = number;
    }
    for (int i = optind + 1; i < argc; i++)
        read_case(bench, argv[i]);
    require(bench->case_count, USAGE);
    return argv[optind];
}

/* ---- The plan */

static void read_model(struct bench *bench, const char *path, json_t *changes)
{
    struct error err;
    json_t *config = json_parse_file(path, &err);
    require(config, err.message);
    json_t *text = json_field(config, "text_config") ? json_field(config, "text_config") : config;
    json_object_update(text, changes);
    size_t layers = json_integer_value(json_field(text, "num_hidden_layers"));
    while (json_array_remove(json_field(text, "layer_types"), layers) == 0)
        continue;

    char changed[32];
    int file = memfd_create("config", 0);
    snprintf(changed, sizeof changed, "/proc/self/fd/%d", file);
    require(json_dumpfd(config, file, 0) == 0, "cannot write the changed config");
    require(model_config_read(changed, NULL, &bench->model, &err) &&
                model_config_quantize(&bench->model, bench->quantize, &err),
            err.message);
    json_decref(config);
}

static void plan_memory(struct bench *bench, enum device_kind kind)
{
    static struct memory_plan plan;
    struct device_choice device = {kind, .name = "the device", .memory_bytes = 4096 * GIB};
    struct error err;
    require(memory_plan_make(&bench->model, &device, &bench->settings, &plan, &err), err.message);
    bench->config = plan.setup.device;
}

/* The limits are the least that hold every case, since graphs for more would only slow the start.
 */
static void configure(struct bench *bench, const char *path)
{
    struct plan_settings *settings = &bench->settings;
    settings->max_step_tokens = LEAST_STEP_ROWS;
    settings->max_model_len = bench->context;
    for (const struct step_case *own = bench->cases; own < bench->cases + bench->case_count;
         own++) {
        settings->max_sequences = MAX(settings->max_sequences, own->decodes + !!own->prompt_rows);
        settings->max_step_tokens = MAX(settings->max_step_tokens, own->decodes + own->prompt_rows);
        settings->max_model_len = MAX(settings->max_model_len, own->position + own->prompt_rows);
    }
    struct device_info info;
    uint32_t count = 0;
    require(device_list(&info, 1, &count), device_failure());
    enum device_kind kind = info.memory_bytes ? DEVICE_CUDA : DEVICE_CPU;

    /* Fewer layers keep the whole model's tokens to a page. */
    uint32_t kv_setting = settings->kv_cache_dtype;
    settings->kv_cache_dtype = KV_SETTING_AUTO;
    read_model(bench, path, json_object());
    plan_memory(bench, kind);
    settings->page_tokens = bench->config.page.tokens;
    settings->kv_cache_dtype = kv_setting;
    read_model(bench, path, bench->changes);
    plan_memory(bench, kind);
}

/* ---- Steps */

/* Returns where they start in the step's page ids. */
static uint32_t add_pages(struct bench *bench, uint32_t first, uint32_t count)
{
    struct step_counts *counts = bench->step.counts;
    require(counts->page_ids + count <= bench->config.limits.page_ids, "too many adapters");
    for (uint32_t i = 0; i < count; i++)
        bench->step.page_ids[counts->page_ids++] = first + i;
    return counts->page_ids - count;
}

static uint32_t add_cache_pages(struct bench *bench, enum cache_group group, uint32_t count)
{
    uint32_t first = bench->first_pages[group] + bench->used_pages[group];
    bench->used_pages[group] += count;
    return add_pages(bench, first, count);
}

static void add_sequence(struct bench *bench, uint32_t rows, uint32_t position)
{
    const struct step *step = &bench->step;
    const struct cache_shape *cache = &bench->config.cache.shape;
    struct step_counts *counts = step->counts;
    uint32_t vocab = bench->model.shape.vocab, i = counts->sequences++;
    step->sequences[i] = (struct step_sequence){counts->rows, rows, position, counts->page_ids};
    for (enum cache_group group = 0; group < KV_GROUPS; group++)
        add_cache_pages(bench, group, cache_step_pages(cache, group, position, rows));
    if (cache->block_pages[CACHE_STATE]) {
        uint32_t state = add_cache_pages(bench, CACHE_STATE, cache->block_pages[CACHE_STATE]);
        step->spans[i] =
            (struct step_spans){1, {{counts->rows, rows, position ? state : NO_STATE, state}}};
    }
    if (bench->model.short_context)
        step->is_long[i] = position + rows > bench->model.short_context;
    counts->rows += rows;
    step->outputs[counts->outputs++] = (struct step_output){.row = counts->rows - 1,
                                                            .vocab = vocab,
                                                            .target = NO_TOKEN,
                                                            .temperature = 0.7F,
                                                            .top_p = 0.9F,
                                                            .typical_p = 1,
                                                            .mask = NO_MASK};
}

static void add_segment(struct bench *bench, uint32_t first_row, uint32_t end_row)
{
    const struct step *step = &bench->step;
    uint32_t i = step->counts->terms++, pages = bench->adapter_pages;
    step->segments[step->counts->segments++] =
        (struct step_segment){first_row, end_row - first_row, i, 1};
    step->terms[i] =
        (struct step_term){add_pages(bench, bench->first_adapter_page + i * pages, pages),
                           BENCH_RANK, 0, bench->model.shape.vocab, 1};
}

static void plan_step(struct bench *bench, struct step_case wanted)
{
    *bench->step.counts = (struct step_counts){0};
    memset(bench->used_pages, 0, sizeof bench->used_pages);
    for (uint32_t i = 0; i < wanted.decodes; i++)
        add_sequence(bench, 1, bench->context - 1);
    for (uint32_t i = 0; wanted.decodes && i < wanted.adapters; i++)
        add_segment(bench, i * wanted.decodes / wanted.adapters,
                    (i + 1) * wanted.decodes / wanted.adapters);
    if (wanted.prompt_rows)
        add_sequence(bench, wanted.prompt_rows, wanted.position);
    if (wanted.prompt_rows && wanted.adapters)
        add_segment(bench, wanted.decodes, wanted.decodes + wanted.prompt_rows);
}

/* ---- The pool */

static uint32_t pack_adapter(const struct bench *bench, const void *noise, void *run)
{
    struct pack_writer writer = pack_writer_start(&bench->model.shape, bench->config.page, run);
    struct packed_module packed = {.rank = BENCH_RANK, .scale = 1};
    for (uint32_t module = MODULE_FIRST_LAYER; module < module_count(&bench->model.shape);
         module++) {
        struct module_info info = model_module(&bench->model, module);
        if (info.kind != MODULE_LINEAR)
            continue;
        if (!bench->model.specs[info.spec].first_row) /* a fused layer's parts have one A */
            packed.a = pack_writer_add_matrix(
                &writer, (struct pack_matrix){noise, DTYPE_BF16, BENCH_RANK, info.inputs, false});
        packed.b = pack_writer_add_matrix(
            &writer, (struct pack_matrix){noise, DTYPE_BF16, BENCH_RANK, info.outputs, false});
        pack_writer_set_module(&writer, module, &packed);
    }
    return pack_writer_pages(&writer);
}

/* Zeros would run faster. These bits are about 0.01 as bf16 and as f32, and no NaN in FP8. */
static void write_noise(uint64_t *words, uint64_t count)
{
    for (uint64_t i = 0; i < count; i++)
        words[i] = (random_bits(0, i) & 0x807e807e807e807e) | 0x3c003c003c003c00;
}

/* It gets the sequences' pages and then the adapters, as many as the largest cases have. */
static void fill_pool(struct bench *bench)
{
    uint32_t most_pages[CACHE_GROUPS] = {0}, cache_pages = 0, adapters = 0;
    for (uint32_t i = 0; i < bench->case_count; i++) {
        plan_step(bench, bench->cases[i]);
        for (int group = 0; group < CACHE_GROUPS; group++)
            most_pages[group] = MAX(most_pages[group], bench->used_pages[group]);
        adapters = MAX(adapters, bench->step.counts->terms);
    }
    for (int group = 0; group < CACHE_GROUPS; cache_pages += most_pages[group++])
        bench->first_pages[group] = cache_pages;
    bench->first_adapter_page = cache_pages;
    bench->adapter_pages = adapters ? pack_adapter(bench, bench, NULL) : 0;
    uint64_t page_bytes = bench->config.page.bytes;
    uint32_t noise_pages = divide_up(NOISE_BYTES, page_bytes);
    uint64_t host_bytes = (noise_pages + bench->adapter_pages) * page_bytes;
    char *host = mmap(NULL, host_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    require(host != MAP_FAILED, "no memory for the host cache");
    write_noise((uint64_t *)host, noise_pages * page_bytes / sizeof(uint64_t));
    if (adapters)
        pack_adapter(bench, host, host + noise_pages * page_bytes);

    struct page_run *runs = xcalloc(cache_pages + adapters, sizeof *runs);
    uint32_t pages = 0, count = 0;
    for (; pages < cache_pages; pages += runs[count++].pages)
        runs[count] = (struct page_run){0, pages, MIN(noise_pages, cache_pages - pages)};
    for (uint32_t i = 0; i < adapters; i++, pages += runs[count++].pages)
        runs[count] = (struct page_run){noise_pages, pages, bench->adapter_pages};
    device_set_host_cache(bench->device, host, host_bytes);
    require(device_pool_new(bench->device, 0, &pages) && device_copy(bench->device, runs, count),
            device_failure());
    free(runs);
}

/* ---- Timing */

/* Each run has other tokens, and so other experts. */
static int64_t run_step_us(const struct bench *bench, uint32_t run)
{
    for (uint32_t row = 0; row < bench->step.counts->rows; row++)
        bench->step.tokens[row] = random_bits(random_bits(0, run), row) % bench->model.shape.vocab;
    int64_t started_us = clock_now_us();
    device_forward(bench->device, &bench->step, forward, &bench->weights);
    require(device_sample(bench->device, &bench->step), device_failure());
    return clock_now_us() - started_us;
}

static int compare_durations(const void *a, const void *b)
{
    return (int)(*(const int64_t *)a - *(const int64_t *)b);
}

static double median_ms(const struct bench *bench)
{
    int64_t *durations_us = xcalloc(bench->runs, sizeof *durations_us);
    for (uint32_t run = 0; run < bench->runs; run++)
        durations_us[run] = run_step_us(bench, run);
    qsort(durations_us, bench->runs, sizeof *durations_us, compare_durations);
    int64_t median_us = durations_us[bench->runs / 2];
    free(durations_us);
    return (double)median_us / 1000;
}

/* Unlike in `make bench-gpu`, what a prompt skips of the last layer is left out, since it would
 * flatter a model of few layers. */
static double arithmetic_ms(const struct bench *bench, struct cost cost)
{
    double in_fp8 = bench->config.fp8_activations ? cost.fp8_operations : 0;
    double gemms_ms =
        (cost.gemm_operations - in_fp8) / BF16_OPERATIONS_PER_MS + in_fp8 / FP8_OPERATIONS_PER_MS;
    return gemms_ms * (1 - cost.last_operations / cost.gemm_operations) +
           cost.mixer_operations / MIXER_OPERATIONS_PER_MS;
}

static void print_bound(const struct bench *bench, struct step_case own, double taken_ms)
{
    bool fp8 = bench->config.cache.format == KV_FP8;
    struct cost decodes =
        batch_cost(&bench->model, (struct batch_cost_input){own.decodes, 1, bench->context - 1,
                                                            own.decodes ? own.adapters : 0, fp8});
    double weights_ms = decodes.weight_bytes / READ_BYTES_PER_MS;
    double adapters_ms = decodes.adapter_bytes / READ_BYTES_PER_MS;
    double cache_ms = decodes.cache_bytes / READ_BYTES_PER_MS;
    if (!own.prompt_rows) {
        double floor_ms = weights_ms + adapters_ms + cache_ms;
        printf("%.2f x the floor, %.3f ms: weights %.3f, adapters %.3f, KV and states %.3f",
               taken_ms / floor_ms, floor_ms, weights_ms, adapters_ms, cache_ms);
        return;
    }
    struct cost all = batch_cost(
        &bench->model, (struct batch_cost_input){1, own.prompt_rows, own.position, 0, fp8});
    all.gemm_operations += decodes.gemm_operations;
    all.fp8_operations += decodes.fp8_operations;
    double least_ms = arithmetic_ms(bench, all) + cache_ms;
    printf("%.2f x the arithmetic, %.3f ms: mixers %.3f; reading the weights takes %.3f",
           taken_ms / least_ms, least_ms, all.mixer_operations / MIXER_OPERATIONS_PER_MS + cache_ms,
           all.weight_bytes / READ_BYTES_PER_MS);
}

static void run_case(struct bench *bench, struct step_case own)
{
    plan_step(bench, own);
    run_step_us(bench, bench->runs);
    if (trace_report)
        trace_report(0);
    double taken_ms = median_ms(bench);
    printf("%-16s %8.3f ms, ", own.text, taken_ms);
    print_bound(bench, own, taken_ms);
    puts(bench->step.results[0].chosen.token == NO_TOKEN ? "; THE LOGITS ARE NOT FINITE" : "");
    if (trace_report)
        trace_report(bench->runs);
    fflush(stdout);
}

int main(int argc, char **argv)
{
    static struct bench bench = {
        .settings = {.dtype = SETTING_BF16, .gpu_utilization = 1, .adapter_fraction = 1},
        .context = 1024,
        .runs = 15,
    };
    bench.changes = json_object();
    bench.settings.pool_bytes = 1024 * GIB; /* fill_pool takes what the cases need */
    int64_t started_us = clock_now_us();
    const char *path = read_arguments(&bench, argc, argv);
    configure(&bench, path);

    struct error err;
    const struct device_config *config = &bench.config;
    bench.device = device_open(config, shard_weight_bytes(&bench.model, 1, config->weight_dtype));
    require(bench.device, device_failure());
    require(weights_load(bench.device, config, &bench.model, NULL, &bench.weights, &err),
            err.message);
    require(device_warm_up(bench.device, forward, &bench.weights), device_failure());
    bench.step = step_in_memory(xcalloc(1, step_memory_bytes(&config->limits)), &config->limits);
    fill_pool(&bench);
    printf("%s: %u layers, %u tokens to a block, a workspace of %s, started in %.1f s\n", path,
           config->shape.layers, config->page.tokens,
           size_text(device_workspace_bytes(config)).text,
           (double)(clock_now_us() - started_us) / 1e6);
    for (uint32_t i = 0; i < bench.case_count; i++)
        run_case(&bench, bench.cases[i]);
    device_close(bench.device);
    return 0;
}
