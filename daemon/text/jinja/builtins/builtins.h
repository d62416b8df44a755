/* builtins.h - filters, tests, methods and global functions. Each kind is one table. */
#pragma once

#include "text/jinja/value.h"

#define PARAMETER_LIMIT 4

struct arguments {
    struct list positional;
    struct dict keywords;
};

struct call {
    struct run *run;
    struct value self;                      /* what is filtered or tested, or the receiver */
    struct value argument[PARAMETER_LIMIT]; /* by parameter; undefined when left out */
    struct arguments all;                   /* for a builtin that takes any arguments */
    int variant;
};

struct builtin {
    const char *name; /* NULL ends a table */
    struct value (*function)(const struct call *call);
    int variant; /* tells apart the builtins that share a function */
    /* Names, for keyword arguments. A lone "*" takes any arguments, unchecked. */
    const char *parameters[PARAMETER_LIMIT];
};

extern const struct builtin jinja_text_filters[];
extern const struct builtin jinja_list_filters[];
extern const struct builtin jinja_tests[];
extern const struct builtin jinja_functions[];

/* NULL when there is none. */
const struct builtin *find_builtin(const struct builtin *table, struct span name);
const struct builtin *find_filter(struct span name);

/* Each refuses by name when there is none. */
const struct builtin *require_filter(struct run *run, struct span name);
const struct builtin *require_test(struct run *run, struct span name);

/* The method bound to the receiver, or undefined. */
struct value find_method(struct run *run, struct value receiver, struct span name);

struct value call_builtin(struct run *run, const struct builtin *builtin, struct value self,
                          struct arguments arguments);

/* An optional argument. */
int64_t integer_argument(const struct call *call, size_t index, int64_t fallback);
