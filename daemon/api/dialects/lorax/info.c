/* info.c - LoRAX's /info. Its clients expect every key, also those that mean nothing here. */
#include "api/dialects/lorax/lorax.h"
#include "base/memory.h"
#include "base/os/jobs.h"
#include "base/release.h"

json_t *lorax_info(const struct inference *inference, const struct caller *caller,
                   const json_t *body, struct error *err)
{
    static const char *const dtypes[] = {[DTYPE_F32] = "torch.float32",
                                         [DTYPE_F16] = "torch.float16",
                                         [DTYPE_BF16] = "torch.bfloat16"};
    (void)caller, (void)body, (void)err;
    const struct base_model *base = inference->models.base;
    const struct layout *layout = inference->layout;
    uint32_t seats = 0;
    uint64_t pool_tokens = 0;
    for (uint32_t i = 0; i < layout->replica_count; i++) {
        seats += layout->replicas[i].memory.setup.device.limits.sequences;
        pool_tokens += layout->replicas[i].memory.pool_tokens;
    }
    const struct {
        const char *key;
        json_t *value;
    } members[] = {
        {"model_id", json_text(base->served_name)},
        {"model_sha", json_text(base->commit)},
        {"model_dtype", json_text(dtypes[base->page.dtype])},
        {"model_device_type", json_text(layout->devices->kind == DEVICE_CPU ? "cpu" : "cuda")},
        {"model_pipeline_tag", json_text("text-generation")},
        {"max_concurrent_requests", json_integer(seats)},
        {"max_best_of", json_integer(MAX_SAMPLES)},
        {"max_stop_sequences", json_integer(MAX_STOP_STRINGS)},
        {"max_input_length", json_integer(inference->models.context - 1)},
        {"max_total_tokens", json_integer(inference->models.context)},
        {"max_batch_total_tokens", json_integer((json_int_t)pool_tokens)},
        {"waiting_served_ratio", json_real(0)},
        {"max_waiting_tokens", json_integer(0)},
        {"validation_workers", json_integer(jobs_core_count())},
        {"eager_prefill", json_true()},
        {"version", json_text(LORAD_VERSION)},
        {"sha", json_null()},
        {"docker_label", json_null()},
        {"request_logger_url", json_null()},
    };
    json_t *info = json_object();
    for (size_t i = 0; i < COUNT_OF(members); i++)
        json_object_set_new(info, members[i].key, members[i].value);
    return info;
}
