#include "text/jinja/print.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

/* The fewest digits that read back as the same number. */
static void emit_float(struct run *run, double real)
{
    enum {
        STEPS_PER_TRY = 16
    };
    char text[32] = "";
    int decimals = -1;
    do {
        run_spend(run, STEPS_PER_TRY);
        snprintf(text, sizeof text, "%.*e", ++decimals, real);
    } while (decimals < 16 && strtod(text, NULL) != real);

    const char *mark = strchr(text, 'e');
    long exponent = mark ? strtol(mark + 1, NULL, 10) : 0;
    if (!mark || exponent < -4 || exponent >= 16)
        emit_text(run, text);
    else
        emit_format(run, "%.*f", decimals > exponent ? decimals - (int)exponent : 1, real);
}

/* Emits the two-character escape of a character that is one of `characters`. */
static bool emit_short_escape(struct run *run, int32_t character, const char *characters,
                              const char *letters)
{
    const char *found = character > 0 && character < 0x80 ? strchr(characters, character) : NULL;
    if (found)
        emit(run, (struct span){(char[]){'\\', letters[found - characters]}, 2});
    return found != NULL;
}

/* ---- Python's spelling */

static bool is_printable(int32_t character)
{
    utf8proc_category_t category = utf8proc_category(character);
    return character == ' ' ||
           (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

static void emit_quoted(struct run *run, struct span text)
{
    bool doubled = memchr(text.data, '\'', text.length) && !memchr(text.data, '"', text.length);
    emit_text(run, doubled ? "\"" : "'");
    for (size_t at = 0; at < text.length;) {
        int32_t character = unicode_next(text, &at);
        if (emit_short_escape(run, character, doubled ? "\\\n\r\t" : "\\\n\r\t'", "\\nrt'"))
            continue;
        if (is_printable(character))
            emit_character(run, character);
        else if (character <= 0xff)
            emit_format(run, "\\x%02x", character);
        else
            emit_format(run, character <= 0xffff ? "\\u%04x" : "\\U%08x", character);
    }
    emit_text(run, doubled ? "\"" : "'");
}

static void emit_list(struct run *run, struct list list, bool tuple)
{
    emit_text(run, tuple ? "(" : "[");
    for (size_t i = 0; i < list.count; i++) {
        emit_text(run, i ? ", " : "");
        emit_repr(run, list.items[i]);
    }
    emit_text(run, !tuple ? "]" : list.count == 1 ? ",)" : ")");
}

static void emit_dict(struct run *run, const struct dict *dict)
{
    emit_text(run, "{");
    for (size_t i = 0; i < dict->keys.count; i++) {
        emit_text(run, i ? ", " : "");
        emit_repr(run, dict->keys.items[i]);
        emit_text(run, ": ");
        emit_repr(run, dict->values.items[i]);
    }
    emit_text(run, "}");
}

void emit_repr(struct run *run, struct value value)
{
    run_enter(run);
    switch (value.kind) {
    case VALUE_UNDEFINED:
        emit_text(run, "Undefined");
        break;
    case VALUE_NONE:
        emit_text(run, "None");
        break;
    case VALUE_BOOL:
        emit_text(run, value.integer ? "True" : "False");
        break;
    case VALUE_INTEGER:
        emit_format(run, "%" PRId64, value.integer);
        break;
    case VALUE_WIDE_INTEGER:
        emit(run, value.text);
        break;
    case VALUE_FLOAT:
        emit_float(run, value.real);
        break;
    case VALUE_STRING:
        emit_text(run, value.flavor == FLAVOR_MARKUP ? "Markup(" : "");
        emit_quoted(run, value.text);
        emit_text(run, value.flavor == FLAVOR_MARKUP ? ")" : "");
        break;
    case VALUE_LIST:
        emit_list(run, value.list, value.flavor == FLAVOR_TUPLE);
        break;
    case VALUE_DICT:
        emit_dict(run, value.dict);
        break;
    default:
        emit_format(run, "<%s>", value_type(value));
    }
    run_leave(run);
}

void emit_value(struct run *run, struct value value)
{
    if (value.kind == VALUE_STRING)
        emit(run, value.text);
    else if (value.kind != VALUE_UNDEFINED)
        emit_repr(run, value);
}

struct value value_to_string(struct run *run, struct value value)
{
    if (value.kind == VALUE_STRING)
        return value;
    size_t begin = capture_begin(run);
    emit_value(run, value);
    return value_string(capture_end(run, begin));
}

/* ---- JSON. jansson can't write it: the separators, escapes and numbers must be Python's. */

static void emit_json_string(struct run *run, struct span text, bool ensure_ascii)
{
    emit_text(run, "\"");
    size_t done = 0;
    for (size_t start = 0, end = 0; start < text.length; start = end) {
        int32_t character = unicode_next(text, &end);
        if (character >= ' ' && character != '"' && character != '\\' &&
            (character < 0x7f || !ensure_ascii))
            continue;
        emit(run, span_part(text, done, start));
        done = end;
        if (character > 0xffff)
            emit_format(run, "\\u%04x\\u%04x", 0xd800 + ((character - 0x10000) >> 10),
                        0xdc00 + (character & 0x3ff));
        else if (!emit_short_escape(run, character, "\"\\\n\r\t\b\f", "\"\\nrtbf"))
            emit_format(run, "\\u%04x", character);
    }
    emit(run, span_part(text, done, text.length));
    emit_text(run, "\"");
}

static void emit_json_scalar(struct run *run, struct value value, const struct json_style *style)
{
    if (value.kind == VALUE_STRING)
        emit_json_string(run, value.text, style->ensure_ascii);
    else if (value.kind == VALUE_NONE)
        emit_text(run, "null");
    else if (value.kind == VALUE_BOOL)
        emit_text(run, value.integer ? "true" : "false");
    else if (value.kind == VALUE_FLOAT && !isfinite(value.real))
        emit_text(run, isnan(value.real) ? "NaN" : value.real > 0 ? "Infinity" : "-Infinity");
    else if (value_is_number(value))
        emit_repr(run, value);
    else
        value_refuse(run, value, "a value that JSON can hold");
}

static void emit_json_break(struct run *run, const struct json_style *style, unsigned level)
{
    if (!style->multiline)
        return;
    emit_text(run, "\n");
    for (unsigned i = 0; i < level; i++)
        emit(run, style->indent);
}

static void emit_json_key(struct run *run, struct value key, const struct json_style *style)
{
    const char *quote = key.kind == VALUE_STRING ? "" : "\"";
    emit_text(run, quote);
    emit_json_scalar(run, key, style);
    emit_text(run, quote);
    emit(run, style->key_separator);
}

static void emit_json_at(struct run *run, struct value value, const struct json_style *style,
                         unsigned level)
{
    bool is_dict = value.kind == VALUE_DICT;
    if (!is_dict && value.kind != VALUE_LIST) {
        emit_json_scalar(run, value, style);
        return;
    }
    struct list items = is_dict ? value.dict->values : value.list;
    struct list keys = is_dict ? value.dict->keys : items;
    if (is_dict && style->sort_keys) {
        items = list_sorted(run, items, keys, false);
        keys = list_sorted(run, keys, keys, false);
    }

    run_enter(run);
    emit_text(run, is_dict ? "{" : "[");
    for (size_t i = 0; i < items.count; i++) {
        if (i > 0)
            emit(run, style->item_separator);
        emit_json_break(run, style, level + 1);
        if (is_dict)
            emit_json_key(run, keys.items[i], style);
        emit_json_at(run, items.items[i], style, level + 1);
    }
    if (items.count > 0)
        emit_json_break(run, style, level);
    emit_text(run, is_dict ? "}" : "]");
    run_leave(run);
}

void emit_json(struct run *run, struct value value, const struct json_style *style)
{
    emit_json_at(run, value, style, 0);
}
