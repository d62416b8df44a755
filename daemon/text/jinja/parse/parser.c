/* parser.c - moving through the lexemes. */
#include "text/jinja/parse/parser.h"

struct node *node_new(struct parser *parser, enum node_kind kind, const struct node *left)
{
    struct node *node = run_allocate(parser->run, sizeof *node);
    node->kind = kind;
    node->line = parser->run->line;
    node->left = left;
    return node;
}

void node_list_add(struct node_list *list, struct node *node)
{
    if (list->last)
        list->last->next = node;
    else
        list->first = node;
    list->last = node;
}

bool lexeme_is(const struct lexeme *lexeme, const char *text)
{
    return (lexeme->kind == LEXEME_WORD || lexeme->kind == LEXEME_SYMBOL) &&
           span_is(lexeme->text, text);
}

const struct lexeme *parser_advance(struct parser *parser)
{
    const struct lexeme *taken = parser->next;
    parser->run->line = taken->line;
    parser->next = taken->next;
    return taken;
}

bool parser_accept(struct parser *parser, const char *text)
{
    bool found = lexeme_is(parser->next, text);
    if (found)
        parser_advance(parser);
    return found;
}

void parser_refuse(struct parser *parser, const char *wanted)
{
    struct span found = parser_advance(parser)->text;
    run_fail(parser->run, ERR_INVALID, "expected %s before '%.*s'", wanted, SPAN_ARGS(found));
}

void parser_expect(struct parser *parser, const char *text)
{
    if (!parser_accept(parser, text))
        parser_refuse(parser, text);
}

struct span parser_expect_name(struct parser *parser)
{
    if (parser->next->kind != LEXEME_WORD)
        parser_refuse(parser, "a name");
    return parser_advance(parser)->text;
}

bool parser_has_item(struct parser *parser, const char *closer, bool is_first)
{
    if (!is_first && !lexeme_is(parser->next, closer) && !parser_accept(parser, ","))
        parser_refuse(parser, closer);
    return !parser_accept(parser, closer);
}
