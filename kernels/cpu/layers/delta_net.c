/* delta_net.c - Gated DeltaNet: a short convolution, and then the delta rule.
 *
 * A task is one item of one sequence's state, which stays in the cache while the task goes through
 * the rows one by one. So a row's bits don't depend on where steps and spans are cut.
 */
#include <math.h>
#include <string.h>

#include "kernels/cpu/layers/norm.h"

#define LENGTH_EPSILON 1e-6F

struct recurring {
    const struct device *device;
    const struct delta_net *net;
};

static float *gates_of(const struct device *device, uint32_t row)
{
    return row_of(device->work.delta_gates, row, cpu_gate_stride(&device->config));
}

static size_t key_width(const struct delta_params *params)
{
    return (size_t)params->key_heads * params->key_dim;
}

static size_t value_width(const struct delta_params *params)
{
    return (size_t)params->value_heads * params->value_dim;
}

/* ---- The projections. z waits in work.attended, and q, k and v stay in work.projected. */

static void keep_z(const struct device *device, const void *context, uint32_t row)
{
    size_t width = value_width(context);
    memcpy(row_of(device->work.attended, row, width), projected_row(device, row),
           width * sizeof(float));
}

static void project_inputs(const struct device *device, const struct delta_net *net)
{
    const struct delta_params *params = &net->params;
    struct projecting job = projecting_rows(device, &net->z, device->work.normed);
    project(&job);
    for_each_row(device, keep_z, params);

    job = projecting_rows(device, &net->ba, device->work.normed);
    job.output = device->work.delta_gates;
    job.output_stride = cpu_gate_stride(&device->config);
    job.widths[0] = job.widths[1] = params->value_heads;
    project(&job);

    job = projecting_rows(device, &net->qkv, device->work.normed);
    job.widths[0] = job.widths[1] = key_width(params);
    job.widths[2] = value_width(params);
    project(&job);
}

/* ---- The convolution */

static uint32_t conv_items(const struct delta_params *params)
{
    return divide_up(delta_channels(params), CONV_CHANNELS);
}

/* Replaces a run of a row's channels, and moves the row into the history. */
static void convolve_row(const struct recurring *job, uint32_t row, uint32_t first, float *history)
{
    size_t channels = delta_channels(&job->net->params), past = job->net->params.conv_width - 1;
    uint32_t count = smaller(CONV_CHANNELS, channels - first);
    const float *taps = job->net->conv + first;
    float *values = projected_row(job->device, row) + first;
    float sums[CONV_CHANNELS], ones[CONV_CHANNELS];
    for (uint32_t i = 0; i < count; i++) {
        sums[i] = taps[past * channels + i] * values[i];
        ones[i] = 1;
    }
    for (size_t tap = 0; tap < past; tap++)
        for (uint32_t i = 0; i < count; i++)
            sums[i] += taps[tap * channels + i] * history[tap * CONV_CHANNELS + i];
    memmove(history, history + CONV_CHANNELS, (past - 1) * CONV_CHANNELS * sizeof *history);
    memcpy(history + (past - 1) * CONV_CHANNELS, values, count * sizeof *history);
    job->device->loops->swiglu(values, sums, ones, count);
}

static void convolve(const void *context, uint32_t task, uint32_t thread)
{
    (void)thread;
    const struct recurring *job = context;
    uint32_t items = conv_items(&job->net->params), item = task % items;
    const struct step_spans *spans = &job->device->step->spans[task / items];
    for (const struct step_span *span = spans->items; span < spans->items + spans->count; span++) {
        float *history =
            state_for_span(job->device, span, job->net->layer, STATE_CONVOLUTION, item);
        for (uint32_t i = 0; i < span->rows; i++)
            convolve_row(job, span->first_row + i, item * CONV_CHANNELS, history);
    }
}

/* ---- The delta rule */

static float dot(const struct device *device, const float *a, const float *b, uint32_t count)
{
    float sum = 0;
    device->loops->multiply_transposed(&(struct gemm){
        .out = &sum, .x = a, .w = b, .dtype = DTYPE_F32, .rows = 1, .depth = count, .width = 1});
    return sum;
}

static float softplus(float x)
{
    return fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
}

/* Scales q and k, and turns b into the rule's rate and a into the state's decay. */
static void prepare_row(const struct device *device, const void *context, uint32_t row)
{
    const struct delta_net *net = context;
    const struct delta_params *params = &net->params;
    for (uint32_t h = 0; h < 2 * params->key_heads; h++) {
        float *head = row_of(projected_row(device, row), h, params->key_dim);
        float scale = 1 / sqrtf(dot(device, head, head, params->key_dim) + LENGTH_EPSILON);
        if (h < params->key_heads)
            scale /= sqrtf((float)params->key_dim);
        for (uint32_t i = 0; i < params->key_dim; i++)
            head[i] *= scale;
    }
    float *rates = gates_of(device, row), *decays = rates + params->value_heads;
    for (uint32_t h = 0; h < params->value_heads; h++) {
        rates[h] = sigmoid(rates[h]);
        decays[h] = expf(-expf(net->a_log[h]) * softplus(decays[h] + net->dt_bias[h]));
    }
}

/* The new state is decay S + k change', so its answer to q follows from the old one's answers to q
 * and k, and one reading of S gives both. */
static void apply_rule(const struct recurring *job, uint32_t row, uint32_t head,
                       float *restrict state)
{
    const struct device *device = job->device;
    const struct delta_params *params = &job->net->params;
    uint32_t width = params->value_dim, key_head = head / (params->value_heads / params->key_heads);
    float *inputs = projected_row(device, row);
    const float *q = row_of(inputs, key_head, params->key_dim), *k = q + key_width(params);
    const float *v = row_of(inputs + 2 * key_width(params), head, width);
    float rate = gates_of(device, row)[head];
    float decay = gates_of(device, row)[params->value_heads + head];

    float answers[2 * MAX_HEAD_DIM], *out = answers, *change = answers + width;
    memset(answers, 0, 2 * sizeof(float) * width);
    device->loops->multiply(&(struct gemm){answers, width, q, key_width(params), state, width,
                                           DTYPE_F32, .rows = 2, params->key_dim, width});
    float overlap = dot(device, q, k, params->key_dim);
    for (uint32_t j = 0; j < width; j++) {
        change[j] = rate * (v[j] - decay * change[j]);
        out[j] = decay * out[j] + overlap * change[j];
    }
    for (size_t i = 0; i < params->key_dim; i++)
        for (size_t j = 0; j < width; j++)
            state[i * width + j] = decay * state[i * width + j] + k[i] * change[j];

    float *z = row_of(row_of(device->work.attended, row, value_width(params)), head, width);
    normalize(device, row, job->net->norm, out, out, width);
    device->loops->swiglu(z, z, out, width);
}

static void recur(const void *context, uint32_t task, uint32_t thread)
{
    (void)thread;
    const struct recurring *job = context;
    uint32_t heads = job->net->params.value_heads, head = task % heads;
    const struct step_spans *spans = &job->device->step->spans[task / heads];
    for (const struct step_span *span = spans->items; span < spans->items + spans->count; span++) {
        float *state = state_for_span(job->device, span, job->net->layer, STATE_MATRICES, head);
        for (uint32_t i = 0; i < span->rows; i++)
            apply_rule(job, span->first_row + i, head, state);
    }
}

void kernel_delta_net(struct device *device, const struct delta_net *net)
{
    struct recurring job = {device, net};
    uint32_t sequences = device->step->counts->sequences;
    project_inputs(device, net);
    threads_run(device->threads, sequences * conv_items(&net->params), convolve, &job);
    for_each_row(device, prepare_row, net);
    threads_run(device->threads, sequences * net->params.value_heads, recur, &job);
}
