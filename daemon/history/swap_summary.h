/* swap_summary.h - percentiles, a histogram and a trend of recorded swaps. */
#pragma once

#include "base/json/json.h"
#include "db/database.h"

/* The JSON that history_swaps describes. Call it inside a transaction. */
json_t *swap_summary(struct database *db, const char *stage, const struct digest *content,
                     int64_t window_ms, uint32_t slices);
