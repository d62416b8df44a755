/* text_list.h - a list of owned strings. A zeroed struct is an empty list. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct text_list {
    char **items; /* followed by NULL, unless it is empty */
    size_t count;
};

void text_list_add(struct text_list *list, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
bool text_list_has(const struct text_list *list, const char *text);
void text_list_free(struct text_list *list);
