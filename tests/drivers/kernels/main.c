/* Runs each kernel of one back end alone on a case, and writes what came out as f32 files.
 *
 *   kernels-cpu cpu        kernels-cuda cuda
 *
 * It reads pairs of lines, the folders CASE and OUT, and prints "done" after each: opening a GPU
 * takes longer than most cases do.
 *
 * Before each kernel, every activation but its inputs is set to NaN. The program itself checks
 * that a repeat gives the same bits and that nothing strays into the pool.
 */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "tests/drivers/kernels/model.h"
#include "tests/drivers/kernels/pages.h"

static void pass_embed(struct device *device, const void *context)
{
    const struct test_model *model = context;
    kernel_embed(device, &model->table, model->attention_norm);
}

static void pass_attend(struct device *device, const void *context)
{
    const struct test_model *model = context;
    kernel_attend(device, &model->attention);
}

static void pass_qkv(struct device *device, const void *context)
{
    const struct test_model *model = context;
    kernel_qkv(device, &model->attention);
}

static void pass_delta(struct device *device, const void *context)
{
    const struct test_model *model = context;
    kernel_delta_net(device, &model->delta_net);
}

static void pass_o(struct device *device, const void *context)
{
    const struct test_model *model = context;
    kernel_residual(device, ACTIVATION_ATTENDED, &model->o, &model->attention_end);
}

static void pass_swiglu(struct device *device, const void *context)
{
    const struct test_model *model = context;
    kernel_glu(device, &model->mlp);
}

/* The norm leaves more for the next GEMM than its activation, where that multiplies in FP8. */
static void pass_chained(struct device *device, const void *context)
{
    pass_o(device, context);
    pass_swiglu(device, context);
}

static void pass_down(struct device *device, const void *context)
{
    const struct test_model *model = context;
    kernel_residual(device, ACTIVATION_ACTIVATED, &model->mlp.down, &model->mlp_end);
}

static void pass_mixture(struct device *device, const void *context)
{
    const struct test_model *model = context;
    kernel_mixture(device, &model->mixture, &model->mlp_end);
}

/* The layers' inputs are no activation, so they show only through the block that takes them. */
static void pass_inputs(struct device *device, const void *context)
{
    const struct test_model *model = context;
    kernel_layer_inputs(device, &model->inputs);
    kernel_input_block(device, &model->input_block, &model->input_end);
}

/* In the last layer, whose inputs have to follow their rows. */
static void pass_kept_inputs(struct device *device, const void *context)
{
    const struct test_model *model = context;
    kernel_layer_inputs(device, &model->inputs);
    if (kernel_keep_outputs(device)) {
        kernel_input_block(device, &model->input_block, &model->input_end);
        kernel_logits(device, &model->head);
    }
}

static void pass_logits(struct device *device, const void *context)
{
    const struct test_model *model = context;
    kernel_logits(device, &model->head);
}

/* As the end of a forward pass does it. */
static void pass_kept(struct device *device, const void *context)
{
    if (kernel_keep_outputs(device)) {
        pass_o(device, context);
        pass_logits(device, context);
    }
}

static void pass_nothing(struct device *device, const void *context)
{
    (void)device;
    (void)context;
}

/* What a kernel reads or writes: the activations in their own order, and three more. */
enum {
    KV = ACTIVATION_LOGITS + 1,
    STATES,
    RESULTS,
    ARRAY_COUNT
};
static const char *const array_names[ARRAY_COUNT] = {
    "residual", "normed", "queries", "attended", "activated", "logits", "kv", "states", "results",
};

#define ONLY(name) (1U << ACTIVATION_##name)

/* Attention comes before qkv, which overwrites some of the seeded KV. */
static const struct kernel {
    const char *name;
    forward_pass *pass;
    unsigned inputs;
    unsigned outputs;
} kernels[] = {
    {"embed", pass_embed, 0, ONLY(RESIDUAL) | ONLY(NORMED)},
    {"attend", pass_attend, ONLY(QUERIES), ONLY(ATTENDED)},
    {"qkv", pass_qkv, ONLY(NORMED), ONLY(QUERIES) | 1U << KV},
    {"delta", pass_delta, ONLY(NORMED), ONLY(ATTENDED) | 1U << STATES},
    {"o", pass_o, ONLY(ATTENDED) | ONLY(RESIDUAL), ONLY(RESIDUAL) | ONLY(NORMED)},
    {"swiglu", pass_swiglu, ONLY(NORMED), ONLY(ACTIVATED)},
    {"chained", pass_chained, ONLY(ATTENDED) | ONLY(RESIDUAL), ONLY(NORMED) | ONLY(ACTIVATED)},
    {"down", pass_down, ONLY(ACTIVATED) | ONLY(RESIDUAL), ONLY(RESIDUAL) | ONLY(NORMED)},
    {"mixture", pass_mixture, ONLY(NORMED) | ONLY(RESIDUAL), ONLY(RESIDUAL) | ONLY(NORMED)},
    {"inputs", pass_inputs, ONLY(RESIDUAL), ONLY(RESIDUAL) | ONLY(NORMED)},
    {"kept_inputs", pass_kept_inputs, ONLY(RESIDUAL), ONLY(LOGITS)},
    {"logits", pass_logits, ONLY(NORMED), ONLY(LOGITS)},
    {"kept", pass_kept, ONLY(ATTENDED) | ONLY(RESIDUAL), ONLY(LOGITS)},
    {"sample", pass_nothing, ONLY(LOGITS), 1U << RESULTS},
};

struct rig {
    struct test_case test;
    struct host_pages pages;
    struct test_model model;
    const char *out_folder;
};

static void check(bool ok)
{
    if (!ok)
        die("%s", device_failure());
}

static uint32_t array_rows(const struct rig *rig, unsigned array)
{
    bool by_output = array == ACTIVATION_LOGITS || array == RESULTS;
    return by_output ? rig->test.counts.outputs : rig->test.counts.rows;
}

/* A layer's rows lie without gaps, even where they are narrower than the shape's. */
static size_t array_width(const struct rig *rig, unsigned array)
{
    const struct attention_params *layer = &rig->test.attention;
    if (array == KV)
        return 2ULL * layer->kv_heads * layer->head_dim;
    if (array == ACTIVATION_QUERIES || array == ACTIVATION_ATTENDED)
        return (size_t)layer->heads * layer->head_dim;
    if (array == ACTIVATION_ACTIVATED)
        return setting(rig->test.settings, "intermediate");
    return activation_width(&rig->test.config, array);
}

static size_t array_bytes(const struct rig *rig, unsigned array)
{
    size_t rows = array_rows(rig, array);
    if (array == RESULTS)
        return rows * sizeof(struct step_result);
    if (array == STATES)
        return (size_t)setting(rig->test.settings, "states") * pages_state_values(&rig->test) *
               sizeof(float);
    return rows * array_width(rig, array) * sizeof(float);
}

/* What the device reads or writes of an activation. */
static size_t room_bytes(const struct rig *rig, unsigned array)
{
    return sizeof(float) * array_rows(rig, array) * activation_width(&rig->test.config, array);
}

static void write_inputs(const struct rig *rig, const struct kernel *kernel)
{
    for (unsigned array = 0; array <= ACTIVATION_LOGITS; array++) {
        void *values = memset(xmalloc(room_bytes(rig, array)), 0xff, room_bytes(rig, array));
        if (kernel->inputs >> array & 1) {
            size_t size_bytes = array_bytes(rig, array), found = 0;
            void *given = case_array(&rig->test, array_names[array], 1, &found);
            if (found != size_bytes)
                die("the case's %s has %zu bytes, not %zu", array_names[array], found, size_bytes);
            memcpy(values, given, size_bytes);
            free(given);
        }
        check(device_activation_write(rig->model.device, array, array_rows(rig, array), values));
        free(values);
    }
}

static void *read_output(const struct rig *rig, unsigned array)
{
    struct device *device = rig->model.device;
    void *values = xcalloc(array < KV ? room_bytes(rig, array) : array_bytes(rig, array), 1);
    if (array == KV) {
        pages_read_new_kv(&rig->test, &rig->pages, device, values);
    } else if (array == STATES) {
        pages_read_states(&rig->test, &rig->pages, device, values);
    } else if (array == RESULTS) {
        struct step step = rig->test.step;
        step.results = values;
        check(device_sample(device, &step));
    } else {
        check(device_activation_read(device, array, array_rows(rig, array), values));
    }
    return values;
}

static void save(const struct rig *rig, const struct kernel *kernel, unsigned array,
                 const void *values)
{
    size_t size_bytes = array_bytes(rig, array);
    char *path = xasprintf("%s/%s.%s", rig->out_folder, kernel->name, array_names[array]);
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(values, 1, size_bytes, file) != size_bytes || fclose(file) != 0)
        die("cannot write %s", path);
    free(path);
}

static void run_kernel(const struct rig *rig, const struct kernel *kernel)
{
    void *first[ARRAY_COUNT] = {0};
    uint32_t runs = setting(rig->test.settings, "runs");
    if (setting(rig->test.settings, "graph_rows") > 0)
        check(device_warm_up(rig->model.device, kernel->pass, &rig->model));
    for (uint32_t run = 0; run < runs; run++) {
        write_inputs(rig, kernel);
        device_forward(rig->model.device, &rig->test.step, kernel->pass, &rig->model);
        for (unsigned array = 0; array < ARRAY_COUNT; array++) {
            if (!(kernel->outputs >> array & 1))
                continue;
            void *values = read_output(rig, array);
            if (!first[array]) {
                save(rig, kernel, array, first[array] = values);
                continue;
            }
            if (memcmp(values, first[array], array_bytes(rig, array)) != 0)
                die("%s gave other bits in %s on run %u", kernel->name, array_names[array],
                    run + 1);
            free(values);
        }
    }
    if (kernel->pass == pass_qkv && rig->test.attention.borrows)
        pages_read_new_kv(&rig->test, &rig->pages, rig->model.device, NULL);
    for (unsigned array = 0; array < ARRAY_COUNT; array++)
        free(first[array]);
}

/* What it reads and writes in this model. */
static struct kernel fitted(struct kernel kernel, const struct test_model *model)
{
    unsigned gates = model->attention.params.gated ? ONLY(ATTENDED) : 0;
    kernel.outputs |= kernel.pass == pass_qkv ? gates : 0;
    kernel.inputs |= kernel.pass == pass_attend ? gates : 0;
    if (model->attention.params.borrows)
        kernel.outputs &= ~(1U << KV);
    if ((kernel.pass == pass_down || kernel.pass == pass_mixture) &&
        !model->mlp_end.next_norm.weight)
        kernel.outputs &= ~ONLY(NORMED);
    return kernel;
}

static void run_case(enum device_kind kind, const char *folder, const char *out_folder)
{
    struct rig rig = {.out_folder = out_folder};
    case_open(&rig.test, folder);
    rig.test.config.kind = kind;
    rig.pages = pages_build(&rig.test);
    rig.model = model_load(&rig.test);
    pages_upload(&rig.test, &rig.pages, rig.model.device);

    const json_t *wanted = json_object_get(rig.test.settings, "kernels");
    for (size_t i = 0; i < COUNT_OF(kernels); i++) {
        if (json_object_get(wanted, kernels[i].name)) {
            fprintf(stderr, "running %s\n", kernels[i].name);
            struct kernel kernel = fitted(kernels[i], &rig.model);
            run_kernel(&rig, &kernel);
        }
    }
    device_close(rig.model.device);
    pages_free(&rig.pages);
    case_close(&rig.test);
}

static bool read_path(char path[PATH_MAX])
{
    if (!fgets(path, PATH_MAX, stdin))
        return false;
    path[strcspn(path, "\n")] = '\0';
    return true;
}

int main(int argc, char **argv)
{
    if (argc != 2 || (strcmp(argv[1], "cpu") != 0 && strcmp(argv[1], "cuda") != 0))
        die("usage: %s cpu|cuda", argv[0]);
    char folder[PATH_MAX], out_folder[PATH_MAX];
    while (read_path(folder) && read_path(out_folder)) {
        run_case(strcmp(argv[1], "cuda") == 0 ? DEVICE_CUDA : DEVICE_CPU, folder, out_folder);
        fputs("done\n", stderr);
    }
    return 0;
}
