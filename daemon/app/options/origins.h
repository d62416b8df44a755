/* origins.h - the values of --allowed-origins, as browsers spell them in the Origin header. */
#pragma once

#include <stdbool.h>

#include "app/options/text_list.h"
#include "base/error.h"

/* Each item is an origin, "*", several with commas between them, or a JSON list as vLLM takes it.
 * Afterwards each is "*" or one origin. */
bool origins_normalize(struct text_list *list, struct error *err);
