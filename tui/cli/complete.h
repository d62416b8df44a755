/* complete.h - `loractl --complete`, from the tables and the daemon. See base/cli/completion.h. */
#pragma once

#include <stddef.h>

/* `count` is at least 1, and the last word is replaced by NULL. Says nothing about errors. */
void complete_command_line(char **words, size_t count);
