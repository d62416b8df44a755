/* arguments.h - walks a command line, for lorad, the other servers' flags and loractl.
 *
 * It tells options from operands and finds their values. What an option means is the caller's
 * table.
 */
#pragma once

#include <stdbool.h>

struct arguments {
    char **next;        /* a list that ends with NULL; or NULL */
    bool only_operands; /* "--" has passed */
};

struct argument {
    char *text;
    bool is_option;       /* a negative number is none, nor is "-" or "--" */
    char name[96];        /* an option's, with its dashes and without "=VALUE" */
    const char *attached; /* the VALUE, or NULL */
};

/* What may be taken for an option's value. */
enum value_rule {
    VALUE_IS_ANYTHING,
    VALUE_IS_NO_LONG_OPTION, /* anything but "--name" and -h, so it may start with one dash */
    VALUE_IS_NO_OPTION,
};

/* False at the end. The first "--" is skipped, and makes operands of all that follows. */
bool arguments_next(struct arguments *arguments, struct argument *out);

/* Takes the next argument if the rule allows it. Otherwise NULL. */
char *arguments_take(struct arguments *arguments, enum value_rule rule);

/* The option's attached value, or else arguments_take's. */
const char *arguments_value(struct arguments *arguments, const struct argument *option,
                            enum value_rule rule);
