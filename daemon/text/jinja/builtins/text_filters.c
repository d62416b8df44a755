/* text_filters.c - the filters on strings and single values. */
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "text/jinja/builtins/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/jinja/text.h"

static struct span self_text(const struct call *call)
{
    return value_to_string(call->run, call->self).text;
}

static struct value filter_string(const struct call *call)
{
    return value_to_string(call->run, call->self);
}

static struct value filter_safe(const struct call *call)
{
    struct value markup = filter_string(call);
    markup.flavor = FLAVOR_MARKUP;
    return markup;
}

static struct value filter_escape(const struct call *call)
{
    return text_escape(call->run, call->self);
}

static struct value filter_default(const struct call *call)
{
    bool replaced = call->self.kind == VALUE_UNDEFINED ||
                    (value_is_true(call->argument[1]) && !value_is_true(call->self));
    if (!replaced)
        return call->self;
    bool given = call->all.positional.count > 0 || call->argument[0].kind != VALUE_UNDEFINED;
    return given ? call->argument[0] : value_string(span_of(""));
}

static struct value filter_trim(const struct call *call)
{
    return value_string(text_strip(call->run, self_text(call), call->argument[0], SIDE_BOTH));
}

static struct value filter_recase(const struct call *call)
{
    return value_string(text_recase(call->run, self_text(call), call->variant));
}

static struct value filter_replace(const struct call *call)
{
    struct run *run = call->run;
    return value_string(
        text_replace(run, self_text(call), value_to_string(run, call->argument[0]).text,
                     value_to_string(run, call->argument[1]).text, integer_argument(call, 2, -1)));
}

static struct value filter_format(const struct call *call)
{
    return value_string(text_percent_format(call->run, self_text(call), call->all.positional));
}

/* An indentation is given as a string or as a number of spaces. */
static struct span indentation(const struct call *call, size_t index, int64_t fallback)
{
    if (call->argument[index].kind == VALUE_STRING)
        return call->argument[index].text;
    return text_repeat(call->run, span_of(" "), integer_argument(call, index, fallback));
}

static struct value filter_indent(const struct call *call)
{
    struct run *run = call->run;
    struct span indent = indentation(call, 0, 4);
    struct value ended = operate(run, OP_ADD, call->self, value_string(span_of("\n")));
    struct list lines = text_lines(run, ended.text);
    size_t begin = capture_begin(run);
    for (size_t i = 0; i < lines.count; i++) {
        struct span line = lines.items[i].text;
        emit_text(run, i ? "\n" : "");
        if (i == 0 ? value_is_true(call->argument[1])
                   : line.length > 0 || value_is_true(call->argument[2]))
            emit(run, indent);
        emit(run, line);
    }
    return value_string(capture_end(run, begin));
}

static struct value filter_tojson(const struct call *call)
{
    struct run *run = call->run;
    bool multiline = !value_is_unset(call->argument[1]);
    struct json_style style = {
        .ensure_ascii = value_is_true(call->argument[0]),
        .sort_keys = value_is_true(call->argument[3]),
        .multiline = multiline,
        .indent = indentation(call, 1, 0),
        .item_separator = span_of(multiline ? "," : ", "),
        .key_separator = span_of(": "),
    };
    struct value separators = call->argument[2];
    if (!value_is_unset(separators)) {
        style.item_separator = value_as_text(run, get_item(run, separators, value_integer(0)));
        style.key_separator = value_as_text(run, get_item(run, separators, value_integer(1)));
    }
    size_t begin = capture_begin(run);
    emit_json(run, call->self, &style);
    return value_string(capture_end(run, begin));
}

/* ---- Numbers */

/* The value as a number, or none. */
static struct value to_number(struct run *run, struct value value)
{
    if (value.kind == VALUE_UNDEFINED)
        value_refuse(run, value, "a number");
    if (value.kind != VALUE_STRING)
        return value_is_number(value) ? value : value_none();
    size_t begin = capture_begin(run);
    emit(run, text_strip(run, value.text, value_none(), SIDE_BOTH));
    struct span text = capture_end(run, begin);
    if (text.length == 0 || strspn(text.data, "+-.0123456789eE") != text.length)
        return value_none();

    char *end = NULL;
    errno = 0;
    int64_t integer = strtoll(text.data, &end, 10);
    if (!*end && errno == 0)
        return value_integer(integer);
    double real = strtod(text.data, &end);
    return *end ? value_none() : value_float(real);
}

static struct value fallback_or(const struct call *call, struct value zero)
{
    return call->argument[0].kind == VALUE_UNDEFINED ? zero : call->argument[0];
}

static struct value filter_int(const struct call *call)
{
    struct value number = to_number(call->run, call->self);
    if (number.kind == VALUE_WIDE_INTEGER)
        return number;
    if (value_is_integer(number))
        return value_integer(number.integer);
    if (number.kind == VALUE_FLOAT && fabs(number.real) < 0x1p63)
        return value_integer((int64_t)number.real);
    return fallback_or(call, value_integer(0));
}

static struct value filter_float(const struct call *call)
{
    struct value number = to_number(call->run, call->self);
    if (number.kind == VALUE_NONE)
        return fallback_or(call, value_float(0));
    return value_float(value_as_float(call->run, number));
}

static struct value filter_abs(const struct call *call)
{
    int64_t sign = value_as_float(call->run, call->self) < 0 ? -1 : 1;
    return operate(call->run, OP_MULTIPLY, call->self, value_integer(sign));
}

/* printf rounds the exact value to even, as Python does. */
static struct value filter_round(const struct call *call)
{
    enum {
        ROUND_STEPS = 64
    };
    int64_t decimals = integer_argument(call, 0, 0);
    if (decimals < 0 || decimals > 17)
        run_fail(call->run, ERR_UNSUPPORTED, "'round' supports a precision from 0 to 17");
    if (value_is_integer(call->self))
        return value_integer(call->self.integer);
    run_spend(call->run, ROUND_STEPS);
    char text[400];
    snprintf(text, sizeof text, "%.*f", (int)decimals, value_as_float(call->run, call->self));
    return value_float(strtod(text, NULL));
}

const struct builtin jinja_text_filters[] = {
    {"abs", filter_abs, 0, {0}},
    {"capitalize", filter_recase, CASE_CAPITALIZED, {0}},
    {"d", filter_default, 0, {"default_value", "boolean"}},
    {"default", filter_default, 0, {"default_value", "boolean"}},
    {"e", filter_escape, 0, {0}},
    {"escape", filter_escape, 0, {0}},
    {"float", filter_float, 0, {"default"}},
    {"format", filter_format, 0, {"*"}},
    {"indent", filter_indent, 0, {"width", "first", "blank"}},
    {"int", filter_int, 0, {"default"}},
    {"lower", filter_recase, CASE_LOWER, {0}},
    {"replace", filter_replace, 0, {"old", "new", "count"}},
    {"round", filter_round, 0, {"precision"}},
    {"safe", filter_safe, 0, {0}},
    {"string", filter_string, 0, {0}},
    {"title", filter_recase, CASE_TITLE_WORDS, {0}},
    {"tojson", filter_tojson, 0, {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {"trim", filter_trim, 0, {"chars"}},
    {"upper", filter_recase, CASE_UPPER, {0}},
    {0},
};
