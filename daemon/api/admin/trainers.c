#include "api/admin/trainers.h"

#include <event2/http.h>
#include <event2/keyvalq_struct.h>
#include <string.h>

#include "api/http/errors.h"
#include "base/log.h"
#include "base/memory.h"
#include "kernels/layout.h"

/* Which of the words, which end with NULL, the query has under the key: 0 if it has nothing there.
 * For another word it refuses the request, and returns -1. */
static int choice_in_query(struct exchange *exchange, const char *key, const char *const *words)
{
    struct evkeyvalq query;
    evhttp_parse_query_str(exchange->query, &query); /* It is empty after a failure. */
    const char *given = evhttp_find_header(&query, key);
    int index = 0;
    while (given && words[index] && strcmp(words[index], given) != 0)
        index++;
    evhttp_clear_headers(&query);
    if (words[index])
        return index;
    struct buffer list = {0};
    for (size_t i = 0; words[i]; i++)
        buffer_printf(&list, "%s%s", i ? ", " : "", words[i]);
    struct error err;
    error_set(&err, ERR_INVALID, key, "%s must be one of %s", key, buffer_text(&list));
    buffer_free(&list);
    http_refuse(exchange, &err);
    return -1;
}

/* ---- Pausing. A trainer pauses so that no request sees half of an update. Versions see to that
 * here, so nothing is held up, and a trainer that dies before it resumes harms nobody. */

void trainer_pause(struct api *api, const struct admin *admin, struct exchange *exchange)
{
    (void)api, (void)admin;
    if (choice_in_query(exchange, "mode", (const char *[]){"abort", "wait", "keep", NULL}) >= 0)
        exchange_reply_json(exchange, 200, json_pack("{s:s}", "status", "paused"));
}

void trainer_resume(struct api *api, const struct admin *admin, struct exchange *exchange)
{
    (void)api, (void)admin;
    exchange_reply_json(exchange, 200, json_pack("{s:s}", "status", "resumed"));
}

void trainer_is_paused(struct api *api, const struct admin *admin, struct exchange *exchange)
{
    (void)api, (void)admin;
    exchange_reply_json(exchange, 200, json_pack("{s:b}", "is_paused", false));
}

/* No later request finds what earlier ones cached, or are yet to cache. So unlike vLLM's, this
 * succeeds while requests run. The pages are freed as any cached ones are: when they are wanted. */
void trainer_reset_prefix_cache(struct api *api, const struct admin *admin,
                                struct exchange *exchange)
{
    (void)admin;
    api->prefix_resets++;
    log_info("the prefix cache was reset");
    exchange_reply_json(exchange, 200, json_pack("{s:b}", "success", true));
}

/* ---- What the server is */

static json_t *mode_name(enum logprobs_mode mode)
{
    const char *name = LOGPROBS_MODE_NAMES;
    for (uint32_t i = 0; i < mode; i++)
        name += strcspn(name, "|") + 1;
    return json_stringn(name, strcspn(name, "|"));
}

/* The part of vLLM's that has a meaning here. TRL takes a data_parallel_size above 1 to say that a
 * load reaches only one replica. Here it reaches all, so they are counted apart. */
static json_t *vllm_config(const struct admin *admin)
{
    static const char *const dtypes[] = {[DTYPE_F32] = "torch.float32",
                                         [DTYPE_F16] = "torch.float16",
                                         [DTYPE_BF16] = "torch.bfloat16"};
    const struct base_model *base = admin->models->base;
    const struct layout *layout = admin->inference->layout;
    json_t *model = json_pack(
        "{s:o, s:o, s:s, s:i, s:i, s:o, s:b}", "model", json_text(base->source),
        "served_model_name", json_text(base->served_name), "dtype", dtypes[base->page.dtype],
        "max_model_len", (int)admin->models->context, "max_logprobs", MAX_TOP_LOGPROBS,
        "logprobs_mode", mode_name(admin->inference->defaults.logprobs_mode),
        "return_sampling_mask", false);
    return json_pack("{s:o, s:{s:i, s:i}, s:{s:i, s:i, s:i, s:i}}", "model_config", model,
                     "lora_config", "max_lora_rank", MAX_RANK, "max_loras", INT32_MAX,
                     "parallel_config", "tensor_parallel_size", (int)layout->shard_count,
                     "pipeline_parallel_size", 1, "data_parallel_size", 1, "replicas",
                     (int)layout->replica_count);
}

void trainer_server_info(struct api *api, const struct admin *admin, struct exchange *exchange)
{
    (void)api;
    int format = choice_in_query(exchange, "config_format", (const char *[]){"text", "json", NULL});
    if (format < 0)
        return;
    json_t *config = vllm_config(admin);
    if (format == 0) {
        struct buffer text = {0};
        json_append(&text, config);
        json_decref(config);
        config = json_bytes(text.data, text.length);
        buffer_free(&text);
    }
    exchange_reply_json(
        exchange, 200,
        json_pack("{s:o, s:{}, s:{}}", "vllm_config", config, "vllm_env", "system_env"));
}

void trainer_world_size(struct api *api, const struct admin *admin, struct exchange *exchange)
{
    (void)api;
    uint32_t devices = layout_device_count(admin->inference->layout);
    exchange_reply_json(exchange, 200, json_pack("{s:i}", "world_size", (int)devices));
}

/* ---- Refusals. Not 404, which clients take to mean that a flag is missing. */

static void refuse(struct exchange *exchange, const char *reason)
{
    struct error err;
    error_set(&err, ERR_UNSUPPORTED, "", "%s is not supported: %s", exchange->path, reason);
    http_refuse(exchange, &err);
}

void trainer_refuse_weights(struct api *api, const struct admin *admin, struct exchange *exchange)
{
    (void)api, (void)admin;
    refuse(exchange, "the base's weights are shared by every adapter, and never change; train a "
                     "LoRA adapter, and send it with /v1/load_lora_adapter");
}

void trainer_refuse_sleep(struct api *api, const struct admin *admin, struct exchange *exchange)
{
    (void)api, (void)admin;
    refuse(exchange,
           "lorad never sleeps, since others rely on it; give the trainer its own device");
}

void trainer_refuse_in_flight(struct api *api, const struct admin *admin, struct exchange *exchange)
{
    (void)api, (void)admin;
    refuse(exchange, "a running request stays on its version; use /v1/load_lora_adapter");
}

void trainer_refuse_tensors(struct api *api, const struct admin *admin, struct exchange *exchange)
{
    (void)api, (void)admin;
    refuse(exchange, "save the adapter to a folder, and send that with /v1/load_lora_adapter");
}

void trainer_refuse_replay(struct api *api, const struct admin *admin, struct exchange *exchange)
{
    (void)api, (void)admin;
    refuse(exchange, "lorad reports neither routed experts nor a sample's support; use "
                     "/inference/v1/generate");
}
