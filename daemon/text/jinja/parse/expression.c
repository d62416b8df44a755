/* expression.c - expressions, from the tightest binding to the loosest. */
#include "base/memory.h"
#include "text/jinja/builtins/builtins.h"
#include "text/jinja/parse/parser.h"
#include "text/jinja/text.h"

static struct node *literal(struct parser *parser, struct value value)
{
    struct node *node = node_new(parser, NODE_LITERAL, NULL);
    node->value = value;
    return node;
}

static struct node *binary(struct parser *parser, enum node_kind kind, const struct node *left,
                           const struct node *right)
{
    struct node *node = node_new(parser, kind, left);
    node->right = right;
    return node;
}

static struct node *operation(struct parser *parser, enum operation which, const struct node *left,
                              const struct node *right)
{
    struct node *node = binary(parser, NODE_OPERATION, left, right);
    node->operation = which;
    return node;
}

/* ---- Operands */

struct node *parse_tuple(struct parser *parser, struct node *(*parse_item)(struct parser *parser))
{
    struct node *first = parse_item(parser);
    if (!lexeme_is(parser->next, ","))
        return first;
    struct node_list items = {first, first};
    while (parser_accept(parser, ",") && !lexeme_is(parser->next, ")") &&
           !lexeme_is(parser->next, "%}") && !lexeme_is(parser->next, "}}"))
        node_list_add(&items, parse_item(parser));
    struct node *tuple = node_new(parser, NODE_TUPLE, NULL);
    tuple->items = items.first;
    return tuple;
}

static struct node *parse_parentheses(struct parser *parser)
{
    struct node *inside = lexeme_is(parser->next, ")") ? node_new(parser, NODE_TUPLE, NULL)
                                                       : parse_tuple(parser, parse_expression);
    parser_expect(parser, ")");
    return inside;
}

static struct node *parse_container(struct parser *parser, enum node_kind kind, const char *closer)
{
    struct node_list items = {0};
    while (parser_has_item(parser, closer, !items.first)) {
        node_list_add(&items, parse_expression(parser));
        if (kind == NODE_DICT) {
            parser_expect(parser, ":");
            node_list_add(&items, parse_expression(parser));
        }
    }
    struct node *container = node_new(parser, kind, NULL);
    container->items = items.first;
    return container;
}

/* Strings that stand side by side are one. */
static struct node *parse_literal(struct parser *parser)
{
    struct value value = parser_advance(parser)->literal;
    while (value.kind == VALUE_STRING && parser->next->literal.kind == VALUE_STRING)
        value = text_concatenate(parser->run, value, parser_advance(parser)->literal);
    /* Renderings share the tree, so none may write into the spare room after a string. */
    return literal(parser, value.kind == VALUE_STRING ? value_string(value.text) : value);
}

static struct node *parse_primary(struct parser *parser)
{
    if (parser->next->kind == LEXEME_LITERAL)
        return parse_literal(parser);
    if (parser_accept(parser, "true") || parser_accept(parser, "True"))
        return literal(parser, value_bool(true));
    if (parser_accept(parser, "false") || parser_accept(parser, "False"))
        return literal(parser, value_bool(false));
    if (parser_accept(parser, "none") || parser_accept(parser, "None"))
        return literal(parser, value_none());
    if (parser_accept(parser, "("))
        return parse_parentheses(parser);
    if (parser_accept(parser, "["))
        return parse_container(parser, NODE_LIST, "]");
    if (parser_accept(parser, "{"))
        return parse_container(parser, NODE_DICT, "}");
    if (parser->next->kind != LEXEME_WORD)
        parser_refuse(parser, "a value");
    struct span name = parser_expect_name(parser);
    struct node *variable = node_new(parser, NODE_NAME, NULL);
    variable->name = name;
    parser->extras |= span_is(name, "varargs")  ? EXTRA_VARARGS
                      : span_is(name, "kwargs") ? EXTRA_KWARGS
                      : span_is(name, "caller") ? EXTRA_CALLER
                                                : 0;
    return variable;
}

static struct node *parse_argument(struct parser *parser)
{
    if (parser_accept(parser, "*"))
        return node_new(parser, NODE_UNPACK, parse_expression(parser));
    if (parser_accept(parser, "**"))
        return node_new(parser, NODE_SPREAD, parse_expression(parser));
    if (!lexeme_is(parser->next->next, "="))
        return parse_expression(parser);
    struct node *keyword = node_new(parser, NODE_KEYWORD, NULL);
    keyword->name = parser_expect_name(parser);
    parser_expect(parser, "=");
    keyword->right = parse_expression(parser);
    return keyword;
}

/* After the opening parenthesis. */
static const struct node *parse_arguments(struct parser *parser)
{
    struct node_list arguments = {0};
    while (parser_has_item(parser, ")", !arguments.first))
        node_list_add(&arguments, parse_argument(parser));
    return arguments.first;
}

static struct node *parse_call(struct parser *parser, const struct node *callee)
{
    struct node *call = node_new(parser, NODE_CALL, callee);
    call->items = parse_arguments(parser);
    return call;
}

static struct node *parse_bound(struct parser *parser)
{
    bool left_out = lexeme_is(parser->next, ":") || lexeme_is(parser->next, "]");
    return left_out ? literal(parser, value_none()) : parse_expression(parser);
}

/* a[1, 2] has the key (1, 2), and a[] the key (). */
static struct node *parse_subscript(struct parser *parser, const struct node *operand)
{
    if (parser_accept(parser, "]"))
        return binary(parser, NODE_ITEM, operand, node_new(parser, NODE_TUPLE, NULL));
    struct node *first = lexeme_is(parser->next, ":") ? literal(parser, value_none())
                                                      : parse_tuple(parser, parse_expression);
    if (parser_accept(parser, "]"))
        return binary(parser, NODE_ITEM, operand, first);
    struct node_list bounds = {first, first};
    parser_expect(parser, ":");
    node_list_add(&bounds, parse_bound(parser));
    node_list_add(&bounds,
                  parser_accept(parser, ":") ? parse_bound(parser) : literal(parser, value_none()));
    parser_expect(parser, "]");
    struct node *slice = node_new(parser, NODE_SLICE, operand);
    slice->items = bounds.first;
    return slice;
}

static struct node *parse_attribute(struct parser *parser, const struct node *operand)
{
    if (parser->next->literal.kind == VALUE_INTEGER)
        return binary(parser, NODE_ITEM, operand, parse_literal(parser));
    struct node *attribute = node_new(parser, NODE_ATTRIBUTE, operand);
    attribute->name = parser_expect_name(parser);
    return attribute;
}

struct node *parse_operand(struct parser *parser)
{
    for (struct node *node = parse_primary(parser);;) {
        if (parser_accept(parser, ".")) {
            node = parse_attribute(parser, node);
        } else if (parser_accept(parser, "[")) {
            node = parse_subscript(parser, node);
        } else if (parser_accept(parser, "(")) {
            node = parse_call(parser, node);
        } else {
            return node;
        }
    }
}

static struct node *parse_signed(struct parser *parser)
{
    bool negative = parser_accept(parser, "-");
    if (!negative && !parser_accept(parser, "+"))
        return parse_operand(parser);
    run_enter(parser->run);
    struct node *node = node_new(parser, NODE_SIGN, parse_signed(parser));
    run_leave(parser->run);
    node->value = value_integer(negative ? -1 : 1);
    return node;
}

/* ---- Filters and tests */

/* No builtin has a dot in its name, but a branch that is not taken may name one that does. */
static struct span parse_dotted_name(struct parser *parser)
{
    struct value name = value_string(parser_expect_name(parser));
    while (parser_accept(parser, ".")) {
        name = text_concatenate(parser->run, name, value_string(span_of(".")));
        name = text_concatenate(parser->run, name, value_string(parser_expect_name(parser)));
    }
    return name.text;
}

/* It is refused later, because an "if" may still follow and make the expression conditional. */
static void note_if_unknown(struct parser *parser, struct node *node)
{
    if (!parser->conditional && !parser->unknown &&
        !(node->kind == NODE_TEST ? find_builtin(jinja_tests, node->name)
                                  : find_filter(node->name)))
        parser->unknown = node;
}

struct node *parse_filter(struct parser *parser, const struct node *operand)
{
    struct node *filter = node_new(parser, NODE_FILTER, operand);
    filter->name = parse_dotted_name(parser);
    note_if_unknown(parser, filter);
    if (parser_accept(parser, "("))
        filter->items = parse_arguments(parser);
    return filter;
}

/* A test's one argument needs no parentheses: x is divisibleby 3. */
static bool starts_bare_argument(const struct lexeme *lexeme)
{
    if (lexeme->kind == LEXEME_WORD)
        return !lexeme_is(lexeme, "else") && !lexeme_is(lexeme, "or") && !lexeme_is(lexeme, "and");
    return lexeme->kind == LEXEME_LITERAL || lexeme_is(lexeme, "[") || lexeme_is(lexeme, "{");
}

static struct node *parse_test(struct parser *parser, const struct node *operand)
{
    bool negated = parser_accept(parser, "not");
    struct node *test = node_new(parser, NODE_TEST, operand);
    test->name = parse_dotted_name(parser);
    note_if_unknown(parser, test);
    if (parser_accept(parser, "("))
        test->items = parse_arguments(parser);
    else if (starts_bare_argument(parser->next))
        test->items = parse_operand(parser);
    return negated ? node_new(parser, NODE_NOT, test) : test;
}

static struct node *parse_filtered(struct parser *parser)
{
    for (struct node *node = parse_signed(parser);;) {
        if (parser_accept(parser, "|"))
            node = parse_filter(parser, node);
        else if (parser_accept(parser, "is"))
            node = parse_test(parser, node);
        else if (parser_accept(parser, "("))
            node = parse_call(parser, node);
        else
            return node;
    }
}

/* ---- Operators */

enum level {
    LEVEL_COMPARISON,
    LEVEL_SUM,
    LEVEL_CONCATENATION,
    LEVEL_PRODUCT,
    LEVEL_POWER,
};

static const struct infix {
    const char *text;
    enum level level;
    enum operation operation;
} infixes[] = {
    {"==", LEVEL_COMPARISON, OP_EQUAL},
    {"!=", LEVEL_COMPARISON, OP_NOT_EQUAL},
    {"<", LEVEL_COMPARISON, OP_LESS},
    {"<=", LEVEL_COMPARISON, OP_LESS_OR_EQUAL},
    {">", LEVEL_COMPARISON, OP_GREATER},
    {">=", LEVEL_COMPARISON, OP_GREATER_OR_EQUAL},
    {"in", LEVEL_COMPARISON, OP_IN},
    {"not", LEVEL_COMPARISON, OP_NOT_IN},
    {"+", LEVEL_SUM, OP_ADD},
    {"-", LEVEL_SUM, OP_SUBTRACT},
    {"~", LEVEL_CONCATENATION, OP_CONCATENATE},
    {"*", LEVEL_PRODUCT, OP_MULTIPLY},
    {"/", LEVEL_PRODUCT, OP_DIVIDE},
    {"//", LEVEL_PRODUCT, OP_FLOOR_DIVIDE},
    {"%", LEVEL_PRODUCT, OP_REMAINDER},
    {"**", LEVEL_POWER, OP_POWER},
};

static const struct infix *accept_infix(struct parser *parser, enum level level)
{
    for (const struct infix *infix = infixes; infix < infixes + COUNT_OF(infixes); infix++) {
        if (infix->level != level || !parser_accept(parser, infix->text))
            continue;
        if (infix->operation == OP_NOT_IN)
            parser_expect(parser, "in");
        return infix;
    }
    return NULL;
}

static struct node *parse_arithmetic(struct parser *parser, enum level level)
{
    if (level > LEVEL_POWER)
        return parse_filtered(parser);
    struct node *node = parse_arithmetic(parser, level + 1);
    for (const struct infix *infix; (infix = accept_infix(parser, level));)
        node = operation(parser, infix->operation, node, parse_arithmetic(parser, level + 1));
    return node;
}

/* a < b < c is a < b and b < c. */
static struct node *parse_comparison(struct parser *parser)
{
    struct node *left = parse_arithmetic(parser, LEVEL_SUM);
    struct node *chain = NULL;
    for (const struct infix *infix; (infix = accept_infix(parser, LEVEL_COMPARISON));) {
        struct node *right = parse_arithmetic(parser, LEVEL_SUM);
        struct node *link = operation(parser, infix->operation, left, right);
        chain = chain ? binary(parser, NODE_AND, chain, link) : link;
        left = right;
    }
    return chain ? chain : left;
}

/* Every nested expression passes through here, so this bounds the recursion. */
static struct node *parse_not(struct parser *parser)
{
    run_enter(parser->run);
    struct node *node = parser_accept(parser, "not") ? node_new(parser, NODE_NOT, parse_not(parser))
                                                     : parse_comparison(parser);
    run_leave(parser->run);
    return node;
}

static struct node *parse_and(struct parser *parser)
{
    struct node *node = parse_not(parser);
    while (parser_accept(parser, "and"))
        node = binary(parser, NODE_AND, node, parse_not(parser));
    return node;
}

struct node *parse_unconditional(struct parser *parser)
{
    struct node *node = parse_and(parser);
    while (parser_accept(parser, "or"))
        node = binary(parser, NODE_OR, node, parse_and(parser));
    return node;
}

struct node *parse_expression(struct parser *parser)
{
    run_enter(parser->run);
    const struct node *unknown = parser->unknown;
    struct node *node = parse_unconditional(parser);
    while (parser_accept(parser, "if")) {
        node = node_new(parser, NODE_CONDITIONAL, node);
        node->condition = parse_unconditional(parser);
        if (parser_accept(parser, "else"))
            node->right = parse_expression(parser);
        parser->unknown = unknown;
    }
    run_leave(parser->run);
    return node;
}
