#include "text/jinja/parse/lexer.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/jinja/text.h"

struct lexer {
    struct run *run;
    struct span source; /* followed by a NUL, so looking one byte ahead is safe */
    size_t at;
    size_t counted; /* lines are counted up to here */
    struct lexeme *last;
};

static struct span rest(const struct lexer *lexer)
{
    return span_part(lexer->source, lexer->at, lexer->source.length);
}

static char peek(const struct lexer *lexer)
{
    return lexer->source.data[lexer->at];
}

static bool take(struct lexer *lexer, const char *text)
{
    bool found = span_starts_with(rest(lexer), span_of(text));
    lexer->at += found ? strlen(text) : 0;
    return found;
}

static void skip_space(struct lexer *lexer)
{
    lexer->at = lexer->source.length - text_strip_space(rest(lexer), SIDE_LEFT).length;
}

static void count_lines(struct lexer *lexer)
{
    for (; lexer->counted < lexer->at; lexer->counted++)
        lexer->run->line += lexer->source.data[lexer->counted] == '\n';
}

static struct lexeme *add(struct lexer *lexer, enum lexeme_kind kind, struct span text)
{
    struct lexeme *lexeme = run_allocate(lexer->run, sizeof *lexeme);
    *lexeme = (struct lexeme){.kind = kind, .line = lexer->run->line, .text = text, .next = lexeme};
    lexer->last->next = lexeme;
    lexer->last = lexeme;
    return lexeme;
}

/* ---- Inside a tag */

static int32_t take_code(struct lexer *lexer, int base, size_t fewest, size_t most)
{
    char digits[9] = "";
    size_t count = 0;
    while (count < most &&
           (base == 16 ? isxdigit((uint8_t)peek(lexer)) : peek(lexer) >= '0' && peek(lexer) <= '7'))
        digits[count++] = lexer->source.data[lexer->at++];
    long code = strtol(digits, NULL, base);
    if (count < fewest || code > 0x10ffff || (code >= 0xd800 && code <= 0xdfff))
        run_fail(lexer->run, ERR_INVALID, "a string has an escape that is not a character");
    return (int32_t)code;
}

/* After a backslash. As in Python, one that starts no escape stays. */
static void lex_escape(struct lexer *lexer)
{
    static const char letters[] = "\\'\"abfnrtv";
    static const char meanings[] = "\\'\"\a\b\f\n\r\t\v";
    const char *letter = memchr(letters, peek(lexer), sizeof letters - 1);
    int32_t character = '\\';
    if (take(lexer, "\n"))
        return;
    if (letter) {
        character = (uint8_t)meanings[letter - letters];
        lexer->at++;
    } else if (take(lexer, "x")) {
        character = take_code(lexer, 16, 2, 2);
    } else if (take(lexer, "u")) {
        character = take_code(lexer, 16, 4, 4);
    } else if (take(lexer, "U")) {
        character = take_code(lexer, 16, 8, 8);
    } else if (take(lexer, "N")) {
        run_fail(lexer->run, ERR_UNSUPPORTED, "the escape \\N{...} is not supported: use \\u");
    } else if (peek(lexer) >= '0' && peek(lexer) <= '7') {
        character = take_code(lexer, 8, 1, 3);
    }
    emit_character(lexer->run, character);
}

static struct value lex_string(struct lexer *lexer)
{
    const char quote[] = {lexer->source.data[lexer->at++], '\0'};
    size_t begin = capture_begin(lexer->run);
    while (!take(lexer, quote)) {
        if (lexer->at == lexer->source.length)
            run_fail(lexer->run, ERR_INVALID, "a string is not closed");
        if (take(lexer, "\\"))
            lex_escape(lexer);
        else
            emit_character(lexer->run, unicode_next(lexer->source, &lexer->at));
    }
    return value_string(capture_end(lexer->run, begin));
}

static bool is_digit(char byte, int base)
{
    return base == 16 ? isxdigit((uint8_t)byte) : byte >= '0' && byte < '0' + base;
}

/* Moves digits to the output, without the underscores that may part them. */
static void copy_digits(struct lexer *lexer, int base)
{
    for (;; lexer->at++) {
        if (peek(lexer) == '_' && is_digit(rest(lexer).data[1], base))
            lexer->at++;
        if (!is_digit(peek(lexer), base))
            return;
        emit_character(lexer->run, peek(lexer));
    }
}

/* Copies `lead` and the decimal digits after it, if there are any. */
static bool copy_part(struct lexer *lexer, const char *lead)
{
    if (!span_starts_with(rest(lexer), span_of(lead)) ||
        !is_digit(rest(lexer).data[strlen(lead)], 10))
        return false;
    take(lexer, lead);
    emit_text(lexer->run, lead);
    copy_digits(lexer, 10);
    return true;
}

static bool copy_fraction_and_exponent(struct lexer *lexer)
{
    static const char *const exponents[] = {"e", "e+", "e-", "E", "E+", "E-"};
    bool has_fraction = copy_part(lexer, ".");
    for (size_t i = 0; i < COUNT_OF(exponents); i++)
        if (copy_part(lexer, exponents[i]))
            return true;
    return has_fraction;
}

static int take_base(struct lexer *lexer)
{
    const char *text = rest(lexer).data;
    int letter = text[0] == '0' ? tolower((uint8_t)text[1]) : 0;
    int base = letter == 'x' ? 16 : letter == 'o' ? 8 : letter == 'b' ? 2 : 10;
    if (base == 10 || !is_digit(text[2 + (text[2] == '_')], base))
        return 10;
    lexer->at += 2;
    return base;
}

/* After a dot a number is an index, so that a.0.1 is two of them. */
static struct value lex_number(struct lexer *lexer)
{
    bool is_index = lexer->source.data[lexer->at - 1] == '.';
    int base = take_base(lexer);
    size_t begin = capture_begin(lexer->run);
    copy_digits(lexer, base);
    bool is_float = base == 10 && !is_index && copy_fraction_and_exponent(lexer);
    const char *digits = capture_end(lexer->run, begin).data;
    if (is_float)
        return value_float(strtod(digits, NULL));
    errno = 0;
    int64_t integer = strtoll(digits, NULL, base);
    if (errno == ERANGE)
        run_fail(lexer->run, ERR_UNSUPPORTED, "integers beyond 64 bits are not supported");
    return value_integer(integer);
}

static void lex_word(struct lexer *lexer)
{
    for (size_t next = lexer->at;
         next < lexer->source.length && unicode_is_word(unicode_next(lexer->source, &next));)
        lexer->at = next;
}

static void lex_symbol(struct lexer *lexer)
{
    static const char *const pairs[] = {"//", "**", "==", "!=", "<=", ">="};
    for (size_t i = 0; i < COUNT_OF(pairs); i++)
        if (take(lexer, pairs[i]))
            return;
    unicode_next(lexer->source, &lexer->at); /* the parser refuses one that it doesn't know */
}

static const struct lexeme *lex_one(struct lexer *lexer)
{
    size_t start = lexer->at;
    enum lexeme_kind kind = LEXEME_LITERAL;
    struct value literal = value_none();
    if (peek(lexer) == '"' || peek(lexer) == '\'') {
        literal = lex_string(lexer);
    } else if (isdigit((uint8_t)peek(lexer))) {
        literal = lex_number(lexer);
    } else {
        lex_word(lexer);
        kind = lexer->at > start ? LEXEME_WORD : LEXEME_SYMBOL;
        if (kind == LEXEME_SYMBOL)
            lex_symbol(lexer);
    }
    struct lexeme *lexeme = add(lexer, kind, span_part(lexer->source, start, lexer->at));
    lexeme->literal = literal;
    return lexeme;
}

/* ---- Tags */

/* A minus before the closer drops the white space after it. Otherwise `trims` drops one newline,
 * unless there is a plus. */
static bool take_closer(struct lexer *lexer, const char *closer, bool trims)
{
    size_t start = lexer->at;
    bool minus = take(lexer, "-");
    bool plus = !minus && trims && take(lexer, "+");
    if (!take(lexer, closer)) {
        lexer->at = start;
        return false;
    }
    if (minus)
        skip_space(lexer);
    else if (trims && !plus)
        take(lexer, "\n");
    return true;
}

static void lex_tag(struct lexer *lexer, bool is_statement)
{
    const char *closer = is_statement ? "%}" : "}}";
    add(lexer, LEXEME_SYMBOL, span_of(is_statement ? "{%" : "{{"));
    for (int open_braces = 0;;) {
        skip_space(lexer);
        count_lines(lexer);
        if (open_braces <= 0 && take_closer(lexer, closer, is_statement))
            break;
        if (lexer->at == lexer->source.length)
            run_fail(lexer->run, ERR_INVALID, "the template ends before '%s'", closer);
        struct span text = lex_one(lexer)->text;
        open_braces += span_is(text, "{") - span_is(text, "}");
    }
    add(lexer, LEXEME_SYMBOL, span_of(closer));
}

static void skip_comment(struct lexer *lexer)
{
    for (; !take_closer(lexer, "#}", true); lexer->at++)
        if (lexer->at == lexer->source.length)
            run_fail(lexer->run, ERR_INVALID, "a comment is not closed");
}

/* Adds the text from `start` to the tag at `end`. A minus in the tag drops the white space before
 * it. Otherwise a statement or a comment drops its indentation, unless it has a plus. */
static void add_text(struct lexer *lexer, size_t start, size_t end)
{
    const char *source = lexer->source.data;
    struct span text = span_part(lexer->source, start, end);
    bool before_tag = end < lexer->source.length;
    if (before_tag && source[end + 2] == '-') {
        text = text_strip_space(text, SIDE_RIGHT);
    } else if (before_tag && source[end + 1] != '{' && source[end + 2] != '+') {
        size_t line_start = end;
        while (line_start > start && source[line_start - 1] != '\n')
            line_start--;
        struct span line = span_part(lexer->source, line_start, end);
        if ((line_start == 0 || source[line_start - 1] == '\n') &&
            text_strip_space(line, SIDE_LEFT).length == 0)
            text.length -= line.length;
    }
    if (text.length > 0)
        add(lexer, LEXEME_TEXT, text);
}

/* Moves into the next tag, past its opener and sign. Returns where it starts, or the end. */
static size_t enter_next_tag(struct lexer *lexer)
{
    for (; lexer->at < lexer->source.length; lexer->at++) {
        size_t start = lexer->at;
        if (take(lexer, "{{") || take(lexer, "{%") || take(lexer, "{#")) {
            lexer->at += peek(lexer) == '-' || peek(lexer) == '+';
            return start;
        }
    }
    return lexer->at;
}

/* Takes the rest of a statement if it is just that word. */
static bool take_bare_statement(struct lexer *lexer, const char *word, bool trims)
{
    size_t start = lexer->at;
    skip_space(lexer);
    bool found = take(lexer, word);
    skip_space(lexer);
    if (found && take_closer(lexer, "%}", trims))
        return true;
    lexer->at = start;
    return false;
}

static void lex_raw(struct lexer *lexer)
{
    size_t start = lexer->at;
    for (;;) {
        size_t tag = enter_next_tag(lexer);
        if (tag == lexer->source.length)
            run_fail(lexer->run, ERR_INVALID, "'raw' has no 'endraw'");
        if (lexer->source.data[tag + 1] == '%' && take_bare_statement(lexer, "endraw", true)) {
            add_text(lexer, start, tag);
            return;
        }
        lexer->at = tag + 1;
    }
}

/* Every kind of line ending becomes LF, and one at the very end is dropped. */
static struct span normalize_newlines(struct run *run, struct span source)
{
    char *text = run_allocate(run, source.length + 1);
    size_t length = 0;
    for (size_t at = 0; at < source.length; at++)
        if (source.data[at] != '\n' || at == 0 || source.data[at - 1] != '\r')
            text[length++] = source.data[at] == '\r' ? '\n' : source.data[at];
    if (length > 0 && text[length - 1] == '\n')
        text[--length] = '\0';
    return (struct span){text, length};
}

const struct lexeme *lex_template(struct run *run, struct span source)
{
    struct lexeme head = {0};
    struct lexer lexer = {.run = run, .source = normalize_newlines(run, source), .last = &head};
    run->line = 1;
    while (lexer.at < lexer.source.length) {
        size_t start = lexer.at;
        size_t tag = enter_next_tag(&lexer);
        add_text(&lexer, start, tag);
        count_lines(&lexer);
        if (tag == lexer.source.length)
            break;
        char kind = lexer.source.data[tag + 1];
        if (kind == '#')
            skip_comment(&lexer);
        else if (kind == '%' && take_bare_statement(&lexer, "raw", false))
            lex_raw(&lexer);
        else
            lex_tag(&lexer, kind == '%');
    }
    add(&lexer, LEXEME_END, span_of("the end of the template"));
    return head.next;
}
