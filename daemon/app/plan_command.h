/* plan_command.h - `lorad plan`: the memory plan from config.json alone, on standard output. */
#pragma once

#include <stdbool.h>

#include "app/options/options.h"
#include "base/error.h"

bool plan_command_run(const struct options *options, struct error *err);
