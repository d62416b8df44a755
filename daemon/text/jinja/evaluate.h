/* evaluate.h - walks the tree: evaluate.c for expressions, execute.c for statements. */
#pragma once

#include "text/jinja/parse/syntax.h"

/* The template, each pass of a loop, a macro call and a captured block have a scope each. A "set"
 * writes to the innermost. */
struct scope {
    struct dict variables;
    struct scope *parent;
};

enum flow {
    FLOW_ON,
    FLOW_BREAK,
    FLOW_CONTINUE,
};

struct scope *scope_new(struct run *run, struct scope *parent);

struct value evaluate(struct run *run, struct scope *scope, const struct node *expression);

/* Runs a list of statements, up to a "break" or "continue". */
enum flow execute(struct run *run, struct scope *scope, const struct node *body);

/* loop(items), inside a recursive loop: the output of that loop over these items. */
struct value execute_loop_again(struct run *run, const struct loop *outer, struct value items);
