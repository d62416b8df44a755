/* items.h - turns the items of a conversation into chat messages. */
#pragma once

#include "api/dialects/translation.h"

/* Items of the assistant that follow each other become one message, as the model wrote them. An
 * error blames `field`. */
bool responses_read_items(const json_t *items, const char *field, struct translation *translation,
                          struct error *err);
