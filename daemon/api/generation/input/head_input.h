/* head_input.h - gives a classifier or an embedding adapter its texts as training did. */
#pragma once

#include "api/generation/input/prompt.h"

/* Puts the head's prompt before each text or pair and, where the head has its texts in the chat
 * template, makes messages of them. Token ids stay as they are. */
void head_input_fit(struct prompt_input *input, const struct head *head);
