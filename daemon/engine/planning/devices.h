/* devices.h - which devices there are to run on, and the worker program that drives them. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "kernels/config.h"

/* The most that a daemon runs on. A plan may imagine more. */
#define MAX_DEVICES 64

/* What one worker gets: a GPU, or a share of one or of the CPU. */
struct device_choice {
    enum device_kind kind;
    uint32_t ordinal;
    char name[24];         /* "cpu" or "cuda:0"; a share is "cpu:1" or "cuda:0/1" */
    char description[400]; /* the card; or why `auto` took the CPU */
    uint64_t memory_bytes; /* all of the card's; for a CPU, all that this process may have */
    uint32_t sharers;      /* how many get equal parts of that */
    char worker_path[PATH_MAX];
};

/* Never empty, and all of one kind. The caller frees `items`, after a failure too. */
struct device_list {
    struct device_choice *items;
    uint32_t count;
};

/* `wanted` is "auto", "cpu", "cuda" for every GPU, or a list such as "cuda:0,1". A GPU that is
 * named several times is divided. Workers are looked for beside this program. A GPU that was asked
 * for and can't be used is an error with the reason. */
bool devices_choose(const char *wanted, struct device_list *out, struct error *err);

/* Devices of this size that need not exist: GPUs unless `wanted` is "cpu". One, unless it lists
 * more. */
bool devices_imagine(const char *wanted, uint64_t memory_bytes, struct device_list *out,
                     struct error *err);

/* Replaces the list by `count` devices like its first. */
void devices_repeat(struct device_list *list, uint32_t count);

/* Replaces the CPU by `count` shares of it. */
void devices_divide_cpu(struct device_list *list, uint32_t count);
