#include "tests/drivers/kernels/model.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/size.h"

/* Not a multiple of any back end's grouping of rows. */
#define WRITE_ROWS 37

/* Runs twice: without a device to add up the bytes, then with one. */
struct loader {
    const struct test_case *test;
    struct device *device;
    uint64_t weight_bytes;
};

static const float *load_vector(struct loader *loader, const char *name)
{
    size_t count = 0;
    float *values = case_floats(loader->test, name, &count);
    const float *vector =
        values && loader->device ? device_vector_new(loader->device, values, count) : NULL;
    loader->weight_bytes += vector_bytes(count);
    free(values);
    return vector;
}

/* Codes, scales and zeros each come from a seed of their own, as tests/twin/quant.py has it. */
static void write_quantized(struct device *device, const struct matrix *matrix, uint64_t seed,
                            float scale)
{
    uint64_t count = (uint64_t)MATRIX_ROW_GROUP * matrix->columns;
    uint64_t groups = (uint64_t)MATRIX_ROW_GROUP * group_count(matrix->quant, matrix->columns);
    uint32_t mask = (1U << code_bits(matrix->quant.kind)) - 1;
    struct quantized_rows rows = {matrix->quant, matrix->columns, xmalloc(count),
                                  xcalloc(groups, sizeof(float)), xcalloc(groups, 1)};
    for (uint32_t part = 0, row = 0; row < matrix->rows; part++, row += MATRIX_ROW_GROUP) {
        for (uint64_t i = 0; i < count; i++) {
            rows.codes[i] = random_bits(seed, part * count + i) & mask;
            rows.codes[i] -=
                matrix->quant.kind == QUANT_FP8 && (rows.codes[i] & 0x7f) == 0x7f; /* not NaN */
        }
        for (uint64_t i = 0; i < groups; i++) {
            rows.scales[i] = scale * (1 + random_signed(seed + 1000, part * groups + i) / 2);
            if (matrix->quant.kind == QUANT_UINT4)
                rows.zeros[i] = 1 + (random_bits(seed + 2000, part * groups + i) & mask);
        }
        if (!device_quantized_write(device, matrix, row, MIN(MATRIX_ROW_GROUP, matrix->rows - row),
                                    &rows))
            die("%s", device_failure());
    }
    free(rows.codes);
    free(rows.scales);
    free(rows.zeros);
}

static struct matrix load_quantized(struct loader *loader, const char *name, const json_t *about)
{
    char order_name[64];
    size_t count = 0;
    snprintf(order_name, sizeof order_name, "%s.order", name);
    uint32_t *order = case_array(loader->test, order_name, sizeof *order, &count);
    uint32_t rows = setting(about, "rows"), columns = setting(about, "columns");
    struct quant_format quant = {(int)setting(about, "kind"), setting(about, "group"),
                                 order != NULL};
    struct matrix matrix = {0};
    loader->weight_bytes += quantized_layout_of(quant, rows, columns).end;
    if (loader->device) {
        matrix = device_quantized_new(loader->device, rows, columns, quant, order);
        write_quantized(loader->device, &matrix, setting(about, "seed"), setting(about, "scale"));
    }
    free(order);
    return matrix;
}

/* From the case's file if there is one, or else from a seed. */
static struct matrix load_matrix(struct loader *loader, const char *name)
{
    const json_t *about =
        json_object_get(json_object_get(loader->test->settings, "matrices"), name);
    if (json_object_get(about, "kind"))
        return load_quantized(loader, name, about);
    uint32_t rows = setting(about, "rows"), columns = setting(about, "columns");
    loader->weight_bytes += matrix_bytes(rows, columns, loader->test->config.weight_dtype);
    if (!loader->device)
        return (struct matrix){0};

    size_t count = 0;
    struct matrix matrix = device_matrix_new(loader->device, rows, columns);
    uint16_t *values = case_array(loader->test, name, sizeof *values, &count);
    if (!values)
        device_matrix_randomize(loader->device, &matrix,
                                (struct seeded_rows){.seed = setting(about, "seed"),
                                                     .scale = setting(about, "scale"),
                                                     .rows = rows,
                                                     .whole_columns = columns});
    for (uint32_t row = 0; values && row < rows; row += WRITE_ROWS)
        if (!device_matrix_write(loader->device, &matrix, row,
                                 rows - row < WRITE_ROWS ? rows - row : WRITE_ROWS,
                                 values + (size_t)row * columns, DTYPE_F16))
            die("%s", device_failure());
    free(values);
    return matrix;
}

static struct projection load_projection(struct loader *loader, const char *name, const char *bias,
                                         enum site site)
{
    struct projection projection = {.module = module_at(loader->test->layer, site)};
    projection.weight = load_matrix(loader, name);
    projection.bias = load_vector(loader, bias);
    return projection;
}

static struct mixture load_mixture(struct loader *loader)
{
    const struct model_shape *shape = &loader->test->config.shape;
    uint32_t layer = loader->test->layer;
    static struct mlp experts[MAX_EXPERTS];
    struct projection router = {load_matrix(loader, "router"), NULL, router_module(shape, layer)};
    for (uint32_t i = 0; i < shape->experts; i++) {
        char name[32];
        snprintf(name, sizeof name, "%u.gate_up", i);
        experts[i].gate_up = (struct projection){load_matrix(loader, name), NULL,
                                                 expert_module(shape, layer, i, SITE_GATE)};
        snprintf(name, sizeof name, "%u.down", i);
        experts[i].down = (struct projection){load_matrix(loader, name), NULL,
                                              expert_module(shape, layer, i, SITE_DOWN)};
    }
    return (struct mixture){.router = router, experts};
}

static struct mlp load_mlp(struct loader *loader)
{
    struct mlp mlp = {.gate_up = load_projection(loader, "gate_up", "gate_up.bias", SITE_GATE)};
    mlp.down = load_projection(loader, "down", "down.bias", SITE_DOWN);
    return mlp;
}

static struct projection load_extra(struct loader *loader, const char *name, uint32_t slot)
{
    const struct test_case *test = loader->test;
    return (struct projection){load_matrix(loader, name), NULL,
                               extra_module(&test->config.shape, test->layer, slot)};
}

static struct delta_net load_delta_net(struct loader *loader, struct projection qkv)
{
    const struct test_case *test = loader->test;
    struct delta_net net = {test->layer, test->delta, .qkv = qkv};
    net.z = load_extra(loader, "z", SLOT_Z);
    net.ba = load_extra(loader, "ba", SLOT_B);
    net.conv = load_vector(loader, "conv");
    net.a_log = load_vector(loader, "a_log");
    net.dt_bias = load_vector(loader, "dt_bias");
    net.norm = (struct norm){load_vector(loader, "delta_norm"),
                             extra_module(&test->config.shape, test->layer, SLOT_DELTA_NORM)};
    return net;
}

static struct norm load_norm(struct loader *loader, const char *name, enum site site)
{
    return (struct norm){load_vector(loader, name), module_at(loader->test->layer, site)};
}

static struct test_model load(struct loader *loader)
{
    const struct test_case *test = loader->test;
    struct test_model model = {loader->device, .table.factor = 1, .attention_end.factor = 1,
                               .mlp_end.factor = 1};
    const struct model_shape *shape = &test->config.shape;
    model.attention.layer = test->layer;
    model.attention.params = (struct attention_params){
        shape->heads, shape->kv_heads, shape->head_dim, .window = setting(test->settings, "window"),
        .scale = 1 / sqrtf((float)shape->head_dim)};
    model.table.weight = load_matrix(loader, "table");
    model.attention.qkv = load_projection(loader, "qkv", "qkv.bias", SITE_Q);
    model.o = load_projection(loader, "o", "o.bias", SITE_O);
    model.attention.params.gated = json_is_true(json_object_get(test->settings, "gated"));
    if (test->delta.key_dim)
        model.delta_net = load_delta_net(loader, model.attention.qkv);
    if (shape->experts)
        model.mixture = load_mixture(loader);
    else
        model.mlp = load_mlp(loader);
    if (setting(test->settings, "shared") > 0) {
        model.mixture.shared = load_mlp(loader);
        model.mixture.shared_gate = load_extra(loader, "shared_gate", SLOT_SHARED_GATE);
    }
    model.attention_norm = load_norm(loader, "attention_norm", SITE_ATTENTION_NORM);
    model.attention_end.next_norm = load_norm(loader, "mlp_norm", SITE_MLP_NORM);
    model.attention.q_norm = load_norm(loader, "q_norm", SITE_Q_NORM);
    model.attention.k_norm = load_norm(loader, "k_norm", SITE_K_NORM);
    model.mlp_end.next_norm = (struct norm){load_vector(loader, "final_norm"), MODULE_FINAL_NORM};
    return model;
}

struct test_model model_load(const struct test_case *test)
{
    struct loader loader = {.test = test};
    load(&loader);
    loader.device = device_open(&test->config, loader.weight_bytes);
    if (!loader.device)
        die("%s", device_failure());
    return load(&loader);
}
