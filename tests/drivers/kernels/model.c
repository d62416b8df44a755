#include "tests/drivers/kernels/model.h"

#include <stdlib.h>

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

/* From the case's file if there is one, or else from a seed. */
static struct matrix load_matrix(struct loader *loader, const char *name)
{
    const json_t *about =
        json_object_get(json_object_get(loader->test->settings, "matrices"), name);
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

static struct norm load_norm(struct loader *loader, const char *name, enum site site)
{
    return (struct norm){load_vector(loader, name), module_at(loader->test->layer, site)};
}

static struct test_model load(struct loader *loader)
{
    const struct test_case *test = loader->test;
    struct test_model model = {loader->device, test->layer,
                               .window = setting(test->settings, "window")};
    model.table = load_matrix(loader, "table");
    model.qkv = load_projection(loader, "qkv", "qkv.bias", SITE_Q);
    model.o = load_projection(loader, "o", "o.bias", SITE_O);
    model.gate_up = load_projection(loader, "gate_up", "gate_up.bias", SITE_GATE);
    model.down = load_projection(loader, "down", "down.bias", SITE_DOWN);
    model.attention_norm = load_norm(loader, "attention_norm", SITE_ATTENTION_NORM);
    model.mlp_norm = load_norm(loader, "mlp_norm", SITE_MLP_NORM);
    model.q_norm = load_norm(loader, "q_norm", SITE_Q_NORM);
    model.k_norm = load_norm(loader, "k_norm", SITE_K_NORM);
    model.final_norm = (struct norm){load_vector(loader, "final_norm"), MODULE_FINAL_NORM};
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
