/* plan_cache.h - for `lorad plan`: what a request with the whole context takes in each cache group.
 */
#pragma once

#include "base/buffer.h"
#include "base/json/json.h"
#include "engine/planning/memory_plan.h"

void plan_cache_put_json(json_t *report, const struct memory_plan *plan);

/* Says nothing of a model whose layers all attend to every token. */
void plan_cache_write(struct buffer *out, const struct memory_plan *plan);
