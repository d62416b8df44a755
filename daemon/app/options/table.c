#include "app/options/table.h"

#include <ctype.h>

#include "app/options/options.h"
#include "base/memory.h"
#include "text/output/thinking.h"
#include "text/output/tool_format.h"

#define AT(member) offsetof(struct options, member)
#define RANGE(from, to) .lowest = (from), .highest = (to)
#define ANY_SIZE RANGE(1, 0x1p50)
#define DAY_S 86400

/* clang-format off */
const struct option_row option_rows[] = {
    {"model", "DIR|ORG/NAME[@REV]", OPTION_TEXT, AT(model), NULL,
     "the base model: a folder, or a repository of the Hugging Face hub", .heading = "Model"},
    {"config", "FILE", OPTION_TEXT, AT(config), NULL,
     .help = "a YAML file of options, lorad's or vLLM's; flags win over it, and it over variables"},
    {"served-model-name", "NAME ...", OPTION_TEXTS, AT(served_model_names), NULL,
     .help = "the base model's names in requests (default: the --model value)"},
    {"dtype", "auto|f32|f16|bf16", OPTION_CHOICE, AT(plan.dtype), "auto",
     .help = "precision; f32 is the CPU's exact mode"},
    {"quantize", "none|int8|nf4|fp8", OPTION_CHOICE, AT(quantize), "none",
     .help = "quantizes the projections while they load"},
    {"fp8-activations", "auto|on|off", OPTION_CHOICE, AT(plan.fp8_activations), "auto",
     .help = "whether FP8 weights are multiplied by FP8 activations; auto is on a GPU from Ada on, if the checkpoint or --quantize asks for them"},
    {"kv-cache-dtype", "auto|fp8|f16|bf16", OPTION_CHOICE, AT(plan.kv_cache_dtype), "auto",
     .help = "fp8 nearly doubles the tokens that the pool holds; the others mean --dtype"},
    {"load-format", "auto|dummy", OPTION_CHOICE, AT(load_format), "auto",
     .help = "dummy makes seeded weights from config.json, for benchmarks"},
    {"rope-scaling", "JSON", OPTION_TEXT, AT(rope_scaling), NULL,
     .help = "replaces the position scaling of config.json"},
    {"chat-template", "FILE|TEXT", OPTION_TEXT, AT(chat_template), NULL,
     .help = "replaces the base model's chat template"},
    {"default-chat-template-kwargs", "JSON", OPTION_TEXT, AT(template_variables), NULL,
     .help = "variables for chat templates, where a request sets none, as in '{\"enable_thinking\": false}'"},
    {"generation-config", "auto|vllm|lorax", OPTION_CHOICE, AT(request_defaults), "auto",
     .help = "what fills a request's unset fields: the model's generation_config.json, or that server's defaults"},
    {"override-generation-config", "JSON", OPTION_TEXT, AT(sampling_overrides), NULL,
     .help = "replaces some of those defaults, as in '{\"temperature\": 0.6}'"},
    {"logprobs-mode", LOGPROBS_MODE_NAMES, OPTION_CHOICE, AT(logprobs_mode), "raw_logprobs",
     .help = "what logprobs report; processed is after penalties, temperature and filters"},
    {"tool-call-parser", TOOL_FORMAT_NAMES, OPTION_CHOICE, AT(tool_call_parser), "auto",
     .help = "how the model writes tool calls; auto goes by its chat template"},
    {"reasoning-parser", THINKING_FORMAT_NAMES, OPTION_CHOICE, AT(reasoning_parser), "auto",
     .help = "how the model marks its reasoning; with none it stays in the content"},

    {"lora-modules", "NAME=SOURCE ...", OPTION_LIST, AT(lora_modules), NULL,
     "adapters to add before reporting ready: folders or hub repositories", .heading = "Adapters"},
    {"ignore-key", "KEY ...", OPTION_LIST, AT(ignored_keys), NULL,
     .help = "unknown keys of adapter_config.json that every import overlooks"},
    {"pin", "NAME ...", OPTION_LIST, AT(pins), NULL,
     .help = "adapters to pin before reporting ready, as `loractl pin` does"},
    {"default-adapter", "NAME", OPTION_TEXT, AT(default_adapter), NULL,
     .help = "serves the requests that name the base model, or nothing"},
    {"state", "DIR", OPTION_TEXT, AT(state), NULL,
     .help = "the catalog and the stored adapters (default: ~/.local/state/lorad)"},
    {"adapter-memory-fraction", "F", OPTION_NUMBER, AT(plan.adapter_fraction), "0.5",
     "ceiling on the adapters' share of the pool", RANGE(0, 1)},
    {"host-cache", "SIZE", OPTION_SIZE, AT(host_cache_bytes), NULL,
     "packed adapters kept in RAM (default: a share of the free memory)", ANY_SIZE},
    {"auto-import", "GLOB", OPTION_TEXT, AT(auto_import), NULL,
     .help = "a request may name a matching hub repository that is not in the catalog yet"},
    {"keep-versions", "N", OPTION_COUNT, AT(keep_versions), NULL,
     "prune a name's older versions, unless they are in use (default: keep all)", RANGE(1, 1 << 20)},
    {"store-size", "SIZE", OPTION_SIZE, AT(store_bytes), NULL,
     "refuse imports that would make the store larger (default: no bound)", ANY_SIZE},
    {"max-added-tokens", "N", OPTION_COUNT, AT(plan.max_added_tokens), "256",
     "how many tokens an adapter may add to the vocabulary", RANGE(0, 1 << 20)},

    {"socket", "PATH", OPTION_TEXT, AT(socket), NULL,
     "the Unix socket (default: $XDG_RUNTIME_DIR/lorad.sock, or in /run/lorad)",
     .heading = "Access"},
    {"admin-group", "GROUP", OPTION_TEXT, AT(admin_group), NULL,
     .help = "its members may use the socket, admin routes included"},
    {"listen", "HOST:PORT", OPTION_TEXT, AT(listen), NULL,
     .help = "TCP too; other than loopback it needs --api-key or --no-auth"},
    {"root-path", "PREFIX", OPTION_TEXT, AT(root_path), NULL,
     .help = "routes also answer below this path, for a proxy that passes it on"},
    {"api-key", "KEY ...", OPTION_TEXTS, AT(api_keys), NULL,
     .help = "the bearer tokens for TCP"},
    {"admin-key", "KEY", OPTION_TEXT, AT(admin_key), NULL,
     .help = "the bearer token for admin routes on TCP, which has none without it"},
    {"metrics-key", "KEY", OPTION_TEXT, AT(metrics_key), NULL,
     .help = "a bearer token that shows adapters' names in /metrics, and opens nothing else"},
    {"public-metrics", "", OPTION_SWITCH, AT(public_metrics), NULL,
     .help = "show those names without a key, for a gateway that can't send one"},
    {"no-auth", "", OPTION_SWITCH, AT(no_auth), NULL,
     .help = "let anyone who reaches --listen send requests"},
    {"ssl-certfile", "FILE", OPTION_TEXT, AT(tls.certificate_path), NULL,
     .help = "serve TLS on --listen, with this certificate and its chain in PEM; SIGHUP reloads it"},
    {"ssl-keyfile", "FILE", OPTION_TEXT, AT(tls.key_path), NULL,
     .help = "its private key (default: in the certificate's file)"},
    {"ssl-ciphers", "LIST", OPTION_TEXT, AT(tls.ciphers), NULL,
     .help = "the ciphers for TLS 1.2, in OpenSSL's syntax"},
    {"enable-ssl-refresh", "", OPTION_SWITCH, AT(tls.follows_files), NULL,
     .help = "reload the certificate whenever its files change"},
    {"allowed-origins", "ORIGIN ...", OPTION_TEXTS, AT(allowed_origins), NULL,
     .help = "the origins whose pages may call lorad from a browser (default: none)"},
    {"allow-credentials", "", OPTION_SWITCH, AT(allow_credentials), NULL,
     .help = "let the pages of the named origins send cookies too, for a proxy that needs them"},

    {"device", "auto|cpu|cuda[:0,1]", OPTION_TEXT, AT(device), "auto",
     "where the model runs; auto and cuda take every GPU", .heading = "Devices and memory"},
    {"replicas", "N", OPTION_COUNT, AT(layout.replicas), NULL,
     "copies of the model (default: as many as the GPUs hold, 1 on a CPU)", RANGE(1, MAX_DEVICES)},
    {"num-shard", "N", OPTION_COUNT, AT(layout.shards), NULL,
     "devices that each copy is split over (default: as few as it fits)", RANGE(1, MAX_SHARDS)},
    {"threads", "N", OPTION_COUNT, AT(plan.threads), NULL,
     "each worker's CPU threads (default: its share of the cores allowed)", RANGE(1, 1024)},
    {"gpu-memory-utilization", "F", OPTION_NUMBER, AT(plan.gpu_utilization), "0.9",
     "share of the GPU's memory to plan for", RANGE(0.01, 1)},
    {"pool-size", "SIZE", OPTION_SIZE, AT(plan.pool_bytes), NULL,
     "pages for KV and adapters (default: what is left of a GPU, 1G on a CPU)", ANY_SIZE},
    {"page-tokens", "N", OPTION_COUNT, AT(plan.page_tokens), NULL,
     "tokens in a page, a power of two (default: a page near 2M)", RANGE(1, 1024)},
    {"max-model-len", "N", OPTION_COUNT, AT(plan.max_model_len), NULL,
     "tokens of prompt and output together (default: the model's, or what fits)",
     RANGE(2, 1 << 24)},
    {"max-num-seqs", "N", OPTION_COUNT, AT(plan.max_sequences), "256",
     "sequences that run at once on a replica", RANGE(1, 16384)},
    {"max-num-batched-tokens", "N", OPTION_COUNT, AT(plan.max_step_tokens), NULL,
     "tokens in a step (default: 2048 on a GPU or more for a mixture, 256 on a CPU)", RANGE(1, 16384)},
    {"speculative-ngram", "N", OPTION_COUNT, AT(speculative_ngram), "0",
     "tokens to guess ahead from a request's own text; 0 is off", RANGE(0, 16)},

    {"max-waiting", "N", OPTION_COUNT, AT(max_waiting), "4096",
     "sequences that may wait for a replica; more get 429", RANGE(1, 1 << 20), .heading = "Limits and logs"},
    {"max-queue-time", "S", OPTION_NUMBER, AT(max_queue_time_s), NULL,
     "seconds a request may wait before it gets 429 (default: no limit)", RANGE(0.001, DAY_S)},
    {"step-timeout", "S", OPTION_NUMBER, AT(step_timeout_s), NULL,
     "seconds before a silent worker is replaced (default: 30, on a CPU 600)", RANGE(0.01, DAY_S)},
    {"drain-timeout", "S", OPTION_NUMBER, AT(drain_timeout_s), "30",
     "seconds that requests get to finish at shutdown", RANGE(0, DAY_S)},
    {"client-timeout", "S", OPTION_NUMBER, AT(client_timeout_s), "60",
     "seconds a client may take to send a request, or go without reading", RANGE(0.01, DAY_S)},
    {"client-memory", "SIZE", OPTION_SIZE, AT(client_memory_bytes), "1G",
     "what all clients' requests and unread replies may take", RANGE(256 << 10, 1ULL << 40)},
    {"log-level", "debug|info|warning|error", OPTION_CHOICE, AT(log_level), "info",
     .help = "the least that is logged"},
    {"version", "", OPTION_SWITCH, AT(version), NULL,
     "print the version", .not_in_environment = true},
    {"help", "", OPTION_SWITCH, AT(help), NULL,
     "print this text", .not_in_environment = true},

    {"json", "", OPTION_SWITCH, AT(json), NULL,
     "print the plan as JSON", .heading = "Only for `lorad plan`", .plan_only = true},
    {"device-memory", "SIZE", OPTION_SIZE, AT(device_memory_bytes), NULL,
     "plan for a GPU of this size, in place of one that is here", ANY_SIZE, .plan_only = true},
    {"devices", "N", OPTION_COUNT, AT(devices), NULL,
     "plan for this many devices like the first", RANGE(1, 1024), .plan_only = true},
};
/* clang-format on */

const size_t option_row_count = COUNT_OF(option_rows);

struct option_variable option_variable(const struct option_row *row)
{
    struct option_variable variable;
    snprintf(variable.name, sizeof variable.name, "LORAD_%s", row->name);
    for (char *letter = variable.name; *letter; letter++)
        *letter = *letter == '-' ? '_' : (char)toupper(*letter);
    return variable;
}

_Static_assert(COUNT_OF(option_rows) <= 8 * sizeof((struct options){0}).given,
               "options.given needs a bit for each row");
