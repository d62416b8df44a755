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
