/* attend.c - paged attention.
 *
 * A task is one row and the query heads that share a KV head, so a key or value is loaded once
 * for all of them. It goes through the tokens a chunk at a time with a running softmax: sums so
 * far are scaled down whenever a larger score turns up. Chunks start at the row's first visible
 * token and end at its own, so a row's bits don't depend on its step, and slots past the sequence,
 * which may hold anything, are never read.
 */
#include <math.h>
#include <string.h>

#include "kernels/cpu/layers/kv.h"

#define CHUNK_TOKENS 256
#define MAX_TASK_HEADS 8

struct attending {
    const struct device *device;
    uint32_t layer;
    struct attention_params params;
    const float *sinks;
    uint32_t group;      /* query heads for each KV head */
    uint32_t task_heads; /* how many of them one task takes */
};

struct head_group {
    const struct cpu_row *row;
    uint32_t kv_head;
    uint32_t heads;
    const float *queries;                          /* heads x head_dim */
    float attended[MAX_TASK_HEADS * MAX_HEAD_DIM]; /* the same, not yet divided by the totals */
    float largest[MAX_TASK_HEADS];
    float totals[MAX_TASK_HEADS];
    float scores[MAX_TASK_HEADS][CHUNK_TOKENS];
};

/* With the keys, scores += queries keys'. With the values, attended += scores values. */
static void multiply_pages(const struct attending *job, struct head_group *group, enum kv_side side,
                           uint32_t first, uint32_t count)
{
    struct kv_head head = {job->device, group->row, job->layer, side, group->kv_head};
    kv_multiply(head, first, count,
                (struct kv_product){group->scores[0], CHUNK_TOKENS, group->queries, group->attended,
                                    group->heads});
}

static void scale_head(struct head_group *group, size_t head, uint32_t head_dim, float factor)
{
    for (uint32_t i = 0; i < head_dim; i++)
        group->attended[head * head_dim + i] *= factor;
}

static void attend_chunk(const struct attending *job, struct head_group *group, uint32_t first,
                         uint32_t count)
{
    const struct loops *loops = job->device->loops;
    uint32_t head_dim = job->params.head_dim;
    float scale = job->params.scale;

    memset(group->scores, 0, group->heads * sizeof group->scores[0]);
    multiply_pages(job, group, KV_KEYS, first, count);
    for (uint32_t h = 0; h < group->heads; h++) {
        float *scores = group->scores[h];
        float largest = loops->maximum(scores, count);
        if (largest > group->largest[h]) {
            float fade = expf((group->largest[h] - largest) * scale);
            scale_head(group, h, head_dim, fade);
            group->totals[h] *= fade;
            group->largest[h] = largest;
        }
        group->totals[h] += loops->exponentiate(scores, scores, count, group->largest[h], scale);
    }
    multiply_pages(job, group, KV_VALUES, first, count);
}

/* Rows vary fastest among the tasks, so a thread finds a prompt's keys still in its cache. */
static void attend_group(const void *context, uint32_t task, uint32_t thread)
{
    (void)thread;
    const struct attending *job = context;
    const struct cpu_workspace *work = &job->device->work;
    const struct attention_params *params = &job->params;
    uint32_t row = task % work->all_rows.rows, share = task / work->all_rows.rows;
    uint32_t shares = divide_up(job->group, job->task_heads);
    uint32_t kv_head = share / shares, within = share % shares * job->task_heads;
    size_t offset =
        ((size_t)row * params->heads + (size_t)kv_head * job->group + within) * params->head_dim;

    struct head_group group; /* no initializer, which would clear all the scores */
    group.row = &work->rows[row];
    group.kv_head = kv_head;
    group.heads = smaller(job->task_heads, job->group - within);
    group.queries = work->queries + offset;
    memset(group.attended, 0, sizeof(float) * group.heads * params->head_dim);
    for (uint32_t h = 0; h < group.heads; h++) {
        uint32_t head = kv_head * job->group + within + h;
        group.largest[h] = job->sinks ? job->sinks[head] / params->scale : -INFINITY;
        group.totals[h] = job->sinks ? 1 : 0;
    }

    uint32_t end = group.row->position + 1;
    uint32_t first = params->window && end > params->window ? end - params->window : 0;
    for (; first < end; first += CHUNK_TOKENS)
        attend_chunk(job, &group, first, smaller(CHUNK_TOKENS, end - first));
    for (uint32_t h = 0; h < group.heads; h++)
        scale_head(&group, h, params->head_dim, 1 / group.totals[h]);

    float *out = work->attended + offset;
    for (uint32_t i = 0; i < group.heads * params->head_dim; i++)
        out[i] = params->gated ? group.attended[i] * sigmoid(out[i]) : group.attended[i];
}

void kernel_attend(struct device *device, const struct attention *attention)
{
    const struct attention_params *params = &attention->params;
    uint32_t groups = device->work.all_rows.rows * params->kv_heads;
    if (!groups)
        return;

    /* A small batch splits its groups rather than leave threads idle. */
    struct attending job = {device, attention->layer, *params, attention->sinks,
                            .group = params->heads / params->kv_heads};
    uint32_t wanted_shares = divide_up(cpu_thread_count(&device->config), groups);
    job.task_heads = smaller(MAX_TASK_HEADS, divide_up(job.group, wanted_shares));
    threads_run(device->threads, groups * divide_up(job.group, job.task_heads), attend_group, &job);
}
