/* memory_plan.h - how a device's memory is divided, worked out without opening the device.
 *
 * Weights and workspace follow from the model and the step's limits, and the pool is what remains.
 * docs/options.md explains each figure.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "engine/planning/devices.h"
#include "model/model.h"
#include "protocol/protocol.h"

/* Adapters are counted at this rank, on all seven projections of every layer. */
#define PLAN_RANK 16

enum dtype_setting {
    SETTING_AUTO,
    SETTING_F32,
    SETTING_F16,
    SETTING_BF16,
};

enum fp8_setting {
    FP8_AUTO,
    FP8_ON,
    FP8_OFF,
};

enum kv_setting {
    KV_SETTING_AUTO,
    KV_SETTING_FP8,
    KV_SETTING_F16,
    KV_SETTING_BF16,
};

/* The options of the same names. 0 leaves the choice to the plan, except in the last four. */
struct plan_settings {
    uint32_t dtype;           /* enum dtype_setting */
    uint32_t fp8_activations; /* enum fp8_setting */
    uint32_t kv_cache_dtype;  /* enum kv_setting */
    uint32_t shards;          /* 0 is 1 */
    uint32_t sharers; /* workers with equal parts of one device's memory and cores; 0 is 1 */
    uint32_t threads;
    uint64_t pool_bytes;
    uint32_t page_tokens;
    uint32_t max_model_len;
    uint32_t max_step_tokens;
    uint32_t max_sequences;
    uint32_t max_added_tokens;
    double gpu_utilization;
    double adapter_fraction;
};

/* Bytes are each shard's. Counts of pages, tokens and adapters are the group's too. */
struct memory_plan {
    struct worker_setup setup; /* all but its folder and dummy_weights */

    uint64_t budget_bytes; /* what the four below may add up to */
    uint64_t weight_bytes;
    uint64_t workspace_bytes;
    uint64_t runtime_bytes; /* an allowance for a GPU's context, libraries and graphs */
    uint64_t pool_bytes;

    uint32_t pool_pages;
    uint64_t pool_tokens;   /* memory_plan_tokens of all its pages */
    uint64_t adapter_bytes; /* of one at PLAN_RANK */
    uint32_t adapter_count; /* of those, within the fraction */
    uint32_t prompt_tokens; /* the most that prompts get of a step in which others decode */
    bool context_lowered;   /* below the model's, because the pool holds no more */
};

/* A plan that can't work is refused with the numbers and the option to change. */
bool memory_plan_make(const struct model_config *model, const struct device_choice *device,
                      const struct plan_settings *settings, struct memory_plan *out,
                      struct error *err);

/* How many tokens the pages hold, in requests that have the whole context. */
uint64_t memory_plan_tokens(const struct memory_plan *plan, uint64_t pages);
