/* home.h - "~/" in paths that no shell has seen: from a unit, a container file or a form. */
#pragma once

/* The caller frees the result. */
char *expand_home(const char *path);
