/* options.h - lorad's command line, --config file and LORAD_* variables. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#include "api/http/tls.h"
#include "app/options/text_list.h"
#include "base/error.h"
#include "engine/planning/layout.h"

enum command {
    COMMAND_SERVE,
    COMMAND_PLAN,
};

enum load_format {
    LOAD_AUTO,
    LOAD_DUMMY,
};

/* Texts are owned. A text without a default is NULL when not given, and a number 0. */
struct options {
    enum command command;
    bool help;
    bool version;

    char *config;
    char *model;
    struct text_list served_model_names;
    uint32_t load_format; /* enum load_format */
    uint32_t quantize;    /* enum quant_type */
    char *rope_scaling;
    char *chat_template;
    char *template_variables;
    uint32_t request_defaults; /* enum defaults_source */
    uint32_t logprobs_mode;    /* enum logprobs_mode */
    char *sampling_overrides;
    uint32_t tool_call_parser; /* an index into TOOL_FORMAT_NAMES */
    uint32_t reasoning_parser; /* an index into THINKING_FORMAT_NAMES */

    struct text_list lora_modules; /* each NAME=SOURCE */
    struct text_list ignored_keys;
    struct text_list pins;
    char *default_adapter;
    char *state;
    uint64_t host_cache_bytes;
    char *auto_import;
    uint32_t keep_versions;
    uint64_t store_bytes;

    char *socket;
    char *listen;
    char *root_path;
    struct text_list api_keys;
    char *admin_key;
    char *metrics_key;
    char *admin_group;
    bool no_auth;
    bool public_metrics;
    struct tls_settings tls;
    struct text_list allowed_origins; /* each "*", or as a browser spells it */
    bool allow_credentials;

    char *device;
    struct layout_settings layout;
    struct plan_settings plan;
    uint32_t speculative_ngram;

    uint32_t max_waiting;
    double max_queue_time_s;
    double step_timeout_s;
    double drain_timeout_s;
    double client_timeout_s;
    uint64_t client_memory_bytes;
    uint32_t log_level; /* enum log_level */

    bool json;
    uint64_t device_memory_bytes;
    uint32_t devices;

    struct text_list notices; /* about flags of vLLM and LoRAX, for the log */
    uint64_t given[2];        /* a bit for each row of the table */
};

/* `arguments` follow the program's name and end with NULL. They win over the file, and that over
 * the environment. Call options_free after a failure too. */
bool options_parse(char **arguments, struct options *options, struct error *err);

/* Whether the user set the option that `member` points to, such as &options->socket. */
bool options_given(const struct options *options, const void *member);

void options_print_help(FILE *out);
void options_free(struct options *options);
