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

static uint32_t module_of(const struct loader *loader, enum site site)
{
    const struct model_shape *shape = &loader->test->config.shape;
    uint32_t layer = loader->test->layer;
    if (site >= FIRST_EXTRA_SITE)
        return extra_module(shape, layer, site - FIRST_EXTRA_SITE);
    return site == SITE_ROUTER ? router_module(shape, layer) : module_at(layer, site);
}

static struct projection load_module(struct loader *loader, const char *name, uint32_t module)
{
    char bias[64];
    snprintf(bias, sizeof bias, "%s.bias", name);
    struct projection projection = {.weight = load_matrix(loader, name), .module = module};
    projection.bias = load_vector(loader, bias);
    return projection;
}

static struct projection load_projection(struct loader *loader, const char *name, enum site site)
{
    return load_module(loader, name, module_of(loader, site));
}

/* It has no weight if the case has none. */
static struct norm load_norm(struct loader *loader, const char *name, enum site site)
{
    return (struct norm){load_vector(loader, name), module_of(loader, site)};
}

static struct mlp load_mlp(struct loader *loader, const char *prefix, uint32_t gate_module)
{
    const json_t *all = loader->test->settings;
    struct mlp mlp = {.glu = (int)setting(all, "glu"),
                      .clamp = {setting(all, "glu_limit"), setting(all, "glu_slope")}};
    char name[32];
    snprintf(name, sizeof name, "%sgate_up", prefix);
    mlp.gate_up = load_module(loader, name, gate_module);
    snprintf(name, sizeof name, "%sdown", prefix);
    mlp.down = load_module(loader, name, gate_module + SITE_DOWN - SITE_GATE);
    return mlp;
}

static struct mixture load_mixture(struct loader *loader)
{
    const struct test_case *test = loader->test;
    static struct mlp experts[MAX_EXPERTS];
    struct mixture mixture = {.router = load_projection(loader, "router", SITE_ROUTER), experts};
    for (uint32_t i = 0; i < test->config.shape.experts; i++) {
        char prefix[16];
        snprintf(prefix, sizeof prefix, "%u.", i);
        experts[i] =
            load_mlp(loader, prefix, expert_module(&test->config.shape, test->layer, i, SITE_GATE));
    }
    if (setting(test->settings, "shared") > 0)
        mixture.shared = load_mlp(loader, "", module_of(loader, SITE_GATE));
    if (setting(test->settings, "shared") > 0 && !is_set(test, "normed_experts"))
        mixture.shared_gate = load_projection(loader, "shared_gate", SITE_SHARED_GATE);
    mixture.router_norm = load_norm(loader, "router_norm", SITE_ROUTER_NORM);
    mixture.experts_norm = load_norm(loader, "experts_norm", SITE_EXPERTS_NORM);
    mixture.experts_output_norm =
        load_norm(loader, "experts_output_norm", SITE_EXPERTS_OUTPUT_NORM);
    mixture.shared_output_norm = load_norm(loader, "shared_output_norm", SITE_SHARED_OUTPUT_NORM);
    mixture.expert_scales = load_vector(loader, "expert_scales");
    return mixture;
}

static struct attention load_attention(struct loader *loader)
{
    struct attention attention = {.layer = loader->test->layer, loader->test->attention};
    attention.qkv = load_projection(loader, "qkv", SITE_Q);
    attention.q_norm = load_norm(loader, "q_norm", SITE_Q_NORM);
    attention.k_norm = load_norm(loader, "k_norm", SITE_K_NORM);
    attention.sinks = load_vector(loader, "sinks");
    return attention;
}

static struct delta_net load_delta_net(struct loader *loader, struct projection qkv)
{
    struct delta_net net = {loader->test->layer, loader->test->delta, .qkv = qkv};
    net.z = load_projection(loader, "z", SITE_DELTA_Z);
    net.ba = load_projection(loader, "ba", SITE_DELTA_B);
    net.conv = load_vector(loader, "conv");
    net.a_log = load_vector(loader, "a_log");
    net.dt_bias = load_vector(loader, "dt_bias");
    net.norm = load_norm(loader, "delta_norm", SITE_DELTA_NORM);
    return net;
}

static struct block_end load_end(struct loader *loader, const char *output_norm, enum site site)
{
    struct block_end end = {.output_norm = load_norm(loader, output_norm, site),
                            .factor = setting(loader->test->settings, "residual_factor")};
    end.scale = load_vector(loader, "layer_scale");
    return end;
}

/* As in Gemma 4, the input block's end then takes the next norm from the MLP's. */
static void load_inputs(struct loader *loader, struct test_model *model)
{
    model->inputs.table = load_matrix(loader, "inputs_table");
    model->inputs.projection = load_projection(loader, "inputs_projection", SITE_INPUTS_PROJECTION);
    model->inputs.norm = load_norm(loader, "inputs_norm", SITE_INPUTS_NORM);
    model->input_block.layer = loader->test->layer;
    model->input_block.gate = load_projection(loader, "input_gate", SITE_INPUT_GATE);
    model->input_block.output = load_projection(loader, "input_output", SITE_INPUT_OUTPUT);
    model->input_end = load_end(loader, "input_output_norm", SITE_INPUT_OUTPUT_NORM);
    model->input_end.next_norm = model->mlp_end.next_norm;
    model->mlp_end.next_norm = (struct norm){0};
}

static struct test_model load(struct loader *loader)
{
    const struct test_case *test = loader->test;
    struct test_model model = {loader->device,
                               .inputs.width = setting(test->settings, "input_width")};
    model.table = (struct vocab_matrix){load_matrix(loader, "table"),
                                        .factor = setting(test->settings, "embedding_factor")};
    model.head = (struct vocab_matrix){model.table.weight, setting(test->settings, "logit_factor"),
                                       setting(test->settings, "logit_cap")};
    model.attention_norm = load_norm(loader, "attention_norm", SITE_ATTENTION_NORM);
    model.attention = load_attention(loader);
    if (test->delta.key_dim)
        model.delta_net = load_delta_net(loader, model.attention.qkv);
    model.o = load_projection(loader, "o", SITE_O);
    model.attention_end = load_end(loader, "attention_output_norm", SITE_ATTENTION_OUTPUT_NORM);
    model.attention_end.next_norm = load_norm(loader, "mlp_norm", SITE_MLP_NORM);
    if (test->config.shape.experts)
        model.mixture = load_mixture(loader);
    else
        model.mlp = load_mlp(loader, "", module_of(loader, SITE_GATE));
    model.mlp_end = load_end(loader, "mlp_output_norm", SITE_MLP_OUTPUT_NORM);
    model.mlp_end.next_norm = (struct norm){load_vector(loader, "final_norm"), MODULE_FINAL_NORM};
    if (model.inputs.width)
        load_inputs(loader, &model);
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
