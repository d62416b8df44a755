#include "api/dialects/pooling/request.h"

#include <string.h>

#include "api/dialects/openai/input.h"
#include "api/dialects/openai/request.h"
#include "api/dialects/unsupported.h"
#include "api/generation/input/head_input.h"
#include "api/generation/tasks.h"
#include "base/memory.h"

static const struct unsupported_field unsupported[] = {
    {"stream", {"false"}},
    {"padding", {"\"do_not_pad\""}},
    {"endianness", {"\"native\"", "\"little\""}},
    {"max_tokens_per_query", {"0"}},
    {"max_tokens_per_doc", {"0"}},
    {"instruction", {0}},
    {"chat_template", {0}},
    {0},
};

static bool read_common(const json_t *body, struct generation_request *request, bool activates,
                        struct error *err)
{
    struct pooling_state *state = request->dialect_state;
    state->activates = activates;
    request->max_tokens = 0;
    if (json_field(body, "normalize"))
        return fail_field(err, "normalize", "normalize is not supported; use use_activation");
    if (!unsupported_refuse(body, unsupported, err) || !openai_read_basics(body, request, err))
        return false;
    request->input.keep_start |= !json_field(body, "truncation_side");
    return json_read_bool(body, "use_activation", &state->activates, err);
}

static bool check_count(const json_t *items, const char *field, struct error *err)
{
    return json_array_size(items) <= MAX_CHOICES ||
           fail_field(err, field, "%s has %zu items, and the limit is %d; split the request", field,
                      json_array_size(items), MAX_CHOICES);
}

/* ---- Texts, token ids and messages */

static bool is_conversation(const json_t *value)
{
    return json_is_object(json_array_get(value, 0));
}

static bool read_conversations(const json_t *body, const json_t *conversations,
                               struct prompt_input *input, struct error *err)
{
    json_t *one = json_copy((json_t *)body), *messages;
    if (!json_field(body, "add_generation_prompt"))
        json_put(one, "add_generation_prompt", json_false());
    input->conversations = json_array();
    bool ok = true;
    for (size_t i = 0; ok && (messages = json_array_get(conversations, i)); i++) {
        json_decref(input->tools);
        json_decref(input->variables);
        input->tools = input->variables = NULL;
        json_object_set(one, "messages", messages);
        ok = openai_read_messages(one, input, err);
        json_array_append_new(input->conversations, input->messages);
        input->messages = NULL;
    }
    json_decref(one);
    return ok;
}

static bool read_prompts(const json_t *body, json_t *prompts, struct prompt_input *input,
                         struct error *err)
{
    input->field = "input";
    input->prompts = json_incref(prompts);
    input->add_special_tokens = true;
    json_type type = json_typeof(json_array_get(prompts, 0));
    for (size_t i = 0; i < json_array_size(prompts); i++)
        if (json_typeof(json_array_get(prompts, i)) != type ||
            (type != JSON_STRING && type != JSON_ARRAY))
            return fail_field(err, "input",
                              "input must be a string, an array of token ids, or an array of one "
                              "of those kinds");
    return json_read_bool(body, "add_special_tokens", &input->add_special_tokens, err);
}

static bool read_input(const json_t *body, struct prompt_input *input, struct error *err)
{
    bool has_messages = json_field(body, "messages");
    const char *field = has_messages ? "messages" : "input";
    json_t *given = json_field(body, field);
    if (!given || (has_messages && json_field(body, "input")))
        return fail_field(err, "input", "give either input or messages");
    const json_t *first = json_array_get(given, 0);
    bool several = json_is_array(first) || (json_is_string(first) && !has_messages);
    json_t *items = several ? json_incref(given) : json_pack("[O]", given);
    bool ok =
        check_count(items, field, err) && (has_messages || is_conversation(json_array_get(items, 0))
                                               ? read_conversations(body, items, input, err)
                                               : read_prompts(body, items, input, err));
    json_decref(items);
    return ok;
}

static bool read_encoding(const json_t *body, struct pooling_state *state, struct error *err)
{
    static const char *const dtypes[] = {
        [DTYPE_F32] = "float32", [DTYPE_F16] = "float16", [DTYPE_BF16] = "bfloat16"};
    const char *format = "float", *dtype = dtypes[DTYPE_F32];
    if (!json_read_string(body, "encoding_format", &format, err) ||
        !json_read_string(body, "embed_dtype", &dtype, err) ||
        !json_read_count(body, "dimensions", 1, INT32_MAX, &state->dimensions, err))
        return false;
    state->as_base64 = strcmp(format, "base64") == 0;
    if (!state->as_base64 && strcmp(format, "float") != 0)
        return fail_field(err, "encoding_format", "encoding_format must be float or base64");
    for (state->dtype = 0; state->dtype < COUNT_OF(dtypes); state->dtype++)
        if (strcmp(dtype, dtypes[state->dtype]) == 0)
            return true;
    return fail_field(err, "embed_dtype", "embed_dtype must be float32, float16 or bfloat16");
}

bool pooling_parse_classify(const json_t *body, struct generation_request *request,
                            struct error *err)
{
    return read_input(body, &request->input, err) && read_common(body, request, true, err);
}

bool pooling_parse_embeddings(const json_t *body, struct generation_request *request,
                              struct error *err)
{
    return pooling_parse_classify(body, request, err) &&
           read_encoding(body, request->dialect_state, err);
}

bool pooling_parse_raw(const json_t *body, struct generation_request *request, struct error *err)
{
    struct pooling_state *state = request->dialect_state;
    return read_input(body, &request->input, err) && read_common(body, request, false, err) &&
           read_encoding(body, state, err) && json_read_string(body, "task", &state->task, err);
}

/* ---- Pairs */

static bool read_texts(const json_t *body, const char *field, json_t **out, struct error *err)
{
    json_t *given = json_field(body, field);
    *out = json_is_array(given) ? json_incref(given) : json_pack("[O?]", given);
    bool ok = json_array_size(*out) > 0;
    for (size_t i = 0; ok && i < json_array_size(*out); i++)
        ok = json_is_string(json_array_get(*out, i));
    return ok ? check_count(*out, field, err)
              : fail_field(err, field, "%s must be a string, or an array of at least one", field);
}

static bool read_pairs(const json_t *body, const char *queries, const char *documents,
                       struct generation_request *request, struct error *err)
{
    struct pooling_state *state = request->dialect_state;
    request->input.field = documents;
    request->input.add_special_tokens = true;
    if (!read_texts(body, queries, &state->queries, err) ||
        !read_texts(body, documents, &state->documents, err))
        return false;
    size_t count = json_array_size(state->queries);
    if (count > 1 && count != json_array_size(state->documents))
        return fail_field(err, queries, "%s must have one text, or as many as %s", queries,
                          documents);
    if (json_object_size(json_field(body, "chat_template_kwargs")))
        return fail_field(err, "chat_template_kwargs",
                          "chat_template_kwargs is not supported for pairs; leave it out");
    return json_read_bool(body, "add_special_tokens", &request->input.add_special_tokens, err) &&
           read_common(body, request, true, err);
}

bool pooling_parse_score(const json_t *body, struct generation_request *request, struct error *err)
{
    static const char *const spellings[][2] = {
        {"queries", "documents"}, {"queries", "items"}, {"data_1", "data_2"}, {"text_1", "text_2"}};
    for (size_t i = 0; i < COUNT_OF(spellings); i++)
        if (json_field(body, spellings[i][0]) && json_field(body, spellings[i][1]))
            return read_pairs(body, spellings[i][0], spellings[i][1], request, err);
    return fail_field(err, "queries", "give queries and documents, or text_1 and text_2");
}

bool pooling_parse_rerank(const json_t *body, struct generation_request *request, struct error *err)
{
    struct pooling_state *state = request->dialect_state;
    state->returns_documents = true;
    if (!json_is_string(json_field(body, "query")))
        return fail_field(err, "query", "query must be a string");
    return read_pairs(body, "query", "documents", request, err) &&
           json_read_count(body, "top_n", 0, INT32_MAX, &state->top_n, err) &&
           json_read_bool(body, "return_documents", &state->returns_documents, err);
}

/* ---- Once the model is known */

static bool list_pairs(const struct pooling_state *state, const struct head *head,
                       struct prompt_input *input, struct error *err)
{
    if (head->task == TASK_EMBED) {
        input->prompts = json_copy(state->queries);
        json_array_extend(input->prompts, state->documents);
        return json_array_size(input->prompts) <= MAX_CHOICES ||
               fail_field(err, input->field,
                          "queries and documents are more than %d together; split the request",
                          MAX_CHOICES);
    }
    if (json_array_size(head->labels) != 1)
        return fail_field(err, "model",
                          "a score needs a classifier with one output, and this one has %zu; use "
                          "/classify",
                          json_array_size(head->labels));
    input->prompts = json_array();
    input->seconds = json_incref(state->documents);
    for (size_t i = 0; i < json_array_size(state->documents); i++)
        json_array_append(input->prompts,
                          json_array_get(state->queries, i % json_array_size(state->queries)));
    return true;
}

bool pooling_fit_model(struct generation *generation, const struct inference *inference,
                       struct error *err)
{
    const struct pooling_state *state = generation->state;
    const struct head *head = served_model_head(&generation->model);
    struct prompt_input *input = &generation->request.input;
    struct pooling *pooling = &generation->request.pooling;
    *pooling = task_pooling(head, inference->models.base);
    if (state->task && strcmp(state->task, task_names[head->task]) != 0)
        return fail_field(err, "task", "task must be \"%s\" for this model, or left out",
                          task_names[head->task]);
    if (state->dimensions && head->task != TASK_EMBED)
        return fail_field(err, "dimensions", "dimensions is only for embeddings");
    if (state->dimensions > pooling->values)
        return fail_field(err, "dimensions", "dimensions can be at most %u", pooling->values);
    if (state->dimensions)
        pooling->values = state->dimensions;
    if (state->documents && !list_pairs(state, head, input, err))
        return false;
    if (prompt_input_count(input) * pooling->values > MAX_REPLY_VALUES)
        return fail_field(err, input->field,
                          "%zu inputs of %u values each are more than %u; split the request",
                          prompt_input_count(input), pooling->values, MAX_REPLY_VALUES);
    head_input_fit(input, head);
    return true;
}

void pooling_free_state(void *context)
{
    struct pooling_state *state = context;
    json_decref(state->queries);
    json_decref(state->documents);
}
