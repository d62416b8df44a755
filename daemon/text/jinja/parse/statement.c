/* statement.c - statements. Each function starts after its keyword and stops before its last
 * "%}".
 */
#include "base/memory.h"
#include "text/jinja/builtins/builtins.h"
#include "text/jinja/parse/parser.h"

static const struct node *parse_statements(struct parser *parser);

/* From the end of an opening tag to just inside the tag that ends or divides the body. */
static const struct node *parse_body(struct parser *parser)
{
    parser_accept(parser, ":");
    parser_expect(parser, "%}");
    const struct node *body = parse_statements(parser);
    parser_accept(parser, "{%");
    return body;
}

static const struct node *parse_loop_body(struct parser *parser, bool in_loop)
{
    bool outer = parser->in_loop;
    parser->in_loop = in_loop;
    const struct node *body = parse_body(parser);
    parser->in_loop = outer;
    return body;
}

static void parse_captured(struct parser *parser, struct node *capture, const char *closer)
{
    capture->body = parse_loop_body(parser, false);
    parser_expect(parser, closer);
}

static struct node *parse_if(struct parser *parser)
{
    bool outer = parser->conditional;
    parser->conditional = true;
    run_enter(parser->run);
    struct node *node = node_new(parser, NODE_IF, NULL);
    node->condition = parse_tuple(parser, parse_unconditional);
    node->body = parse_body(parser);
    if (parser_accept(parser, "elif")) {
        node->otherwise = parse_if(parser);
    } else {
        if (parser_accept(parser, "else"))
            node->otherwise = parse_body(parser);
        parser_expect(parser, "endif");
    }
    run_leave(parser->run);
    parser->conditional = outer;
    return node;
}

static struct node *parse_for(struct parser *parser)
{
    struct node *node = node_new(parser, NODE_FOR, parse_tuple(parser, parse_operand));
    parser_expect(parser, "in");
    node->right = parse_tuple(parser, parse_unconditional);
    if (parser_accept(parser, "if"))
        node->condition = parse_expression(parser);
    node->recursive = parser_accept(parser, "recursive");
    node->body = parse_loop_body(parser, true);
    if (parser_accept(parser, "else"))
        node->otherwise = parse_loop_body(parser, parser->in_loop && !node->recursive);
    parser_expect(parser, "endfor");
    return node;
}

static const struct node *parse_more_filters(struct parser *parser, const struct node *operand)
{
    while (parser_accept(parser, "|"))
        operand = parse_filter(parser, operand);
    return operand;
}

static struct node *parse_set(struct parser *parser)
{
    struct node *node = node_new(parser, NODE_SET, parse_tuple(parser, parse_operand));
    if (parser_accept(parser, "=")) {
        node->right = parse_tuple(parser, parse_expression);
        return node;
    }
    struct node *capture = node_new(parser, NODE_CAPTURE, NULL);
    node->right = parse_more_filters(parser, capture);
    parse_captured(parser, capture, "endset");
    return node;
}

static struct node *parse_filter_block(struct parser *parser)
{
    struct node *capture = node_new(parser, NODE_CAPTURE, NULL);
    const struct node *filtered = parse_more_filters(parser, parse_filter(parser, capture));
    parse_captured(parser, capture, "endfilter");
    return node_new(parser, NODE_OUTPUT, filtered);
}

/* transformers marks the assistant's part with it, for training. */
static struct node *parse_generation(struct parser *parser)
{
    struct node *capture = node_new(parser, NODE_CAPTURE, NULL);
    parse_captured(parser, capture, "endgeneration");
    return node_new(parser, NODE_OUTPUT, capture);
}

/* After the opening parenthesis. */
static const struct node *parse_parameters(struct parser *parser)
{
    struct node_list parameters = {0};
    while (parser_has_item(parser, ")", !parameters.first)) {
        struct node *parameter = node_new(parser, NODE_KEYWORD, NULL);
        parameter->name = parser_expect_name(parser);
        if (parser_accept(parser, "="))
            parameter->right = parse_expression(parser);
        node_list_add(&parameters, parameter);
    }
    return parameters.first;
}

static void parse_macro_body(struct parser *parser, struct node *macro, const char *closer)
{
    unsigned outer = parser->extras;
    parser->extras = 0;
    parse_captured(parser, macro, closer);
    macro->extras = parser->extras;
    parser->extras |= outer;
}

/* A macro is a value, which the statement gives a name. */
static struct node *parse_macro(struct parser *parser)
{
    struct node *name = node_new(parser, NODE_NAME, NULL);
    struct node *macro = node_new(parser, NODE_MACRO, NULL);
    name->name = macro->name = parser_expect_name(parser);
    parser_expect(parser, "(");
    macro->items = parse_parameters(parser);
    parse_macro_body(parser, macro, "endmacro");
    struct node *set = node_new(parser, NODE_SET, name);
    set->right = macro;
    return set;
}

/* The block's body is a macro, which the call gets as the keyword argument "caller". */
static struct node *parse_call_block(struct parser *parser)
{
    struct node *macro = node_new(parser, NODE_MACRO, NULL);
    if (parser_accept(parser, "("))
        macro->items = parse_parameters(parser);
    struct node *call = parse_expression(parser);
    if (call->kind != NODE_CALL)
        parser_refuse(parser, "a call");
    parse_macro_body(parser, macro, "endcall");

    struct node *caller = node_new(parser, NODE_KEYWORD, NULL);
    caller->name = macro->name = span_of("caller");
    caller->right = macro;
    caller->next = call->items;
    call->items = caller;
    return node_new(parser, NODE_OUTPUT, call);
}

static struct node *parse_with(struct parser *parser)
{
    struct node *node = node_new(parser, NODE_WITH, NULL);
    struct node_list settings = {0};
    while (!lexeme_is(parser->next, "%}")) {
        if (settings.first)
            parser_expect(parser, ",");
        struct node *set = node_new(parser, NODE_SET, parse_tuple(parser, parse_operand));
        parser_expect(parser, "=");
        set->right = parse_expression(parser);
        node_list_add(&settings, set);
    }
    node->items = settings.first;
    node->body = parse_body(parser);
    parser_expect(parser, "endwith");
    return node;
}

static struct node *parse_print(struct parser *parser)
{
    struct node_list outputs = {0};
    while (!lexeme_is(parser->next, "%}")) {
        if (outputs.first)
            parser_expect(parser, ",");
        node_list_add(&outputs, node_new(parser, NODE_OUTPUT, parse_expression(parser)));
    }
    struct node *block = node_new(parser, NODE_WITH, NULL);
    block->body = outputs.first;
    return block;
}

static struct node *parse_jump(struct parser *parser, enum node_kind kind)
{
    if (!parser->in_loop)
        run_fail(parser->run, ERR_INVALID, "'break' or 'continue' is outside a loop");
    return node_new(parser, kind, NULL);
}

static struct node *parse_break(struct parser *parser)
{
    return parse_jump(parser, NODE_BREAK);
}

static struct node *parse_continue(struct parser *parser)
{
    return parse_jump(parser, NODE_CONTINUE);
}

static const struct {
    const char *keyword;
    struct node *(*parse)(struct parser *parser);
} statements[] = {
    {"break", parse_break},
    {"continue", parse_continue},
    {"filter", parse_filter_block},
    {"for", parse_for},
    {"generation", parse_generation},
    {"if", parse_if},
    {"macro", parse_macro},
    {"set", parse_set},
    {"call", parse_call_block},
    {"print", parse_print},
    {"with", parse_with},
};

static struct node *parse_statement(struct parser *parser)
{
    if (parser->next->kind == LEXEME_TEXT) {
        struct node *text = node_new(parser, NODE_LITERAL, NULL);
        text->value = value_string(parser_advance(parser)->text);
        return node_new(parser, NODE_OUTPUT, text);
    }
    if (parser_accept(parser, "{{")) {
        struct node *output = node_new(parser, NODE_OUTPUT, parse_tuple(parser, parse_expression));
        parser_expect(parser, "}}");
        return output;
    }
    parser_expect(parser, "{%");
    struct span keyword = parser_expect_name(parser);
    for (size_t i = 0; i < COUNT_OF(statements); i++) {
        if (!span_is(keyword, statements[i].keyword))
            continue;
        struct node *statement = statements[i].parse(parser);
        parser_expect(parser, "%}");
        return statement;
    }
    run_fail(parser->run, ERR_UNSUPPORTED, "the statement '%.*s' is not supported",
             SPAN_ARGS(keyword));
}

static bool ends_body(const struct lexeme *lexeme)
{
    const struct lexeme *keyword = lexeme->next;
    return lexeme->kind == LEXEME_END ||
           (lexeme_is(lexeme, "{%") && (lexeme_is(keyword, "else") || lexeme_is(keyword, "elif") ||
                                        span_starts_with(keyword->text, span_of("end"))));
}

static const struct node *parse_statements(struct parser *parser)
{
    run_enter(parser->run);
    struct node_list body = {0};
    while (!ends_body(parser->next))
        node_list_add(&body, parse_statement(parser));
    run_leave(parser->run);
    return body.first;
}

const struct node *parse_template(struct run *run, struct span source)
{
    struct parser parser = {.run = run, .next = lex_template(run, source)};
    const struct node *body = parse_statements(&parser);
    if (parser_accept(&parser, "{%"))
        parser_refuse(&parser, "an opening statement");
    if (parser.unknown) {
        run->line = parser.unknown->line;
        (parser.unknown->kind == NODE_TEST ? require_test : require_filter)(run,
                                                                            parser.unknown->name);
    }
    return body;
}
