/* layers.c - every kernel but attention: a projection, then some work on each row by itself. */
#include <math.h>
#include <string.h>

#include "kernels/cpu/adapter.h"
#include "kernels/cpu/project.h"
#include "kernels/cpu/weights.h"

/* What the row functions below need; each kernel fills its part. */
struct row_job {
    const struct device *device;
    void (*epilogue)(const struct row_job *job, uint32_t row);
    const struct matrix *table;
    uint32_t layer;
    struct norm norm;
    struct norm q_norm;
    struct norm k_norm;
};

/* A row is about a microsecond of work, too little to hand to another thread. */
#define TASK_ROWS 8

static void epilogue_task(const void *context, uint32_t task, uint32_t thread)
{
    (void)thread;
    const struct row_job *job = context;
    uint32_t end = smaller((task + 1) * TASK_ROWS, job->device->work.all_rows.rows);
    for (uint32_t row = task * TASK_ROWS; row < end; row++)
        job->epilogue(job, row);
}

static void run_epilogue(const struct row_job *job)
{
    threads_run(job->device->threads, divide_up(job->device->work.all_rows.rows, TASK_ROWS),
                epilogue_task, job);
}

static float *row_of(float *activation, uint32_t row, size_t width)
{
    return activation + row * width;
}

static float *projected_row(const struct device *device, uint32_t row)
{
    return row_of(device->work.projected, row, cpu_projected_stride(&device->config.shape));
}

/* The job of projecting every row into work.projected. The caller adds the widths. */
static struct projecting projecting_rows(const struct device *device,
                                         const struct projection *projection, const float *input)
{
    return (struct projecting){
        .device = device,
        .projection = projection,
        .batch = &device->work.all_rows,
        .input = input,
        .output = device->work.projected,
        .output_stride = cpu_projected_stride(&device->config.shape),
    };
}

/* ---- RMSNorm */

static void normalize(const struct device *device, uint32_t row, struct norm norm, float *out,
                      const float *x, uint32_t width)
{
    float squares = 0;
    device->loops->multiply_transposed(&(struct gemm){.out = &squares,
                                                      .x = x,
                                                      .w = x,
                                                      .dtype = DTYPE_F32,
                                                      .rows = 1,
                                                      .depth = width,
                                                      .width = 1});
    float scale = 1 / sqrtf(squares / (float)width + device->config.norm_epsilon);

    const struct step_segment *segment = device->work.rows[row].segment;
    struct adapter adapter = {0};
    if (segment && segment->terms)
        adapter = adapter_of(device, segment->first_term, norm.module);
    bool replaced = adapter.module && adapter.module->has_gain;

    for (uint32_t first = 0; first < width; first += TILE_COLUMNS) {
        const float *weight =
            replaced ? adapter_value(&adapter, adapter.module->gain, first) : norm.weight + first;
        for (uint32_t i = 0; i < smaller(TILE_COLUMNS, width - first); i++)
            out[first + i] = weight[i] * (x[first + i] * scale);
    }
}

static void normalize_residual(const struct row_job *job, uint32_t row)
{
    const struct cpu_workspace *work = &job->device->work;
    uint32_t hidden = job->device->config.shape.hidden;
    normalize(job->device, row, job->norm, row_of(work->normed, row, hidden),
              row_of(work->residual, row, hidden), hidden);
}

void cpu_normalize_residual(const struct device *device, struct norm norm)
{
    run_epilogue(&(struct row_job){device, normalize_residual, .norm = norm});
}

/* ---- The embedding */

/* With a one-hot input, A x is the token's column of A. */
static void expand_token(const struct adapter *adapter, uint32_t token, struct patch patch)
{
    const struct device_config *config = &adapter->device->config;
    const struct packed_module *module = adapter->module;
    for (uint32_t band = 0; band < band_count(module->rank); band++) {
        float low[TILE_ROWS];
        for (uint32_t i = 0; i < band_rows(module->rank, band); i++) {
            const void *a = adapter_element(adapter, module->a, module->rank, adapter->term->vocab,
                                            band * TILE_ROWS + i, token);
            dtype_convert(&low[i], DTYPE_F32, a, config->page.dtype, 1);
            low[i] *= adapter->term->weight * module->scale;
        }
        adapter_expand(adapter, config->shape.hidden, band, low, patch);
    }
}

static void adapt_embedding(const struct adapter *adapter, uint32_t token, float *values)
{
    const struct device_config *config = &adapter->device->config;
    const struct packed_module *module = adapter->module;
    uint32_t hidden = config->shape.hidden, own = adapter_find_row(adapter, token);
    bool replaced = own < module->row_count && adapter_row_token(adapter, own) == token;

    for (uint32_t column = 0; column < hidden; column += TILE_COLUMNS) {
        struct patch patch = {values + column, 0, 1, column,
                              smaller(TILE_COLUMNS, hidden - column)};
        if (replaced)
            dtype_convert(
                patch.values, DTYPE_F32,
                adapter_element(adapter, module->rows, module->row_count, hidden, own, column),
                config->page.dtype, patch.width);
        if (token < adapter->term->vocab)
            expand_token(adapter, token, patch);
        adapter_apply_vectors(adapter, patch);
    }
}

static void embed_row(const struct row_job *job, uint32_t row)
{
    const struct device *device = job->device;
    uint32_t hidden = device->config.shape.hidden, token = device->step->tokens[row];
    float *residual = row_of(device->work.residual, row, hidden);
    if (token < job->table->rows)
        matrix_read_row(device, job->table, token, residual);
    else
        memset(residual, 0, hidden * sizeof *residual);

    const struct step_segment *segment = device->work.rows[row].segment;
    for (uint32_t i = 0; segment && i < segment->terms; i++) {
        struct adapter adapter = adapter_of(device, segment->first_term + i, MODULE_EMBEDDING);
        adapt_embedding(&adapter, token, residual);
    }
    normalize_residual(job, row);
}

void kernel_embed(struct device *device, const struct matrix *table, struct norm norm)
{
    run_epilogue(&(struct row_job){device, embed_row, .table = table, .norm = norm});
}

/* ---- Queries, keys and values */

static void norm_and_turn(const struct device *device, uint32_t row, struct norm norm, float *heads,
                          uint32_t count)
{
    uint32_t head_dim = device->config.shape.head_dim, half = head_dim / 2;
    const float *cosines = row_of(device->work.turns, row, head_dim), *sines = cosines + half;
    for (uint32_t h = 0; h < count; h++) {
        float *head = row_of(heads, h, head_dim);
        if (norm.weight)
            normalize(device, row, norm, head, head, head_dim);
        for (uint32_t i = 0; i < half; i++) {
            float first = head[i], second = head[half + i];
            head[i] = first * cosines[i] - second * sines[i];
            head[half + i] = second * cosines[i] + first * sines[i];
        }
    }
}

static void store_kv(const struct row_job *job, uint32_t row, enum kv_side side, float *heads)
{
    const struct device_config *config = &job->device->config;
    const struct cpu_row *at = &job->device->work.rows[row];
    for (uint32_t h = 0; h < config->shape.kv_heads; h++)
        dtype_convert(kv_at(job->device, at, job->layer, side, h, at->position), config->page.dtype,
                      row_of(heads, h, config->shape.head_dim), DTYPE_F32, config->shape.head_dim);
}

static void place_qkv(const struct row_job *job, uint32_t row)
{
    const struct device *device = job->device;
    const struct model_shape *shape = &device->config.shape;
    size_t query_width = (size_t)shape->heads * shape->head_dim;
    float *q = projected_row(device, row);
    float *k = q + query_width;
    float *v = row_of(k, shape->kv_heads, shape->head_dim);

    norm_and_turn(device, row, job->q_norm, q, shape->heads);
    norm_and_turn(device, row, job->k_norm, k, shape->kv_heads);
    memcpy(row_of(device->work.queries, row, query_width), q, query_width * sizeof *q);
    store_kv(job, row, KV_KEYS, k);
    store_kv(job, row, KV_VALUES, v);
}

void kernel_qkv(struct device *device, uint32_t layer, const struct projection *qkv,
                struct norm q_norm, struct norm k_norm)
{
    const struct model_shape *shape = &device->config.shape;
    struct projecting job = projecting_rows(device, qkv, device->work.normed);
    job.widths[0] = shape->heads * shape->head_dim;
    job.widths[1] = job.widths[2] = shape->kv_heads * shape->head_dim;
    project(&job);
    run_epilogue(
        &(struct row_job){device, place_qkv, .layer = layer, .q_norm = q_norm, .k_norm = k_norm});
}

/* ---- The MLP's first half */

static void activate_row(const struct row_job *job, uint32_t row)
{
    const struct device *device = job->device;
    uint32_t width = device->config.shape.intermediate;
    const float *gate = projected_row(device, row);
    device->loops->swiglu(row_of(device->work.activated, row, width), gate, gate + width, width);
}

void kernel_swiglu(struct device *device, const struct projection *gate_up)
{
    struct projecting job = projecting_rows(device, gate_up, device->work.normed);
    job.widths[0] = job.widths[1] = device->config.shape.intermediate;
    project(&job);
    run_epilogue(&(struct row_job){.device = device, .epilogue = activate_row});
}

/* ---- Back into the residual stream */

static void add_to_residual(const struct row_job *job, uint32_t row)
{
    uint32_t hidden = job->device->config.shape.hidden;
    float *residual = row_of(job->device->work.residual, row, hidden);
    const float *projected = projected_row(job->device, row);
    for (uint32_t i = 0; i < hidden; i++)
        residual[i] += projected[i];
    normalize_residual(job, row);
}

static void share_row(const struct row_job *job, uint32_t row)
{
    uint32_t hidden = job->device->config.shape.hidden;
    memcpy(row_of(cpu_own_part(job->device), row, hidden), projected_row(job->device, row),
           hidden * sizeof(float));
}

void kernel_residual(struct device *device, enum activation input,
                     const struct projection *projection, struct norm norm)
{
    const struct cpu_workspace *work = &device->work;
    struct projecting job = projecting_rows(
        device, projection, input == ACTIVATION_ATTENDED ? work->attended : work->activated);
    job.widths[0] = device->config.shape.hidden;
    project(&job);
    if (!device->exchange.barrier) {
        run_epilogue(&(struct row_job){device, add_to_residual, .norm = norm});
        return;
    }
    run_epilogue(&(struct row_job){.device = device, .epilogue = share_row});
    cpu_add_parts(device);
    cpu_normalize_residual(device, norm);
}

/* ---- The head */

bool kernel_keep_outputs(struct device *device)
{
    return device->work.output_rows.rows > 0;
}

void kernel_logits(struct device *device, const struct matrix *head)
{
    const struct cpu_workspace *work = &device->work;
    uint32_t hidden = device->config.shape.hidden;
    for (uint32_t i = 0; i < work->output_rows.rows; i++)
        memcpy(row_of(work->gathered, i, hidden),
               row_of(work->normed, device->step->outputs[i].row, hidden), hidden * sizeof(float));
    project(&(struct projecting){
        .device = device,
        .projection = &(struct projection){.weight = *head, .module = MODULE_HEAD},
        .batch = &work->output_rows,
        .input = work->gathered,
        .output = work->logits,
        .output_stride = device->config.limits.vocab,
        .widths = {device->config.limits.vocab},
    });
}
