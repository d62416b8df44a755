/* step.c - times steps on a GPU with no daemon around them, for tuning and profiling kernels.
 *
 *   step CONFIG.json [int8|nf4|fp8] CASE...
 *
 * A case is DECODES:ADAPTERS[+ROWS[@POSITION]]. Each decoding sequence ends a context of 1,024
 * tokens. A prompt may bring ROWS more, from POSITION on, and has an adapter of its own unless
 * ADAPTERS is 0. Adapters have rank 16 on all seven projections. Tokens are drawn at 0.7 with a
 * top_p of 0.9.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "adapters/pack/writer.h"
#include "base/memory.h"
#include "base/os/clock.h"
#include "base/size.h"
#include "kernels/random.h"
#include "model/config/config.h"
#include "model/shard.h"
#include "protocol/step_memory.h"
#include "worker/forward.h"
#include "worker/weights.h"

enum {
    CONTEXT = 1024,
    PAGE_TOKENS = 16,
    RANK = 16,
    SEQUENCES = 256,
    ADAPTERS = 129,
    MOST_ROWS = 8192,
    RUNS = 21
};
enum {
    KV_PAGES = CONTEXT / PAGE_TOKENS
};

struct bench {
    struct model_config model;
    struct device_config config;
    struct device *device;
    struct weights weights;
    struct step step;
    uint32_t adapter_pages;
};

static void require(bool ok, const char *message)
{
    if (!ok) {
        fprintf(stderr, "%s\n", message);
        exit(1);
    }
}

static void configure(struct bench *bench)
{
    const struct model_shape *shape = &bench->model.shape;
    uint32_t page_bytes = kv_index(shape, PAGE_TOKENS, shape->layers, KV_KEYS, 0) * 2;
    bench->config = (struct device_config){
        .kind = DEVICE_CUDA,
        .shape = *shape,
        .weight_dtype = DTYPE_BF16,
        .quantized = bench->model.quantization.quant.kind != QUANT_NONE,
        .permutes_inputs = bench->model.quantization.quant.permuted,
        .fp8_activations = bench->model.quantization.fp8_activations,
        .page = {.dtype = DTYPE_BF16, .tokens = PAGE_TOKENS, .bytes = page_bytes},
        .limits = {MOST_ROWS, SEQUENCES, SEQUENCES, SEQUENCES, 1 << 18, 1, 1024,
                   SEQUENCES * CONTEXT, .vocab = round_up(shape->vocab, 64)},
        .norm_epsilon = bench->model.norm_epsilon,
        .ropes = {bench->model.ropes[0]},
    };
    cache_lay_out_alike(shape, bench->config.page, &bench->config.cache);
}

static uint32_t pack_adapter(const struct bench *bench, const void *noise, void *run)
{
    struct pack_writer writer = pack_writer_start(&bench->model.shape, bench->config.page, run);
    for (uint32_t module = MODULE_FIRST_LAYER; module < module_count(&bench->model.shape);
         module++) {
        struct module_info info = model_module(&bench->model, module);
        if (info.kind != MODULE_LINEAR)
            continue;
        struct packed_module packed = {.rank = RANK, .scale = 1};
        packed.a = pack_writer_add_matrix(
            &writer, (struct pack_matrix){noise, DTYPE_BF16, RANK, info.inputs, false});
        packed.b = pack_writer_add_matrix(
            &writer, (struct pack_matrix){noise, DTYPE_BF16, RANK, info.outputs, false});
        pack_writer_set_module(&writer, module, &packed);
    }
    return pack_writer_pages(&writer);
}

/* The pool gets every sequence's KV and then the adapters. All of it is noise: zeros run faster. */
static void fill_pool(struct bench *bench)
{
    uint64_t page_bytes = bench->config.page.bytes, kv_bytes = KV_PAGES * page_bytes;
    bench->adapter_pages = pack_adapter(bench, bench, NULL);
    uint64_t host_bytes = kv_bytes + bench->adapter_pages * page_bytes;
    char *host = mmap(NULL, host_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    require(host != MAP_FAILED, "no memory for the host cache");
    for (uint64_t at = 0; at < kv_bytes; at += 2) {
        float value = 0.02F * random_signed(0, at);
        dtype_convert(host + at, DTYPE_BF16, &value, DTYPE_F32, 1);
    }
    pack_adapter(bench, host, host + kv_bytes);

    struct page_run runs[SEQUENCES + ADAPTERS];
    uint32_t pages = 0;
    for (uint32_t i = 0; i < COUNT_OF(runs); pages += runs[i++].pages)
        runs[i] = i < SEQUENCES ? (struct page_run){0, pages, KV_PAGES}
                                : (struct page_run){KV_PAGES, pages, bench->adapter_pages};
    device_set_host_cache(bench->device, host, host_bytes);
    require(device_pool_new(bench->device, 0, &pages) &&
                device_copy(bench->device, runs, COUNT_OF(runs)),
            device_failure());
}

struct step_case {
    uint32_t decodes;
    uint32_t adapters;
    uint32_t prompt_rows;
    uint32_t position;
};

static void add_sequence(const struct bench *bench, uint32_t rows, uint32_t position)
{
    const struct step *step = &bench->step;
    struct step_counts *counts = step->counts;
    uint32_t vocab = bench->model.shape.vocab, first_page = counts->sequences * KV_PAGES;
    step->sequences[counts->sequences++] =
        (struct step_sequence){counts->rows, rows, position, counts->page_ids};
    for (uint32_t page = 0; page < divide_up(position + rows, PAGE_TOKENS); page++)
        step->page_ids[counts->page_ids++] = first_page + page;
    for (uint32_t i = 0; i < rows; i++, counts->rows++)
        step->tokens[counts->rows] = random_bits(0, counts->rows) % vocab;
    step->outputs[counts->outputs++] = (struct step_output){.row = counts->rows - 1,
                                                            .vocab = vocab,
                                                            .target = NO_TOKEN,
                                                            .temperature = 0.7F,
                                                            .top_p = 0.9F,
                                                            .typical_p = 1,
                                                            .mask = NO_MASK};
}

static void add_segment(const struct bench *bench, uint32_t first_row, uint32_t end_row)
{
    const struct step *step = &bench->step;
    struct step_counts *counts = step->counts;
    uint32_t i = counts->terms++;
    step->segments[counts->segments++] =
        (struct step_segment){first_row, end_row - first_row, i, 1};
    step->terms[i] = (struct step_term){counts->page_ids, RANK, 0, bench->model.shape.vocab, 1};
    for (uint32_t page = 0; page < bench->adapter_pages; page++)
        step->page_ids[counts->page_ids++] = SEQUENCES * KV_PAGES + i * bench->adapter_pages + page;
}

static void plan(const struct bench *bench, struct step_case wanted)
{
    *bench->step.counts = (struct step_counts){0};
    for (uint32_t i = 0; i < wanted.decodes; i++)
        add_sequence(bench, 1, CONTEXT - 1);
    for (uint32_t i = 0; wanted.decodes && i < wanted.adapters; i++)
        add_segment(bench, i * wanted.decodes / wanted.adapters,
                    (i + 1) * wanted.decodes / wanted.adapters);
    if (wanted.prompt_rows)
        add_sequence(bench, wanted.prompt_rows, wanted.position);
    if (wanted.prompt_rows && wanted.adapters)
        add_segment(bench, wanted.decodes, wanted.decodes + wanted.prompt_rows);
}

static int compare_durations(const void *a, const void *b)
{
    return (int)(*(const int64_t *)a - *(const int64_t *)b);
}

static double median_ms(const struct bench *bench, int runs)
{
    int64_t durations_us[RUNS];
    for (int run = 0; run < runs; run++) {
        int64_t started_us = clock_now_us();
        device_forward(bench->device, &bench->step, forward, &bench->weights);
        require(device_sample(bench->device, &bench->step), device_failure());
        durations_us[run] = clock_now_us() - started_us;
        require(bench->step.results[0].chosen.token != NO_TOKEN, "the logits are not finite");
    }
    qsort(durations_us, runs, sizeof *durations_us, compare_durations);
    int64_t median_us = durations_us[runs / 2];
    return (double)median_us / 1000;
}

static void run_case(const struct bench *bench, char *text)
{
    printf("%s=", text);
    struct step_case wanted = {.decodes = strtoul(text, &text, 10)};
    wanted.adapters = *text == ':' ? strtoul(text + 1, &text, 10) : 0;
    wanted.prompt_rows = *text == '+' ? strtoul(text + 1, &text, 10) : 0;
    wanted.position = *text == '@' ? strtoul(text + 1, &text, 10) : 0;
    uint64_t rows = (uint64_t)wanted.decodes + wanted.prompt_rows;
    uint64_t contexts =
        wanted.decodes + divide_up((uint64_t)wanted.position + wanted.prompt_rows, CONTEXT);
    require(
        !*text && rows >= 1 && rows <= MOST_ROWS && contexts <= SEQUENCES &&
            wanted.adapters < ADAPTERS && (!wanted.decodes || wanted.adapters <= wanted.decodes),
        "a case is DECODES:ADAPTERS[+ROWS[@POSITION]], with up to 256, 128, and 8192 rows in all");
    plan(bench, wanted);
    printf("%.2f ", median_ms(bench, RUNS));
    fflush(stdout);
}

int main(int argc, char **argv)
{
    static struct bench bench;
    struct error err;
    require(argc > 2,
            "usage: step CONFIG.json [int8|nf4|fp8] DECODES:ADAPTERS[+ROWS[@POSITION]]...");
    require(model_config_read(argv[1], NULL, &bench.model, &err), err.message);
    int first_case = 2;
    for (enum quant_type kind = QUANT_INT8; kind <= QUANT_FP8; kind++) {
        if (strcmp(argv[2], quant_type_name(kind)) == 0) {
            require(model_config_quantize(&bench.model, kind, &err), err.message);
            first_case++;
        }
    }
    configure(&bench);
    bench.device = device_open(&bench.config, shard_weight_bytes(&bench.model, 1, DTYPE_BF16));
    require(bench.device, device_failure());
    require(weights_load(bench.device, &bench.config, &bench.model, NULL, &bench.weights, &err),
            err.message);
    require(device_warm_up(bench.device, forward, &bench.weights), device_failure());
    fill_pool(&bench);
    bench.step =
        step_in_memory(xcalloc(1, step_memory_bytes(&bench.config.limits)), &bench.config.limits);
    for (int i = first_case; i < argc; i++)
        run_case(&bench, argv[i]);
    puts("(ms)");
    device_close(bench.device);
    return 0;
}
