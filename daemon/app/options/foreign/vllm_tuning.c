/* vllm_tuning.c - vLLM's flags for the parts that lorad does not have, each with the reason. */
#include "app/options/foreign/translation.h"
#include "base/memory.h"

#define ONLY_TEXT \
    not_supported, .text = "lorad's base only generates text, and an adapter brings its own task"
#define OWN_CONFIG \
    not_supported, .text = "the config and the weights are those in the model's folder"
#define NO_PLUGINS not_supported, .text = "lorad runs no Python"
#define OWN_SAMPLING not_supported, .text = "only a request's own fields shape its answer"
#define WHOLE_ADAPTERS not_supported, .text = "an adapter is applied whole"
#define ALWAYS_TEXT not_supported, .text = "the model's tokenizer is always used"
#define ONE_MACHINE not_supported, .text = "a lorad serves by itself on one machine, over HTTP"
#define NO_CONTEXT_SPLIT \
    not_supported, .text = "a model is split by heads and channels, by --num-shard"
#define NO_CLIENT_TLS \
    not_supported, .text = "lorad checks no client certificates; use keys, or a proxy"
#define ONE_DEVICE_TIER not_supported, .text = "the weights have to fit the device"
#define NO_ROUTES not_there, .text = "lorad lacks the routes and fields that it is for"
#define OWN_LIMITS \
    not_there, .text = "--max-waiting, --max-num-seqs and --client-memory set the limits"
#define OWN_METRICS not_there, .text = "lorad has one set of metrics, and no profiler"
#define NO_NUMA not_there, .text = "start lorad under numactl to bind it"
#define OWN_LOG \
    not_needed, .text = "each request gets one log line, without its text; see --log-level"
#define NO_MEDIA not_needed, .text = "prompts are text"
#define NO_MAMBA not_needed, .text = "it is for kinds of model that lorad does not serve"
#define ANY_LORA \
    not_needed,  \
        .text = "any number of adapters, of any ranks and modules, share the pool and the batch"
#define OWN_LOADER \
    not_needed, .text = "lorad has one loader, which takes only the files that it needs"
#define OWN_POOL \
    not_needed, .text = "KV and adapters share one pool on the device; see `lorad plan`"
#define OWN_DRAFTS not_needed, .text = "it changes no answer; lorad's own is --speculative-ngram"
#define OWN_WORKERS not_needed, .text = "lorad starts, connects and replaces its own workers"
#define ONE_SCHEDULER not_needed, .text = "lorad has one scheduler and one HTTP server"
#define ONE_BUILD \
    not_needed, .text = "lorad has one set of kernels, and compiles nothing at start-up"

/* clang-format off */
const struct foreign_flag vllm_tuning_flags[] = {
    {"--convert",                                   TAKES_ONE,  ONLY_TEXT, .harmless = "auto|none"},
    {"--pooler-config",                             TAKES_ONE,  ONLY_TEXT},
    {"--io-processor-plugin",                       TAKES_ONE,  ONLY_TEXT},
    {"--diffusion-config",                          TAKES_ONE,  ONLY_TEXT},
    {"-dc",                                         TAKES_ONE,  ONLY_TEXT},

    {"--hf-config-path",                            TAKES_ONE,  OWN_CONFIG},
    {"--quantization-config",                       TAKES_ONE,  OWN_CONFIG},
    {"--config-format",                             TAKES_ONE,  OWN_CONFIG, .harmless = "auto|hf"},
    {"--model-class-overrides",                     TAKES_ONE,  OWN_CONFIG},
    {"--engram-config",                             TAKES_ONE,  OWN_CONFIG},

    {"--logits-processors",                         TAKES_MANY, NO_PLUGINS},
    {"--reasoning-parser-plugin",                   TAKES_ONE,  NO_PLUGINS},
    {"--worker-cls",                                TAKES_ONE,  NO_PLUGINS, .harmless = "auto"},
    {"--worker-extension-cls",                      TAKES_ONE,  NO_PLUGINS},
    {"--tool-parser-plugin",                        TAKES_ONE,  NO_PLUGINS},
    {"--tool-server",                               TAKES_ONE,  NO_PLUGINS},
    {"--middleware",                                TAKES_ONE,  NO_PLUGINS},

    {"--masked-token-ids",                          TAKES_MANY, OWN_SAMPLING},
    {"--watermark-config",                          TAKES_ONE,  OWN_SAMPLING},
    {"--reasoning-config",                          TAKES_ONE,  OWN_SAMPLING},
    {"--reasoning-effort-map",                      TAKES_ONE,  OWN_SAMPLING},
    {"--exclude-tools-when-tool-choice-none",       TAKES_NONE, OWN_SAMPLING, .harmless = "false"},
    {"--tool-strict-level",                         TAKES_ONE,  OWN_SAMPLING, .harmless = "auto"},
    {"--enable-force-include-usage",                TAKES_NONE, OWN_SAMPLING, .harmless = "false"},

    {"--lora-target-modules",                       TAKES_MANY, WHOLE_ADAPTERS},
    {"--default-mm-loras",                          TAKES_ONE,  WHOLE_ADAPTERS},

    {"--skip-tokenizer-init",                       TAKES_NONE, ALWAYS_TEXT, .harmless = "false"},
    {"--tokens-only",                               TAKES_NONE, ALWAYS_TEXT, .harmless = "false"},

    {"--nnodes",                                    TAKES_ONE,  ONE_MACHINE, .harmless = "1"},
    {"-n",                                          TAKES_ONE,  ONE_MACHINE, .harmless = "1"},
    {"--node-rank",                                 TAKES_ONE,  ONE_MACHINE, .harmless = "0"},
    {"-r",                                          TAKES_ONE,  ONE_MACHINE, .harmless = "0"},
    {"--data-parallel-rank",                        TAKES_ONE,  ONE_MACHINE, .harmless = "0"},
    {"-dpn",                                        TAKES_ONE,  ONE_MACHINE, .harmless = "0"},
    {"--data-parallel-start-rank",                  TAKES_ONE,  ONE_MACHINE, .harmless = "0"},
    {"-dpr",                                        TAKES_ONE,  ONE_MACHINE, .harmless = "0"},
    {"--data-parallel-hybrid-lb",                   TAKES_NONE, ONE_MACHINE, .harmless = "false"},
    {"-dph",                                        TAKES_NONE, ONE_MACHINE, .harmless = "false"},
    {"--data-parallel-external-lb",                 TAKES_NONE, ONE_MACHINE, .harmless = "false"},
    {"-dpe",                                        TAKES_NONE, ONE_MACHINE, .harmless = "false"},
    {"--data-parallel-multi-port-external-lb",      TAKES_NONE, ONE_MACHINE, .harmless = "false"},
    {"-dpm",                                        TAKES_NONE, ONE_MACHINE, .harmless = "false"},
    {"--kv-transfer-config",                        TAKES_ONE,  ONE_MACHINE},
    {"--ec-transfer-config",                        TAKES_ONE,  ONE_MACHINE},
    {"--headless",                                  TAKES_NONE, ONE_MACHINE, .harmless = "false"},
    {"--grpc",                                      TAKES_NONE, ONE_MACHINE, .harmless = "false"},

    {"--prefill-context-parallel-size",             TAKES_ONE,  NO_CONTEXT_SPLIT, .harmless = "1"},
    {"-pcp",                                        TAKES_ONE,  NO_CONTEXT_SPLIT, .harmless = "1"},

    {"--ssl-ca-certs",                              TAKES_ONE,  NO_CLIENT_TLS},
    {"--ssl-cert-reqs",                             TAKES_ONE,  NO_CLIENT_TLS, .harmless = "0"},

    {"--offload-group-size",                        TAKES_ONE,  ONE_DEVICE_TIER, .harmless = "0"},

    {"--enable-return-routed-experts",              TAKES_NONE, NO_ROUTES, .harmless = "false"},
    {"--return-sampling-mask",                      TAKES_NONE, NO_ROUTES, .harmless = "false"},
    {"--enable-trace-replay",                       TAKES_NONE, NO_ROUTES, .harmless = "false"},
    {"--enable-prompt-embeds",                      TAKES_NONE, NO_ROUTES, .harmless = "false"},
    {"--enable-sleep-mode",                         TAKES_NONE, NO_ROUTES, .harmless = "false"},
    {"--sleep-mode-backend",                        TAKES_ONE,  NO_ROUTES},
    {"--sleep-mode-offload-cudagraph",              TAKES_NONE, NO_ROUTES, .harmless = "false"},
    {"--sleep-preserve-parameter-names",            TAKES_MANY, NO_ROUTES},
    {"--checkpoint-prepare-on-startup",             TAKES_NONE, NO_ROUTES, .harmless = "false"},
    {"--max-lora-cls-labels",                       TAKES_ONE,  NO_ROUTES},
    {"--per-request-spec-decode-metrics",           TAKES_ONE,  NO_ROUTES},
    {"--kv-events-config",                          TAKES_ONE,  NO_ROUTES},
    {"--ec-events-config",                          TAKES_ONE,  NO_ROUTES},
    {"--aux-output-config",                         TAKES_ONE,  NO_ROUTES},
    {"--model-share-config",                        TAKES_ONE,  NO_ROUTES},
    {"--weight-transfer-config",                    TAKES_ONE,  NO_ROUTES},
    {"--trust-request-chat-template",               TAKES_NONE, NO_ROUTES, .harmless = "false"},
    {"--trust-request-mm-kwargs",                   TAKES_NONE, NO_ROUTES, .harmless = "false"},
    {"--enable-prompt-token-ids",                   TAKES_NONE, NO_ROUTES, .harmless = "false"},
    {"--enable-per-request-metrics",                TAKES_NONE, NO_ROUTES, .harmless = "false"},
    {"--enable-server-load-tracking",               TAKES_NONE, NO_ROUTES, .harmless = "false"},
    {"--sse-keep-alive-interval",                   TAKES_ONE,  NO_ROUTES},
    {"--cohere-is-reasoning-model",                 TAKES_NONE, NO_ROUTES, .harmless = "false"},
    {"--cohere-format",                             TAKES_ONE,  NO_ROUTES},
    {"--anthropic-disabled-thinking-effort",        TAKES_ONE,  NO_ROUTES},
    {"--enable-scale-out",                          TAKES_NONE, not_needed, .text = "/inference/v1/generate is always served"},
    {"--fingerprint-mode",                          TAKES_ONE,  NO_ROUTES},
    {"--fingerprint-value",                         TAKES_ONE,  NO_ROUTES},
    {"--grpc-port",                                 TAKES_ONE,  NO_ROUTES},
    {"--enable-offline-docs",                       TAKES_NONE, NO_ROUTES, .harmless = "false"},
    {"--enable-flash-late-interaction",             TAKES_NONE, NO_ROUTES, .harmless = "false"},
    {"--endpoint-plugin-stop-timeout",              TAKES_ONE,  NO_ROUTES},

    {"--max-num-scheduled-tokens",                  TAKES_ONE,  OWN_LIMITS},
    {"--max-num-active-seqs",                       TAKES_ONE,  OWN_LIMITS},
    {"--max-num-queued-tokens",                     TAKES_ONE,  OWN_LIMITS},
    {"--max-tokenize-tokens",                       TAKES_ONE,  OWN_LIMITS},
    {"--h11-max-incomplete-event-size",             TAKES_ONE,  OWN_LIMITS},
    {"--h11-max-header-count",                      TAKES_ONE,  OWN_LIMITS},

    {"--show-hidden-metrics-for-version",           TAKES_ONE,  OWN_METRICS},
    {"--collect-detailed-traces",                   TAKES_MANY, OWN_METRICS},
    {"--kv-cache-metrics",                          TAKES_NONE, OWN_METRICS, .harmless = "false"},
    {"--kv-cache-metrics-sample",                   TAKES_ONE,  OWN_METRICS},
    {"--custom-histogram-buckets",                  TAKES_ONE,  OWN_METRICS},
    {"--cudagraph-metrics",                         TAKES_NONE, OWN_METRICS, .harmless = "false"},
    {"--enable-layerwise-nvtx-tracing",             TAKES_NONE, OWN_METRICS, .harmless = "false"},
    {"--enable-mfu-metrics",                        TAKES_NONE, OWN_METRICS, .harmless = "false"},
    {"--jit-monitor-mode",                          TAKES_ONE,  OWN_METRICS},
    {"--jit-monitor-verbose",                       TAKES_NONE, OWN_METRICS, .harmless = "false"},
    {"--profiler-config",                           TAKES_ONE,  OWN_METRICS},

    {"--numa-bind",                                 TAKES_NONE, NO_NUMA, .harmless = "false"},
    {"--numa-bind-nodes",                           TAKES_MANY, NO_NUMA},
    {"--numa-bind-cpus",                            TAKES_MANY, NO_NUMA},

    {"--use-tqdm-on-load",                          TAKES_NONE, OWN_LOG},
    {"--logging-config",                            TAKES_ONE,  OWN_LOG},
    {"--enable-logging-iteration-details",          TAKES_NONE, OWN_LOG},
    {"--aggregate-engine-logging",                  TAKES_NONE, OWN_LOG},
    {"--fail-on-environ-validation",                TAKES_NONE, OWN_LOG},
    {"--enable-log-outputs",                        TAKES_NONE, OWN_LOG},
    {"--enable-log-deltas",                         TAKES_NONE, OWN_LOG},
    {"--log-error-stack",                           TAKES_NONE, OWN_LOG},
    {"--disable-access-log-for-endpoints",          TAKES_ONE,  OWN_LOG},

    {"--allowed-local-media-path",                  TAKES_ONE,  NO_MEDIA},
    {"--allowed-media-domains",                     TAKES_MANY, NO_MEDIA},
    {"--language-model-only",                       TAKES_NONE, NO_MEDIA},
    {"--enable-mm-embeds",                          TAKES_NONE, NO_MEDIA},
    {"--media-io-kwargs",                           TAKES_ONE,  NO_MEDIA},
    {"--mm-processor-kwargs",                       TAKES_ONE,  NO_MEDIA},
    {"--mm-processor-cache-gb",                     TAKES_ONE,  NO_MEDIA},
    {"--mm-processor-cache-type",                   TAKES_ONE,  NO_MEDIA},
    {"--mm-hasher-algorithm",                       TAKES_ONE,  NO_MEDIA},
    {"--mm-shm-cache-max-object-size-mb",           TAKES_ONE,  NO_MEDIA},
    {"--mm-shm-cache-buffer-name",                  TAKES_ONE,  NO_MEDIA},
    {"--mm-encoder-only",                           TAKES_NONE, NO_MEDIA},
    {"--mm-encoder-tp-mode",                        TAKES_ONE,  NO_MEDIA},
    {"--mm-encoder-attn-backend",                   TAKES_ONE,  NO_MEDIA},
    {"--mm-encoder-attn-dtype",                     TAKES_ONE,  NO_MEDIA},
    {"--mm-encoder-fp8-scale-path",                 TAKES_ONE,  NO_MEDIA},
    {"--mm-encoder-fp8-scale-save-path",            TAKES_ONE,  NO_MEDIA},
    {"--mm-encoder-fp8-scale-save-margin",          TAKES_ONE,  NO_MEDIA},
    {"--mm-encoder-fp8-scale-save-every-wrap",      TAKES_NONE, NO_MEDIA},
    {"--interleave-mm-strings",                     TAKES_NONE, NO_MEDIA},
    {"--skip-mm-profiling",                         TAKES_NONE, NO_MEDIA},
    {"--video-pruning-rate",                        TAKES_ONE,  NO_MEDIA},
    {"--video-pruning-method",                      TAKES_ONE,  NO_MEDIA},
    {"--mm-tensor-ipc",                             TAKES_ONE,  NO_MEDIA},
    {"--mm-processor-device",                       TAKES_ONE,  NO_MEDIA},
    {"--mm-ipc-gpu-memory-gb",                      TAKES_ONE,  NO_MEDIA},
    {"--mm-device-do-normalize",                    TAKES_NONE, NO_MEDIA},
    {"--enable-tower-connector-lora",               TAKES_NONE, NO_MEDIA},
    {"--disable-chunked-mm-input",                  TAKES_NONE, NO_MEDIA},
    {"--encoder-cache-size",                        TAKES_ONE,  NO_MEDIA},
    {"--ec-manager-config",                         TAKES_ONE,  NO_MEDIA},
    {"--mm-tensor-refs-config",                     TAKES_ONE,  NO_MEDIA},

    {"--mamba-backend",                             TAKES_ONE,  NO_MAMBA},
    {"--mamba-ssu-algorithm",                       TAKES_ONE,  NO_MAMBA},
    {"--mamba-prefill-backend",                     TAKES_ONE,  NO_MAMBA},
    {"--enable-mamba-cache-stochastic-rounding",    TAKES_NONE, NO_MAMBA},
    {"--mamba-cache-philox-rounds",                 TAKES_ONE,  NO_MAMBA},
    {"--enable-hc-sp",                              TAKES_NONE, NO_MAMBA},
    {"--kv-sharing-fast-prefill",                   TAKES_NONE, NO_MAMBA},
    {"--mamba-cache-dtype",                         TAKES_ONE,  NO_MAMBA},
    {"--mamba-ssm-cache-dtype",                     TAKES_ONE,  NO_MAMBA},
    {"--mamba-block-size",                          TAKES_ONE,  NO_MAMBA},
    {"--enable-mamba-shared-prefix-checkpoint",     TAKES_NONE, NO_MAMBA},
    {"--replayssm-buffer-len",                      TAKES_ONE,  NO_MAMBA},
    {"--use-replayssm",                             TAKES_NONE, NO_MAMBA},
    {"--sparse-indexer-topk-backend",               TAKES_ONE,  NO_MAMBA},
    {"--gdn-prefill-backend",                       TAKES_ONE,  NO_MAMBA},
    {"--kda-prefill-backend",                       TAKES_ONE,  NO_MAMBA},
    {"--kda-decode-backend",                        TAKES_ONE,  NO_MAMBA},

    {"--max-expert-lora-rank",                      TAKES_ONE,  ANY_LORA},
    {"--lora-split-k-reduction",                    TAKES_ONE,  ANY_LORA},
    {"--enable-lora-embedding-modules",             TAKES_NONE, ANY_LORA},
    {"--specialize-active-lora",                    TAKES_NONE, ANY_LORA},
    {"--enable-mixed-moe-lora-format",              TAKES_NONE, ANY_LORA},
    {"--enable-moe-shared-loras",                   TAKES_NONE, ANY_LORA},

    {"--code-revision",                             TAKES_ONE,  OWN_LOADER},
    {"--allow-deprecated-quantization",             TAKES_NONE, OWN_LOADER},
    {"--model-impl",                                TAKES_ONE,  OWN_LOADER},
    {"--safetensors-load-strategy",                 TAKES_ONE,  OWN_LOADER},
    {"--safetensors-prefetch-num-threads",          TAKES_ONE,  OWN_LOADER},
    {"--safetensors-prefetch-block-size",           TAKES_ONE,  OWN_LOADER},
    {"--model-loader-extra-config",                 TAKES_ONE,  OWN_LOADER},
    {"--ignore-patterns",                           TAKES_MANY, OWN_LOADER},
    {"--release-weight-page-cache",                 TAKES_NONE, OWN_LOADER},
    {"--pt-load-map-location",                      TAKES_ONE,  OWN_LOADER},
    {"--shuffle-safetensors-files",                 TAKES_NONE, OWN_LOADER},
    {"--max-parallel-loading-workers",              TAKES_ONE,  OWN_LOADER},

    {"--disable-sliding-window",                    TAKES_NONE, OWN_POOL},
    {"--enable-cumem-allocator",                    TAKES_NONE, OWN_POOL},
    {"--enable-extensible-kv-cache",                TAKES_NONE, OWN_POOL},
    {"--num-gpu-blocks-override",                   TAKES_ONE,  OWN_POOL},
    {"--prefix-caching-hash-algo",                  TAKES_ONE,  OWN_POOL},
    {"--prefix-cache-retention-interval",           TAKES_ONE,  OWN_POOL},
    {"--kv-cache-dtype-skip-layers",                TAKES_MANY, OWN_POOL},
    {"--swa-bounded-replay",                        TAKES_NONE, OWN_POOL},
    {"--prefix-match-unit",                         TAKES_ONE,  OWN_POOL},
    {"--kv-offloading-size",                        TAKES_ONE,  OWN_POOL},
    {"--kv-offloading-backend",                     TAKES_ONE,  OWN_POOL},
    {"--offload-backend",                           TAKES_ONE,  OWN_POOL},
    {"--cpu-offload-params",                        TAKES_MANY, OWN_POOL},
    {"--offload-num-in-group",                      TAKES_ONE,  OWN_POOL},
    {"--offload-prefetch-step",                     TAKES_ONE,  OWN_POOL},
    {"--offload-params",                            TAKES_MANY, OWN_POOL},
    {"--disable-hybrid-kv-cache-manager",           TAKES_NONE, OWN_POOL},

    {"-sc",                                         TAKES_ONE,  OWN_DRAFTS},
    {"--spec-method",                               TAKES_ONE,  OWN_DRAFTS},
    {"--spec-model",                                TAKES_ONE,  OWN_DRAFTS},
    {"--spec-tokens",                               TAKES_ONE,  OWN_DRAFTS},

    {"--enable-nccl-comm-suspend",                  TAKES_NONE, OWN_WORKERS},
    {"--distributed-timeout-seconds",               TAKES_ONE,  OWN_WORKERS},
    {"--cpu-distributed-timeout-seconds",           TAKES_ONE,  OWN_WORKERS},
    {"--decode-context-parallel-size",              TAKES_ONE,  OWN_WORKERS},
    {"-dcp",                                        TAKES_ONE,  OWN_WORKERS},
    {"--dcp-comm-backend",                          TAKES_ONE,  OWN_WORKERS},
    {"--dcp-q-replicate",                           TAKES_NONE, OWN_WORKERS},
    {"--dcp-kv-cache-interleave-size",              TAKES_ONE,  OWN_WORKERS},
    {"--cp-kv-cache-interleave-size",               TAKES_ONE,  OWN_WORKERS},
    {"--data-parallel-size-local",                  TAKES_ONE,  OWN_WORKERS},
    {"-dpl",                                        TAKES_ONE,  OWN_WORKERS},
    {"--data-parallel-address",                     TAKES_ONE,  OWN_WORKERS},
    {"-dpa",                                        TAKES_ONE,  OWN_WORKERS},
    {"--data-parallel-rpc-port",                    TAKES_ONE,  OWN_WORKERS},
    {"-dpp",                                        TAKES_ONE,  OWN_WORKERS},
    {"--data-parallel-coordinator-startup-timeout-seconds", TAKES_ONE,  OWN_WORKERS},
    {"--data-parallel-backend",                     TAKES_ONE,  OWN_WORKERS},
    {"-dpb",                                        TAKES_ONE,  OWN_WORKERS},
    {"-ep",                                         TAKES_NONE, OWN_WORKERS},
    {"--enable-batch-sharded-sampling",             TAKES_NONE, OWN_WORKERS},
    {"--enable-ep-weight-filter",                   TAKES_NONE, OWN_WORKERS},
    {"--all2all-backend",                           TAKES_ONE,  OWN_WORKERS},
    {"--all2all-timeout-seconds",                   TAKES_ONE,  OWN_WORKERS},
    {"--enable-dbo",                                TAKES_NONE, OWN_WORKERS},
    {"--enable-shm-tensor-arena",                   TAKES_NONE, OWN_WORKERS},
    {"--ubatch-size",                               TAKES_ONE,  OWN_WORKERS},
    {"--enable-elastic-ep",                         TAKES_NONE, OWN_WORKERS},
    {"--elastic-ep-max-dp-size",                    TAKES_ONE,  OWN_WORKERS},
    {"--dbo-decode-token-threshold",                TAKES_ONE,  OWN_WORKERS},
    {"--dp-sync-interval",                          TAKES_ONE,  OWN_WORKERS},
    {"--dbo-prefill-token-threshold",               TAKES_ONE,  OWN_WORKERS},
    {"--dbo-schedule",                              TAKES_ONE,  OWN_WORKERS},
    {"--disable-nccl-for-dp-synchronization",       TAKES_NONE, OWN_WORKERS},
    {"--enable-eplb",                               TAKES_NONE, OWN_WORKERS},
    {"--eplb-config",                               TAKES_ONE,  OWN_WORKERS},
    {"--expert-placement-strategy",                 TAKES_ONE,  OWN_WORKERS},
    {"--ray-workers-use-nsight",                    TAKES_NONE, OWN_WORKERS},
    {"--enable-fault-tolerance",                    TAKES_NONE, OWN_WORKERS},
    {"--fault-tolerance-config",                    TAKES_ONE,  OWN_WORKERS},
    {"--pp-microbatch-min-tokens",                  TAKES_ONE,  OWN_WORKERS},
    {"--watchdog-config",                           TAKES_ONE,  OWN_WORKERS},
    {"--data-parallel-supervisor-port",             TAKES_ONE,  OWN_WORKERS},
    {"--dp-supervisor-probe-interval-s",            TAKES_ONE,  OWN_WORKERS},
    {"--dp-supervisor-probe-timeout-s",             TAKES_ONE,  OWN_WORKERS},
    {"--dp-supervisor-probe-failure-threshold",     TAKES_ONE,  OWN_WORKERS},
    {"--headless-client-handshake-address",         TAKES_ONE,  OWN_WORKERS},

    {"--renderer-num-workers",                      TAKES_ONE,  ONE_SCHEDULER},
    {"--max-num-inflight-kv-loads",                 TAKES_ONE,  ONE_SCHEDULER},
    {"--max-async-kv-loads-per-step",               TAKES_ONE,  ONE_SCHEDULER},
    {"--long-prefill-token-threshold",              TAKES_ONE,  ONE_SCHEDULER},
    {"--long-prefill-token-threshold-adaptive",     TAKES_NONE, ONE_SCHEDULER},
    {"--scheduler-cls",                             TAKES_ONE,  ONE_SCHEDULER},
    {"--scheduler-reserve-full-isl",                TAKES_NONE, ONE_SCHEDULER},
    {"--watermark",                                 TAKES_ONE,  ONE_SCHEDULER},
    {"--prefill-schedule-interval",                 TAKES_ONE,  ONE_SCHEDULER},
    {"--enable-prefill-hold",                       TAKES_NONE, ONE_SCHEDULER},
    {"--prefill-hold-ttft-weight",                  TAKES_ONE,  ONE_SCHEDULER},
    {"--prefill-hold-max-wait",                     TAKES_ONE,  ONE_SCHEDULER},
    {"--cache-aware-admission-window",              TAKES_ONE,  ONE_SCHEDULER},
    {"--cache-aware-admission-threshold",           TAKES_ONE,  ONE_SCHEDULER},
    {"--async-scheduling-depth",                    TAKES_ONE,  ONE_SCHEDULER},
    {"--stream-interval",                           TAKES_ONE,  ONE_SCHEDULER},
    {"--performance-mode",                          TAKES_ONE,  ONE_SCHEDULER},
    {"-asc",                                        TAKES_ONE,  ONE_SCHEDULER},

    {"--use-fp64-gumbel",                           TAKES_NONE, ONE_BUILD},
    {"--max-cudagraph-capture-size",                TAKES_ONE,  ONE_BUILD},
    {"--ir-op-priority",                            TAKES_ONE,  ONE_BUILD},
    {"--enable-flashinfer-autotune",                TAKES_NONE, ONE_BUILD},
    {"--monokernel",                                TAKES_NONE, ONE_BUILD},
    {"--moe-backend",                               TAKES_ONE,  ONE_BUILD},
    {"--linear-backend",                            TAKES_ONE,  ONE_BUILD},
    {"--attention-config",                          TAKES_ONE,  ONE_BUILD},
    {"-ac",                                         TAKES_ONE,  ONE_BUILD},
    {"--kernel-config",                             TAKES_ONE,  ONE_BUILD},
    {"--additional-config",                         TAKES_ONE,  ONE_BUILD},
    {"--optimization-level",                        TAKES_ONE,  ONE_BUILD},
};
/* clang-format on */

const size_t vllm_tuning_flag_count = COUNT_OF(vllm_tuning_flags);
