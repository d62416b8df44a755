#include "app/options/text_list.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

void text_list_add(struct text_list *list, const char *format, ...)
{
    list->items = xreallocarray(list->items, list->count + 2, sizeof *list->items);
    va_list arguments;
    va_start(arguments, format);
    if (vasprintf(&list->items[list->count++], format, arguments) < 0)
        abort();
    va_end(arguments);
    list->items[list->count] = NULL;
}

bool text_list_has(const struct text_list *list, const char *text)
{
    for (size_t i = 0; i < list->count; i++)
        if (strcmp(list->items[i], text) == 0)
            return true;
    return false;
}

void text_list_free(struct text_list *list)
{
    for (size_t i = 0; i < list->count; i++)
        free(list->items[i]);
    free(list->items);
    *list = (struct text_list){0};
}
