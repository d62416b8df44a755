/* defaults.h - what fills the fields that a request on OpenAI's routes leaves unset. */
#pragma once

#include "kernels/step.h"
#include "model/config/sampling_defaults.h"

#define GREEDY_BELOW 1e-5F /* a temperature */

struct generation_request;

/* The choices of --generation-config. */
enum defaults_source {
    DEFAULTS_OF_MODEL,
    DEFAULTS_OF_VLLM,
    DEFAULTS_OF_LORAX,
};

struct request_defaults {
    enum defaults_source source;
    struct sampling_defaults base;      /* of its generation_config.json */
    struct sampling_defaults overrides; /* of --override-generation-config */
    enum logprobs_mode logprobs_mode;
};

/* Before the body is read: the overrides, on top of sampling from the model's own distribution. */
struct generation_request request_defaults_start(const struct request_defaults *defaults,
                                                 bool with_overrides);

/* Once the version is known: what its generation_config.json and the base's set, unless the body
 * or the overrides do. `own` is NULL for the base. */
void request_defaults_fill(const struct request_defaults *defaults,
                           const struct sampling_defaults *own, const json_t *body,
                           struct generation_request *request);

/* The most tokens in a reply. As in vLLM, max_new_tokens in a file is the default of a request that
 * has no other, and among the overrides a limit for all. `own` is as above. */
uint32_t request_defaults_longest_reply(const struct request_defaults *defaults,
                                        const struct sampling_defaults *own, bool has_max_tokens);
