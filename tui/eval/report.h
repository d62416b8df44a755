/* report.h - evaluations, for people to read. */
#pragma once

#include "base/json/json.h"

/* What `evaluate` returned. */
void print_evaluation(const json_t *report);

/* The summaries that an adapter's versions have, under a blank line; nothing if there are none. */
void print_kept_evaluations(const json_t *adapter);

/* "loss 0.4130, exact match 80.0%", from a summary. The caller frees it. */
char *evaluation_figures(const json_t *summary);
