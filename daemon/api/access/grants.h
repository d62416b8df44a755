/* grants.h - which hub tokens may read which sources, as the hub lately said.
 *
 * Only a digest of each permitted pair is kept; refusals are not. Any thread may call in.
 */
#pragma once

#include <stdbool.h>

#include "base/error.h"

struct grants;

struct grants *grants_new(void);

/* NULL is allowed. */
void grants_free(struct grants *grants);

/* An empty token stands for an anonymous caller. grants_have never waits; grants_obtain asks the
 * hub. */
bool grants_have(struct grants *grants, const char *source, const char *token);
bool grants_obtain(struct grants *grants, const char *source, const char *token, struct error *err);
