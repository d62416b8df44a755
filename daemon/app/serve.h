/* serve.h - the daemon's life: listen, start up, serve, drain and stop. */
#pragma once

#include <stdbool.h>

#include "app/options/options.h"
#include "base/error.h"

/* Returns true after SIGTERM or SIGINT, and false when it can't start. */
bool serve(const struct options *options, struct error *err);
