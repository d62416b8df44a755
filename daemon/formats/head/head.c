#include "formats/head/head.h"

#include <math.h>
#include <string.h>

#define SMALLEST_LENGTH 1e-12 /* as in PyTorch's normalize */

const char *const task_names[] = {
    [TASK_GENERATE] = "generate",
    [TASK_CLASSIFY] = "classify",
    [TASK_EMBED] = "embed",
};

const char *const head_activation_names[] = {
    [HEAD_NONE] = "none",
    [HEAD_SOFTMAX] = "softmax",
    [HEAD_SIGMOID] = "sigmoid",
    [HEAD_NORMALIZE] = "normalize",
};

const char *task_description(enum task task)
{
    static const char *const descriptions[] = {
        [TASK_GENERATE] = "generates text",
        [TASK_CLASSIFY] = "is a classifier",
        [TASK_EMBED] = "makes embeddings",
    };
    return descriptions[task];
}

/* 0 when it is not there. */
static unsigned index_of(const json_t *name, const char *const *names, unsigned count)
{
    for (unsigned i = 0; json_is_string(name) && i < count; i++)
        if (strcmp(json_string_value(name), names[i]) == 0)
            return i;
    return 0;
}

struct head head_parse(const char *description)
{
    json_t *root = description ? json_loads(description, 0, NULL) : NULL;
    return (struct head){
        .task = index_of(json_field(root, "task"), task_names, TASK_COUNT),
        .activation =
            index_of(json_field(root, "activation"), head_activation_names, HEAD_ACTIVATION_COUNT),
        .labels = json_field(root, "labels"),
        .has_pad_token = json_field(root, "pad_token"),
        .pad_token = (uint32_t)json_integer_value(json_field(root, "pad_token")),
        .mean = json_is_true(json_field(root, "mean")),
        .dimensions = (uint32_t)json_integer_value(json_field(root, "dimensions")),
        .prompt = json_string_value(json_field(root, "prompt")),
        .as_chat = json_is_true(json_field(root, "as_chat")),
        .add_generation_prompt = json_is_true(json_field(root, "add_generation_prompt")),
        .description = root,
    };
}

void head_free(struct head *head)
{
    json_decref(head->description);
    *head = (struct head){0};
}

/* ---- Arithmetic on what the worker gave */

uint32_t head_likeliest(const float *values, uint32_t count)
{
    uint32_t best = 0;
    for (uint32_t i = 1; i < count; i++)
        if (values[i] > values[best])
            best = i;
    return best;
}

static double dot(const float *a, const float *b, uint32_t count)
{
    double sum = 0;
    for (uint32_t i = 0; i < count; i++)
        sum += (double)a[i] * b[i];
    return sum;
}

static double length_of(const float *values, uint32_t count)
{
    return fmax(sqrt(dot(values, values, count)), SMALLEST_LENGTH);
}

double head_similarity(const float *a, const float *b, uint32_t count)
{
    return dot(a, b, count) / length_of(a, count) / length_of(b, count);
}

void head_activate(enum head_activation activation, float *values, uint32_t count)
{
    double divisor = activation == HEAD_NORMALIZE ? length_of(values, count) : 1;
    if (activation == HEAD_SOFTMAX) {
        float largest = values[head_likeliest(values, count)];
        divisor = 0;
        for (uint32_t i = 0; i < count; i++)
            divisor += values[i] = expf(values[i] - largest);
    }
    for (uint32_t i = 0; i < count; i++)
        values[i] =
            activation == HEAD_SIGMOID ? 1 / (1 + expf(-values[i])) : (float)(values[i] / divisor);
}
