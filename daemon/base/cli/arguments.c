#include "base/cli/arguments.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "base/text/cstring.h"

static bool starts_like_option(const char *text)
{
    return text[0] == '-' && text[1] && text[1] != '.' && !isdigit((unsigned char)text[1]);
}

char *arguments_take(struct arguments *arguments, enum value_rule rule)
{
    const char *text = arguments->next ? *arguments->next : NULL;
    if (!text ||
        (rule == VALUE_IS_NO_LONG_OPTION &&
         (text_starts_with(text, "--") || strcmp(text, "-h") == 0)) ||
        (rule == VALUE_IS_NO_OPTION && starts_like_option(text)))
        return NULL;
    return *arguments->next++;
}

bool arguments_next(struct arguments *arguments, struct argument *out)
{
    char *text = arguments_take(arguments, VALUE_IS_ANYTHING);
    if (text && !arguments->only_operands && strcmp(text, "--") == 0) {
        arguments->only_operands = true;
        text = arguments_take(arguments, VALUE_IS_ANYTHING);
    }
    if (!text)
        return false;
    *out =
        (struct argument){text, .is_option = !arguments->only_operands && starts_like_option(text)};
    if (out->is_option) {
        size_t length = strcspn(text, "=");
        snprintf(out->name, sizeof out->name, "%.*s", (int)length, text);
        out->attached = text[length] ? text + length + 1 : NULL;
    }
    return true;
}

const char *arguments_value(struct arguments *arguments, const struct argument *option,
                            enum value_rule rule)
{
    return option->attached ? option->attached : arguments_take(arguments, rule);
}
