/* rows.h - the rows of the views that the console filters and sorts itself. */
#pragma once

#include "tui/top/console.h"

/* The swap stages, as the API names them. */
#define STAGE_COUNT 2
extern const char *const stage_keys[STAGE_COUNT];

/* Makes the current view's rows anew from the latest replies, unless it is of the catalog. */
void rows_rebuild(struct console *console);
