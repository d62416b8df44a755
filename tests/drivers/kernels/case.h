/* case.h - a folder written by tests/twin/case.py: settings in case.json, and a file for each
 * array.
 *
 * This is a test's own input, so anything wrong with it ends the program with a message.
 */
#pragma once

#include <jansson.h>
#include <stddef.h>

#include "kernels/config.h"

/* Every extra site has a slot, in the order of enum site. */
#define FIRST_EXTRA_SITE (SITE_ROUTER + 1)

struct test_case {
    const char *folder;
    json_t *settings;
    struct device_config config;       /* but for limits.page_ids */
    uint32_t layer;                    /* the one that the kernels run on */
    struct attention_params attention; /* that layer's, which may be smaller than the shape's */
    struct delta_params delta;         /* all zeros unless that layer is a DeltaNet */
    struct step_counts counts;
    struct step step; /* but for page_ids; a term's first_page_id holds its adapter's number */
};

_Noreturn void die(const char *format, ...) __attribute__((format(printf, 1, 2)));

void case_open(struct test_case *test, const char *folder);
void case_close(struct test_case *test);

double setting(const json_t *object, const char *key);
bool is_set(const struct test_case *test, const char *key);

/* The caller frees these. An array that the case lacks is NULL, with a count of 0. */
void *case_array(const struct test_case *test, const char *name, size_t item_bytes, size_t *count);

/* The same, widened from the file's f16. */
float *case_floats(const struct test_case *test, const char *name, size_t *count);
