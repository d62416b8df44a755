/* syntax.h - the tree of a parsed template. Lists, such as a body's statements, link by `next`. */
#pragma once

#include "text/jinja/operators.h"

enum node_kind {
    /* Expressions */
    NODE_LITERAL,     /* value */
    NODE_NAME,        /* name */
    NODE_LIST,        /* items */
    NODE_TUPLE,       /* items */
    NODE_DICT,        /* items: a key, its value, the next key ... */
    NODE_ATTRIBUTE,   /* left.name */
    NODE_ITEM,        /* left[right] */
    NODE_SLICE,       /* left[items], always three */
    NODE_CALL,        /* left(items) */
    NODE_FILTER,      /* left | name(items) */
    NODE_TEST,        /* left is name(items) */
    NODE_KEYWORD,     /* name=right, among arguments or parameters */
    NODE_UNPACK,      /* *left, among arguments */
    NODE_SPREAD,      /* **left, among arguments */
    NODE_SIGN,        /* +left or -left: value is 1 or -1 */
    NODE_OPERATION,   /* left operation right */
    NODE_NOT,         /* not left */
    NODE_AND,         /* left and right */
    NODE_OR,          /* left or right */
    NODE_CONDITIONAL, /* left if condition else right, which may be NULL */
    NODE_CAPTURE,     /* the output of body, as a string */
    NODE_MACRO,       /* name(items): body; each item is a keyword, whose right may be NULL */

    /* Statements */
    NODE_OUTPUT, /* {{ left }}, and plain text */
    NODE_IF,     /* if condition: body, else: otherwise */
    NODE_FOR,    /* for left in right if condition: body, else: otherwise */
    NODE_SET,    /* set left = right */
    NODE_WITH,   /* with items: body; each item is a set */
    NODE_BREAK,
    NODE_CONTINUE,
};

/* A macro takes these beyond its parameters, each only if its body names it. */
enum macro_extra {
    EXTRA_VARARGS = 1,
    EXTRA_KWARGS = 2,
    EXTRA_CALLER = 4,
};

struct node {
    enum node_kind kind;
    unsigned extras; /* of a macro */
    bool recursive;  /* of a loop */
    enum operation operation;
    unsigned line;
    struct span name;
    struct value value;
    const struct node *left;
    const struct node *right;
    const struct node *condition;
    const struct node *items;
    const struct node *body;
    const struct node *otherwise;
    const struct node *next;
};
