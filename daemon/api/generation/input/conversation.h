/* conversation.h - fits a request's messages to a chat template, so that none of them is lost.
 *
 * A template silently skips what it has no branch for, such as an unknown role or `tools`. Its
 * source does not tell which, so it is tried on a copy of the conversation in which every text is
 * replaced by a numbered mark. A mark that does not come out was skipped.
 */
#pragma once

#include "text/chat/chat.h"

/* Returns the messages to render in place of input->messages, each of which must have a string as
 * its content. NULL, blaming a field, if the template would still leave out a message, the
 * documents, or the tools when `needs_tools`. */
json_t *conversation_fit(const struct chat *chat, const struct chat_input *input, bool needs_tools,
                         struct error *err);

/* A new array, or NULL for NULL. gpt-oss's template fails on a tool without a description, so it
 * gets an empty one. */
json_t *conversation_fit_tools(const struct chat *chat, const json_t *tools);
