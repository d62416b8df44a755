/* flag_table.c - every flag of vLLM and LoRAX that is not simply an option of lorad too. */
#include "base/memory.h"
#include "foreign/translation.h"

#define LORAX .in_environment = true

#define ANY_ADAPTERS "any number of adapters, of any ranks, share the pool and the batch"
#define ALWAYS_CACHED "prefixes are always cached; a request's cache_salt keeps its own apart"
#define ALWAYS_CHUNKED "long prompts always go in chunks"
#define OWN_GRAPHS "lorad uses CUDA graphs by itself, and compiles nothing at start-up"
#define OWN_SCHEDULE "prefill and decode share each step"
#define OWN_SHARDS "lorad starts and connects its own workers"
#define NO_PIPELINE "a model is split within its layers, by --num-shard"
#define ONE_LOG_LINE "each request gets one log line, without its text; see --log-level"
#define OWN_TOKENIZER "the tokenizer is the one in the model's folder"
#define BY_SOURCE \
    "an adapter's source follows from its form: a path, ORG/NAME or s3://BUCKET/PREFIX"

/* clang-format off */
const struct foreign_flag foreign_flags[] = {
    /* Both have these, or lorad has them with other values. */
    {"--model",                  TAKES_ONE,  keep_part, .part = PART_MODEL},
    {"--revision",               TAKES_ONE,  keep_part, .part = PART_REVISION, LORAX},
    {"--port",                   TAKES_ONE,  keep_part, .part = PART_PORT, LORAX},
    {"--dtype",                  TAKES_ONE,  translate_dtype, LORAX},
    {"--load-format",            TAKES_ONE,  .translate = translate_load_format},
    {"--lora-modules",           TAKES_MANY, .translate = translate_lora_module},
    {"--max-model-len",          TAKES_ONE,  translate_context, .harmless = "auto|-1"},
    {"--max-num-batched-tokens", TAKES_ONE,  .translate = translate_step_budget},
    {"--adapter-memory-fraction", TAKES_ONE, rename_flag, "adapter-memory-fraction", LORAX},
    {"--trust-remote-code",      TAKES_OPTIONAL, not_needed, "lorad runs no code from a model", "false", LORAX},

    /* vLLM */
    {"--host",                   TAKES_ONE,  keep_part, .part = PART_HOST},
    {"--uds",                    TAKES_ONE,  rename_flag, .text = "socket"},
    {"--block-size",             TAKES_ONE,  rename_flag, .text = "page-tokens"},
    {"--kv-cache-memory-bytes",  TAKES_ONE,  rename_flag, .text = "pool-size"},
    {"--lora-extra-vocab-size",  TAKES_ONE,  rename_flag, .text = "max-added-tokens"},
    {"--uvicorn-log-level",      TAKES_ONE,  .translate = translate_log_level},
    {"--quantization",           TAKES_ONE,  translate_quantization, "nf4", .harmless = "none"},
    {"-q",                       TAKES_ONE,  translate_quantization, "nf4", .harmless = "none"},
    {"--enable-lora",            TAKES_NONE, not_needed, .text = "adapters are always on"},
    {"--max-loras",              TAKES_ONE,  not_needed, .text = ANY_ADAPTERS},
    {"--max-lora-rank",          TAKES_ONE,  not_needed, .text = ANY_ADAPTERS},
    {"--max-cpu-loras",          TAKES_ONE,  not_needed, .text = "--host-cache bounds adapters in RAM by bytes"},
    {"--lora-dtype",             TAKES_ONE,  not_needed, .text = "adapters have the model's --dtype"},
    {"--fully-sharded-loras",    TAKES_NONE, not_needed, .text = "adapters are always sliced like the weights"},
    {"--enable-prefix-caching",  TAKES_NONE, not_needed, .text = ALWAYS_CACHED},
    {"--no-enable-prefix-caching", TAKES_NONE, not_needed, .text = ALWAYS_CACHED},
    {"--enable-chunked-prefill", TAKES_OPTIONAL, not_needed, .text = ALWAYS_CHUNKED},
    {"--no-enable-chunked-prefill", TAKES_NONE, not_needed, .text = ALWAYS_CHUNKED},
    {"--enforce-eager",          TAKES_NONE, not_needed, .text = OWN_GRAPHS},
    {"--compilation-config",     TAKES_ONE,  not_needed, .text = OWN_GRAPHS},
    {"--max-seq-len-to-capture", TAKES_ONE,  not_needed, .text = OWN_GRAPHS},
    {"--async-scheduling",       TAKES_NONE, not_needed, .text = "lorad has one scheduler"},
    {"--scheduling-policy",      TAKES_ONE,  not_needed, .text = "a request's priority always counts"},
    {"--swap-space",             TAKES_ONE,  not_needed, .text = "a preempted request is computed again"},
    {"--seed",                   TAKES_ONE,  not_needed, .text = "each request has a seed of its own"},
    {"--max-logprobs",           TAKES_ONE,  not_needed, .text = "a request can have up to 20"},
    {"--download-dir",           TAKES_ONE,  not_needed, .text = "HF_HUB_CACHE says where downloads go"},
    {"--enable-auto-tool-choice", TAKES_NONE, not_needed, .text = "tools are always on"},
    {"--guided-decoding-backend", TAKES_ONE, not_needed, .text = "structured output is built in"},
    {"--speculative-config",     TAKES_ONE,  not_needed, .text = "it changes no answer; lorad's own is --speculative-ngram"},
    {"--enable-prompt-tokens-details", TAKES_NONE, not_needed, .text = "usage always has cached_tokens"},
    {"--enable-request-id-headers", TAKES_NONE, not_needed, .text = "replies always have X-Request-Id"},
    {"--enable-log-requests",    TAKES_NONE, not_needed, .text = ONE_LOG_LINE},
    {"--disable-log-requests",   TAKES_NONE, not_needed, .text = ONE_LOG_LINE},
    {"--disable-log-stats",      TAKES_NONE, not_needed, .text = ONE_LOG_LINE},
    {"--disable-uvicorn-access-log", TAKES_NONE, not_needed, .text = ONE_LOG_LINE},
    {"--distributed-executor-backend", TAKES_ONE, not_needed, .text = OWN_SHARDS},
    {"--disable-custom-all-reduce", TAKES_NONE, not_needed, .text = OWN_SHARDS},
    {"--tensor-parallel-size",   TAKES_ONE,  keep_part, .part = PART_SHARDS},
    {"-tp",                      TAKES_ONE,  keep_part, .part = PART_SHARDS},
    {"--data-parallel-size",     TAKES_ONE,  rename_flag, .text = "replicas"},
    {"-dp",                      TAKES_ONE,  rename_flag, .text = "replicas"},
    {"--pipeline-parallel-size", TAKES_ONE,  not_supported, NO_PIPELINE, .harmless = "1"},
    {"-pp",                      TAKES_ONE,  not_supported, NO_PIPELINE, .harmless = "1"},
    {"--enable-expert-parallel", TAKES_NONE, not_needed, .text = "each shard holds a slice of every expert"},
    {"--cpu-offload-gb",         TAKES_ONE,  not_supported, "the weights have to fit the device", .harmless = "0"},
    {"--kv-cache-dtype",         TAKES_ONE,  not_supported, "KV has the model's --dtype", .harmless = "auto"},
    {"--generation-config",      TAKES_ONE,  not_supported, "defaults come from the model's generation_config.json", .harmless = "auto"},
    {"--override-generation-config", TAKES_ONE, not_supported, "edit the model's generation_config.json", .harmless = "{}"},
    {"--hf-overrides",           TAKES_ONE,  not_supported, "use --rope-scaling, or edit config.json", .harmless = "{}"},
    {"--tokenizer",              TAKES_ONE,  not_supported, .text = OWN_TOKENIZER},
    {"--tokenizer-mode",         TAKES_ONE,  not_supported, OWN_TOKENIZER, .harmless = "auto|hf"},
    {"--logprobs-mode",          TAKES_ONE,  not_supported, "log-probabilities are those of the raw logits", .harmless = "raw_logprobs"},
    {"--reasoning-parser",       TAKES_ONE,  not_supported, .text = "reasoning stays in the reply's content"},
    {"--ssl-certfile",           TAKES_ONE,  not_supported, .text = "put a proxy in front for TLS"},
    {"--ssl-keyfile",            TAKES_ONE,  not_supported, .text = "put a proxy in front for TLS"},

    /* LoRAX */
    {"--model-id",               TAKES_ONE,  keep_part, .part = PART_MODEL, LORAX},
    {"--hostname",               TAKES_ONE,  keep_part, .part = PART_HOST, LORAX},
    {"-p",                       TAKES_ONE,  keep_part, .part = PART_PORT},
    {"--preloaded-adapter-ids",  TAKES_MANY, translate_preloaded, LORAX},
    {"--max-total-tokens",       TAKES_ONE,  translate_context, LORAX},
    {"--max-batch-prefill-tokens", TAKES_ONE, translate_step_budget, LORAX},
    {"--max-concurrent-requests", TAKES_ONE, rename_flag, "max-waiting", LORAX},
    {"--cuda-memory-fraction",   TAKES_ONE,  rename_flag, "gpu-memory-utilization", "1|1.0", LORAX},
    {"--speculative-tokens",     TAKES_ONE,  rename_flag, "speculative-ngram", LORAX},
    {"--quantize",               TAKES_ONE,  translate_quantization, "int8", LORAX},
    {"--max-input-length",       TAKES_ONE,  not_needed, "a prompt may take any part of the context", LORAX},
    {"--max-batch-total-tokens", TAKES_ONE,  not_needed, "the pool's size is planned; see `lorad plan`", LORAX},
    {"--max-active-adapters",    TAKES_ONE,  not_needed, ANY_ADAPTERS, LORAX},
    {"--adapter-cycle-time-s",   TAKES_ONE,  not_needed, "adapters are swapped when needed, without stalling others", LORAX},
    {"--max-best-of",            TAKES_ONE,  not_needed, "best_of can be up to 128", LORAX},
    {"--max-stop-sequences",     TAKES_ONE,  not_needed, "a request can have up to 64", LORAX},
    {"--prefix-caching",         TAKES_ONE,  not_needed, ALWAYS_CACHED, LORAX},
    {"--chunked-prefill",        TAKES_ONE,  not_needed, ALWAYS_CHUNKED, LORAX},
    {"--waiting-served-ratio",   TAKES_ONE,  not_needed, OWN_SCHEDULE, LORAX},
    {"--max-waiting-tokens",     TAKES_ONE,  not_needed, OWN_SCHEDULE, LORAX},
    {"--eager-prefill",          TAKES_ONE,  not_needed, OWN_SCHEDULE, LORAX},
    {"--compile",                TAKES_NONE, not_needed, OWN_GRAPHS, "false", LORAX},
    {"--eager",                  TAKES_NONE, not_needed, OWN_GRAPHS, "false", LORAX},
    {"--json-output",            TAKES_NONE, not_needed, "the log is key=value pairs", "false", LORAX},
    {"--validation-workers",     TAKES_ONE,  not_needed, "tokenizing uses the cores that there are", LORAX},
    {"--huggingface-hub-cache",  TAKES_ONE,  not_needed, .text = "HF_HUB_CACHE says where downloads go"},
    {"--adapter-source",         TAKES_ONE,  not_needed, BY_SOURCE, LORAX},
    {"--default-adapter-source", TAKES_ONE,  not_needed, BY_SOURCE, LORAX},
    {"--sharded",                TAKES_ONE,  keep_part, .part = PART_SHARDED, LORAX},
    {"--num-shard",              TAKES_ONE,  rename_flag, "num-shard", LORAX},
    {"--master-addr",            TAKES_ONE,  not_needed, .text = OWN_SHARDS},
    {"--master-port",            TAKES_ONE,  not_needed, .text = OWN_SHARDS},
    {"--shard-uds-path",         TAKES_ONE,  not_needed, .text = OWN_SHARDS},
    {"--source",                 TAKES_ONE,  not_supported, "the base model comes from the hub or a folder", "hub|local", LORAX},
    {"--adapter-id",             TAKES_ONE,  not_supported, "a request without an adapter gets the base; add it with --lora-modules, and name it in requests", LORAX},
};
/* clang-format on */

const size_t foreign_flag_count = COUNT_OF(foreign_flags);
