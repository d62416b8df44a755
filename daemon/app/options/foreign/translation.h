/* translation.h - a command line during its translation, and the table that says what becomes of
 * each flag. */
#pragma once

#include "app/options/foreign/flags.h"
#include "base/buffer.h"

enum origin {
    FROM_LORAD,
    FROM_VLLM,
    FROM_LORAX,
};

/* Flags that only mean something together. */
enum part {
    PART_MODEL,
    PART_REVISION,
    PART_HOST,
    PART_PORT,
    PART_SOCKET,
    PART_TOKENIZER,
    PART_TOKENIZER_REVISION,
    PART_SHARDS, /* vLLM's count */
    PART_SHARDED,
    PART_ADAPTER_SOURCE,
    PART_DEFAULT_ADAPTER_SOURCE,
    PART_COUNT,
};

struct translation {
    struct text_list *native;
    struct text_list *notices;
    enum origin origin;            /* the server in whose style the model was named */
    const char *parts[PART_COUNT]; /* borrowed, or NULL */
    struct text_list preloaded;    /* LoRAX's ids */
    struct buffer origins;         /* LoRAX's, with commas */
};

enum arity {
    TAKES_ONE,
    TAKES_NONE,
    TAKES_OPTIONAL,
    TAKES_MANY,
};

struct foreign_flag;

/* Called for each value, and with "true" for a switch. The caller adds the flag to the error. */
typedef bool translator(struct translation *translation, const struct foreign_flag *flag,
                        const char *value, struct error *err);

struct foreign_flag {
    const char *name; /* with its dashes */
    enum arity arity;
    translator *translate;
    const char *text;     /* lorad's option or variable, or the reason */
    const char *harmless; /* values, between '|', that leave the feature off, and need no notice */
    bool in_environment;  /* LoRAX reads --max-best-of from MAX_BEST_OF too */
    enum part part;
};

extern const struct foreign_flag foreign_flags[];
extern const size_t foreign_flag_count;
extern const struct foreign_flag vllm_tuning_flags[];
extern const size_t vllm_tuning_flag_count;

/* ---- translators.c */

translator rename_flag, keep_part, set_variable, not_needed, not_there, not_supported;
translator translate_dtype, translate_kv_dtype, translate_load_format, translate_quantization,
    translate_context, translate_step_budget, translate_lora_module, translate_preloaded,
    translate_default_adapter, translate_adapter_source, translate_log_level,
    translate_config_overrides, translate_hub_token, translate_device_ids,
    translate_structured_outputs, translate_origins;
