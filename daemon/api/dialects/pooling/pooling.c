#include "api/dialects/pooling/pooling.h"

#include <openssl/evp.h>
#include <stdlib.h>

#include "api/dialects/pooling/request.h"
#include "api/generation/tasks.h"
#include "base/memory.h"

/* Each is taken once, since this changes them. */
static const float *take_values(const struct generation *generation, size_t index)
{
    const struct pooling_state *state = generation->state;
    float *values = generation->choices[index].values;
    if (state->activates)
        head_activate(served_model_head(&generation->model)->activation, values,
                      generation->request.pooling.values);
    return values;
}

static json_t *base64_json(const float *values, uint32_t count, enum dtype dtype)
{
    size_t size_bytes = (size_t)count * dtype_bytes(dtype);
    unsigned char *bytes = xmalloc(size_bytes), *text = xmalloc(divide_up(size_bytes, 3) * 4 + 1);
    dtype_convert(bytes, dtype, values, DTYPE_F32, count);
    EVP_EncodeBlock(text, bytes, (int)size_bytes);
    json_t *value = json_string((char *)text);
    free(text);
    free(bytes);
    return value;
}

static json_t *values_json(const struct generation *generation, size_t index)
{
    const struct pooling_state *state = generation->state;
    const float *values = take_values(generation, index);
    uint32_t count = generation->request.pooling.values;
    if (state->as_base64)
        return base64_json(values, count, state->dtype);
    json_t *array = json_array();
    for (uint32_t i = 0; i < count; i++)
        json_array_append_new(array, json_real(values[i]));
    return array;
}

static json_t *list_reply(const struct generation *generation, const char *prefix, json_t *data)
{
    json_int_t tokens = (json_int_t)generation->usage.prompt_tokens;
    return json_pack("{s:o, s:s, s:I, s:o, s:o, s:{s:I, s:I, s:i, s:{s:I}}}", "id",
                     json_sprintf("%s-%s", prefix, generation->id), "object", "list", "created",
                     (json_int_t)generation->created_s, "model", json_text(generation->model_name),
                     "data", data, "usage", "prompt_tokens", tokens, "total_tokens", tokens,
                     "completion_tokens", 0, "prompt_tokens_details", "cached_tokens",
                     (json_int_t)generation->usage.cached_tokens);
}

/* ---- One output for each input */

static json_t *classify_reply(const struct generation *generation, const struct piece *pieces)
{
    (void)pieces;
    const json_t *labels = served_model_head(&generation->model)->labels;
    uint32_t count = generation->request.pooling.values;
    json_t *data = json_array();
    for (size_t i = 0; i < generation->choice_count; i++) {
        uint32_t best = head_likeliest(generation->choices[i].values, count);
        json_array_append_new(data,
                              json_pack("{s:I, s:s, s:o, s:i}", "index", (json_int_t)i, "label",
                                        json_string_value(json_array_get(labels, best)), "probs",
                                        values_json(generation, i), "num_classes", (int)count));
    }
    return list_reply(generation, "classify", data);
}

static json_t *list_values(const struct generation *generation, const char *object, const char *key)
{
    json_t *data = json_array();
    for (size_t i = 0; i < generation->choice_count; i++)
        json_array_append_new(data, json_pack("{s:I, s:s, s:o}", "index", (json_int_t)i, "object",
                                              object, key, values_json(generation, i)));
    return data;
}

static json_t *embeddings_reply(const struct generation *generation, const struct piece *pieces)
{
    (void)pieces;
    return list_reply(generation, "embd", list_values(generation, "embedding", "embedding"));
}

static json_t *raw_reply(const struct generation *generation, const struct piece *pieces)
{
    (void)pieces;
    return list_reply(generation, "pooling", list_values(generation, "pooling", "data"));
}

/* ---- One score for each pair */

static double score_of(const struct generation *generation, size_t pair)
{
    const struct pooling_state *state = generation->state;
    if (generation->request.pooling.kind == OUTPUT_SCORES)
        return *take_values(generation, pair);
    size_t queries = json_array_size(state->queries);
    return head_similarity(generation->choices[pair % queries].values,
                           generation->choices[queries + pair].values,
                           generation->request.pooling.values);
}

static json_t *score_reply(const struct generation *generation, const struct piece *pieces)
{
    (void)pieces;
    const struct pooling_state *state = generation->state;
    json_t *data = json_array();
    for (size_t i = 0; i < json_array_size(state->documents); i++)
        json_array_append_new(data, json_pack("{s:I, s:s, s:f}", "index", (json_int_t)i, "object",
                                              "score", "score", score_of(generation, i)));
    return list_reply(generation, "score", data);
}

struct ranked {
    size_t index;
    double score;
};

static int by_relevance(const void *left, const void *right)
{
    const struct ranked *a = left, *b = right;
    if (a->score != b->score)
        return a->score < b->score ? 1 : -1;
    return (a->index > b->index) - (a->index < b->index);
}

static json_t *rerank_reply(const struct generation *generation, const struct piece *pieces)
{
    (void)pieces;
    const struct pooling_state *state = generation->state;
    size_t count = json_array_size(state->documents);
    struct ranked *order = xcalloc(count, sizeof *order);
    for (size_t i = 0; i < count; i++)
        order[i] = (struct ranked){i, score_of(generation, i)};
    qsort(order, count, sizeof *order, by_relevance);

    json_t *results = json_array();
    for (size_t i = 0; i < count && (state->top_n == 0 || i < state->top_n); i++) {
        json_t *text = json_array_get(state->documents, order[i].index);
        json_t *document = state->returns_documents ? json_pack("{s:O}", "text", text) : NULL;
        json_array_append_new(results,
                              json_pack("{s:I, s:o*, s:f}", "index", (json_int_t)order[i].index,
                                        "document", document, "relevance_score", order[i].score));
    }
    free(order);
    json_int_t tokens = (json_int_t)generation->usage.prompt_tokens;
    return json_pack("{s:o, s:o, s:{s:I, s:I}, s:o}", "id",
                     json_sprintf("score-%s", generation->id), "model",
                     json_text(generation->model_name), "usage", "prompt_tokens", tokens,
                     "total_tokens", tokens, "results", results);
}

#define CLASSIFIERS (1U << TASK_CLASSIFY)
#define EMBEDDERS (1U << TASK_EMBED)
#define DIALECT(for_tasks, parser, writer)                                             \
    {                                                                                  \
        .tasks = (for_tasks), .parse = (parser), .fit_model = pooling_fit_model,       \
        .whole_reply = (writer), .refuse = http_refuse,                                \
        .state_bytes = sizeof(struct pooling_state), .free_state = pooling_free_state, \
    }

const struct dialect pooling_classify =
    DIALECT(CLASSIFIERS, pooling_parse_classify, classify_reply);
const struct dialect pooling_embeddings =
    DIALECT(EMBEDDERS, pooling_parse_embeddings, embeddings_reply);
const struct dialect pooling_raw = DIALECT(CLASSIFIERS | EMBEDDERS, pooling_parse_raw, raw_reply);
const struct dialect pooling_score =
    DIALECT(CLASSIFIERS | EMBEDDERS, pooling_parse_score, score_reply);
const struct dialect pooling_rerank =
    DIALECT(CLASSIFIERS | EMBEDDERS, pooling_parse_rerank, rerank_reply);
