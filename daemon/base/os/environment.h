/* environment.h - environment variables, of which an empty one counts as unset. */
#pragma once

#include <stdlib.h>

static inline const char *variable_or(const char *name, const char *otherwise)
{
    const char *value = getenv(name);
    return value && *value ? value : otherwise;
}

/* NULL when unset. */
static inline const char *variable(const char *name)
{
    return variable_or(name, NULL);
}

/* Takes line ends off the values of lorad's, the hub's and S3's variables. A file saved on Windows
 * or a secret made from a file leaves them there, and a key that ends in one matches no header.
 * Call it before any thread starts. */
void environment_drop_line_ends(void);
