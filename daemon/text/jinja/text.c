#include "text/jinja/text.h"

#include <string.h>
#include <utf8proc.h>

#include "base/size.h"
#include "text/jinja/print.h"

/* str.isspace. */
static bool text_is_space(int32_t character)
{
    return unicode_is_space(character) || (character >= 0x1c && character <= 0x1f);
}

/* Whether a character is in the set, or without one is white space. */
static bool is_stripped(struct run *run, const struct span *set, struct span character)
{
    size_t at = 0;
    if (!set)
        return text_is_space(unicode_next(character, &at));
    return text_find(run, *set, 0, character) != SIZE_MAX;
}

static struct span strip(struct run *run, struct span text, const struct span *set, enum side side)
{
    size_t start = 0;
    size_t end = text.length;
    for (size_t next = start; (side & SIDE_LEFT) && start < end; start = next) {
        unicode_next(text, &next);
        if (!is_stripped(run, set, span_part(text, start, next)))
            break;
    }
    for (size_t previous = end; (side & SIDE_RIGHT) && start < end; end = previous) {
        unicode_previous(text, &previous);
        if (!is_stripped(run, set, span_part(text, previous, end)))
            break;
    }
    return span_part(text, start, end);
}

struct span text_strip_space(struct span text, enum side side)
{
    return strip(NULL, text, NULL, side);
}

struct span text_strip(struct run *run, struct span text, struct value characters, enum side side)
{
    struct span set = value_is_unset(characters) ? span_of("") : value_as_text(run, characters);
    struct span kept = strip(run, text, value_is_unset(characters) ? NULL : &set, side);
    run_spend(run, text.length - kept.length);
    return kept;
}

size_t text_find(struct run *run, struct span text, size_t from, struct span wanted)
{
    size_t found = span_find(text, from, wanted);
    run_spend_bytes(run, MIN(found, text.length) - from + wanted.length);
    return found;
}

static struct list split_at_space(struct run *run, struct span text, int64_t limit)
{
    run_spend(run, text.length);
    struct list words = {0};
    while ((text = text_strip_space(text, SIDE_LEFT)).length > 0) {
        size_t end = (int64_t)words.count == limit ? text.length : 0;
        for (size_t next = end; end < text.length && !text_is_space(unicode_next(text, &next));)
            end = next;
        list_add(run, &words, value_string(span_part(text, 0, end)));
        text = span_part(text, end, text.length);
    }
    return words;
}

struct list text_split(struct run *run, struct span text, struct value separator, int64_t limit)
{
    if (value_is_unset(separator))
        return split_at_space(run, text, limit);
    struct span wanted = value_as_text(run, separator);
    if (wanted.length == 0)
        run_fail(run, ERR_INVALID, "the text to split at or replace is empty");
    struct list parts = {0};
    size_t done = 0;
    for (size_t at = 0;
         (int64_t)parts.count != limit && (at = text_find(run, text, done, wanted)) != SIZE_MAX;
         done = at + wanted.length)
        list_add(run, &parts, value_string(span_part(text, done, at)));
    list_add(run, &parts, value_string(span_part(text, done, text.length)));
    return parts;
}

struct span text_replace(struct run *run, struct span text, struct span old, struct span new,
                         int64_t limit)
{
    return text_join(run, text_split(run, text, value_string(old), limit), new);
}

static bool ends_line(int32_t character)
{
    return (character >= '\n' && character <= '\r') || (character >= 0x1c && character <= 0x1e) ||
           character == 0x85 || character == 0x2028 || character == 0x2029;
}

struct list text_lines(struct run *run, struct span text)
{
    run_spend(run, text.length);
    struct list lines = {0};
    size_t start = 0;
    for (size_t at = 0, next = 0; at < text.length; at = next) {
        int32_t character = unicode_next(text, &next);
        if (!ends_line(character))
            continue;
        list_add(run, &lines, value_string(span_part(text, start, at)));
        next += character == '\r' && next < text.length && text.data[next] == '\n';
        start = next;
    }
    if (start < text.length)
        list_add(run, &lines, value_string(span_part(text, start, text.length)));
    return lines;
}

struct span text_join(struct run *run, struct list items, struct span separator)
{
    size_t begin = capture_begin(run);
    for (size_t i = 0; i < items.count; i++) {
        if (i > 0)
            emit(run, separator);
        emit_value(run, items.items[i]);
    }
    return capture_end(run, begin);
}

struct span text_repeat(struct run *run, struct span text, int64_t times)
{
    size_t begin = capture_begin(run);
    for (int64_t i = 0; i < times; i++)
        emit(run, text);
    return capture_end(run, begin);
}

/* `previous` is 0 at the start. */
static bool wants_capital(enum letter_case letter_case, int32_t previous)
{
    switch (letter_case) {
    case CASE_CAPITALIZED:
        return previous == 0;
    case CASE_TITLE:
        return utf8proc_tolower(previous) == utf8proc_toupper(previous);
    case CASE_TITLE_WORDS:
        return text_is_space(previous) || (previous < 0x80 && strchr("-({[<", previous));
    default:
        return letter_case == CASE_UPPER;
    }
}

struct span text_recase(struct run *run, struct span text, enum letter_case letter_case)
{
    enum {
        SHARP_S = 0xdf
    };
    size_t begin = capture_begin(run);
    int32_t previous = 0;
    for (size_t at = 0; at < text.length;) {
        int32_t character = unicode_next(text, &at);
        if (!wants_capital(letter_case, previous))
            emit_character(run, utf8proc_tolower(character));
        else if (character == SHARP_S)
            emit_text(run,
                      letter_case == CASE_UPPER || letter_case == CASE_TITLE_WORDS ? "SS" : "Ss");
        else
            emit_character(run, utf8proc_toupper(character));
        previous = character;
    }
    return capture_end(run, begin);
}

/* Unused bytes after a string. The one string that ends at `next` may grow into them; the shorter
 * ones that share its start don't see the change. */
struct room {
    char *next;
    size_t free_bytes;
};

struct value text_concatenate(struct run *run, struct value left, struct value right)
{
    size_t length = left.text.length + right.text.length;
    struct room *room = left.room;
    if (!room || room->next != left.text.data + left.text.length ||
        room->free_bytes < right.text.length) {
        size_t capacity = room ? length + length / 2 : length;
        run_spend_bytes(run, left.text.length);
        room = run_allocate(run, sizeof *room + capacity);
        room->next = mempcpy(room + 1, left.text.data, left.text.length);
        room->free_bytes = capacity - left.text.length;
    }
    run_spend_bytes(run, right.text.length);
    room->next = mempcpy(room->next, right.text.data, right.text.length);
    room->free_bytes -= right.text.length;

    struct value joined = value_string((struct span){room->next - length, length});
    joined.room = room;
    return joined;
}

struct value text_escape(struct run *run, struct value value)
{
    static const char *const entities[] = {
        ['&'] = "&amp;", ['<'] = "&lt;", ['>'] = "&gt;", ['"'] = "&#34;", ['\''] = "&#39;",
    };
    if (value.flavor == FLAVOR_MARKUP)
        return value;
    struct span text = value_to_string(run, value).text;
    size_t begin = capture_begin(run);
    for (size_t at = 0; at < text.length; at++) {
        uint8_t byte = (uint8_t)text.data[at];
        emit(run,
             byte <= '>' && entities[byte] ? span_of(entities[byte]) : span_part(text, at, at + 1));
    }
    struct value markup = value_string(capture_end(run, begin));
    markup.flavor = FLAVOR_MARKUP;
    return markup;
}

static void emit_conversion(struct run *run, char conversion, struct value value)
{
    if (conversion == 's')
        emit_value(run, value);
    else if (conversion == 'r')
        emit_repr(run, value);
    else if (conversion == 'd')
        emit_repr(run, value_integer(value_as_integer(run, value)));
    else
        run_fail(run, ERR_UNSUPPORTED, "formatting with %% supports only %%s, %%r and %%d");
}

struct span text_percent_format(struct run *run, struct span format, struct list values)
{
    size_t begin = capture_begin(run);
    size_t used = 0;
    for (size_t at = 0; at < format.length; at++) {
        bool converts =
            format.data[at] == '%' && at + 1 < format.length && format.data[++at] != '%';
        if (!converts)
            emit(run, span_part(format, at, at + 1));
        else if (used++ < values.count)
            emit_conversion(run, format.data[at], values.items[used - 1]);
    }
    if (used != values.count)
        run_fail(run, ERR_INVALID, "the format takes %zu values, not %zu", used, values.count);
    return capture_end(run, begin);
}
