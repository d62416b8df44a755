#include "tests/drivers/kernels/case.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/files/file.h"
#include "base/json/json.h"
#include "base/memory.h"
#include "base/size.h"
#include "model/cache_need.h"

void die(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    _exit(1);
}

double setting(const json_t *object, const char *key)
{
    const json_t *value = json_object_get(object, key);
    if (!json_is_number(value))
        die("case.json lacks the number %s", key);
    return json_number_value(value);
}

bool is_set(const struct test_case *test, const char *key)
{
    return json_is_true(json_object_get(test->settings, key));
}

void *case_array(const struct test_case *test, const char *name, size_t item_bytes, size_t *count)
{
    char *path = path_join(test->folder, name);
    void *items = NULL;
    uint64_t size_bytes = 0;
    if (path_is_file(path)) {
        struct error err;
        int fd = -1;
        if (!file_open(path, &fd, &size_bytes, &err))
            die("%s", err.message);
        items = xmalloc(size_bytes);
        if (!file_read_at(fd, path, items, size_bytes, 0, &err))
            die("%s", err.message);
        close(fd);
    }
    if (size_bytes % item_bytes)
        die("%s does not hold items of %zu bytes", path, item_bytes);
    free(path);
    *count = size_bytes / item_bytes;
    return items;
}

float *case_floats(const struct test_case *test, const char *name, size_t *count)
{
    void *halves = case_array(test, name, dtype_bytes(DTYPE_F16), count);
    if (!halves)
        return NULL;
    float *values = xcalloc(*count, sizeof *values);
    dtype_convert(values, DTYPE_F32, halves, DTYPE_F16, *count);
    free(halves);
    return values;
}

static void *step_array(const struct test_case *test, const char *name, size_t item_bytes,
                        uint32_t *count)
{
    size_t found = 0;
    void *items = case_array(test, name, item_bytes, &found);
    *count = found;
    return items;
}

static void read_step(struct test_case *test)
{
    struct step *step = &test->step;
    struct step_counts *counts = step->counts = &test->counts;
    size_t mask_bytes = mask_words(&test->config.limits) * sizeof *step->masks;
    step->tokens = step_array(test, "tokens", sizeof *step->tokens, &counts->rows);
    step->sequences = step_array(test, "sequences", sizeof *step->sequences, &counts->sequences);
    step->spans = step_array(test, "spans", sizeof *step->spans, &(uint32_t){0});
    step->is_long = step_array(test, "is_long", sizeof *step->is_long, &(uint32_t){0});
    step->segments = step_array(test, "segments", sizeof *step->segments, &counts->segments);
    step->terms = step_array(test, "terms", sizeof *step->terms, &counts->terms);
    step->outputs = step_array(test, "outputs", sizeof *step->outputs, &counts->outputs);
    step->adjustments =
        step_array(test, "adjustments", sizeof *step->adjustments, &counts->adjustments);
    step->readings = step_array(test, "readings", sizeof *step->readings, &counts->readings);
    step->masks = step_array(test, "masks", mask_bytes, &counts->masks);
    step->results = xcalloc(counts->outputs, sizeof *step->results);
}

static void read_rope(struct test_case *test, uint32_t index)
{
    struct rope_table *table = &test->config.ropes[index];
    char name[32];
    snprintf(name, sizeof name, "rope_frequencies.%u", index);
    size_t count = 0;
    float *frequencies = case_array(test, name, sizeof *frequencies, &count);
    if (count > COUNT_OF(table->frequencies))
        die("the case has %zu RoPE frequencies", count);
    if (frequencies)
        memcpy(table->frequencies, frequencies, count * sizeof *frequencies);
    table->pairs = count;
    table->scale =
        json_number_value(json_array_get(json_object_get(test->settings, "rope_scales"), index));
    free(frequencies);
}

static void read_config(struct test_case *test)
{
    const json_t *all = test->settings, *shape = json_object_get(all, "shape");
    const json_t *widest = json_object_get(all, "widest");
    test->config = (struct device_config){
        .threads = setting(all, "threads"),
        .shape = {test->layer + 1, setting(all, "hidden"), setting(shape, "intermediate"),
                  setting(shape, "heads"), setting(shape, "kv_heads"), setting(shape, "head_dim"),
                  setting(all, "vocab"), .experts = setting(all, "experts"),
                  setting(all, "active_experts"), .extra_sites = SITE_END - FIRST_EXTRA_SITE},
        .widest = {setting(widest, "attended"), setting(widest, "activated"),
                   setting(widest, "projected"), setting(widest, "layer_inputs"), test->delta},
        .quantized = is_set(test, "quantized"),
        .permutes_inputs = is_set(test, "permuted"),
        .fp8_activations = is_set(test, "fp8_activations"),
        .weight_dtype = (int)setting(all, "weight_dtype"),
        .page = {.dtype = (int)setting(all, "page_dtype"),
                 .tokens = setting(all, "page_tokens"),
                 .bytes = setting(all, "page_bytes")},
        .limits = {.bands = setting(all, "bands"),
                   .context = setting(all, "context"),
                   .vocab = setting(all, "vocab_limit"),
                   .short_context = setting(all, "short_context")},
        .norm_epsilon = setting(all, "norm_epsilon"),
    };
    for (uint32_t i = 0; i < MAX_ROPES; i++)
        read_rope(test, i);
}

static void read_layer(struct test_case *test)
{
    const json_t *all = test->settings;
    int rope = setting(all, "rope"), lender = setting(all, "lender");
    struct attention_params *params = &test->attention;
    test->layer = setting(all, "layer");
    *params = (struct attention_params){
        .heads = setting(all, "heads"),
        .kv_heads = setting(all, "kv_heads"),
        .head_dim = setting(all, "head_dim"),
        .window = setting(all, "window"),
        .rope = rope < 0 ? NO_ROPE : (uint32_t)rope,
        .scale = setting(all, "score_scale"),
        .gated = is_set(test, "gated"),
        .growth = {setting(all, "growth_beta"), setting(all, "growth_span")},
        .keys_as_values = is_set(test, "keys_as_values"),
        .norms_values = is_set(test, "norms_values"),
        .borrows = lender >= 0,
        .lender = MAX(lender, 0),
    };
    if (params->scale == 0)
        params->scale = 1 / sqrtf((float)params->head_dim);
    if (setting(all, "key_dim") > 0)
        test->delta =
            (struct delta_params){params->kv_heads, params->heads, setting(all, "key_dim"),
                                  params->head_dim, setting(all, "conv_width")};
}

static void lay_out_cache(struct test_case *test)
{
    struct device_config *config = &test->config;
    struct cache_need needs[MAX_LAYERS];
    for (uint32_t i = 0; i < config->shape.layers; i++) {
        const json_t *need = json_array_get(json_object_get(test->settings, "cache_needs"), i);
        needs[i] = (struct cache_need){.kv_heads = setting(need, "kv_heads"),
                                       .head_dim = setting(need, "head_dim"),
                                       .window = setting(need, "window")};
        if (!needs[i].kv_heads)
            needs[i] = delta_cache_need(&test->delta);
    }
    needs[test->layer].borrows = test->attention.borrows;
    needs[test->layer].lender = test->attention.lender;
    if (is_set(test, "fp8_kv"))
        cache_lay_out_fp8(needs, config->shape.layers, config->page, &config->cache);
    else
        cache_lay_out(needs, config->shape.layers, config->page, &config->cache);
}

void case_open(struct test_case *test, const char *folder)
{
    struct error err;
    char *path = path_join(folder, "case.json");
    *test = (struct test_case){.folder = folder, .settings = json_parse_file(path, &err)};
    free(path);
    if (!test->settings)
        die("%s", err.message);
    read_layer(test);
    read_config(test);
    lay_out_cache(test);
    read_step(test);

    /* The step fills its limits, so that a kernel which oversteps has no slack to hide in.
     * A case for a graph leaves room for its padding. */
    uint32_t spare = setting(test->settings, "graph_rows");
    spare = spare ? spare - test->counts.rows : 0;
    struct step_limits *limits = &test->config.limits;
    limits->rows = test->counts.rows + spare;
    limits->sequences = test->counts.sequences + spare;
    limits->terms = test->counts.terms;
    limits->outputs = test->counts.outputs + spare;
    limits->adjustments = test->counts.adjustments;
}

void case_close(struct test_case *test)
{
    const struct step *step = &test->step;
    void *arrays[] = {step->tokens,   step->sequences, step->segments,    step->terms,
                      step->page_ids, step->outputs,   step->adjustments, step->masks,
                      step->results,  step->spans,     step->is_long,     step->readings};
    for (size_t i = 0; i < COUNT_OF(arrays); i++)
        free(arrays[i]);
    json_decref(test->settings);
}
