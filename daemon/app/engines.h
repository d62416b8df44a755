/* engines.h - the part of start-up that lays the model out and gets its workers ready. */
#pragma once

#include "app/startup.h"

/* Fills in the layout, host cache and replicas. The workers go on loading afterwards. */
bool startup_launch_engines(struct startup *startup, struct error *err);

/* Blocks until all are ready, and sets the context. If one fails, so does start-up. */
bool startup_await_engines(struct startup *startup, struct error *err);
