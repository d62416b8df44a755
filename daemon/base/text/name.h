/* name.h - what names and version numbers may be, for lorad and loractl alike. */
#pragma once

#include "base/error.h"

#define MAX_NAME_BYTES 255
#define MAX_VERSION_NUMBER 999999999

/* Printable UTF-8 without '@' or a space at either end, and not `base_name`, which may be NULL. */
bool name_check(const char *name, const char *base_name, struct error *err);

/* ART loads and asks for its checkpoints as NAME@STEP, from step 0, but versions count from 1. So
 * NAME@0 stands for the name NAME-step-0, which the caller frees. NULL for any other text. */
char *name_of_step_zero(const char *text);

#define KEY_NAME_BYTES 64

/* Letters, digits, '.', '_' and '-'. */
bool key_name_check(const char *name, struct error *err);

/* The start of a merged version's source. The mix follows, as in "merge:sql@2:0.7+terse@1:0.3". */
#define MERGE_SOURCE_PREFIX "merge:"

/* Whether a version with this source is a merge that has NAME@NUMBER as a term. */
bool source_has_term(const char *source, const char *name, long long number);
