/* blocks.h - turns `system` and the messages' content blocks into chat messages. */
#pragma once

#include "api/dialects/translation.h"

bool anthropic_read_messages(const json_t *body, struct translation *translation,
                             struct error *err);
