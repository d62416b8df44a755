/* flag_table.c - the flags of vLLM and LoRAX that are not simply options of lorad too. The rest
 * of vLLM's are in vllm_tuning.c. */
#include "app/options/foreign/translation.h"
#include "base/memory.h"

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
#define OWN_KERNELS "lorad has one set of kernels"
#define ONE_SERVER "one process serves HTTP, on several threads"
#define BUILT_IN "structured output is built in"
#define ONLY_TEXT "lorad's base only generates text, and an adapter brings its own task"
#define WHOLE_CORS "an allowed origin may use every method and header; keys decide what it may do"
#define NO_TRACES "lorad sends no traces; the log has each request's timings"

/* clang-format off */
const struct foreign_flag foreign_flags[] = {
    /* Both have these, or lorad has them with other values. */
    {"--model",                  TAKES_ONE,  keep_part, .part = PART_MODEL},
    {"--revision",               TAKES_ONE,  keep_part, .part = PART_REVISION, LORAX},
    {"--port",                   TAKES_ONE,  keep_part, .part = PART_PORT, LORAX},
    {"--dtype",                  TAKES_ONE,  translate_dtype, LORAX},
    {"--kv-cache-dtype",         TAKES_ONE,  .translate = translate_kv_dtype},
    {"--load-format",            TAKES_ONE,  .translate = translate_load_format},
    {"--lora-modules",           TAKES_MANY, .translate = translate_lora_module},
    {"--max-model-len",          TAKES_ONE,  translate_context, .harmless = "auto|-1"},
    {"--max-num-batched-tokens", TAKES_ONE,  .translate = translate_step_budget},
    {"--adapter-memory-fraction", TAKES_ONE, rename_flag, "adapter-memory-fraction", LORAX},
    {"--trust-remote-code",      TAKES_OPTIONAL, not_needed, "lorad runs no code from a model", "false", LORAX},

    /* vLLM */
    {"--host",                   TAKES_ONE,  keep_part, .part = PART_HOST},
    {"--uds",                    TAKES_ONE,  keep_part, .part = PART_SOCKET},
    {"--block-size",             TAKES_ONE,  rename_flag, .text = "page-tokens"},
    {"--kv-cache-memory-bytes",  TAKES_ONE,  rename_flag, .text = "pool-size"},
    {"--lora-extra-vocab-size",  TAKES_ONE,  rename_flag, .text = "max-added-tokens"},
    {"--device-memory-utilization", TAKES_ONE, rename_flag, .text = "gpu-memory-utilization"},
    {"--shutdown-timeout",       TAKES_ONE,  rename_flag, .text = "drain-timeout"},
    {"--max-num-queued-reqs",    TAKES_ONE,  rename_flag, .text = "max-waiting"},
    {"--device-ids",             TAKES_ONE,  .translate = translate_device_ids},
    {"--structured-outputs-config", TAKES_ONE, translate_structured_outputs, .text = BUILT_IN},
    {"--structured-outputs-config.backend", TAKES_ONE, not_needed, .text = BUILT_IN},
    {"--tokenizer-revision",     TAKES_ONE,  keep_part, .part = PART_TOKENIZER_REVISION},
    {"--log-level",              TAKES_ONE,  .translate = translate_log_level},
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
    {"--enable-chunked-prefill", TAKES_OPTIONAL, not_needed, .text = ALWAYS_CHUNKED},
    {"--enforce-eager",          TAKES_NONE, not_needed, .text = OWN_GRAPHS},
    {"--compilation-config",     TAKES_ONE,  not_needed, .text = OWN_GRAPHS},
    {"-cc",                      TAKES_ONE,  not_needed, .text = OWN_GRAPHS},
    {"--cuda-graph-sizes",       TAKES_MANY, not_needed, .text = OWN_GRAPHS},
    {"--cudagraph-capture-sizes", TAKES_MANY, not_needed, .text = OWN_GRAPHS},
    {"--attention-backend",      TAKES_ONE,  not_needed, .text = OWN_KERNELS},
    {"--max-seq-len-to-capture", TAKES_ONE,  not_needed, .text = OWN_GRAPHS},
    {"--async-scheduling",       TAKES_NONE, not_needed, .text = "lorad has one scheduler"},
    {"--num-scheduler-steps",    TAKES_ONE,  not_needed, .text = "lorad has one scheduler"},
    {"--api-server-count",       TAKES_ONE,  not_needed, .text = ONE_SERVER},
    {"--disable-frontend-multiprocessing", TAKES_NONE, not_needed, .text = ONE_SERVER},
    {"--scheduling-policy",      TAKES_ONE,  not_needed, .text = "a request's priority always counts"},
    {"--swap-space",             TAKES_ONE,  not_needed, .text = "a preempted request is computed again"},
    {"--seed",                   TAKES_ONE,  not_needed, .text = "each request has a seed of its own"},
    {"--max-logprobs",           TAKES_ONE,  not_needed, .text = "a request can have up to 20"},
    {"--download-dir",           TAKES_ONE,  set_variable, .text = "HF_HUB_CACHE"},
    {"--hf-token",               TAKES_OPTIONAL, translate_hub_token, .text = "HF_TOKEN", .harmless = "false"},
    {"--enable-auto-tool-choice", TAKES_NONE, not_needed, .text = "tools are always on"},
    {"--guided-decoding-backend", TAKES_ONE, not_needed, .text = BUILT_IN},
    {"--speculative-config",     TAKES_ONE,  not_needed, .text = "it changes no answer; lorad's own is --speculative-ngram"},
    {"--enable-prompt-tokens-details", TAKES_NONE, not_needed, .text = "usage always has cached_tokens"},
    {"--enable-request-id-headers", TAKES_NONE, not_needed, .text = "replies always have X-Request-Id"},
    {"--enable-log-requests",    TAKES_NONE, not_needed, .text = ONE_LOG_LINE},
    {"--disable-log-requests",   TAKES_NONE, not_needed, .text = ONE_LOG_LINE},
    {"--disable-log-stats",      TAKES_NONE, not_needed, .text = ONE_LOG_LINE},
    {"--max-log-len",            TAKES_ONE,  not_needed, .text = ONE_LOG_LINE},
    {"--disable-uvicorn-access-log", TAKES_NONE, not_needed, .text = ONE_LOG_LINE},
    {"--enable-tokenizer-info-endpoint", TAKES_NONE, not_needed, .text = "/tokenizer_info is always there"},
    {"--disable-fastapi-docs",   TAKES_NONE, not_needed, .text = "lorad serves no pages"},
    {"--limit-mm-per-prompt",    TAKES_ONE,  not_needed, .text = "prompts are text"},
    {"--allowed-methods",        TAKES_MANY, not_there, WHOLE_CORS, .harmless = "*|[\"*\"]"},
    {"--allowed-headers",        TAKES_MANY, not_there, WHOLE_CORS, .harmless = "*|[\"*\"]"},
    {"--allow-credentials",      TAKES_NONE, rename_flag, .text = "allow-credentials"},
    {"--enable-ssl-refresh",     TAKES_NONE, rename_flag, .text = "enable-ssl-refresh"},
    {"--otlp-traces-endpoint",   TAKES_ONE,  not_there, .text = NO_TRACES},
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
    {"--hf-overrides",           TAKES_ONE,  .translate = translate_config_overrides},
    {"--tokenizer",              TAKES_ONE,  keep_part, .part = PART_TOKENIZER},
    {"--tokenizer-mode",         TAKES_ONE,  not_supported, OWN_TOKENIZER, .harmless = "auto|hf"},
    {"--task",                   TAKES_ONE,  not_supported, ONLY_TEXT, .harmless = "auto|generate"},
    {"--runner",                 TAKES_ONE,  not_supported, ONLY_TEXT, .harmless = "auto|generate"},
    {"--response-role",          TAKES_ONE,  not_supported, "replies are the assistant's", .harmless = "assistant"},
    {"--chat-template-content-format", TAKES_ONE,  not_supported, "templates get content as a string", .harmless = "auto|string"},
    {"--return-tokens-as-token-ids", TAKES_NONE, not_supported, "send return_tokens_as_token_ids in requests", .harmless = "false"},

    /* LoRAX */
    {"--model-id",               TAKES_ONE,  keep_part, .part = PART_MODEL, LORAX},
    {"--hostname",               TAKES_ONE,  keep_part, .part = PART_HOST, LORAX},
    {"-p",                       TAKES_ONE,  keep_part, .part = PART_PORT},
    {"--preloaded-adapter-ids",  TAKES_MANY, translate_preloaded, LORAX},
    {"--adapter-id",             TAKES_ONE,  translate_default_adapter, LORAX},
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
    {"--disable-custom-kernels", TAKES_NONE, not_needed, OWN_KERNELS, "false", LORAX},
    {"--weights-cache-override", TAKES_ONE,  not_needed, .text = "--model-id can be a folder"},
    {"--otlp-endpoint",          TAKES_ONE,  not_there, NO_TRACES, LORAX},
    {"--cors-allow-origin",      TAKES_ONE,  translate_origins, LORAX},
    {"--cors-allow-header",      TAKES_ONE,  not_there, .text = WHOLE_CORS},
    {"--cors-expose-header",     TAKES_ONE,  not_there, .text = WHOLE_CORS},
    {"--cors-allow-method",      TAKES_ONE,  not_there, .text = WHOLE_CORS},
    {"--cors-allow-credentials", TAKES_ONE,  rename_flag, .text = "allow-credentials"},
    {"--huggingface-hub-cache",  TAKES_ONE,  set_variable, .text = "HF_HUB_CACHE"},
    {"--adapter-source",         TAKES_ONE,  translate_adapter_source, .part = PART_ADAPTER_SOURCE, LORAX},
    {"--default-adapter-source", TAKES_ONE,  translate_adapter_source, .part = PART_DEFAULT_ADAPTER_SOURCE, LORAX},
    {"--sharded",                TAKES_ONE,  keep_part, .part = PART_SHARDED, LORAX},
    {"--num-shard",              TAKES_ONE,  rename_flag, "num-shard", LORAX},
    {"--master-addr",            TAKES_ONE,  not_needed, .text = OWN_SHARDS},
    {"--master-port",            TAKES_ONE,  not_needed, .text = OWN_SHARDS},
    {"--shard-uds-path",         TAKES_ONE,  not_needed, .text = OWN_SHARDS},
    {"--source",                 TAKES_ONE,  not_supported, "the base model comes from the hub or a folder", "hub|local", LORAX},
    {"--embedding-model",        TAKES_ONE,  not_supported, ONLY_TEXT, "false", LORAX},
    {"--tokenizer-config-path",  TAKES_ONE,  not_supported, "give the template as --chat-template", LORAX},
};
/* clang-format on */

const size_t foreign_flag_count = COUNT_OF(foreign_flags);
