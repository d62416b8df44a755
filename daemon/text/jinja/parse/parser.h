/* parser.h - lexemes to a tree, by recursive descent. */
#pragma once

#include "text/jinja/parse/lexer.h"
#include "text/jinja/parse/syntax.h"

/* The template's statements, in the run's memory. */
const struct node *parse_template(struct run *run, struct span source);

/* ---- Shared by the statement and the expression parser */

struct parser {
    struct run *run;
    const struct lexeme *next;
    /* Under a condition an unknown filter or test is an error only when reached, as in Jinja. */
    bool conditional;
    const struct node *unknown; /* the first such filter or test outside any condition */
    bool in_loop;
    unsigned extras; /* those that the macro being parsed has named so far */
};

/* A list of nodes in the making. A zeroed struct is empty. */
struct node_list {
    struct node *first;
    struct node *last;
};

struct node *node_new(struct parser *parser, enum node_kind kind, const struct node *left);
void node_list_add(struct node_list *list, struct node *node);

/* Whether the lexeme is that word or symbol. */
bool lexeme_is(const struct lexeme *lexeme, const char *text);

const struct lexeme *parser_advance(struct parser *parser);
bool parser_accept(struct parser *parser, const char *text);
void parser_expect(struct parser *parser, const char *text);
struct span parser_expect_name(struct parser *parser);
_Noreturn void parser_refuse(struct parser *parser, const char *wanted);

/* For a loop over items with commas between them: false once it has taken the closer. */
bool parser_has_item(struct parser *parser, const char *closer, bool is_first);

struct node *parse_expression(struct parser *parser);

/* Stops before an "if", which in a loop's head is the filter. */
struct node *parse_unconditional(struct parser *parser);

/* A name, a literal or something in brackets, with any attributes, items and calls after it. */
struct node *parse_operand(struct parser *parser);

/* One item or, with commas, a tuple of them. */
struct node *parse_tuple(struct parser *parser, struct node *(*parse_item)(struct parser *parser));

/* A filter's name and arguments. */
struct node *parse_filter(struct parser *parser, const struct node *operand);
