#include "api/dialects/openai/request.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "api/dialects/openai/input.h"
#include "api/dialects/openai/spelling.h"
#include "api/dialects/openai/structure.h"
#include "api/dialects/unsupported.h"
#include "base/memory.h"

#define DEFAULT_COMPLETION_TOKENS 16
#define MAX_BIAS 100
#define TRUNCATE_FIELD "truncate_prompt_tokens"

/* ---- Fields that are refused */

static const struct unsupported_field unsupported[] = {
    {"guided_grammar", {0}},
    {"guided_whitespace_pattern", {0}},
    {"structural_tag", {0}},
    {"functions", {"[]"}},
    {"function_call", {"\"none\"", "\"auto\""}},
    {"prompt_embeds", {0}},
    {"logits_processors", {"[]"}},
    {"use_beam_search", {"false"}},
    {"suffix", {"\"\""}},
    {"chat_template", {0}},
    {"modalities", {"[\"text\"]"}},
    {"audio", {0}},
    {"logprob_token_ids", {"[]"}},
    {"watermarking", {"false"}},
    {"vllm_xargs", {"{}"}},
    {"kv_transfer_params", {"{}"}},
    {"ec_transfer_params", {"{}"}},
    {"return_prompt_text", {"false"}},
    {"return_token_offsets", {"false"}},
    {"routed_experts_prompt_start", {"0"}},
    {0},
};

/* How other servers name an adapter. Ignoring one would let the base answer in its place. */
static const char *const adapter_fields[] = {"adapter_id", "lora_path", "lora_request",
                                             "merged_adapters"};

static bool refuse_adapter_fields(const json_t *body, struct error *err)
{
    for (size_t i = 0; i < COUNT_OF(adapter_fields); i++) {
        const char *name = adapter_fields[i];
        if (json_field(body, name))
            return fail_field(err, name, "%s is not read on this route; name the adapter in model",
                              name);
    }
    return true;
}

/* ---- Sampling */

static bool read_logit_bias(const json_t *body, struct generation_request *request,
                            struct error *err)
{
    const char *field = "logit_bias", *key;
    json_t *biases = json_field(body, field), *value;
    if (!biases)
        return true;
    if (!json_is_object(biases))
        return fail_field(err, field, "logit_bias must be an object of token ids and numbers");
    request->biases = xcalloc(json_object_size(biases), sizeof *request->biases);
    json_object_foreach (biases, key, value) {
        size_t digits = strspn(key, "0123456789");
        if (digits == 0 || digits > 9 || key[digits])
            return fail_field(err, field, "logit_bias: the key '%.32s' is not a token id", key);
        double bias;
        if (!json_as_number(value, &bias) || isnan(bias))
            return fail_field(err, field, "logit_bias: the value for %s must be a number", key);
        request->biases[request->bias_count++] = (struct token_bias){
            .token = (uint32_t)strtoul(key, NULL, 10),
            .bias = (float)MAX(-MAX_BIAS, MIN(bias, MAX_BIAS)),
        };
    }
    return true;
}

/* LoRAX is greedy unless a request asks for sampling. It is also greedy at a temperature of exactly
 * 1, where lorad samples. */
static bool asks_for_sampling(const json_t *body, const struct sampling *sampling)
{
    return json_field(body, "temperature") || json_field(body, "n") || sampling->temperature != 1 ||
           sampling->top_k || sampling->top_p < 1 || sampling->typical_p < 1 || sampling->min_p > 0;
}

static bool read_sampling(const json_t *body, struct generation_request *request, struct error *err)
{
    int64_t top_k = request->sampling.top_k;
    if (!sampling_read_numbers(body, &request->sampling, err) ||
        !json_read_integer(body, "top_k", -1, INT64_MAX, &top_k, err) ||
        !generation_request_read_seed(body, request, err) ||
        !json_read_count(body, "n", 1, MAX_SAMPLES, &request->samples, err))
        return false;
    request->sampling.top_k = (uint32_t)MAX(MIN(top_k, INT32_MAX), 0);
    if (request->lorax_defaults && !asks_for_sampling(body, &request->sampling))
        request->sampling.temperature = 0;
    request->allowed_token_ids = json_field(body, "allowed_token_ids");
    request->bad_words = json_field(body, "bad_words");

    const json_t *best_of = json_field(body, "best_of");
    if (best_of && json_number_value(best_of) != request->samples)
        return fail_field(err, "best_of", "best_of is not supported unless it equals n");
    return read_logit_bias(body, request, err);
}

/* ---- The end of the output */

static bool read_max_tokens(const json_t *body, const char *field,
                            struct generation_request *request, struct error *err)
{
    if (json_field(body, field))
        request->max_tokens_field = field;
    /* Only an echo has anything to return without a token. */
    return json_read_count(body, field, request->echo ? 0 : 1, INT32_MAX, &request->max_tokens,
                           err);
}

static bool read_repetition_limit(const json_t *body, struct repetition_limit *limit,
                                  struct error *err)
{
    const char *field = "repetition_detection";
    const json_t *given = json_field(body, field);
    if (given && !json_is_object(given))
        return fail_field(err, field, "%s must be an object", field);
    if (!json_read_count(given, "max_pattern_size", 0, MAX_PATTERN_TOKENS, &limit->longest, err) ||
        !json_read_count(given, "min_pattern_size", 0, limit->longest, &limit->shortest, err) ||
        !json_read_count(given, "min_count", 0, INT32_MAX, &limit->times, err))
        return fail_field(err, field, "%s.%s", field, err->message);
    return limit->longest == 0 || limit->times >= 2 ||
           fail_field(err, field, "%s.min_count must be at least 2", field);
}

/* ---- The rest */

static bool read_switches(const json_t *body, struct generation_request *request, struct error *err)
{
    const struct {
        const char *name;
        bool *value;
    } fields[] = {
        {"stream", &request->stream},
        {"echo", &request->echo},
        {"ignore_eos_token", &request->ignore_eos}, /* as LoRAX has it */
        {"ignore_eos", &request->ignore_eos},
        {"include_stop_str_in_output", &request->include_stop},
        {"skip_special_tokens", &request->skip_special_tokens},
        {"return_token_ids", &request->return_token_ids},
        {"return_tokens_as_token_ids", &request->tokens_as_ids},
        {"return_weight_versions", &request->return_versions},
    };
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        if (!json_read_bool(body, fields[i].name, fields[i].value, err))
            return false;
    return true;
}

static bool read_stream_options(const json_t *body, struct generation_request *request,
                                struct error *err)
{
    const char *field = "stream_options";
    const json_t *options = json_field(body, field);
    if (!options || (json_is_object(options) && json_object_size(options) == 0))
        return true;
    if (!json_is_object(options) || !request->stream)
        return fail_field(err, field, "stream_options must be an object, and needs stream: true");
    if (!json_read_bool(options, "include_usage", &request->usage_at_end, err) ||
        !json_read_bool(options, "continuous_usage_stats", &request->usage_in_every_frame, err))
        return fail_field(err, field, "stream_options.%s", err->message);
    request->usage_in_every_frame &= request->usage_at_end;
    return true;
}

static bool read_prompt_logprobs(const json_t *body, struct generation_request *request,
                                 struct error *err)
{
    const char *field = "prompt_logprobs";
    request->prompt_logprobs = json_field(body, field) && !request->stream;
    if (!json_read_count(body, field, 0, MAX_TOP_LOGPROBS, &request->prompt_top_logprobs, err))
        return false;
    return !request->stream || request->prompt_top_logprobs == 0 ||
           fail_field(err, field, "prompt_logprobs can't be streamed; use echo with logprobs");
}

static bool read_truncation(const json_t *body, struct prompt_input *input, struct error *err)
{
    const char *field = TRUNCATE_FIELD, *side = "left";
    int64_t count = 0;
    if (!json_read_integer(body, field, -1, INT32_MAX, &count, err) ||
        !json_read_string(body, "truncation_side", &side, err))
        return false;
    if (count == 0 && json_field(body, field))
        return fail_field(err, field, "%s must be at least 1, or -1 for as many as fit", field);
    input->truncate = count < 0 ? REST_OF_CONTEXT : (uint32_t)count;
    input->keep_start = strcmp(side, "right") == 0;
    return input->keep_start || strcmp(side, "left") == 0 ||
           fail_field(err, "truncation_side", "truncation_side must be \"left\" or \"right\"");
}

static bool read_reasoning(const json_t *body, struct generation_request *request,
                           struct error *err)
{
    bool included = true;
    int64_t budget = -1;
    if (!json_read_bool(body, "include_reasoning", &included, err) ||
        !json_read_integer(body, "thinking_token_budget", -1, INT32_MAX, &budget, err))
        return false;
    request->hides_reasoning = !included;
    request->limits_reasoning = budget >= 0;
    request->reasoning_budget = (uint32_t)MAX(budget, 0);
    const char *field = included ? "thinking_token_budget" : "include_reasoning";
    return request->input.messages || (included && budget < 0) ||
           fail_field(err, field, "%s is not supported in completions; use /v1/chat/completions",
                      field);
}

bool openai_read_basics(const json_t *body, struct generation_request *request, struct error *err)
{
    int64_t priority = 0;
    request->input.truncate_field = TRUNCATE_FIELD;
    bool ok = refuse_adapter_fields(body, err) &&
              json_read_string(body, "model", &request->model.name, err) &&
              model_query_read_source(body, &request->model, err) &&
              json_read_string(body, "request_id", &request->id, err) &&
              json_read_string(body, "cache_salt", &request->cache_salt, err) &&
              json_read_integer(body, "priority", INT32_MIN, INT32_MAX, &priority, err) &&
              read_truncation(body, &request->input, err);
    request->priority = (int32_t)priority;
    return ok;
}

static bool read_common(const json_t *body, struct generation_request *request, struct error *err)
{
    request->stop_token_ids = json_field(body, "stop_token_ids");
    return unsupported_refuse(body, unsupported, err) && read_switches(body, request, err) &&
           openai_read_basics(body, request, err) &&
           json_read_count(body, "min_tokens", 0, INT32_MAX, &request->min_tokens, err) &&
           read_max_tokens(body, "max_tokens", request, err) && read_sampling(body, request, err) &&
           generation_request_read_stop(body, request, err) &&
           read_repetition_limit(body, &request->repetition, err) &&
           read_stream_options(body, request, err) && read_prompt_logprobs(body, request, err) &&
           openai_read_structure(body, request, err) &&
           openai_read_tool_choice(body, request, err) && read_reasoning(body, request, err);
}

bool openai_parse_completion(const json_t *body, struct generation_request *request,
                             struct error *err)
{
    body = request->respelled = openai_respell(body, false);
    if (!request->lorax_defaults)
        request->max_tokens = DEFAULT_COMPLETION_TOKENS;
    request->logprobs = json_field(body, "logprobs") != NULL;
    if (!openai_read_prompts(body, &request->input, err) || !read_common(body, request, err))
        return false;
    for (size_t i = 0; i < json_array_size(request->input.prompts); i++) {
        const json_t *prompt = json_array_get(request->input.prompts, i);
        if (json_is_string(prompt) && json_string_length(prompt) == 0)
            return fail_field(err, "prompt", "prompt must not be empty");
    }
    return json_read_count(body, "logprobs", 0, MAX_TOP_LOGPROBS, &request->top_logprobs, err);
}

bool openai_parse_chat(const json_t *body, struct generation_request *request, struct error *err)
{
    body = request->respelled = openai_respell(body, true);
    if (!openai_read_messages(body, &request->input, err) || !read_common(body, request, err) ||
        !read_max_tokens(body, "max_completion_tokens", request, err) ||
        !json_read_bool(body, "logprobs", &request->logprobs, err) ||
        !json_read_count(body, "top_logprobs", 0, MAX_TOP_LOGPROBS, &request->top_logprobs, err))
        return false;
    if (request->echo)
        return fail_field(err, "echo", "echo is not supported in chat; use /v1/completions");
    if (request->top_logprobs > 0 && !request->logprobs)
        return fail_field(err, "top_logprobs", "top_logprobs needs logprobs: true");
    return true;
}
