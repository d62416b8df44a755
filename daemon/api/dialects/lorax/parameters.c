#include "api/dialects/lorax/parameters.h"

#include <event2/util.h>
#include <math.h>
#include <string.h>

#include "api/dialects/openai/structure.h"
#include "base/memory.h"

#define MAX_WEIGHT 1000

/* A seed that is reported has to survive a client that holds numbers as doubles. */
#define RANDOM_SEED_BITS 52

/* ---- Sampling */

static bool read_numbers(const json_t *parameters, struct sampling *sampling, struct error *err)
{
    *sampling = SAMPLING_GREEDY;
    sampling->temperature = 1;
    sampling->penalties_count_prompt = true;
    sampling->logprobs_mode = PROCESSED_LOGPROBS; /* whatever --logprobs-mode says */
    return sampling_read_numbers(parameters, sampling, err) &&
           json_read_count(parameters, "top_k", 1, INT32_MAX, &sampling->top_k, err);
}

static bool read_sampling(const json_t *parameters, struct generation_request *request,
                          struct error *err)
{
    struct sampling *sampling = &request->sampling;
    bool sample = false;
    if (!read_numbers(parameters, sampling, err) ||
        !json_read_bool(parameters, "do_sample", &sample, err) ||
        !generation_request_read_seed(parameters, request, err) ||
        !json_read_count(parameters, "best_of", 1, MAX_SAMPLES, &request->samples, err))
        return false;
    sample = sample || (sampling->temperature != 0 && sampling->temperature != 1) ||
             sampling->top_k || sampling->top_p < 1 || sampling->typical_p < 1;
    if (!sample)
        sampling->temperature = 0;
    bool has_seed = request->seeded;
    if (!has_seed) {
        evutil_secure_rng_get_bytes(&sampling->seed, sizeof sampling->seed);
        sampling->seed &= ((uint64_t)1 << RANDOM_SEED_BITS) - 1;
    }
    request->seeded = request->seeds_count_up = true;
    return request->samples == 1 || (sampling->temperature > 0 && !request->stream && !has_seed) ||
           fail_field(err, "best_of", "best_of above 1 needs sampling, no seed and no stream");
}

/* ---- Adapters */

static bool read_recipe(const json_t *merge, struct blend_recipe *recipe, struct error *err)
{
    static const struct {
        const char *name;
        enum blend_pruning pruning;
        bool elects;
    } strategies[] = {
        {"linear", PRUNE_NOTHING, false},
        {"ties", PRUNE_SMALLEST, true},
        {"dare_linear", PRUNE_AT_RANDOM, false},
        {"dare_ties", PRUNE_AT_RANDOM, true},
    };
    const char *strategy = "linear", *method = "total";
    double density = 0;
    if (!json_read_string(merge, "merge_strategy", &strategy, err) ||
        !json_read_string(merge, "majority_sign_method", &method, err) ||
        !json_read_number(merge, "density", 0, 1, &density, err))
        return false;
    bool by_total = strcasecmp(method, "total") == 0;
    if (!by_total && strcasecmp(method, "frequency") != 0)
        return fail(err, ERR_INVALID, "majority_sign_method must be total or frequency");
    enum blend_election election = by_total ? ELECT_BY_TOTAL : ELECT_BY_FREQUENCY;
    for (size_t i = 0; i < COUNT_OF(strategies); i++)
        if (strcasecmp(strategies[i].name, strategy) == 0) {
            /* Settings that the strategy ignores are left out, so that equal blends are made once.
             */
            *recipe = (struct blend_recipe){strategies[i].pruning,
                                            strategies[i].elects ? election : ELECT_NOTHING,
                                            strategies[i].pruning ? (float)density : 1};
            return true;
        }
    return fail(err, ERR_INVALID, "merge_strategy must be linear, ties, dare_linear or dare_ties");
}

static bool read_parts(const json_t *merge, struct model_query *query, struct error *err)
{
    const json_t *ids = json_field(merge, "ids"), *weights = json_field(merge, "weights");
    size_t count = json_array_size(ids);
    if (count == 0 || count > MAX_MIX_TERMS || json_array_size(weights) != count)
        return fail(err, ERR_INVALID, "it needs from 1 to %d ids, and as many weights",
                    MAX_MIX_TERMS);
    for (size_t i = 0; i < count; i++) {
        const json_t *id = json_array_get(ids, i), *weight = json_array_get(weights, i);
        const char *name = json_string_value(id);
        if (!name || !*name || strlen(name) != json_string_length(id))
            return fail(err, ERR_INVALID, "each id must be an adapter's name");
        if (!json_is_number(weight) || fabs(json_number_value(weight)) > MAX_WEIGHT)
            return fail(err, ERR_INVALID, "each weight must be a number from -%d to %d", MAX_WEIGHT,
                        MAX_WEIGHT);
        query->part_names[i] = name;
        query->part_weights[i] = (float)json_number_value(weight);
    }
    /* LoRAX serves a single id as it is, whatever its weight. */
    query->name = query->part_names[0];
    query->part_count = count > 1 ? (uint32_t)count : 0;
    return true;
}

static bool read_adapter(const json_t *parameters, struct model_query *query, struct error *err)
{
    const char *field = "merged_adapters";
    const json_t *merge = json_field(parameters, field);
    if (!json_read_string(parameters, "adapter_id", &query->name, err) ||
        !model_query_read_source(parameters, query, err))
        return false;
    if (merge && query->name && *query->name)
        return fail_field(err, field, "adapter_id and merged_adapters exclude each other");
    return !merge || (read_parts(merge, query, err) && read_recipe(merge, &query->recipe, err)) ||
           fail_field(err, field, "%s: %s", field, err->message);
}

/* ---- The rest */

static bool read_reporting(const json_t *parameters, struct generation_request *request,
                           struct error *err)
{
    const char *field = "decoder_input_details";
    if (!json_read_bool(parameters, "details", &request->logprobs, err) ||
        !json_read_bool(parameters, field, &request->prompt_logprobs, err) ||
        !json_read_bool(parameters, "return_full_text", &request->full_text, err) ||
        !json_read_count(parameters, "return_k_alternatives", 0, MAX_TOP_LOGPROBS,
                         &request->top_logprobs, err))
        return false;
    request->logprobs |= request->prompt_logprobs;
    return !request->prompt_logprobs || !request->stream ||
           fail_field(err, field, "%s can't be streamed", field);
}

static bool read_ending(const json_t *parameters, struct generation_request *request,
                        struct error *err)
{
    const char *field = "max_new_tokens";
    request->max_tokens_field = json_field(parameters, field) ? field : NULL;
    request->stop_at_token_ends = true;
    return json_read_count(parameters, field, 1, INT32_MAX, &request->max_tokens, err) &&
           json_read_bool(parameters, "ignore_eos_token", &request->ignore_eos, err) &&
           generation_request_read_stop(parameters, request, err);
}

static bool refuse_unsupported(const json_t *parameters, struct error *err)
{
    static const char *const switches[] = {"watermark", "apply_chat_template"};
    for (size_t i = 0; i < COUNT_OF(switches); i++)
        if (json_is_true(json_field(parameters, switches[i])))
            return fail_field(err, switches[i], "%s is not supported; leave it out", switches[i]);
    return true;
}

/* LoRAX ignores an adapter that is named outside `parameters`, and the base answers. That is
 * refused here. */
static bool refuse_misplaced_adapter(const json_t *body, struct error *err)
{
    static const char *const fields[] = {"adapter_id", "merged_adapters", "model"};
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        if (json_field(body, fields[i]))
            return fail(err, ERR_INVALID,
                        "%s is not read there; name the adapter inside parameters, as "
                        "adapter_id or merged_adapters",
                        fields[i]);
    return true;
}

bool lorax_read_inputs(const json_t *body, struct prompt_input *input, struct error *err)
{
    json_t *inputs = json_field(body, "inputs");
    input->field = "inputs";
    input->add_special_tokens = input->marks_images = true;
    if (!json_is_string(inputs))
        return fail_field(err, "inputs", "inputs must be a string");
    input->prompts = json_pack("[O]", inputs);
    return json_read_bool(body, "add_special_tokens", &input->add_special_tokens, err);
}

bool lorax_read_request(const json_t *body, struct generation_request *request, struct error *err)
{
    const json_t *parameters = json_field(body, "parameters");
    if (!lorax_read_inputs(body, &request->input, err))
        return false;
    if (json_string_length(json_field(body, "inputs")) == 0)
        return fail_field(err, "inputs", "inputs can't be empty");
    if (parameters && !json_is_object(parameters))
        return fail_field(err, "parameters", "parameters must be an object");
    request->input.truncate_field = "truncate";
    return refuse_misplaced_adapter(body, err) && refuse_unsupported(parameters, err) &&
           read_adapter(parameters, &request->model, err) &&
           read_sampling(parameters, request, err) && read_ending(parameters, request, err) &&
           read_reporting(parameters, request, err) &&
           json_read_count(parameters, request->input.truncate_field, 1, INT32_MAX,
                           &request->input.truncate, err) &&
           openai_read_structure(parameters, request, err);
}
