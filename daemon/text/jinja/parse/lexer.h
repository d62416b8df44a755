/* lexer.h - cuts a template into lexemes, and applies the white-space rules around its tags. */
#pragma once

#include "text/jinja/value.h"

enum lexeme_kind {
    LEXEME_END,
    LEXEME_TEXT,    /* outside the tags */
    LEXEME_WORD,    /* a name or a keyword */
    LEXEME_SYMBOL,  /* an operator or a bracket, or one of {{ }} {% %} */
    LEXEME_LITERAL, /* a string or a number */
};

struct lexeme {
    enum lexeme_kind kind;
    unsigned line;
    struct span text;
    struct value literal;
    const struct lexeme *next; /* the end is followed by itself */
};

/* The first lexeme. They keep nothing of `source`. */
const struct lexeme *lex_template(struct run *run, struct span source);
