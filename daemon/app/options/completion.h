/* completion.h - `lorad --complete`, from the table of options. See base/cli/completion.h. */
#pragma once

#include <stddef.h>

/* `count` is at least 1. */
void options_complete(char **words, size_t count);
