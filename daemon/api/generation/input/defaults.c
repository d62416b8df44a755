#include "api/generation/input/defaults.h"

#include "api/generation/request.h"

static void apply(struct generation_request *request, enum sampling_key key, double value)
{
    struct sampling *sampling = &request->sampling;
    float *const numbers[SAMPLING_KEY_COUNT] = {
        [KEY_TEMPERATURE] = &sampling->temperature,
        [KEY_TOP_P] = &sampling->top_p,
        [KEY_MIN_P] = &sampling->min_p,
        [KEY_REPETITION_PENALTY] = &sampling->repetition_penalty,
        [KEY_PRESENCE_PENALTY] = &sampling->presence_penalty,
        [KEY_FREQUENCY_PENALTY] = &sampling->frequency_penalty,
    };
    if (numbers[key])
        *numbers[key] = key == KEY_TEMPERATURE && value < GREEDY_BELOW ? 0 : (float)value;
    else if (key == KEY_TOP_K)
        sampling->top_k = (uint32_t)value;
    else if (key == KEY_SKIP_SPECIAL_TOKENS)
        request->skip_special_tokens = value != 0;
}

struct generation_request request_defaults_start(const struct request_defaults *defaults,
                                                 bool with_overrides)
{
    struct generation_request request = {
        .samples = 1,
        .lorax_defaults = defaults->source == DEFAULTS_OF_LORAX,
        .sampling = SAMPLING_GREEDY,
        .max_tokens = REST_OF_CONTEXT,
        .skip_special_tokens = true,
    };
    request.sampling.temperature = 1;
    request.sampling.logprobs_mode = defaults->logprobs_mode;
    for (enum sampling_key key = 0; with_overrides && key < SAMPLING_KEY_COUNT; key++)
        if (defaults->overrides.is_set[key])
            apply(&request, key, defaults->overrides.values[key]);
    return request;
}

static struct sampling_defaults of_files(const struct request_defaults *defaults,
                                         const struct sampling_defaults *own)
{
    if (defaults->source != DEFAULTS_OF_MODEL)
        return (struct sampling_defaults){0};
    struct sampling_defaults files = defaults->base;
    if (own)
        sampling_defaults_overlay(&files, own);
    return files;
}

void request_defaults_fill(const struct request_defaults *defaults,
                           const struct sampling_defaults *own, const json_t *body,
                           struct generation_request *request)
{
    struct sampling_defaults files = of_files(defaults, own);
    for (enum sampling_key key = 0; key < SAMPLING_KEY_COUNT; key++)
        if (files.is_set[key] && !defaults->overrides.is_set[key] &&
            !json_field(body, sampling_key_name(key)))
            apply(request, key, files.values[key]);
}

uint32_t request_defaults_longest_reply(const struct request_defaults *defaults,
                                        const struct sampling_defaults *own, bool has_max_tokens)
{
    struct sampling_defaults limits =
        has_max_tokens ? (struct sampling_defaults){0} : of_files(defaults, own);
    sampling_defaults_overlay(&limits, &defaults->overrides);
    return limits.is_set[KEY_MAX_NEW_TOKENS] ? (uint32_t)limits.values[KEY_MAX_NEW_TOKENS]
                                             : REST_OF_CONTEXT;
}
