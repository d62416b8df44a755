/* rollout.h - roles and a canary's comparison, in the words that the commands and the console
 * share. `adapter` is a reply of /admin/adapter. */
#pragma once

#include "base/json/json.h"

/* "live", "previous" or "-"; and while there is a canary, "live 90%" or "canary 10%". */
struct role_text {
    char text[32];
};
struct role_text role_text(const json_t *adapter, long long number);

/* The first row has the headings. */
#define COMPARISON_ROWS 7

struct comparison_row {
    const char *label;
    char live[48], canary[48];
};

struct comparison_table {
    char title[96]; /* "Canary for 5 min, guarded" */
    struct comparison_row rows[COMPARISON_ROWS];
};

/* False without a canary. */
bool comparison_table(const json_t *adapter, long long now_ms, struct comparison_table *out);

/* The guard's verdict on that version, {"version", "time_ms", "reason"}; or NULL. */
const json_t *guard_verdict(const json_t *adapter, long long number);

/* A sentence on a verdict, which the caller frees. */
char *verdict_sentence(const json_t *adapter, const json_t *verdict, long long now_ms);
