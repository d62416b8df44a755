/* home.h - "~/" in paths that no shell has seen: from a unit, a container file or a form. */
#pragma once

/* The caller frees the result. */
char *expand_home(const char *path);

/* The same after $NAME and ${NAME} are replaced, as Python's tools do in the paths that they take
 * from variables. A name that is not set stays as it is. */
char *expand_path(const char *path);
