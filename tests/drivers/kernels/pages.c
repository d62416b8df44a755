#include "tests/drivers/kernels/pages.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "adapters/pack/writer.h"
#include "base/memory.h"
#include "kernels/fp8_kv.h"
#include "kernels/random.h"

/* Pages are shuffled in runs of this many, so that copies of several pages happen too. */
#define RUN_PAGES 2

static char *host_page(const struct test_case *test, const struct host_pages *pages, uint64_t page)
{
    return pages->bytes + page * test->config.page.bytes;
}

/* ---- Adapters */

static void *module_array(const struct test_case *test, const json_t *module, const char *part,
                          size_t item_bytes, size_t *count)
{
    char name[64];
    snprintf(name, sizeof name, "%s.%s", json_string_value(json_object_get(module, "name")), part);
    return case_array(test, name, item_bytes, count);
}

static struct tiled_matrix pack_matrix(const struct test_case *test, struct pack_writer *writer,
                                       const json_t *module, const char *part, uint32_t rows)
{
    size_t count = 0;
    struct tiled_matrix tiled = {0};
    void *values = module_array(test, module, part, dtype_bytes(DTYPE_F16), &count);
    if (rows)
        tiled = pack_writer_add_matrix(
            writer, (struct pack_matrix){values, DTYPE_F16, rows, count / rows, false});
    free(values);
    return tiled;
}

static uint32_t pack_vector(const struct test_case *test, struct pack_writer *writer,
                            const json_t *module, const char *part, struct place *place)
{
    size_t count = 0;
    void *values = module_array(test, module, part, sizeof(float), &count);
    if (count)
        *place = pack_writer_add_vector(writer, values, count);
    free(values);
    return count;
}

/* Returns its pages. With a NULL run it only measures. */
static uint32_t pack_adapter(const struct test_case *test, const json_t *modules, void *run)
{
    struct pack_writer writer = pack_writer_start(&test->config.shape, test->config.page, run);
    for (size_t i = 0; i < json_array_size(modules); i++) {
        const json_t *module = json_array_get(modules, i);
        struct packed_module packed = {setting(module, "rank"), .scale = setting(module, "scale")};
        packed.row_count = pack_vector(test, &writer, module, "row_tokens", &packed.row_tokens);
        packed.has_gain = pack_vector(test, &writer, module, "gain", &packed.gain) > 0;
        packed.has_bias = pack_vector(test, &writer, module, "bias", &packed.bias) > 0;
        packed.a = pack_matrix(test, &writer, module, "a", packed.rank);
        packed.b = pack_matrix(test, &writer, module, "b", packed.rank);
        packed.rows = pack_matrix(test, &writer, module, "rows", packed.row_count);
        pack_writer_set_module(&writer, setting(module, "module"), &packed);
    }
    return pack_writer_pages(&writer);
}

/* ---- KV. A token has one slot for each side and KV head, numbered side * kv_heads + kv_head. */

static const struct cache_layer *own_layer(const struct test_case *test)
{
    return &test->config.cache.layers[test->layer];
}

/* The host page that has a position of the layer, or UINT32_MAX if it is behind the window. */
static uint32_t page_of(const struct test_case *test, const struct step_sequence *sequence,
                        uint32_t position)
{
    const struct cache_shape *cache = &test->config.cache.shape;
    const struct cache_layer *layer = own_layer(test);
    uint32_t block = position / cache->block_tokens, page = sequence->first_page_id;
    uint32_t first = cache_first_block(cache, layer->group, sequence->position);
    for (unsigned group = 0; group < layer->group; group++)
        page += cache_step_pages(cache, group, sequence->position, sequence->rows);
    return block < first
               ? UINT32_MAX
               : page + (block - first) * cache->block_pages[layer->group] + layer->kv.page;
}

static size_t head_offset(const struct test_case *test, uint32_t slot)
{
    return own_layer(test)->kv.byte + (size_t)slot * own_layer(test)->head_bytes;
}

static size_t slot_offset(const struct test_case *test, uint32_t position, uint32_t slot)
{
    struct page_layout page = test->config.page;
    return head_offset(test, slot) +
           (size_t)(position % page.tokens) * test->attention.head_dim * dtype_bytes(page.dtype);
}

static struct fp8_head fp8_shape(const struct test_case *test)
{
    return (struct fp8_head){test->config.page.tokens, test->attention.head_dim};
}

static void put_slot(const struct test_case *test, uint32_t position, uint32_t slot, char *page,
                     const uint16_t *values)
{
    const struct device_config *config = &test->config;
    if (config->cache.format == KV_PLAIN) {
        dtype_convert(page + slot_offset(test, position, slot), config->page.dtype, values,
                      DTYPE_F16, test->attention.head_dim);
        return;
    }
    float wide[MAX_HEAD_DIM];
    dtype_convert(wide, DTYPE_F32, values, DTYPE_F16, test->attention.head_dim);
    fp8_kv_write(fp8_shape(test), page + head_offset(test, slot), position % config->page.tokens,
                 wide);
}

/* The step's own rows get values too: attention needs them, and kernel_qkv must replace them. */
static void fill_kv(const struct test_case *test, const struct host_pages *pages)
{
    size_t count = 0;
    uint16_t *history = case_array(test, "history", sizeof *history, &count);
    const uint16_t *next = history;
    for (uint32_t s = 0; s < test->counts.sequences; s++) {
        const struct step_sequence *sequence = &test->step.sequences[s];
        for (uint32_t position = 0; position < sequence->position + sequence->rows; position++) {
            uint32_t page = page_of(test, sequence, position);
            for (uint32_t slot = 0; slot < 2 * test->attention.kv_heads; slot++) {
                if (page != UINT32_MAX)
                    put_slot(test, position, slot, host_page(test, pages, page), next);
                next += test->attention.head_dim;
            }
        }
    }
    free(history);
}

/* Moves one row's slots from `page` into `values`, and puts back what the host has there. */
static void take_row(const struct test_case *test, uint32_t position, char *page, const char *host,
                     float *values)
{
    const struct device_config *config = &test->config;
    size_t head_dim = test->attention.head_dim;
    for (uint32_t slot = 0; slot < 2 * test->attention.kv_heads; slot++) {
        size_t offset = slot_offset(test, position, slot);
        dtype_convert(values + slot * head_dim, DTYPE_F32, page + offset, config->page.dtype,
                      head_dim);
        memcpy(page + offset, host + offset, head_dim * dtype_bytes(config->page.dtype));
    }
}

static void take_fp8_row(const struct test_case *test, uint32_t position, char *page,
                         const char *host, float *values)
{
    struct fp8_head head = fp8_shape(test);
    for (uint32_t slot = 0; slot < 2 * test->attention.kv_heads; slot++) {
        size_t codes = head_offset(test, slot) + fp8_codes_offset(head, position % head.tokens);
        size_t at = head_offset(test, slot) + fp8_scale_offset(head, position % head.tokens);
        float scale = 0;
        dtype_convert(&scale, DTYPE_F32, page + at, KV_SCALE_DTYPE, 1);
        for (uint32_t i = 0; i < head.head_dim; i++)
            *values++ = scale * code_value(QUANT_FP8, (uint8_t)page[codes + i]);
        memcpy(page + codes, host + codes, head.head_dim);
        memcpy(page + at, host + at, dtype_bytes(KV_SCALE_DTYPE));
    }
}

void pages_read_new_kv(const struct test_case *test, const struct host_pages *pages,
                       struct device *device, float *values)
{
    const struct device_config *config = &test->config;
    size_t width = 2ULL * test->attention.kv_heads * test->attention.head_dim;
    char *page = xmalloc(config->page.bytes);
    for (uint32_t id = 0; id < pages->count; id++) {
        if (!device_page_read(device, test->step.page_ids[id], page))
            die("%s", device_failure());
        for (uint32_t s = 0; values && s < test->counts.sequences; s++) {
            const struct step_sequence *sequence = &test->step.sequences[s];
            for (uint32_t i = 0; i < sequence->rows; i++)
                if (page_of(test, sequence, sequence->position + i) == id)
                    (config->cache.format == KV_FP8 ? take_fp8_row : take_row)(
                        test, sequence->position + i, page, host_page(test, pages, id),
                        values + (sequence->first_row + i) * width);
        }
        if (memcmp(page, host_page(test, pages, id), config->page.bytes) != 0)
            die("pool page %u changed outside the slots of the step's rows",
                test->step.page_ids[id]);
    }
    free(page);
}

/* ---- Recurrent states */

static size_t matrix_values(const struct delta_params *delta)
{
    return (size_t)delta->value_heads * delta->key_dim * delta->value_dim;
}

size_t pages_state_values(const struct test_case *test)
{
    const struct delta_params *delta = &test->delta;
    return matrix_values(delta) + (size_t)(delta->conv_width - 1) * delta_channels(delta);
}

static uint32_t state_pages(const struct test_case *test, uint32_t states)
{
    return states * test->config.cache.shape.block_pages[CACHE_STATE];
}

/* Where a value of the case's file lies, in bytes from the first state's first page. */
static size_t state_offset(const struct test_case *test, size_t index)
{
    const struct delta_params *delta = &test->delta;
    size_t within = index % pages_state_values(test);
    size_t each = matrix_values(delta) / delta->value_heads, item = within / each,
           at = within % each;
    enum state_part part = within < matrix_values(delta) ? STATE_MATRICES : STATE_CONVOLUTION;
    if (part == STATE_CONVOLUTION) {
        within -= matrix_values(delta);
        size_t channel = within % delta_channels(delta);
        item = channel / CONV_CHANNELS;
        at = within / delta_channels(delta) * CONV_CHANNELS + channel % CONV_CHANNELS;
    }
    const struct cache_layer *layer = own_layer(test);
    size_t page_bytes = test->config.page.bytes;
    struct place place =
        place_of_item(layer->state[part], item, layer->need.state[part].item_bytes, page_bytes);
    place.page += state_pages(test, index / pages_state_values(test));
    return place.page * page_bytes + place.byte + at * sizeof(float);
}

/* Also turns the spans' numbers of states into their pages. */
static void fill_states(struct test_case *test, const struct host_pages *pages)
{
    size_t count = 0;
    float *values = case_array(test, "states", sizeof *values, &count);
    for (size_t i = 0; i < count; i++)
        memcpy(host_page(test, pages, pages->first_state) + state_offset(test, i), &values[i],
               sizeof *values);
    free(values);
    for (uint32_t s = 0; count && s < test->counts.sequences; s++)
        for (uint32_t i = 0; i < test->step.spans[s].count; i++) {
            struct step_span *span = &test->step.spans[s].items[i];
            span->to = pages->first_state + state_pages(test, span->to);
            if (span->from != NO_STATE)
                span->from = pages->first_state + state_pages(test, span->from);
        }
}

void pages_read_states(const struct test_case *test, const struct host_pages *pages,
                       struct device *device, float *values)
{
    uint32_t states = setting(test->settings, "states");
    size_t page_bytes = test->config.page.bytes;
    char *bytes = xcalloc(state_pages(test, states), page_bytes);
    for (uint32_t i = 0; i < state_pages(test, states); i++)
        if (!device_page_read(device, test->step.page_ids[pages->first_state + i],
                              bytes + i * page_bytes))
            die("%s", device_failure());
    for (size_t i = 0; i < states * pages_state_values(test); i++)
        memcpy(&values[i], bytes + state_offset(test, i), sizeof *values);
    free(bytes);
}

/* ---- Placement */

static void scatter(struct test_case *test, struct host_pages *pages)
{
    uint32_t first = setting(test->settings, "first_pool_page"), runs = pages->count / RUN_PAGES;
    uint32_t *order = xcalloc(runs, sizeof *order);
    for (uint32_t i = 0; i < runs; i++) {
        uint32_t other = random_bits(runs, i) % (i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    test->step.page_ids = xcalloc(pages->count, sizeof *test->step.page_ids);
    for (uint32_t id = 0; id < pages->count; id++)
        test->step.page_ids[id] = first + order[id / RUN_PAGES] * RUN_PAGES + id % RUN_PAGES;
    test->counts.page_ids = test->config.limits.page_ids = pages->count;
    pages->pool_pages = first + pages->count;
    free(order);
}

struct host_pages pages_build(struct test_case *test)
{
    const json_t *adapters = json_object_get(test->settings, "adapters");
    uint32_t *first_pages = xcalloc(json_array_size(adapters), sizeof *first_pages);
    const struct cache_shape *cache = &test->config.cache.shape;
    struct host_pages pages = {0};
    for (uint32_t s = 0; s < test->counts.sequences; s++) {
        struct step_sequence *sequence = &test->step.sequences[s];
        /* A kernel that looks for the block behind the window finds NaN. */
        pages.count += cache->block_pages[CACHE_WINDOW];
        sequence->first_page_id = pages.count;
        for (int group = 0; group < KV_GROUPS; group++)
            pages.count += cache_step_pages(cache, group, sequence->position, sequence->rows);
    }
    for (size_t i = 0; i < json_array_size(adapters); i++) {
        first_pages[i] = pages.count;
        pages.count += pack_adapter(test, json_array_get(adapters, i), NULL);
    }
    for (uint32_t t = 0; t < test->counts.terms; t++)
        test->step.terms[t].first_page_id = first_pages[test->step.terms[t].first_page_id];

    pages.first_state = pages.count;
    pages.count += state_pages(test, setting(test->settings, "states"));
    pages.count = round_up(pages.count, RUN_PAGES);
    pages.size_bytes = (uint64_t)pages.count * test->config.page.bytes;
    pages.bytes =
        mmap(NULL, pages.size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages.bytes == MAP_FAILED)
        die("no memory for %u host pages", pages.count);
    memset(pages.bytes, 0xff, pages.size_bytes);
    if (!test->delta.key_dim)
        fill_kv(test, &pages);
    fill_states(test, &pages);
    for (size_t i = 0; i < json_array_size(adapters); i++)
        pack_adapter(test, json_array_get(adapters, i), host_page(test, &pages, first_pages[i]));
    scatter(test, &pages);
    free(first_pages);
    return pages;
}

void pages_free(struct host_pages *pages)
{
    munmap(pages->bytes, pages->size_bytes);
}

void pages_upload(const struct test_case *test, const struct host_pages *pages,
                  struct device *device)
{
    uint32_t granted = pages->pool_pages, count = pages->count / RUN_PAGES;
    struct page_run *runs = xcalloc(count, sizeof *runs);
    for (uint32_t id = 0; id < pages->count; id += RUN_PAGES)
        runs[id / RUN_PAGES] = (struct page_run){id, test->step.page_ids[id], RUN_PAGES};
    if (!device_pool_new(device, 0, &granted))
        die("%s", device_failure());
    device_set_host_cache(device, pages->bytes, pages->size_bytes);
    if (!device_copy(device, runs, count))
        die("%s", device_failure());
    free(runs);
}
